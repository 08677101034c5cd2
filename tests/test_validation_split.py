"""Which text is held out."""

import shutil
from itertools import islice
from pathlib import Path

import pytest
from helpers import corpus_of, documents, ids_of, notes, write

import gptlet
from gptlet.tokens import tokenizing
from gptlet.tokens.blocks import held_out_flags
from gptlet.tokens.tokenizer import learn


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
    corpus = corpus_of("book.txt", tokenizer="auto", val_fraction=0.2)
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
