"""No run is ever lost: resuming, signals, kills and failing disks."""

import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    POSIX,
    TEXT,
    assert_same_weights,
    before_step,
    files_of,
    finish,
    flags,
    logits_of,
    rows,
    script,
    start,
    train,
    wait_for_step,
)

import gptlet
from gptlet import files
from gptlet.run import checkpoint, saver
from gptlet.run.state import read_state

RUN = Path("runs/book")
KILLS = int(os.environ.get("GPTLET_TEST_KILLS", 3))


@pytest.fixture(autouse=True)
def ctrl_c_as_on_a_terminal():
    """A background job, which CI may be, starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def at_step(patch, step, action, during="the step"):
    """Act when `step` steps have been taken, in the next one or in the evaluation that comes before it."""
    if during == "the step":
        return before_step(patch, lambda now: now == step and action())
    taken = [0]
    before_step(patch, lambda now: taken.append(now + 1))
    if during == "the update":
        update = torch.optim.AdamW.step
        return patch.setattr(torch.optim.AdamW, "step", lambda self: (taken[-1] == step + 1 and action(), update(self)))
    real = script().evaluate
    patch.setattr(script(), "evaluate", lambda *arguments: (taken[-1] == step and action(), real(*arguments))[1])


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def stopped(step, during="the step", action=ctrl_c, **settings):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, step, action, during)
        train(**settings)


def losses(run):
    return [(row["step"], row["train_loss"], row.get("val_loss")) for row in rows(run)]


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adamw", "micro_batch_size": 3}, {"precision": "float16"}])
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(settings, capsys):
    settings = {"dropout": 0.2, "eval_every": 4, **settings}
    stopped(1, **settings)
    assert read_state(RUN).step == 1 and f"train --out {RUN}" in capsys.readouterr().err
    stopped(3, during="the update", **settings)  # which is finished, and an evaluation is then due
    stopped(8, during="evaluate", **settings)
    stopped(11, **settings)  # in the last step
    assert not read_state(RUN).finished
    assert gptlet.train(out=RUN) == RUN
    assert_same_weights(RUN, train(out="unbroken", **settings))
    assert losses(RUN) == losses("unbroken")


def test_a_run_resumes_on_its_device(device):
    stopped(5, device=device, dropout=0.1, precision="float32")
    resumed, unbroken = (train(out=out, device=device, dropout=0.1, precision="float32") for out in (RUN, "b"))
    assert (logits_of(resumed) - logits_of(unbroken)).abs().max() < 1e-2


def test_a_second_ctrl_c_leaves_at_once_and_damages_nothing():
    stopped(7, action=lambda: (ctrl_c(), ctrl_c()), save_every=3, eval_every=1)
    assert read_state(RUN).step == 6 and len(rows(RUN)) == 7
    with open(RUN / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 8, "sec')
    assert_same_weights(train(), train(out="unbroken", eval_every=1))
    assert losses(RUN) == losses("unbroken")
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler


@POSIX
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_a_run_in_progress_can_be_sampled_but_not_shared(number, status):
    process = start("-m", "gptlet", "train", "book.txt", *flags(steps=10**6, eval_every=1, save_every=1))
    try:
        wait_for_step(process, RUN, 2)
        assert all(gptlet.load(RUN).generate("a", max_new_tokens=2)[0].token_ids for _ in range(10))
        with pytest.raises(gptlet.Error, match="another process is training"):
            train(steps=10**6)
    finally:
        process.send_signal(number)
        result = finish(process)
    assert result.returncode == status and "To go on" in result.stderr and "Traceback" not in result.stderr
    assert read_state(RUN).step - len(rows(RUN)) in (0, 1)  # 1 if its evaluation is still owed


def test_kill_9_at_random_moments_changes_nothing():
    settings = {"steps": 25 * KILLS + 30, "dropout": 0.2, "save_every": 3, "eval_every": 2}
    rng = random.Random(0)
    for kill in range(KILLS):
        process = start("-m", "gptlet", "train", "book.txt", *flags(**settings))
        wait_for_step(process, RUN, 25 * kill + rng.randrange(20))
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        assert finish(process).returncode != 0
    assert_same_weights(train(**settings), train(out="unbroken", **settings))
    assert losses(RUN) == losses("unbroken")


def test_a_run_killed_before_its_first_save_starts_again_in_its_folder(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save_tensors", lambda *_: ctrl_c())
        train()
    assert train() == RUN
    assert_same_weights(RUN, train(out="unbroken"))


def test_state_is_saved_by_the_clock(monkeypatch):
    steps = [0]
    before_step(monkeypatch, steps.append)
    monkeypatch.setattr("gptlet.run.clock.Clock.now", lambda self: 10 * steps[-1])
    stopped(11, action=lambda: (ctrl_c(), ctrl_c()))
    assert read_state(RUN).step >= 6


def fill_disk(patch):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr("safetensors.torch.save_file", half_written)


def test_a_full_disk_spares_the_old_files_and_the_save_is_tried_again(monkeypatch, capsys):
    with pytest.MonkeyPatch.context() as disk:
        at_step(monkeypatch, 4, lambda: fill_disk(disk))
        at_step(monkeypatch, 8, lambda: (saved.append(read_state(RUN).step), logits_of(RUN), disk.undo()))
        saved = []
        train(save_every=2, eval_every=2)
    assert saved == [4] and "No space left" in capsys.readouterr().err
    assert read_state(RUN).finished and not list(RUN.glob(".*partial"))


def test_a_disk_that_stays_full_ends_resumably(monkeypatch):
    monkeypatch.setattr(saver, "RETRY_WAITS", (0,))
    with pytest.MonkeyPatch.context() as disk, pytest.raises(gptlet.Error, match="Make room"):
        at_step(disk, 5, lambda: fill_disk(disk))
        train(save_every=4)
    assert read_state(RUN).step == 4
    assert_same_weights(train(), train(out="unbroken"))


def test_a_signal_in_a_save_that_fails_is_not_reported_as_saved(monkeypatch, capsys):
    def failing(*arguments):
        signal.raise_signal(signal.SIGTERM)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saver, "RETRY_WAITS", (0,))
    at_step(monkeypatch, 2, lambda: monkeypatch.setattr(checkpoint, "save_tensors", failing))
    with pytest.raises(gptlet.Error, match="Make room"):
        train(save_every=4)
    assert "Stopped and saved" not in capsys.readouterr().err


def test_ctrl_c_twice_leaves_at_once_after_a_sigterm_too():
    stopped(7, action=lambda: (signal.raise_signal(signal.SIGTERM), ctrl_c(), ctrl_c()), save_every=3)
    assert read_state(RUN).step == 6


def test_a_rename_refused_for_a_while_is_tried_again(monkeypatch):
    replace, refusals = os.replace, [PermissionError(), PermissionError()]

    def reluctant(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", reluctant)
    files.write_text(Path("book.txt"), "new")
    assert Path("book.txt").read_text() == "new" and not refusals


def test_a_finished_run_is_left_as_it_is():
    assert files_of(train()) == files_of(train())
    assert gptlet.train("book.txt") == gptlet.train(out=RUN, precision="bfloat16") == RUN


def test_a_dry_run_prints_the_plan_of_a_finished_run_and_changes_nothing(capsys):
    before = files_of(train())
    capsys.readouterr()
    assert train(dry_run=True) == RUN and before == files_of(RUN)
    out, err = capsys.readouterr()
    assert "12 steps: 1.54k tokens" in out and "is finished" in err and "a new --out" in err


def test_a_resumed_run_keeps_a_micro_batch_that_was_given():
    stopped(3, micro_batch_size=2)
    assert "micro_batch_size = 2\n" in (train() / "run.toml").read_text()


def test_a_larger_budget_adds_a_stretch_that_warms_up_and_decays_again():
    first = [row["lr"] for row in rows(train(steps=20, warmup=0.2))]
    assert [row["lr"] for row in rows(train(steps=40))] == pytest.approx(first + first)
    total = rows(RUN)[-1]["seconds"] / 60 + 0.003
    assert train(minutes=total) == RUN and read_state(RUN).budget == {"minutes": total}
    assert [row["step"] for row in rows(RUN)] == list(range(1, read_state(RUN).step + 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, "--n-layer is 2, not 3"),
        ({"tokenizer": "bytes"}, "--tokenizer is auto, not bytes"),
        ({"steps": 5}, "can only grow"),
        ({"text": "other.txt"}, "its text was another"),
        ({"val": "other.txt"}, "held-out text"),
    ],
)
def test_an_out_that_holds_another_run_is_refused_naming_the_difference(change, message):
    Path("other.txt").write_text(TEXT[:5000])
    train(out="mine")
    with pytest.raises(gptlet.Error, match=message):
        train(out="mine", **change)


def test_an_out_with_other_files_is_refused():
    with pytest.raises(gptlet.Error, match="holds other files"):
        train(out=".")


def test_a_run_moves_with_its_text_and_needs_no_cache():
    stopped(5)
    (shutil.move(RUN, "moved"), shutil.move("book.txt", "renamed.txt"), shutil.rmtree(os.environ["GPTLET_CACHE"]))
    assert_same_weights(train("renamed.txt", out="moved"), train("renamed.txt", out="unbroken"))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("state.safetensors", lambda data: data[:-9], "cut short or damaged"),
        ("state.safetensors", lambda data: b"", "cut short or damaged"),
        ("state.safetensors", lambda data: data[:-5000] + bytes(4096) + data[-904:], "damaged"),
        ("state.safetensors", lambda data: None, "is missing"),
        ("run.toml", lambda data: data.replace(b"format_version = 1", b"format_version = 3"), "newer gptlet"),
        ("run.toml", lambda data: data[:200], "run.toml"),
    ],
)
def test_a_damaged_run_is_reported_and_never_restarted_over(name, damage, message):
    stopped(5)
    damaged = damage((RUN / name).read_bytes())
    (RUN / name).unlink() if damaged is None else (RUN / name).write_bytes(damaged)
    before = files_of(RUN)
    with pytest.raises(gptlet.Error, match=message):
        train()
    assert before == files_of(RUN)


def test_a_lost_model_is_written_again_from_the_state():
    before = logits_of(train())
    (RUN / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(gptlet.Error, match="delete it"):
        train()
    (RUN / "model.safetensors").unlink()
    assert logits_of(train()).equal(before)


def test_a_run_that_is_passed_over_is_named_with_the_reason(capsys):
    stopped(5)
    Path("book.txt").write_text(TEXT + "More.", encoding="utf-8")
    assert train().name == "book-2" and f"{RUN} does not match: its text" in capsys.readouterr().err
