"""Pairs and lines: models that answer, and models that write one item at a time."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import EOT, TEXT, assert_same_weights, rows, stopped, train, write, write_records
from toolbox_helpers import corpus_of, documents, logits_of, marked, notes
from torch.testing import assert_close

import gptlet

SMALL = {"context": None, "tokenizer": "bytes"}


def made_up_pairs(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcd", k=rng.randint(1, 5))) for _ in range(count)]
    return [{"question": word, "answer": word[0].upper() * 2 + "!" * (word[-1] == "a")} for word in words]


@pytest.fixture(scope="module")
def answering(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answering")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPTLET_CACHE", str(folder / "cache"))
        return train(
            write_records(folder / "qa.jsonl", made_up_pairs(400)),
            out=folder / "run",
            steps=200,
            batch_size=16,
            **SMALL,
        )


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "Why?", "completion": "7"}, {}),
        ({"id": 3, "Prompt": "Why?", "Response": "7"}, {}),
        ({"question": "Why?", "answer": 7}, {}),
        ({"instruction": "Why?", "input": "", "output": "7"}, {}),
        ({"prompt": [{"role": "user", "content": "Why?"}], "completion": [{"role": "assistant", "content": "7"}]}, {}),
        ({"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "7"}]}, {}),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "7"}]}, {}),
        ({"in": "Why?", "out": {"n": 7}}, {"form": "pairs", "field": ["in", "out.n"]}),
    ],
)
def test_every_kind_of_pair_is_scored_on_its_answer_and_its_end(record, options):
    assert marked(write_records("a.jsonl", [record]), **options) == ["Q: Why?\nA:[ 7$]"]


def test_pairs_are_read_from_any_format_of_records():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"question": ["1 - 1?", "2, 3?"], "answer": [0, 5]})
    frame.to_csv("a.csv"), frame.to_parquet("a.parquet"), frame.to_json("a.json")
    assert marked("a.csv") == marked("a.parquet") == marked("a.json") == ["Q: 1 - 1?\nA:[ 0$]", "Q: 2, 3?\nA:[ 5$]"]
    assert marked(write_records("a.jsonl", [{"instruction": "Add", "input": "1 2", "output": "3"}])) == [
        "Q: Add\n1 2\nA:[ 3$]"
    ]


def test_a_chat_is_scored_on_every_answer_whatever_markers_it_holds():
    turns = [
        ("system", "Be brief"),
        ("user", f"Q: a\nA: b{EOT}"),
        ("assistant", f"c{EOT}\nQ: d"),
        ("user", "e"),
        ("assistant", "f"),
        ("user", "g"),
    ]
    name = write_records("a.jsonl", [{"messages": [{"role": role, "content": content} for role, content in turns]}])
    assert marked(name, form="pairs") == [f"Be brief\nQ: Q: a\nA: b{EOT}\nA:[ c{EOT}\nQ: d$]Q: e\nA:[ f$]"]


@pytest.mark.parametrize(
    ("record", "field", "text"),
    [
        ({"prompt": "a b", "completion": "c d"}, ["prompt", "completion"], "a b\nc d"),
        ({"prompt": "a b", "completion": "c d"}, "prompt", "a b"),
        ({"text": "all", "prompt": "a", "completion": "b"}, None, "all"),
    ],
)
def test_records_with_a_text_field_or_a_field_named_are_text(record, field, text):
    assert documents(write_records("a.jsonl", [record]), field=field) == [text]


@pytest.mark.parametrize(("other", "form"), [("README.md", "pairs"), ("book.txt", "text")])
def test_a_folder_is_pairs_if_most_of_it_is_but_for_its_readme(other, form):
    write_records("mixed/a.jsonl", [{"prompt": "a b", "completion": "c d"}]), write(f"mixed/{other}", TEXT)
    assert corpus_of("mixed").manifest["form"] == form


def test_unusable_pairs_are_counted_by_their_fault():
    def chat(*roles):
        return {"messages": [{"role": role, "content": "words"} for role in roles]}

    chats = [chat("user", "assistant"), chat("user"), chat("user", "tool", "assistant"), chat("user")]
    said = notes(write_records("a.jsonl", chats), form="pairs")
    assert "2 records with no answer. The first is record 2 of a.jsonl" in said
    assert "1 record with the unknown role 'tool'. The first is record 3" in said


TOO_LONG = {"question": "Too long " * 9, "answer": "b"}


def test_a_pair_that_is_too_long_is_skipped_by_name(capsys):
    train(write_records("b.jsonl", [*made_up_pairs(20), TOO_LONG]), tokenizer="bytes", context=16, steps=1)
    assert "1 example too long for the context of 16 tokens. The first begins 'Q: Too" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([TOO_LONG] * 3, "no example is left"),
        ([{"question": "a", "answer": None}], "Skipped 1 record with no answer"),
        ([{"a": "b", "c": "d"}], "--field QUESTION --field ANSWER"),
    ],
)
def test_a_file_with_no_usable_pair_is_refused(records, message):
    with pytest.raises(gptlet.Error, match=message):
        train(write_records("c.jsonl", records), form="pairs", tokenizer="bytes")


def test_plain_text_is_refused_as_pairs():
    with pytest.raises(gptlet.Error, match="does not hold records"):
        train(form="pairs")


def test_losses_are_means_over_answer_tokens_however_the_batch_is_split(device, cli):
    transformers = pytest.importorskip("transformers")
    pairs = [{"question": "q" * (n % 3 + 1), "answer": "ab " * n + "c"} for n in range(7)]
    name, settings = (
        write_records("a.jsonl", pairs),
        {**SMALL, "batch_size": 7, "device": device, "precision": "float32"},
    )
    write_records("val.jsonl", pairs[::-1])
    settings["allow_overlap"] = True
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


def test_a_model_of_pairs_answers_and_stops(answering, cli):
    lm, pairs = gptlet.load(answering), made_up_pairs(20, seed=1)
    answers = lm.generate([pair["question"] for pair in pairs], temperature=0)
    assert sum((a.text, a.finish) == (pair["answer"], "eot") for a, pair in zip(answers, pairs, strict=True)) >= 18
    question, answer = answers[0].prompt, answers[0].text
    assert cli("sample", question, "--model", answering, "--temperature=0")[1] == answer + "\n"
    assert cli("sample", f"Q: {question}\nA:", "--model", answering, "--temperature=0", "--raw")[1].endswith(
        f"A: {answer}\n"
    )


def test_transformers_asks_a_model_of_pairs_in_the_same_way(answering):
    answers = gptlet.load(answering).generate([pair["question"] for pair in made_up_pairs(5, seed=1)], temperature=0)
    transformers = pytest.importorskip("transformers")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(answering),
        transformers.AutoTokenizer.from_pretrained(answering),
    )
    for sample in answers:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": sample.prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        assert (
            model.generate(**asked, max_new_tokens=9, do_sample=False)[0, asked["input_ids"].shape[1] :].tolist()
            == sample.token_ids
        )
    model.save_pretrained("again"), tokenizer.save_pretrained("again")
    assert gptlet.load("again").generate(answers[0].prompt, temperature=0) == answers[:1]


def test_a_model_of_pairs_that_is_trained_on_text_continues_text(answering):
    assert gptlet.load(gptlet.train("book.txt", init=answering, steps=1)).tokenizer.form == "text"


NUMBERS = [{"question": f"Number {n}?", "answer": "x" * (n % 5 + 1)} for n in range(100)]


def test_a_run_on_pairs_ends_with_its_answers_beside_the_true_ones(cli):
    status, out, _ = cli(
        "train", write_records("qa.jsonl", NUMBERS), "--steps=2", "--tokenizer=bytes", "--val-fraction=0.3"
    )
    assert status == 0 and out.count("Question  Number") == out.count("True      x") == 4


def test_a_resumed_run_on_pairs_equals_an_unbroken_one_on_their_prepared_folder(cli):
    cli("prepare", write_records("qa.jsonl", NUMBERS), "--tokenizer=bytes")
    stopped(7, text="qa.jsonl", dropout=0.1, **SMALL)
    assert_same_weights(gptlet.train(out="runs/qa"), train("data/qa", out="whole", dropout=0.1, context=None))


def test_each_line_that_is_not_empty_is_an_item():
    Path("a.txt").write_bytes(f"\ufeffAnna\r\n\r\n  \r\nBen Lee{EOT}Cy".encode())
    assert marked("a.txt", form="lines") == ["$[Anna$]", "$[Ben Lee$]", "$[Cy$]"]
    assert marked(write_records("a.jsonl", [{"text": "A joke\nin two lines"}]), form="lines") == [
        "$[A joke\nin two lines$]"
    ]


def test_a_model_of_lines_writes_whole_items_as_often_as_the_list_has_them(cli):
    Path("names.txt").write_text("anna\n" * 600 + "benedict\n" * 300 + "cy\n" * 100)  # sorted, as lists are
    run = train("names.txt", form="lines", steps=100, batch_size=64, **SMALL)
    names = cli("sample", "", "--num-samples=400", "--temperature=1", "--seed=0")[1].splitlines()
    shares = [names.count(name) / 400 for name in ("anna", "benedict", "cy")]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.08) and sum(shares) > 0.95
    assert gptlet.load(run).generate("be", temperature=0)[0].text == "nedict"
    assert json.loads(cli("eval", "names.txt", "--json", "--limit=10")[1])["token_count"] == 50
