"""Prepared folders and the token cache."""

import json
import os
import shutil
import sys
from pathlib import Path

import chardet
import numpy as np
import pytest
from clones import Script
from helpers import EOT, POSIX, TEXT, assert_same_weights, corpus_of, files_of, ids_of, train, write

import gptlet


def cached():
    return sorted(Path(os.environ["GPTLET_CACHE"]).glob("tokens/[!.]*"))


def test_shards_read_as_one_array_of_max_tokens(monkeypatch):
    monkeypatch.setattr("gptlet.tokens.corpus.SHARD_TOKENS", 5000)
    corpus = corpus_of("book.txt", max_tokens=30_001)
    whole = corpus.tokenizer.encode(EOT + TEXT)[:30_001]
    assert len(corpus.manifest["train"]) > 3 and ids_of(corpus.train) == whole
    assert corpus.train.windows(np.array([29_999]), 4).tolist() == [whole[-2:] + whole[:2]]


def test_tokens_are_cached_by_content():
    train(dry_run=True)
    [first] = cached()
    before = files_of(first)
    Path("book.txt").rename("renamed.txt")
    train("renamed.txt", dry_run=True), train("renamed.txt", tokenizer=first, dry_run=True)
    assert cached() == [first] and files_of(first) == before


def vocab_of(run):
    return json.loads((run / "vocab.json").read_text("utf-8"))


def test_an_edited_text_gets_fresh_tokens():
    train(dry_run=True)
    assert "Ġteh" in vocab_of(train(write("book.txt", TEXT.replace("the", "teh")), steps=1))


@pytest.mark.parametrize("is_in_place", [False, True], ids=["replaced", "written over"])
def test_a_text_that_changes_while_it_is_tokenized_is_not_cached_as_the_old_one(is_in_place, monkeypatch):
    real, other = chardet.detect, TEXT.replace("the", "teh")

    def change_the_text(*arguments, **options):  # after its hash is taken, and before its words are read
        if Path("book.txt").read_text("utf-8") == TEXT:
            os.replace(write("book.txt" if is_in_place else "new.txt", other), "book.txt")
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(gptlet.Error, match="book.txt changed"):
        patch.setattr(chardet, "detect", change_the_text)
        train(steps=1)
    assert "Ġteh" not in vocab_of(train(write("book.txt", TEXT), steps=1))


def test_a_damaged_cache_is_rebuilt():
    first = train(out="first")
    (cached()[0] / "train-0000.bin").write_bytes(b"")
    assert_same_weights(train(), first)


KILLED = """
import os, runpy
os.fsync = lambda descriptor: os._exit(9)  # once the first shard is written
runpy.run_module("gptlet", run_name="__main__")
"""


@POSIX
def test_what_a_killed_prepare_left_is_cleared_by_the_next(cli):
    write("killed.py", KILLED)
    assert Script(Path("killed.py").absolute(), "prepare", "book.txt").finish().status == 9
    assert not Path("data/book").exists() and list(Path("data").glob(".*partial"))
    assert cli("prepare", "book.txt")[:2] == (0, "data/book\n") and not list(Path("data").glob(".*partial"))


def test_a_half_made_folder_is_never_taken_for_whole(cli):
    cli("prepare", "book.txt")
    Path("data/book/manifest.json").unlink()
    with pytest.raises(gptlet.Error, match="data/book"):
        train("data/book")


def test_a_prepared_folder_trains_like_its_text(cli):
    cli("prepare", "book.txt", "--vocab-size", 400)
    assert_same_weights(train("data/book"), train(vocab_size=400))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "bytes"}, "another tokenizer"),
        ({"max_tokens": 100}, "--max-tokens"),
    ],
)
def test_a_prepared_folder_cannot_be_read_in_another_way(cli, settings, message):
    cli("prepare", "book.txt")
    with pytest.raises(gptlet.Error, match=message):
        train("data/book", **settings)


def test_a_folder_of_a_later_format_is_refused(cli):
    cli("prepare", "book.txt")
    manifest = json.loads(Path("data/book/manifest.json").read_text())
    assert (manifest["format_version"], manifest["id_type"]) == (3, "uint16")
    write("data/book/manifest.json", json.dumps(manifest | {"format_version": 4}))
    with pytest.raises(gptlet.Error, match="data/book"):
        train("data/book")


def test_prepare_refreshes_a_folder_that_it_made_from_the_same_path(cli):
    cli("prepare", "book.txt", "--out=tokens", "--tokenizer=bytes")
    write("book.txt", "edited " * 500)
    assert "3.5 kB" in cli("prepare", "book.txt", "--out=tokens", "--tokenizer=bytes", "--val-fraction=0")[2]


def test_prepare_spares_any_other_folder(cli):
    write("data/book/mine.txt", "mine")
    assert cli("prepare", "book.txt", "--out", "data/book")[0] == 2
    assert cli("prepare", "book.txt")[1].strip() == str(Path("data/book-2"))


def test_prepare_spares_the_users_files_in_its_own_folder(cli):
    cli("prepare", "book.txt", "--out=tokens")
    write("tokens/val-mine.bin", "mine")
    assert cli("prepare", "book.txt", "--out=tokens", "--val-fraction=0")[0] == 0
    assert [file.name for file in Path("tokens").glob("val-*")] == ["val-mine.bin"]


@pytest.mark.parametrize("moves", range(7))
def test_prepare_works_again_after_a_kill_in_its_last_renames(moves, cli, monkeypatch):
    cli("prepare", "book.txt", "--out=tokens", "--vocab-size=300")
    real, left = shutil.move, iter(range(moves))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "move", lambda *paths: sys.exit() if next(left, None) is None else real(*paths))
        cli("prepare", "book.txt", "--out=tokens", "--tokenizer=bytes")
    with pytest.raises(gptlet.Error, match="tokens"):
        train("tokens")
    status, _, err = cli("prepare", "book.txt", "--out=tokens", "--tokenizer=bytes")
    assert status == 0 and "vocabulary of 257" in err
