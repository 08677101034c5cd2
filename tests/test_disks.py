"""Full disks, reluctant renames and several writers at once."""

import errno
import os
import signal
import time
from pathlib import Path

import pytest
from clones import Script
from helpers import POSIX, RUN, assert_same_weights, before_step, is_finished, logits_of, saved_step, train, write

import gptlet
from gptlet import files


def fill_disk(patch):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr("safetensors.torch.serialize_file", half_written)


def at_step(patch, step, action):
    before_step(patch, lambda now: now == step and action())


def test_a_full_disk_spares_the_old_files_until_a_save_works(monkeypatch, capsys):
    with pytest.MonkeyPatch.context() as disk:
        at_step(monkeypatch, 4, lambda: fill_disk(disk))
        at_step(monkeypatch, 8, lambda: (saved.append(saved_step(RUN)), logits_of(RUN), disk.undo()))
        saved = []
        train(save_every=2, eval_every=2)
    assert saved == [4] and "No space left" in capsys.readouterr().err
    assert is_finished(RUN) and not list(RUN.glob(".*partial"))


def test_a_disk_that_stays_full_ends_resumably(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.MonkeyPatch.context() as disk, pytest.raises(gptlet.Error, match="No space left"):
        at_step(disk, 5, lambda: fill_disk(disk))
        train(save_every=4)
    assert saved_step(RUN) == 4
    assert_same_weights(train(), train(out="unbroken"))


def test_a_signal_in_a_save_that_fails_is_not_reported_as_saved(monkeypatch, capsys):
    def failing(*_, **__):
        signal.raise_signal(signal.SIGTERM)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    at_step(monkeypatch, 2, lambda: monkeypatch.setattr("safetensors.torch.serialize_file", failing))
    with pytest.raises(gptlet.Error, match="No space left"):
        train(save_every=4)
    assert "saved" not in capsys.readouterr().err


def test_a_rename_refused_for_a_while_is_tried_again(monkeypatch):
    replace, refusals = os.replace, [PermissionError(), PermissionError()]

    def reluctant(*paths):
        if refusals and Path(paths[1]).name == "run.toml":
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", reluctant)
    assert is_finished(train()) and not refusals


@pytest.mark.parametrize("cached", [False, True])
def test_a_full_disk_at_start_up_is_named_with_its_path(cached, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(dry_run=True) if cached else None
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gptlet.Error, match=f"{'run.toml' if cached else 'tokens'}.*: No space left"):
        train()


def test_writers_of_one_file_share_no_draft():
    with files.replacing(Path("a")) as first, files.replacing(Path("a")) as second:
        first.write_text("first"), second.write_text("second")
    assert Path("a").read_text() == "first" and sorted(os.listdir()) == ["a", "book.txt"]


def test_of_two_texts_prepared_into_one_folder_at_once_the_second_is_refused():
    names = [write(f"{n}.txt", f"text {n} " * 200_000) for n in range(2)]
    scripts = [Script("data/prepare.py", name, "--out=same", "--tokenizer=bytes") for name in names]
    first, second = sorted((each.finish() for each in scripts), key=lambda result: result.status)
    assert (first.status, second.status) == (0, 2) and "same" in second.err


@pytest.mark.parametrize("failures", [1, 99])
def test_a_step_to_keep_is_saved_or_said_to_be_lost(failures, monkeypatch, capsys):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    replace, left = os.replace, iter(range(failures))

    def failing(draft, target):
        if Path(target).name == "step-6" and next(left, None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(draft, target)

    monkeypatch.setattr(os, "replace", failing)
    train(keep_every=6)
    is_saved, is_lost = (
        (RUN / "checkpoints/step-6").exists(),
        "of step 6 to" in capsys.readouterr().err,
    )
    assert (is_saved, is_lost) == (failures == 1, failures > 1)


@POSIX
@pytest.mark.parametrize("command", ["train", "prepare"])
def test_a_loop_of_links_is_named(command, cli):
    os.symlink("loop", "loop")
    status, _, err = cli(command, "book.txt", "--out=loop/a")
    assert status == 2 and "loop/a" in err
