"""No run is ever lost: signals, kills and damaged files."""

import os
import random
import shutil
import signal
import time

import pytest
from clones import Script
from helpers import (
    POSIX,
    RUN,
    assert_same_weights,
    before_step,
    ctrl_c,
    files_of,
    flags,
    is_finished,
    logits_of,
    losses,
    rows,
    saved_step,
    script,
    stopped,
    train,
    wait_for_step,
)

import gptlet
from gptlet.run import checkpoint

KILLS = int(os.environ.get("GPTLET_TEST_KILLS", 3))


def twice():
    ctrl_c(), ctrl_c()


def stopped_in_an_evaluation(**settings):
    real = script().evaluate
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script(), "evaluate", lambda *arguments: (ctrl_c(), real(*arguments))[1])
        train(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adamw", "micro_batch_size": 3},
        {"precision": "float16", "n_layer": 1},
        {"cpu_matmul": "onednn", "freeze_embeddings": True},
    ],
    ids=str,
)
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(settings):
    settings = {"dropout": 0.2, "eval_every": 4, **settings}
    stopped(0, **settings)
    stopped(3, **settings)  # after which an evaluation is due
    stopped(5, **settings)
    stopped_in_an_evaluation(**settings)
    stopped(11, **settings)  # in the last step
    assert not is_finished(RUN)
    assert_same_weights(gptlet.train(out=RUN), train(out="unbroken", **settings))
    assert losses(RUN) == losses("unbroken")


def test_ctrl_c_finishes_its_step_before_it_saves(capsys):
    stopped(2)
    assert saved_step(RUN) == 3 and f"train --out {RUN}" in capsys.readouterr().err


def test_a_run_resumes_on_its_device(device):
    stopped(5, device=device, dropout=0.1, precision="float32")
    resumed, unbroken = (train(out=out, device=device, dropout=0.1, precision="float32") for out in (RUN, "b"))
    assert (logits_of(resumed) - logits_of(unbroken)).abs().max() < 1e-2


def test_a_second_ctrl_c_leaves_the_last_save_to_go_on_from():
    stopped(7, action=twice, save_every=3, eval_every=1)
    assert saved_step(RUN) == 6 and len(rows(RUN)) == 7
    with open(RUN / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 8, "sec')
    assert_same_weights(train(), train(out="unbroken", eval_every=1))
    assert losses(RUN) == losses("unbroken")
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler


def test_ctrl_c_twice_leaves_at_once_after_a_sigterm_too():
    stopped(7, action=lambda: (signal.raise_signal(signal.SIGTERM), ctrl_c(), ctrl_c()), save_every=3)
    assert saved_step(RUN) == 6


@pytest.fixture
def in_progress():
    process = Script("train.py", "book.txt", *flags(steps=10**6, eval_every=1, save_every=1))
    wait_for_step(process, RUN, 2)
    yield process
    process.finish(0)


@POSIX
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_run(in_progress, number, status):
    in_progress.send_signal(number)
    result = in_progress.finish()
    assert result.status == status and "To go on" in result.err and "Traceback" not in result.err
    assert saved_step(RUN) - len(rows(RUN)) in (0, 1)  # 1 if its evaluation is still owed


def test_a_run_in_progress_can_be_sampled(in_progress):
    assert all(gptlet.load(RUN).generate("a", max_new_tokens=2)[0].token_ids for _ in range(10))


def test_a_run_in_progress_is_not_shared(in_progress):
    with pytest.raises(gptlet.Error, match="another process is training"):
        train(steps=10**6)


def test_kill_9_at_random_moments_changes_nothing():
    settings = {"steps": 25 * KILLS + 30, "dropout": 0.2, "save_every": 3, "eval_every": 2}
    rng = random.Random(0)
    for kill in range(KILLS):
        process = Script("train.py", "book.txt", *flags(**settings))
        wait_for_step(process, RUN, 25 * kill + rng.randrange(20))
        time.sleep(rng.uniform(0, 0.03))
        assert process.finish(0).status != 0
    assert_same_weights(train(**settings), train(out="unbroken", **settings))
    assert losses(RUN) == losses("unbroken") and not list(RUN.glob(".*partial"))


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
    stopped(11, action=twice)
    assert saved_step(RUN) >= 6


def test_a_resumed_run_keeps_a_micro_batch_that_was_given():
    stopped(3, micro_batch_size=2)
    assert "micro_batch_size = 2\n" in (train() / "run.toml").read_text()


def test_a_run_that_moves_with_its_text_needs_no_cache():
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
        ("run.toml", lambda data: data.replace(b"format_version = 3", b"format_version = 4"), "newer gptlet"),
        ("run.toml", lambda data: data[:200], "run.toml"),
    ],
)
def test_a_damaged_run_is_never_restarted_over(name, damage, message):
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
