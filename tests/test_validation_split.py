"""Which text is held out."""

import json
import random
import shutil
from itertools import islice
from pathlib import Path

import pytest
from helpers import (
    EOT,
    TEXT,
    corpus_of,
    documents,
    ids_of,
    marked,
    metadata_of,
    notes,
    rows,
    stopped,
    train,
    write,
    write_records,
)

import gptlet
from gptlet.tokens import tokenizing
from gptlet.toolbox.corpus.id_files import held_out_flags


def test_validation_text_comes_from_all_over():
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus = corpus_of("numbers.txt", val_fraction=0.05)
    train_text, val_text = (corpus.tokenizer.decode(ids_of(part)[1:]) for part in (corpus.train, corpus.val))
    trained, held_out = ([int(word) for word in text.split()] for text in (train_text, val_text))
    assert sorted(trained + held_out) == list(range(100_000))
    assert len(held_out) == pytest.approx(5000, rel=0.15)
    assert {number // 10_000 for number in held_out} == set(range(10))


def test_past_the_cap_the_rest_is_trained_on(monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_HELD_OUT", 30_000)
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus = corpus_of("numbers.txt", val_fraction=0.5)
    assert 25_000 < corpus.val.byte_count <= 30_000
    assert corpus.train.byte_count + corpus.val.byte_count == Path("numbers.txt").stat().st_size
    assert len({int(n) // 25_000 for n in corpus.tokenizer.decode(ids_of(corpus.val)[1:]).split()}) == 4


@pytest.mark.parametrize("fraction", [0, 0.01, 0.05, 0.3, 0.5])
def test_the_share_held_out_is_as_asked(fraction):
    assert sum(islice(held_out_flags(fraction), 10_000)) == pytest.approx(10_000 * fraction, rel=0.02)


def test_merges_are_learned_from_the_training_text_alone(monkeypatch):
    shown = []
    monkeypatch.setattr(tokenizing, "learn", lambda blocks, size: shown.extend(blocks) or learn(blocks, size))
    corpus = corpus_of("book.txt", tokenizer="auto", val_fraction=0.2, allow_overlap=True)
    assert "".join(shown) == corpus.tokenizer.decode(ids_of(corpus.train))

    Path("val.txt").write_text(" zqzqzq" * 5000)
    assert "zq" not in corpus_of("book.txt", tokenizer="auto", val=("val.txt",)).tokenizer.vocab


def test_held_out_files_inside_the_training_folder_are_not_trained_on():
    write("texts/a.txt", "train"), write("texts/b.txt", "val")
    assert documents("texts", val=("texts/b.txt",)) == ["train"]


def test_held_out_text_is_never_trained_on_under_any_name():
    for name in "abc":
        Path(f"{name}.md").write_text(f"the text of {name}")
    shutil.copy("c.md", "d.md")
    for texts in (["a.md", "b.md", "c.md"], ["*.md"], ["a.md", "b.md", "d.md"]):
        assert documents(*texts, val=("c.md",)) == ["the text of a", "the text of b"]
    assert "out of the training text" in notes("*.md", val=("c.md",))
    assert len(documents("a.md", "b.md", "c.md", val=("a.md",))) == 2 and len(documents("*.md")) == 4
    with pytest.raises(gptlet.Error, match="all of the training text"):
        documents("c.md", val=("d.md",))


def sentences(count, length, seed=0):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(length)) for _ in range(count)]


def parts_of(corpus):
    return [
        set(corpus.tokenizer.decode(ids_of(part)).replace(EOT, "\n").split("\n")) - {""}
        for part in (corpus.train, corpus.val)
    ]


@pytest.mark.parametrize("tokenizer", ["bytes", "auto"])
@pytest.mark.parametrize("case", ["a copy", "cat a a a", "shuffled twice", "short records twice", "--val cut from it"])
def test_exactly_the_validation_text_is_left_out_of_training(case, tokenizer):
    lines = sentences(1500, 5 if case == "short records twice" else 12)
    text, options = "\n".join(lines) + "\n", {"tokenizer": tokenizer, "val_fraction": None}
    twice = random.Random(1).sample(lines * 2, 2 * len(lines))
    if case == "a copy":
        names = [write("a.txt", text), write("b.txt", text)]
    elif case == "short records twice":
        names = [write_records("a.jsonl", twice)]
    else:
        names = [write("a.txt", "\n".join(twice) if case == "shuffled twice" else text * 3)]
    if case == "--val cut from it":
        options["val"] = write("val.txt", "\n".join(lines[700:800]))
    corpus = corpus_of(*names, **options)
    trained, held_out = (part & set(lines) for part in parts_of(corpus))
    assert len(held_out) > 50 and not trained & held_out and len(trained | held_out) > 0.97 * len(lines)
    assert "out of training, since the validation text has the same" in corpus.manifest["notes"][-1]


def test_a_long_validation_text_is_found_by_a_sample_of_its_passages(monkeypatch):
    monkeypatch.setattr("gptlet.tokens.overlap.MAX_PASSAGES", 500)
    lines = sentences(8000, 12)  # which span several chunks
    corpus = corpus_of(write("a.txt", "\n".join(lines)), val=write("val.txt", "\n".join(lines[3500:3900])))
    trained, held_out = parts_of(corpus)
    assert not trained & held_out and len(trained) > 7590


def test_short_lines_that_recur_are_no_leak():
    text = "".join(f"FIRST CITIZEN:\n{' ' * 80}{line}\n" for line in sentences(1000, 12))
    corpus = corpus_of(write("a.txt", text), val_fraction=None)
    assert corpus.val.byte_count and corpus.train.byte_count + corpus.val.byte_count == len(text)
    names = corpus_of(write("names.txt", "anna\nben\n" * 100), form="lines", val_fraction=None)
    assert len(names.val.rows) and len(names.train.rows) + len(names.val.rows) == 200


@pytest.mark.parametrize("copies", [1, 2])
def test_a_template_that_every_record_has_stays_whole(copies):
    template = "Below is a task, and after it comes a reply that does it as well as can be.\nTask: "
    records = [template + line for line in sentences(400, 12)]
    corpus = corpus_of(write_records("a.jsonl", records * copies), val_fraction=None)
    trained, held_out = ({*corpus.tokenizer.decode(ids_of(part)).split(EOT)[1:]} for part in (corpus.train, corpus.val))
    assert held_out and trained == {*records} - held_out


def test_a_pair_that_is_held_out_is_not_trained_on():
    pairs = [{"question": str(n), "answer": "a"} for n in range(200)]
    corpus = corpus_of(write_records("a.jsonl", pairs * 2), val_fraction=None)
    trained, held_out = ([part.first_exchange(n) for n in range(len(part.rows))] for part in (corpus.train, corpus.val))
    assert held_out and not {*trained} & {*held_out} and len(trained) == 2 * (200 - len({*held_out}))


def test_of_a_text_that_is_all_repeats_none_is_held_out():
    corpus = corpus_of(write("a.txt", TEXT[:300] * 200), val_fraction=None)
    assert (corpus.train.byte_count, len(corpus.val)) == (60_000, 0) and "repeats itself" in corpus.manifest["notes"][
        -1
    ]


@pytest.mark.parametrize("text", ["set", "set/**/*.jsonl"])
@pytest.mark.parametrize("name", ["{}.jsonl", "wiki.{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/a.jsonl"])
def test_a_folders_train_valid_and_test_files_are_its_splits(text, name):
    for split in ("train", "valid", "test"):
        write_records("set/" + name.format(split), [f"for {split}"])
    assert parts_of(corpus_of(text, val_fraction=None)) == [{"for train"}, {"for valid"}]
    assert documents(text, split="test") == ["for test"] and len(documents(text, allow_overlap=True)) == 3


def test_names_that_only_look_like_splits_are_all_trained_on():
    for name in ("train.py", "test.py", "the-train-robbery.txt", "the-test-pilot.txt"):
        write(f"set/{name}", name)
    assert len(documents("set", val_fraction=None)) == 4


def test_a_folder_with_splits_is_scored_on_its_test_file(trained, cli):
    write("set/train.txt", TEXT), write("set/all.txt", TEXT), write("set/test.txt", TEXT[:500])
    assert json.loads(cli("eval", "set", "--model", trained, "--json")[1])["byte_count"] == 500


def numbers(count):
    return write_records("a.jsonl", [{"question": f"{n}?", "answer": str(n)} for n in range(count)])


def test_of_a_few_examples_none_is_held_out():
    assert len(marked(numbers(99), val_fraction=None)) == 99 and "none is held out" in notes(
        "a.jsonl", val_fraction=None
    )
    assert len(marked(numbers(100), val_fraction=None)) == 95


@pytest.mark.parametrize("count", [5, 10, 30])
def test_a_share_that_is_given_is_always_held_out(count):
    assert len(corpus_of(numbers(count), val_fraction=0.01).val.rows) >= 1


@pytest.mark.parametrize(("count", "length", "kept"), [(99, 5, "last"), (100, 5, "best"), (40, 50, "best")])
def test_a_few_examples_do_not_choose_the_model(count, length, kept, capsys):
    write_records(
        "val.jsonl", [{"question": f"{n}?", "answer": "~" * length} for n in range(count)]
    )  # it only gets worse
    run = train(numbers(50), val="val.jsonl", tokenizer="bytes", context=64, steps=20, eval_every=2)
    best = min((row for row in rows(run) if "val_loss" in row), key=lambda row: row["val_loss"])["step"]
    assert best < 20 and int(metadata_of(run / "model.safetensors")["step"]) == {"last": 20, "best": best}[kept]
    assert f"keeps the {kept} model" in capsys.readouterr().err


def test_a_stopped_run_that_keeps_its_last_model_has_that_of_its_last_step():
    stopped(4, text=numbers(200), out="run", tokenizer="bytes", eval_every=3)
    assert metadata_of("run/model.safetensors")["step"] == "5"


def test_a_prepared_folder_with_nothing_held_out_is_not_scored(trained, cli):
    cli("prepare", "book.txt", "--val-fraction=0", "--tokenizer", trained)
    status, _, err = cli("eval", "data/book", "--model", trained)
    assert status == 2 and "nothing held out" in err


def test_passages_past_the_context_are_counted(trained, cli):
    write_records("a.jsonl", [{"text": "A short one"}, {"text": TEXT[:900] + " end"}])
    assert "1 text of 2 ran past the context" in cli("eval", "a.jsonl", "--task=lambada", "--model", trained)[2]
