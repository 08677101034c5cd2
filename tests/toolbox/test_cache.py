"""gptlet cache, and prepared folders under the toolbox's flags."""

import json
import os
from pathlib import Path

import pytest
from helpers import TEXT, assert_same_weights, stopped, train, write, write_records

import gptlet


def cached():
    return sorted(Path(os.environ["GPTLET_CACHE"]).glob("tokens/[!.]*"))


def test_the_cache_is_cleared_of_our_tokens_alone(cli):
    train(dry_run=True)
    [ours] = cached()
    mine = [write(folder / "mine.txt", "mine") for folder in (ours, ours.with_name("0123456789abcdef-mine"))]
    assert cli("cache", "--clear")[0] == 0 and {*ours.parent.glob("*/*")} == {*mine}


def test_a_run_on_documents_resumes_once_the_cache_is_cleared(cli):
    stopped(3, text=(), documents=[TEXT], out="run")
    cli("cache", "--clear")
    assert not cached()
    assert_same_weights(gptlet.train(out="run"), train((), documents=[TEXT]))


def test_records_that_change_while_they_are_tokenized_are_not_cached(monkeypatch):
    def change_the_text(descriptor):
        write_records("a.jsonl", ["Another text."])

    write_records("a.jsonl", [TEXT])
    monkeypatch.setattr(os, "fsync", change_the_text)
    with pytest.raises(gptlet.Error, match="a.jsonl changed"):
        train("a.jsonl")
    assert not cached()


def test_a_prepared_text_cannot_be_read_as_lines(cli):
    cli("prepare", "book.txt")
    with pytest.raises(gptlet.Error, match="--form"):
        train("data/book", form="lines")


def test_what_is_wrong_with_a_prepared_folder_is_named(cli):
    cli("prepare", "book.txt")
    manifest = Path("data/book/manifest.json")
    write(manifest, json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    assert "newer gptlet" in cli("train", "data/book")[2]
    manifest.unlink()
    assert "half prepared" in cli("train", "data/book")[2]
