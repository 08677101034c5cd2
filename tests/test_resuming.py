"""No run is ever lost: signals, kills and damaged files."""

import os
import random
import select
import shutil
import signal
import time
from pathlib import Path

import pytest
from clones import Script
from helpers import (
    POSIX,
    ROOT,
    RUN,
    assert_same_weights,
    before_step,
    ctrl_c,
    fake_clock,
    files_of,
    flags,
    is_finished,
    logits_of,
    losses,
    rows,
    saved_step,
    script,
    start,
    stopped,
    train,
    wait_for_step,
)

import gptlet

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
    assert saved_step(RUN) == 3 and str(RUN) in capsys.readouterr().err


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
    assert result.status == status and str(RUN) in result.err.splitlines()[-1] and "Traceback" not in result.err
    assert saved_step(RUN) - len(rows(RUN)) in (0, 1)  # 1 if its evaluation is still owed


def test_a_run_in_progress_can_be_sampled(in_progress, cli):
    assert [cli("sample", "a", "--model", RUN, "--max-new-tokens=2")[0] for _ in range(10)] == [0] * 10


@POSIX
def test_closing_the_terminal_saves_the_run():
    """The system itself sends SIGHUP, and every later write to the terminal fails."""
    ours, theirs = os.openpty()
    as_its_terminal = (
        "import os, signal, sys\n"
        "os.login_tty(0)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # even if the tests run under nohup
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    command = (ROOT / "train.py", "book.txt", *flags(steps=10**6, eval_every=5))
    process = start("-c", as_its_terminal, *command, stdin=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    try:
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            while b"validation loss" not in shown:
                assert select.select([terminal], [], [], 200)[0]
                shown += terminal.read(4096)
        assert process.wait(100) == 129
    finally:
        process.kill()
        process.communicate()
    assert saved_step(RUN) >= 5 and saved_step(RUN) - len(rows(RUN)) in (0, 1)


@POSIX
def test_a_run_that_is_moved_and_one_that_takes_its_name_both_end_as_if_alone(monkeypatch):
    settings = {"steps": 12, "save_every": 2, "eval_every": 3, "sample_every": 4, "keep_every": 6}
    second = {}

    def move_and_take_the_name(step):
        if step == 5:
            RUN.rename("elsewhere")
            assert Script("train.py", "book.txt", *flags(seed=1, **settings)).finish().status == 0
            second.update(files_of(RUN))

    with monkeypatch.context() as patch:
        before_step(patch, move_and_take_the_name)
        assert train(**settings).samefile("elsewhere")
    assert second and files_of(RUN) == second
    for run, seed in (Path("elsewhere"), 0), (RUN, 1):
        alone = train(out=f"alone-{seed}", seed=seed, **settings)
        assert_same_weights(run, alone)
        assert losses(run) == losses(alone)
        assert (run / "samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()
        assert logits_of(run / "checkpoints/step-6").equal(logits_of(alone / "checkpoints/step-6"))


def test_a_run_in_progress_is_not_shared(in_progress):
    with pytest.raises(gptlet.Error, match="another process"):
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
        patch.setattr("safetensors.torch.serialize_file", lambda *_, **__: ctrl_c())
        train()
    assert train() == RUN
    assert_same_weights(RUN, train(out="unbroken"))


def test_state_is_saved_by_the_clock(monkeypatch):
    clock = fake_clock(monkeypatch)
    before_step(monkeypatch, lambda step: clock.append(10))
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
        ("state.safetensors", lambda data: data[:-9], "state.safetensors"),
        ("state.safetensors", lambda data: b"", "state.safetensors"),
        ("state.safetensors", lambda data: data[:-5000] + bytes(4096) + data[-904:], "state.safetensors"),
        ("state.safetensors", lambda data: None, "state.safetensors"),
        ("run.toml", lambda data: data.replace(b"format_version = 4", b"format_version = 5"), "newer"),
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
    with pytest.raises(gptlet.Error, match="model.safetensors"):
        train()
    (RUN / "model.safetensors").unlink()
    assert logits_of(train()).equal(before)
