"""JSON, notebooks, Parquet and saved datasets, and the field that holds their text."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
from helpers import EOT, TEXT, assert_same_weights, ids_of, json_lines, rows, train, write, write_records
from toolbox_helpers import corpus_of, documents, notes

import gptlet
from gptlet.toolbox.records import records as reader

AS_TYPED = ["007", "2024-01-02", "NA", "null", "1e5", ' a, "b"; c\td ', "two\nlines é", "x" * 1_000_000]
pd = pytest.importorskip("pandas")
SMALL = {"context": None, "tokenizer": "bytes"}


@pytest.mark.parametrize("form", [json_lines, json.dumps, partial(json.dumps, indent=2, ensure_ascii=False)])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_strings_stay_as_typed(form, name):
    assert documents(write(name, form([{"id": 1, "text": text} for text in AS_TYPED]))) == AS_TYPED
    assert documents(write(name, form(AS_TYPED))) == AS_TYPED


@pytest.mark.parametrize("seed", range(8))
def test_json_streams_rightly_wherever_its_buffer_ends(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(reader, "CHUNK", rng.randint(1, 9))
    items = [{"a": [None, True, {"b": 'é"\\]\n' * rng.randrange(4)}], "n": str(i)} for i in range(30)]
    for text in (json_lines(items), json.dumps(items), json.dumps(items, indent=1)):
        assert list(reader.json_records(io.StringIO(text), "a")) == items


def test_odd_json_values():
    name = write("a.jsonl", '{"text": 1.50}\n{"text": null}\n\n{"other": "x"}\n{"text": "a\\ud800b"}\n')
    assert documents(name) == ["1.50", "a\ufffdb"]
    assert "2 records with no text" in notes(name) and "its own document" in notes(name)


def test_the_only_field_with_words_is_the_text():
    plain = [{"id": "a1", "date": "2024-01-02 10:00", "body": "some words here"}]
    assert documents(write_records("a.jsonl", plain)) == ["some words here"]


@pytest.mark.parametrize("field", [None, "missing"])
def test_among_several_fields_with_words_the_user_must_choose(field):
    name = write_records("b.jsonl", [{"title": "why is it", "answer": "it just is"}])
    with pytest.raises(gptlet.Error, match="title, answer. Choose one with --field"):
        documents(name, field=field)
    assert documents(name, field="Answer") == ["it just is"]


def test_a_chat_export_gives_a_line_for_each_turn():
    chat = {"title": "A chat", "messages": [{"role": "user", "content": "hi you"}, {"content": "hello there"}]}
    assert documents(write("chat.json", json.dumps(chat)), field="messages.content") == ["hi you\nhello there"]


def test_a_message_in_parts_is_their_text():
    parts = [{"type": "text", "text": "a block"}, {"type": "image", "url": "no"}]
    turns = [{"content": "plain"}, {"content": parts}, {"content": ["a ", {"type": "bold", "text": "b"}, "!"]}]
    assert documents(write_records("a.jsonl", [{"messages": turns}]), field="messages.content") == [
        "plain\na block\na b!"
    ]


def test_messages_under_ids_are_reached_with_a_star():
    mapping = {str(i) * 36: {"message": {"parts": [f"turn of {i}"]}} for i in range(2)}
    name = write("conversations.json", json.dumps([{"title": "A chat", "mapping": mapping}]))
    with pytest.raises(gptlet.Error, match=r"title, mapping\.\*\.message\.parts"):
        documents(name)
    assert documents(name, field="mapping.*.message.parts") == ["turn of 0\nturn of 1"]


def test_with_field_json_is_read_under_any_name():
    assert documents(write("export", '{"body": "one"}\n'), field="body") == ["one"]


@pytest.mark.parametrize("name", ["field", "split"])
def test_a_flag_that_a_plain_text_has_no_use_for_is_named(name):
    table = write("table.txt", "id,body\n" + "".join(f"{number},Some words\n" for number in range(99)))
    assert f"--{name} was not used" in notes(table, **{name: ("body",) if name == "field" else "test"})
    assert "not used" not in notes(shutil.copy(table, "table.csv"), field=("body",))


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reader, "MAX_RECORD", 2_000_000)
    with pytest.raises(gptlet.Error, match="line 2: a record is over"):
        documents(write("a.jsonl", json_lines([{"text": "a"}, {"text": "b" * 3_000_000}])))


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"n": range(9), "text": [*AS_TYPED, None]}), "a[1].parquet")
    assert documents("a[1].parquet") == AS_TYPED


def test_as_text_a_parquet_answer_that_is_a_number_is_kept():
    pd.DataFrame({"question": ["How many?", "How far?"], "answer": [4.5, None]}).to_parquet("a.parquet")
    assert documents("a.parquet", form="text") == ["How many?\n4.5", "How far?"]


def test_a_notebook_is_the_text_of_its_cells():
    picture = {"data": {"image/png": "iVBORw0KGgo" * 50}}
    cells = [{"source": ["# A title\n", "Some words."]}, {"source": []}, {"source": "x = 1\nx", "outputs": [picture]}]
    Path("work").mkdir()
    name = write("work/a.ipynb", json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1))
    write("work/b.ipynb", "{broken"), write("work/c.ipynb", "[]")
    expected = ["# A title\nSome words.\n\nx = 1\nx"]
    assert documents(name) == documents("work") == documents(name, field="cells.source") == expected
    assert "1 notebook. The first begins '# A title" in notes(name)


@pytest.fixture
def splits():
    datasets = pytest.importorskip("datasets")
    texts = {name: [f"{name} {n}" for n in range(4)] for name in ("train", "test")}
    both = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": its}) for name, its in texts.items()})
    both.save_to_disk("both")
    both["train"].save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"text": "left behind in a cache file"})
    both["test"].to_csv("a.csv"), both["test"].to_json("a.json")
    return texts


def test_a_saved_dataset_is_its_rows(splits):
    assert documents("one") == documents("both") == splits["train"]
    assert documents("both/test") == documents("both", split="test") == splits["test"]
    assert documents("a.csv") == documents("a.json") == splits["test"]


def test_a_saved_datasets_splits_stay_apart(splits):
    corpus = corpus_of("both", val="both")
    assert corpus.tokenizer.decode(ids_of(corpus.val)) == "".join(EOT + text for text in splits["test"])
    with pytest.raises(gptlet.Error, match="no split validation, only test, train"):
        corpus_of("both", val="both", split="test")


def test_documents_from_memory_resume_by_content():
    pd, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    texts = TEXT[:6000].split("\n\n")
    records = [{"text": text} for text in texts]
    run = train((), documents=(text for text in texts), steps=2)
    assert train((), documents=texts, steps=2) == run != train((), documents=texts[1:], steps=2)
    shutil.rmtree(os.environ["GPTLET_CACHE"])
    for steps, same in enumerate(
        [texts, pd.Series([*texts, None]), pd.DataFrame(records), datasets.Dataset.from_list(records)], 3
    ):
        assert train((), documents=same, out=run, steps=steps) == run and len(rows(run)) == steps


def test_documents_from_memory_train_as_a_file_of_them_does():
    texts = TEXT[:6000].split("\n\n")
    records = [{"text": text} for text in texts]
    assert_same_weights(train((), documents=texts, out="memory"), train(write_records("a.jsonl", records), out="file"))


def test_documents_may_be_tuples_of_question_and_answer():
    assert gptlet.load(train((), documents=[("Why?", "So.")] * 9, form="pairs", **SMALL)).tokenizer.form == "pairs"


def test_with_max_tokens_documents_need_not_end():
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


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", None)])
def test_compressed_records_are_read_as_records(suffix, module):
    data = b'{"text": "one"}\n{"text": "two"}'
    packed = module.compress(data) if module else pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True)
    assert documents(write("a.jsonl" + suffix, packed)) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "a.jsonl, line 2: broken JSON"),
        ("a.json", '[\n{"text": "a"},\n', "a.json, line 3: broken JSON"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "a.csv, line 3: broken row"),
        ("a.csv", 'id,text\n1,"never closed\nand on\n2,b\n', "a.csv, line 2: broken row"),
        ("a.csv", "1,This first row is a sentence and not a header\n2,So is this\n", "no header row"),
        ("a.parquet", "text", "not readable as Parquet"),
    ],
    ids=range(8),
)
def test_bad_files_are_refused_with_their_cause(name, content, message):
    with pytest.raises(gptlet.Error, match=message):
        documents(write(name, content))
