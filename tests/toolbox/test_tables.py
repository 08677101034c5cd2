"""CSV and TSV, as pandas and spreadsheets write them."""

import csv
import io
import random
from pathlib import Path

import pytest
from helpers import write
from toolbox_helpers import documents, notes

import gptlet

AS_TYPED = ["007", "2024-01-02", "NA", "null", "1e5", ' a, "b"; c\td ', "two\nlines é", "x" * 1_000_000]


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


pd = pytest.importorskip("pandas")
TWEETS = ["Rain again", "Sun, at last; or so | they say", 'He said "no"', "Two\nlines", "007 and more"]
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


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("before", ["", "\ufeff", "My export\r\n\r\n"])
def test_cells_stay_as_typed(delimiter, before):
    text = table([["id", "Text"], *enumerate(AS_TYPED)], delimiter=delimiter)
    assert documents(write("a.csv", before + text)) == AS_TYPED


def test_a_lone_column_keeps_its_commas():
    name = write("a.csv", 'text\nOne, two; three\n\n"Four, ""five"""\n')
    assert documents(name) == ["One, two; three", 'Four, "five"']


def test_a_tsv_without_quoting_keeps_its_quotes():
    assert documents(write("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t5" nail\n')) == ['"Hi," she said', '5" nail']


def test_a_data_row_never_becomes_the_header():
    name = write("a.csv", "id,type,message\n1,text,See you soon\n2,text,On my way\n3,image,A cat\n")
    assert documents(name) == ["See you soon", "On my way", "A cat"]
    assert "3 records from field 'message'. The first begins 'See you soon'" in notes(name)
    for text in ("1,ham,Go now\n2,spam,Win big\n", "2024-01-02,Rain again\n2024-01-03,Sun now\n"):
        with pytest.raises(gptlet.Error, match="(?s)no header row.*--field"):
            documents(write("b.csv", text))
    assert documents(write("c.csv", "note,2023,2024\nA good year,1,2\n"), field="note") == ["A good year"]
    with pytest.raises(gptlet.Error, match="line 2: broken row"):
        documents(write("d.csv", "who,said\nAnn,Well, then\nBob,Yes, so\nCy,No, never\n"))


def test_a_lone_column_keeps_rows_that_look_like_a_header():
    assert documents(write("a.csv", "word\nimage\ntext\nvideo\n")) == ["image", "text", "video"]
    assert documents(write("b.csv", "review\nGood; bad\nNo\nSo; so\nYes\n")) == ["Good; bad", "No", "So; so", "Yes"]
    assert documents(write("c.csv", 'sep=,\nreview,\n"Good, bad",\nNo,\n')) == ["Good, bad", "No"]


@pytest.mark.parametrize("above", ["My export\n", "My export,\n,\n", "sep=,\n", "# Exported: 2024, by me\n# Two\n"])
def test_titles_above_a_header_of_any_names(above):
    assert documents(write("a.csv", above + "id,body\n1,Rain again\n2,Sun now\n")) == ["Rain again", "Sun now"]


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_writes(name):
    WRITERS[name](pd.DataFrame({"likes": [1.5, 2, 3, 4, 5], "tweet": TWEETS}), name)
    assert documents(name) == TWEETS


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("closed", [True, False])
def test_a_quote_that_its_line_does_not_close_is_text(delimiter, closed):
    cells = [f"Row {n}" for n in range(300)]
    cells[210], cells[241] = '"Mind the gap', 'it is 5"' if closed else "no end"
    name = write("a.tsv", f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells)))
    assert documents(name) == cells and "quotes are text" in notes(name)


@pytest.mark.parametrize(
    "lines", [["Anna", "Ben", "Cleo"], ["今天早上", "我们出来"], ["Well, yes", "No", "Maybe", "So"]]
)
def test_the_first_line_of_a_lone_column_is_never_lost_in_silence(lines):
    name = write("a.csv", "\n".join(lines))
    assert documents(name) == lines[1:] and f"{lines[0]!r}, was taken for its header. If that is data" in notes(name)
    assert "header" not in notes(name, field=lines[0])
    assert documents(write("b.csv", "\n".join(["text", *lines]))) == lines and "header" not in notes("b.csv")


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
