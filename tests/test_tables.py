"""Tables, notebooks and token ids as pandas, spreadsheets, Jupyter and datasets write them."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import EOT, TEXT, corpus_of, documents, ids_of, notes

import gptlet
from gptlet.data.tokenizer import BYTE_OF, from_merges
from gptlet.data.tokenizer_files import save_tokenizer

pd = pytest.importorskip("pandas")
TWEETS = ["Rain again", "Sun, at last; or so | they say", 'He said "no"', "Two\nlines", "007 and more"]


def saved(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_a_data_row_never_becomes_the_header():
    name = saved("a.csv", "id,type,message\n1,text,See you soon\n2,text,On my way\n3,image,A cat\n")
    assert documents(name) == ["See you soon", "On my way", "A cat"]
    assert "3 records from field 'message'. The first begins 'See you soon'" in notes(name)
    for text in ("1,ham,Go now\n2,spam,Win big\n", "2024-01-02,Rain again\n2024-01-03,Sun now\n"):
        with pytest.raises(gptlet.Error, match="(?s)no header row.*--field"):
            documents(saved("b.csv", text))
    assert documents(saved("c.csv", "note,2023,2024\nA good year,1,2\n"), field="note") == ["A good year"]
    with pytest.raises(gptlet.Error, match="line 2: broken row"):
        documents(saved("d.csv", "who,said\nAnn,Well, then\nBob,Yes, so\nCy,No, never\n"))


def test_a_lone_column_keeps_rows_that_look_like_a_header():
    assert documents(saved("a.csv", "word\nimage\ntext\nvideo\n")) == ["image", "text", "video"]
    assert documents(saved("b.csv", "review\nGood; bad\nNo\nSo; so\nYes\n")) == ["Good; bad", "No", "So; so", "Yes"]
    assert documents(saved("c.csv", 'sep=,\nreview,\n"Good, bad",\nNo,\n')) == ["Good, bad", "No"]


@pytest.mark.parametrize("above", ["My export\n", "My export,\n,\n", "sep=,\n", "# Exported: 2024, by me\n# Two\n"])
def test_titles_above_a_header_of_any_names(above):
    assert documents(saved("a.csv", above + "id,body\n1,Rain again\n2,Sun now\n")) == ["Rain again", "Sun now"]


WRITERS = {
    "a.csv": lambda frame, name: frame.to_csv(name),
    "b.csv": lambda frame, name: frame.to_csv(name, index=False),
    "c.csv": lambda frame, name: frame["tweet"].to_csv(name),
    "d.csv": lambda frame, name: frame["tweet"].to_csv(name, index=False),
    "e.csv": lambda frame, name: pd.Series(TWEETS).to_csv(name),
    "f.csv.gz": lambda frame, name: frame.set_index(pd.date_range("2024", periods=5)).to_csv(name, sep=";"),
    "g.tsv": lambda frame, name: frame.to_csv(name, sep="\t", encoding="utf-16"),
    "a.json": lambda frame, name: frame.to_json(name),
    "b.json": lambda frame, name: frame["tweet"].to_json(name),
    **{
        f"{orient}.json": lambda frame, name, orient=orient: frame.to_json(name, orient=orient)
        for orient in ("records", "index", "split", "table", "values")
    },
    "a.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "a.parquet": lambda frame, name: frame.to_parquet(name),
    "a.feather": lambda frame, name: frame.to_feather(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_writes(name):
    WRITERS[name](pd.DataFrame({"likes": [1.5, 2, 3, 4, 5], "tweet": TWEETS}), name)
    assert documents(name) == TWEETS


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("closed", [True, False])
def test_a_quote_that_its_line_does_not_close_is_text(delimiter, closed):
    cells = [f"Row {n}" for n in range(300)]
    cells[210], cells[241] = '"Mind the gap', 'it is 5"' if closed else "no end"
    name = saved("a.tsv", f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells)))
    assert documents(name) == cells and "quotes are text" in notes(name)


@pytest.mark.parametrize(
    "lines", [["Anna", "Ben", "Cleo"], ["今天早上", "我们出来"], ["Well, yes", "No", "Maybe", "So"]]
)
def test_the_first_line_of_a_lone_column_is_never_lost_in_silence(lines):
    name = saved("a.csv", "\n".join(lines))
    assert documents(name) == lines[1:] and f"{lines[0]!r}, was taken for its header. If that is data" in notes(name)
    assert "header" not in notes(name, field=lines[0])
    assert documents(saved("b.csv", "\n".join(["text", *lines]))) == lines and "header" not in notes("b.csv")


@pytest.mark.parametrize("seed", range(10))
def test_random_tables_give_their_cells_back_or_a_message(seed):
    rng, outcomes = random.Random(seed), []
    atoms = [*"  ,;\t|\n\"'", "café", "naïve", "the", "cat", "text", "007", "NA", "Straße", "“so”", "déjà"]
    for _ in range(12):
        cells = [
            "déjà vu " * rng.randrange(2) + "a " + "".join(rng.choices(atoms, k=rng.randrange(9))) + "b"
            for _ in range(rng.randint(1, 30))
        ]
        column = rng.choice(["text", "Text", "body", "the message"])
        others = {"id": range(len(cells)), "type": rng.choices(["text", "image"], k=len(cells)), "at": "2024-01-02"}
        columns = [*rng.sample(list(others.items()), rng.randrange(4)), (column, cells)]
        frame = pd.DataFrame(dict(rng.sample(columns, len(columns))))
        delimiter, encoding = rng.choice(",;\t|"), rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        if rng.random() < 0.5:
            frame.to_csv("a.csv", sep=delimiter, encoding=encoding, quoting=quoting, index=rng.random() < 0.5)
        else:
            with open("a.csv", "w", encoding=encoding, newline="") as file:
                csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([frame.columns, *frame.values])
        try:
            guessed = "Guessed the encoding" in notes("a.csv")  # from a few words of three languages
            assert documents("a.csv", encoding=encoding if guessed else None) == cells, Path("a.csv").read_bytes()
            outcomes.append(True)
        except gptlet.Error as error:
            assert "a.csv" in str(error)
    assert sum(outcomes) >= 10


def test_a_notebook_is_the_text_of_its_cells():
    picture = {"data": {"image/png": "iVBORw0KGgo" * 50}}
    cells = [{"source": ["# A title\n", "Some words."]}, {"source": []}, {"source": "x = 1\nx", "outputs": [picture]}]
    Path("work").mkdir()
    name = saved("work/a.ipynb", json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1))
    saved("work/b.ipynb", "{broken"), saved("work/c.ipynb", "[]")
    expected = ["# A title\nSome words.\n\nx = 1\nx"]
    assert documents(name) == documents("work") == documents(name, field="cells.source") == expected
    assert "1 notebook. The first begins '# A title" in notes(name)


def test_a_saved_dataset_is_its_rows_and_its_splits_stay_apart():
    datasets = pytest.importorskip("datasets")
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} {n}" for n in range(4)]}) for name in ("train", "test")
    }
    splits["train"].save_to_disk("one", num_shards=2), datasets.DatasetDict(splits).save_to_disk("both")
    datasets.load_from_disk("one").map(lambda row: {"text": "left behind in a cache file"})
    assert documents("one") == documents("both") == list(splits["train"]["text"])
    assert documents("both/test") == documents("both", split="test") == list(splits["test"]["text"])
    corpus = corpus_of("both", val=("both",))
    assert corpus.tokenizer.decode(ids_of(corpus.val)) == "".join(EOT + text for text in splits["test"]["text"])
    with pytest.raises(gptlet.Error, match="no split validation, only test, train"):
        corpus_of("both", val=("both",), split="test")
    splits["test"].to_csv("a.csv"), splits["test"].to_json("a.json")
    assert documents("a.csv") == documents("a.json") == list(splits["test"]["text"])


@pytest.fixture(scope="module")
def large_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(from_merges([(a, b) for a in BYTE_OF for b in BYTE_OF][:50_000]), folder)
    return str(folder)


IDS = np.random.default_rng(0).integers(50256, size=3000)


def llm_c(version=1, count=3000):
    return np.array([20240520, version, count, *[0] * 253], "<i4").tobytes() + IDS.astype("<u2").tobytes()


def test_llm_c_shards_keep_their_ids(large_tokenizer):
    Path("a.bin").write_bytes(llm_c())
    corpus = corpus_of("a.bin", tokenizer=large_tokenizer)
    assert ids_of(corpus.train) == [50256, *IDS] and "a.bin begins" in corpus.manifest["notes"][0]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        *(pytest.param(IDS.astype(kind).tobytes(), "int32 or int64", id=kind) for kind in ("<i4", "<i8", ">i4")),
        pytest.param((IDS % 65).astype("<u2").tobytes(), "single characters", id="characters"),
        pytest.param(TEXT[:4000].encode("ascii", "replace"), "it is text", id="text"),
        pytest.param(llm_c(count=4000), "does not fit", id="cut"),
        pytest.param(llm_c(version=7), "version 7", id="llama"),
    ],
)
def test_ids_that_cannot_be_gpt2s_are_refused(large_tokenizer, content, fault):
    Path("a.bin").write_bytes(content)
    with pytest.raises(gptlet.Error, match=fault):
        corpus_of("a.bin", tokenizer=large_tokenizer)
