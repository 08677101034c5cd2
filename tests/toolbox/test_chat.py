"""Asking a model that learned from conversations."""

import builtins
import json
import random
import sys

import pandas as pd
import pytest
import transformers
from helpers import settings_of, train, write, write_records
from toolbox_helpers import corpus_of, documents, notes, random_lm

import gptlet

COLOURS = ["red", "blue", "green", "black", "white"]


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.fixture(scope="module")
def recalling(tmp_path_factory):
    """With the recipe's own weight decay."""
    draw = random.Random(0)
    chats = [chat(f"My boat is {c}.", "Good.", "Which colour?", f"It is {c}.") for c in draw.choices(COLOURS, k=400)]
    folder = tmp_path_factory.mktemp("recalling")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GPTLET_CACHE", str(folder / "cache"))
        return gptlet.train(documents=chats, n_layer=2, n_embd=64, steps=400, device="cpu", out=folder / "run")


def test_a_small_model_learns_to_recall_a_word_of_its_chat(recalling):
    lm = gptlet.load(recalling)
    for colour in COLOURS:
        reply = lm.chat(chat(f"My boat is {colour}.", "Good.", "Which colour?"), temperature=0)
        assert (reply.prompt, reply.text, reply.finish) == ("Which colour?", f"It is {colour}.", "eot")


def test_a_terminal_keeps_the_history_until_an_empty_line(recalling, cli, monkeypatch):
    typed = iter(["My boat is green.", "Which colour?", "", "My boat is white.", "x" * 99, "Which colour?"])

    def type_a_line(prompt):
        for line in typed:
            return line
        raise EOFError

    monkeypatch.setattr(builtins, "input", type_a_line)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, err = cli("sample", "--model", recalling, "--temperature=0")
    assert (
        out.splitlines()[:4] == ["Good.", "It is green.", "Good.", "It is white."] and "no room" in err and not status
    )


def asked(system="", context=48):
    """A model of pairs, and the texts that it reads."""
    lm, read = random_lm(context=context), []
    lm.tokenizer.form, lm.tokenizer.system = "pairs", system
    lm.model.register_forward_pre_hook(lambda _, ids: read.append(ids[0][0].tolist()) if ids[0].shape[1] > 1 else None)
    return lm, read


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_a_chat_has_the_ids_of_apply_chat_template(system):
    lm, read = asked(system, context=200)
    theirs = transformers.AutoTokenizer.from_pretrained(lm.save("saved"))
    messages = chat("I am Kim.", " Héllo\n", "And?")
    own = [{"role": "system", "content": "Be kind."}, *messages]
    for ours, options, expected in ((messages, {}, messages), (own, {}, own), (messages, {"system": "Be kind."}, own)):
        lm.chat(ours, max_new_tokens=1, **options)
        assert read[-1] == theirs.apply_chat_template(expected, add_generation_prompt=True, return_dict=False)
    lm.generate("And?", max_new_tokens=1, system="Be kind.")
    assert lm.tokenizer.decode(read[-1]) == "Be kind.\nQ: And?\nA:"


def test_the_oldest_whole_turns_go_when_the_context_fills_and_the_system_prompt_stays(capsys):
    lm, read = asked("S")
    reply = lm.chat(
        chat("the first", "one", "second", "two", "third", "3", "last"), max_new_tokens=20, min_new_tokens=20, seed=0
    )
    end = "<|endoftext|>"
    prompts = [f"S\nQ: second\nA: two{end}Q: third\nA: 3{end}Q: last\nA:", f"S\nQ: third\nA: 3{end}Q: last\nA:"]
    assert read == [lm.tokenizer.encode(prompts[0]), lm.tokenizer.encode(prompts[1]) + reply.token_ids[:6]]
    assert len(reply.token_ids) == 20 and "oldest turns were dropped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "A chat is a list"),
        ([], "must end with the user's"),
        (chat("a", "b"), "must end with the user's"),
        ([{"role": "tool", "content": "a"}], "role of message 1"),
        ([{"role": "user"}], "no string as its content"),
        (chat("a" * 50), "no room for an answer"),
    ],
)
def test_a_chat_that_cannot_be_answered_is_refused(messages, message):
    with pytest.raises(gptlet.Error, match=message):
        asked()[0].chat(messages)


def test_a_model_of_text_has_no_chat_and_no_system_prompt():
    with pytest.raises(gptlet.Error, match="trained on examples"):
        random_lm().chat(chat("Hello"))
    with pytest.raises(gptlet.Error, match="--system is for"):
        random_lm().generate("Hello", system="Be brief.")


@pytest.mark.parametrize(("name", "words"), [("role", "content"), ("from", "value"), ("speaker", "text")])
def test_a_chat_between_named_people_keeps_its_speakers(name, words):
    turns = [{name: "Kim Lee", words: "Are you there?"}, {name: "Ann", words: "I am."}]
    for record in ({"id": "7", "messages": turns}, turns):
        assert documents(write_records("a.jsonl", [record] * 2)) == ["Kim Lee: Are you there?\nAnn: I am."] * 2
    assert documents(write("b.json", json.dumps({"messages": turns})), field=f"messages.{words}") == [
        "Are you there?\nI am."
    ]


TURNS = [{"speaker": "Kim Lee", "text": ""}]
TURNS += [{"speaker": ("Kim Lee", "Ann")[n % 2], "text": f"Message {n}, then."} for n in range(150)]
AS_TEXT = "\n".join(f"{turn['speaker']}: {turn['text']}" for turn in TURNS[1:])


def test_a_chat_with_one_message_to_a_record_reads_the_same_in_any_file():
    table = pd.DataFrame(TURNS)
    table.to_csv("a.csv", index=False)
    table.to_parquet("a.parquet")
    for file in (write_records("a.jsonl", TURNS), write("a.json", json.dumps(TURNS)), "a.csv", "a.parquet"):
        assert documents(file) == [AS_TEXT], file


def test_such_a_chat_may_have_ids_and_times_which_are_named_as_unused():
    table = pd.DataFrame(TURNS).rename(columns=str.title).assign(Time="2024-01-02 10:00")
    table.to_csv("a.csv", index_label="id")
    table.to_json("a.json", orient="records")
    assert documents("a.csv") == documents("a.json") == [AS_TEXT]
    assert "Unused fields: id, Time." in notes("a.csv")


def test_such_a_chat_given_from_python_is_that_text_too():
    from_memory = train((), documents=TURNS, steps=1, tokenizer="bytes", val_fraction=0)
    from_a_file = train(write("chat.txt", AS_TEXT), steps=1, tokenizer="bytes", val_fraction=0)
    assert settings_of(from_memory)["run"]["tokens_hash"] == settings_of(from_a_file)["run"]["tokens_hash"]


def test_records_stay_apart_if_they_have_other_words_or_a_field_is_named():
    texts = [turn["text"] for turn in TURNS[1:]]
    assert documents(write_records("a.jsonl", TURNS), field="text") == texts
    assert documents(write_records("b.jsonl", [turn | {"title": "A talk"} for turn in TURNS])) == texts
    assert len(corpus_of(write("c.json", json.dumps(TURNS)), form="lines").train.rows) == len(texts)


def test_no_message_of_a_very_long_chat_is_lost():
    assert "\n".join(documents(write_records("a.jsonl", TURNS * 70))) == "\n".join([AS_TEXT] * 70)
