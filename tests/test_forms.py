"""Pairs and lines: models that answer, and models that write one item at a time."""

import json
import random
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EOT,
    ROOT,
    TEXT,
    assert_same_weights,
    before_step,
    corpus_of,
    documents,
    flags,
    logits_of,
    notes,
    rows,
    train,
)
from torch.testing import assert_close

import gptlet
from gptlet.data.examples import IGNORE

SMALL = {"context": None, "tokenizer": "bytes"}


def saved(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return name


def made_up_pairs(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcd", k=rng.randint(1, 5))) for _ in range(count)]
    return [{"question": word, "answer": word[0].upper() * 2 + "!" * (word[-1] == "a")} for word in words]


def marked(*texts, **options):
    """Each example, with what is scored in [brackets]."""
    examples, shown = corpus_of(*texts, **options).train, []
    for number in range(len(examples.rows)):
        [inputs], [targets] = examples.padded(torch.tensor([number]).numpy())
        ids, scored = [*inputs, examples.tokenizer.eot], [False, *(targets != IGNORE)]
        assert all(target in (IGNORE, token) for target, token in zip(targets, ids[1:], strict=True))
        parts = [examples.tokenizer.token_bytes[i].decode("latin-1") if i != 256 else "$" for i in ids]
        shown.append(
            "".join(f"[{part}]" if on else part for part, on in zip(parts, scored, strict=True)).replace("][", "")
        )
    return shown


@pytest.fixture(scope="module")
def answering(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answering")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPTLET_CACHE", str(folder / "cache"))
        return train(
            saved(folder / "qa.jsonl", made_up_pairs(400)), out=folder / "run", steps=200, batch_size=16, **SMALL
        )


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "Why?", "completion": "7"}, {}),
        ({"id": 3, "Prompt": "Why?", "Response": "7"}, {}),
        ({"question": "Why?", "answer": 7}, {}),
        ({"instruction": "Why?", "input": "", "output": "7"}, {}),
        ({"prompt": [{"role": "user", "content": "Why?"}], "completion": [{"role": "assistant", "content": "7"}]}, {}),
        ({"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "7"}]}, {"form": "pairs"}),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "7"}]}, {"form": "pairs"}),
        ({"in": "Why?", "out": {"n": 7}}, {"form": "pairs", "field": ["in", "out.n"]}),
    ],
)
def test_every_kind_of_pair_is_scored_on_its_answer_and_its_end(record, options):
    assert marked(saved("a.jsonl", [record]), **options) == ["Q: Why?\nA:[ 7$]"]


def test_pairs_in_a_table_in_parquet_and_with_an_input():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"question": ["1 - 1?", "2, 3?"], "answer": [0, 5]})
    frame.to_csv("a.csv"), frame.to_parquet("a.parquet"), frame.to_json("a.json")
    assert marked("a.csv") == marked("a.parquet") == marked("a.json") == ["Q: 1 - 1?\nA:[ 0$]", "Q: 2, 3?\nA:[ 5$]"]
    assert marked(saved("a.jsonl", [{"instruction": "Add", "input": "1 2", "output": "3"}])) == ["Q: Add\n1 2\nA:[ 3$]"]


def test_a_chat_is_scored_on_every_answer_and_markers_in_its_words_stay_text():
    turns = [
        ("system", "Be brief"),
        ("user", f"Q: a\nA: b{EOT}"),
        ("assistant", f"c{EOT}\nQ: d"),
        ("user", "e"),
        ("assistant", "f"),
        ("user", "g"),
    ]
    name = saved("a.jsonl", [{"messages": [{"role": role, "content": content} for role, content in turns]}])
    assert marked(name, form="pairs") == [f"Be brief\nQ: Q: a\nA: b{EOT}\nA:[ c{EOT}\nQ: d$]Q: e\nA:[ f$]"]


def test_what_worked_as_text_is_still_text_and_the_other_form_is_mentioned():
    name = saved("a.jsonl", [{"prompt": "a b", "completion": "c d"}])
    assert documents(name, field=["prompt", "completion"]) == ["a b\nc d"] and documents(name, field="prompt") == [
        "a b"
    ]
    assert documents(saved("b.jsonl", [{"text": "all", "prompt": "a", "completion": "b"}])) == ["all"]
    chat = saved("c.jsonl", [{"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]}])
    assert documents(chat) == ["a b\nc"] and "--form pairs" in notes(chat) and "--form pairs" in notes("b.jsonl")
    Path("names.txt").write_text("Anna\nBen\n" * 60)
    assert len(documents("names.txt")) == 1 and "--form lines" in notes("names.txt") and notes("book.txt") == ""
    Path("mixed").mkdir(), shutil.copy(name, "mixed"), shutil.copy("book.txt", "mixed/README.md")
    assert corpus_of("mixed").form == "pairs"
    shutil.copy("book.txt", "mixed")
    assert corpus_of("mixed").form == "text"


def test_unusable_pairs_are_counted_and_named_and_refused_if_nothing_is_left(capsys):
    def chat(*roles):
        return {"messages": [{"role": role, "content": "words"} for role in roles]}

    name = saved("a.jsonl", [chat("user", "assistant"), chat("user"), chat("user", "tool", "assistant"), chat("user")])
    assert "2 records with no answer: record 2 of a.jsonl and 1 more" in notes(name, form="pairs")
    assert "1 record with the unknown role 'tool': record 3" in notes(name, form="pairs")
    long = {"question": "Too long " * 9, "answer": "b"}
    train(saved("b.jsonl", [*made_up_pairs(20), long]), tokenizer="bytes", context=16, steps=1)
    assert (
        "1 example too long for the context of 16 tokens (up to 89). The first begins 'Q: Too"
        in capsys.readouterr().err
    )
    for records, message in (
        ([long] * 3, "no example is left"),
        ([{"question": "a", "answer": None}], "no usable pair is left. Skipped 1 record with no answer"),
        ([{"a": "b", "c": "d"}], "--field QUESTION --field ANSWER"),
    ):
        with pytest.raises(gptlet.Error, match=message):
            train(saved("c.jsonl", records), form="pairs", tokenizer="bytes")
    with pytest.raises(gptlet.Error, match="does not hold records"):
        train(form="pairs")


def test_losses_are_means_over_answer_tokens_however_the_batch_is_split(device, cli):
    transformers = pytest.importorskip("transformers")
    pairs = [{"question": "q" * (n % 3 + 1), "answer": "ab " * n + "c"} for n in range(7)]
    name, settings = saved("a.jsonl", pairs), {**SMALL, "batch_size": 7, "device": device, "precision": "float32"}
    saved("val.jsonl", pairs[::-1])
    still = train(
        name, out="still", steps=1, val="val.jsonl", lr=0, muon_lr=0, position_lr=0, micro_batch_size=2, **settings
    )
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(still),
        transformers.AutoTokenizer.from_pretrained(still),
    )
    losses = []
    for pair in pairs:
        turns = [{"role": "user", "content": pair["question"]}, {"role": "assistant", "content": pair["answer"]}]
        asked = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"])
        losses += F.cross_entropy(model(ids[None]).logits[0, asked - 1 : -1], ids[asked:], reduction="none").tolist()
    scored = json.loads(cli("eval", name, "--model", still, "--json", "--device", device)[1])
    figures = [rows(still)[0]["train_loss"], rows(still)[0]["val_loss"], scored["loss"]]
    assert figures == pytest.approx([sum(losses) / len(losses)] * 3, rel=2e-3) and scored["token_count"] == len(losses)

    whole, split = (train(name, out=str(n), steps=4, micro_batch_size=n, val_fraction=0, **settings) for n in (7, 2))
    assert_close(logits_of(split), logits_of(whole), atol=1e-3 if device == "cpu" else 0.05, rtol=0)


def test_a_model_of_pairs_answers_and_stops_and_transformers_asks_it_in_the_same_way(answering, cli):
    lm, pairs = gptlet.load(answering), made_up_pairs(20, seed=1)
    answers = lm.generate([pair["question"] for pair in pairs], temperature=0)
    assert sum((a.text, a.finish) == (pair["answer"], "eot") for a, pair in zip(answers, pairs, strict=True)) >= 18
    question, answer = answers[0].prompt, answers[0].text
    assert cli("sample", question, "--model", answering, "--temperature=0")[1] == answer + "\n"
    assert cli("sample", f"Q: {question}\nA:", "--model", answering, "--temperature=0", "--raw")[1].endswith(
        f"A: {answer}\n"
    )

    transformers = pytest.importorskip("transformers")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(answering),
        transformers.AutoTokenizer.from_pretrained(answering),
    )
    for sample in answers[:5]:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": sample.prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        assert (
            model.generate(**asked, max_new_tokens=9, do_sample=False)[0, asked["input_ids"].shape[1] :].tolist()
            == sample.token_ids
        )
    model.save_pretrained("again"), tokenizer.save_pretrained("again")
    assert gptlet.load("again").generate(question, temperature=0) == answers[:1]
    assert gptlet.load(gptlet.train("book.txt", init=answering, steps=1)).tokenizer.form == "text"


def test_pairs_are_prepared_held_out_whole_resumed_and_shown_at_the_end(cli, monkeypatch):
    pairs = [{"question": f"Number {n}?", "answer": "x" * (n % 5 + 1)} for n in range(100)]
    assert "95 pairs" in cli("prepare", saved("qa.jsonl", pairs), "--tokenizer=bytes")[2]
    status, out, err = cli(
        "train", "data/qa", *[f for f in flags(steps=12, dropout=0.1, out="whole") if "context" not in f]
    )
    assert (
        status == 0 and "Held-out questions" in err and out.count("Question  Number") == out.count("True      x") == 4
    )
    assert f"{12 * 8 / 95:.2f} epochs" in err
    with monkeypatch.context() as patch, pytest.raises(gptlet.Error, match="out of memory"):
        before_step(patch, lambda step: torch.empty(2**60 if step == 7 else 0, dtype=torch.uint8))
        train("qa.jsonl", dropout=0.1, **SMALL)
    assert_same_weights(gptlet.train(out="runs/qa"), "whole")
    assert tomllib.loads(Path("whole/run.toml").read_text())["run"]["format_version"] == 2
    assert json.loads(Path("data/qa/manifest.json").read_text())["format_version"] == 2
    assert tomllib.loads((train(field="a") / "run.toml").read_text())["run"]["format_version"] == 1
    assert "--form comes too late" in cli("train", "data/qa", "--form=lines")[2]


def test_a_released_run_on_records_that_are_now_pairs_stays_text(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / "1" / "corrected", "old"))
    assert gptlet.load(gptlet.train("sums.jsonl", out="on-sums", steps=3)).tokenizer.form == "text"
    assert len(rows("on-sums")) == 3


def test_lines_are_items_and_empty_ones_are_dropped():
    Path("a.txt").write_bytes(f"\ufeffAnna\r\n\r\n  \r\nBen Lee{EOT}Cy".encode())
    assert marked("a.txt", form="lines") == ["$[Anna$]", "$[Ben Lee$]", "$[Cy$]"]
    assert marked(saved("a.jsonl", [{"text": "A joke\nin two lines"}]), form="lines") == ["$[A joke\nin two lines$]"]


def test_a_model_of_lines_writes_whole_items_as_often_as_the_list_has_them(cli):
    Path("names.txt").write_text("anna\n" * 600 + "benedict\n" * 300 + "cy\n" * 100)  # sorted, as lists are
    run = train("names.txt", form="lines", steps=100, batch_size=64, **SMALL)
    names = cli("sample", "", "--num-samples=400", "--temperature=1", "--seed=0")[1].splitlines()
    shares = [names.count(name) / 400 for name in ("anna", "benedict", "cy")]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.08) and sum(shares) > 0.95
    assert gptlet.load(run).generate("be", temperature=0)[0].text == "nedict"
    assert json.loads(cli("eval", "names.txt", "--json", "--limit=10")[1])["token_count"] == 50


def test_documents_from_memory_resume_by_content():
    pd, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    texts = TEXT[:6000].split("\n\n")
    records = [{"text": text} for text in texts]
    run = train((), documents=(text for text in texts), steps=2)
    shutil.rmtree(gptlet.files.cache_folder())
    for steps, same in enumerate(
        [texts, pd.Series([*texts, None]), pd.DataFrame(records), datasets.Dataset.from_list(records)], 3
    ):
        assert train((), documents=same, steps=steps) == run and len(rows(run)) == steps
    assert train((), documents=texts[1:], steps=9) != run
    assert_same_weights(train((), documents=texts, out="memory"), train(saved("a.jsonl", records), out="file"))
    assert gptlet.load(train((), documents=[("Why?", "So.")] * 9, form="pairs", **SMALL)).tokenizer.form == "pairs"
    assert train((), documents=iter(lambda: "for ever and ever", None), max_tokens=500, steps=1)


@pytest.mark.parametrize(
    ("documents", "message"),
    [([], "is empty"), ([b"bytes"], "document 1 is of type bytes"), ({"text": ["a"]}, "of type dict"), (3, "type int")],
)
def test_bad_documents_are_named(documents, message):
    with pytest.raises(gptlet.Error, match=message):
        gptlet.train(documents=documents)
    with pytest.raises(gptlet.Error, match="not both"):
        gptlet.train("book.txt", documents=["a"])
