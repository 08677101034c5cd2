"""What is held out of several texts, of records and of examples."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import EOT, TEXT, ids_of, metadata_of, rows, stopped, train, write, write_records
from toolbox_helpers import corpus_of, documents, marked, notes

import gptlet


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
        documents("book.txt", val=(write("copy.txt", TEXT),))


def sentences(count, length, seed=0):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(length)) for _ in range(count)]


def parts_of(corpus):
    return [
        set(corpus.tokenizer.decode(ids_of(part)).replace(EOT, "\n").split("\n")) - {""}
        for part in (corpus.train, corpus.val)
    ]


@pytest.mark.parametrize("case", ["a copy", "short records twice"])
def test_copies_fall_on_one_side(case):
    lines = sentences(1500, 12 if case == "a copy" else 5)
    if case == "a copy":
        names = [write(name, "\n".join(lines)) for name in ("a.txt", "b.txt")]
    else:
        names = [write_records("a.jsonl", random.Random(1).sample(lines * 2, 2 * len(lines)))]
    trained, held_out = parts_of(corpus_of(*names, val_fraction=None))
    assert len(held_out) > 30 and not trained & held_out and trained | held_out == set(lines)


def test_a_record_is_held_out_whole():
    lines = sentences(6000, 12)
    records = ["\n".join(lines[at : at + 60]) for at in range(0, 6000, 60)]
    corpus = corpus_of(write_records("a.jsonl", records), val_fraction=0.2)
    trained, held_out = (corpus.tokenizer.decode(ids_of(part)).split(EOT)[1:] for part in (corpus.train, corpus.val))
    assert held_out and sorted(trained + held_out) == sorted(records)


@pytest.mark.parametrize("between", ["\n", " "], ids=["lines", "one line"])
def test_a_very_long_record_is_cut_as_the_same_text_in_a_file(between):
    text = between.join(sentences(16_000, 12))  # more than is read of a file at once
    files = write_records("a.jsonl", [{"text": text}]), write("a.txt", text)
    record, file = (corpus_of(name, val_fraction=None) for name in files)
    assert len(file.val) > 20_000 and ids_of(record.val) == ids_of(file.val)
    assert ids_of(record.train) == ids_of(file.train)


def test_the_items_of_a_short_list_are_all_trained_on():
    names = corpus_of(write("names.txt", "anna\nben\n" * 100), form="lines", val_fraction=None)
    assert len(names.train.rows) == 200


@pytest.mark.parametrize("copies", [1, 2])
def test_a_template_that_every_record_has_stays_whole(copies):
    template = "Below is a task, and after it comes a reply that does it as well as can be.\nTask: "
    records = [template + line for line in sentences(400, 12)]
    corpus = corpus_of(write_records("a.jsonl", records * copies), val_fraction=None)
    trained, held_out = ({*corpus.tokenizer.decode(ids_of(part)).split(EOT)[1:]} for part in (corpus.train, corpus.val))
    assert held_out and trained == {record for record in records if record.partition("\n")[2] not in held_out}


def test_a_pair_that_is_held_out_is_not_trained_on():
    pairs = [{"question": str(n), "answer": "a"} for n in range(200)]
    corpus = corpus_of(write_records("a.jsonl", pairs * 2), val_fraction=None)
    trained, held_out = ([part.first_exchange(n) for n in range(len(part.rows))] for part in (corpus.train, corpus.val))
    assert held_out and not {*trained} & {*held_out} and len(trained) == 2 * (200 - len({*held_out}))


def scored_answers(examples):
    for number in range(len(examples.rows)):
        _, [targets] = examples.padded(np.array([number]))
        yield from examples.tokenizer.decode(targets[targets >= 0]).split(EOT)[:-1]


def test_of_a_chat_that_is_saved_once_for_each_answer_what_was_trained_on_is_not_scored():
    words, chats = iter(sentences(1200, 3)), []
    for _ in range(150):
        turns = [{"role": role, "content": next(words)} for role in ["user", "assistant"] * 4]
        chats += [{"messages": turns[:end]} for end in (2, 4, 6, 8)]

    def answers(**options):
        corpus = corpus_of(write_records("a.jsonl", chats), val_fraction=0.2, **options)
        return set(scored_answers(corpus.train)), set(scored_answers(corpus.val))

    trained, scored = answers()
    assert scored and not trained & scored and len(trained | scored) == 600
    assert set.intersection(*answers(allow_overlap=True))


@pytest.mark.parametrize("text", ["set", "set/**/*.jsonl"])
@pytest.mark.parametrize("name", ["{}.jsonl", "wiki.{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/a.jsonl"])
def test_a_folders_train_valid_and_test_files_are_its_splits(text, name):
    for split in ("train", "valid", "test"):
        write_records("set/" + name.format(split), [f"for {split}"])
    assert parts_of(corpus_of(text, val_fraction=None)) == [{"for train"}, {"for valid"}]
    assert documents(text, split="test") == ["for test"] and len(documents(text, allow_overlap=True)) == 3


def test_names_that_only_look_like_splits_are_all_read():
    for name in ("train.py", "test.py", "the-train-robbery.txt", "the-test-pilot.txt"):
        write(f"set/{name}", name)
    assert len(set.union(*parts_of(corpus_of("set", val_fraction=None)))) == 4 and "validation" not in notes("set")


def test_a_folder_with_splits_is_scored_on_its_test_file(trained, cli):
    write("set/train.txt", TEXT), write("set/all.txt", TEXT), write("set/test.txt", TEXT[:500])
    assert json.loads(cli("eval", "set", "--model", trained, "--json")[1])["byte_count"] == 500


def numbers(count):
    return write_records("a.jsonl", [{"question": f"{n}?", "answer": str(n)} for n in range(count)])


def test_of_a_few_examples_none_is_held_out():
    assert len(marked(numbers(99), val_fraction=None)) == 99 and "--val-fraction" in notes("a.jsonl", val_fraction=None)
    assert 88 < len(marked(numbers(100), val_fraction=None)) < 100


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
