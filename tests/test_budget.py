"""Budgets in minutes, and the clock that they go by."""

import json
import math
import os
import signal
import time
from pathlib import Path

import pytest
from clones import Script
from helpers import (
    POSIX,
    RUN,
    TEXT,
    assert_same_weights,
    before_step,
    fake_clock,
    flags,
    is_finished,
    rows,
    saved_step,
    script,
    settings_of,
    stopped,
    train,
    wait_for_step,
    write,
)

import gptlet


def slow_down(monkeypatch, clock, **seconds):
    """Make these functions of train.py take so long, by a fake clock."""

    def taking(seconds, work):
        return lambda *arguments: (clock.append(seconds), work(*arguments))[1]

    for name in seconds:
        monkeypatch.setattr(script(), name, taking(seconds[name], getattr(script(), name)))


def test_a_budget_in_minutes_is_kept_by_the_clock_evaluation_included(monkeypatch):
    clock = fake_clock(monkeypatch)
    timing = []  # the seconds that timing the machine took, before the run
    before_step(monkeypatch, lambda step: step or timing.append(sum(clock)))
    slow_down(monkeypatch, clock, train_step=1, evaluate=5)
    log = rows(train(minutes=1, eval_every=20, initial_weights="classic"))
    assert log[-1]["seconds"] == sum(clock) - timing[0] == pytest.approx(60, abs=1)
    assert log[-1]["lr"] < 0.1 * max(row["lr"] for row in log)


@pytest.mark.parametrize("scoring_seconds", [20, 100])
def test_a_fine_tunes_schedule_begins_after_the_original_is_scored(trained, monkeypatch, scoring_seconds):
    clock = fake_clock(monkeypatch)
    slow_down(monkeypatch, clock, train_step=1, evaluate=scoring_seconds)
    run = gptlet.train("book.txt", init=trained, minutes=1, lr=0.001, warmup=10, device="cpu")
    assert rows(run)[1]["lr"] == pytest.approx(0.0001)  # the first of the warm-up's ten steps


def test_slow_saves_take_a_bounded_share_of_the_time(monkeypatch):
    clock, replace = fake_clock(monkeypatch), os.replace

    def slow_replace(draft, target):
        replace(draft, target)
        if Path(target).name == "state.safetensors":
            clock.append(60)

    monkeypatch.setattr(os, "replace", slow_replace)
    before_step(monkeypatch, lambda step: clock.append(100))
    train(steps=60, eval_every=60)
    assert 3 < clock.count(60) <= 3 + 0.05 * 6000 / 60  # beside those before and after the first step, and the last


def test_a_budget_that_is_spent_before_the_first_step_takes_one_step(monkeypatch):
    before_step(monkeypatch, lambda step: time.sleep(0.1))
    assert len(rows(train(minutes=0.001, min_lr=0.001))) == 1


def test_a_text_that_is_used_up_ends_the_run_early(capsys):
    Path("few.txt").write_text(TEXT[:600])
    run = train("few.txt", minutes=60)
    assert "used up" in capsys.readouterr().err and is_finished(run)


def test_a_larger_budget_runs_the_schedule_again():
    first = [row["lr"] for row in rows(train(steps=20, warmup=0.2))]
    assert [row["lr"] for row in rows(train(out=RUN, steps=40))] == pytest.approx(first + first)


def test_a_budget_in_minutes_extends_one_in_steps():
    total = rows(train())[-1]["seconds"] / 60 + 0.003
    steps = [row["step"] for row in rows(train(out=RUN, minutes=total))]
    assert steps == list(range(1, saved_step(RUN) + 1)) and len(steps) > 12 and is_finished(RUN)


@POSIX
def test_time_in_which_the_process_is_suspended_is_not_charged():
    process = Script("train.py", "book.txt", *flags(minutes=5, eval_every=1))
    try:
        wait_for_step(process, RUN, 3)
        process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        wait_for_step(process, RUN, len(rows(RUN)) + 3)
    finally:
        process.finish(0)
    seconds = [json.loads(line)["seconds"] for line in (RUN / "metrics.jsonl").read_text().split("\n")[:-1]]
    assert max(after - before for before, after in zip(seconds, seconds[1:], strict=False)) < 3


def test_waiting_is_charged_like_any_other_time(monkeypatch):
    before_step(monkeypatch, lambda step: time.sleep(0.8))
    assert rows(train(steps=1))[-1]["seconds"] > 0.4


def test_a_step_that_cannot_fit_in_the_budget_is_refused_before_any_work(cli):
    status, _, err = cli("train", "book.txt", "--batch-size=1000000", "--minutes=0.05", "--n-embd=256")
    assert status == 2 and "--batch-size" in err
    assert os.listdir() == ["book.txt"] and not os.listdir(os.environ["GPTLET_CACHE"])


def test_a_budget_in_minutes_is_kept_on_a_card(gpu):
    assert is_finished(train(out="timed", minutes=0.01, device=gpu))


def test_epochs_and_tokens_are_the_fewest_steps_that_cover_them():
    write("a.txt", "".join(f"line {i:04}\n" for i in range(120)))
    options = {"text": "a.txt", "steps": None, "tokenizer": "bytes", "val_fraction": 0}
    # With the end-of-text before it the text has 1,201 tokens, and a step 8 x 16.
    assert saved_step(train(epochs=2, **options)) == 19
    assert saved_step(train(tokens=641, **options)) == 6


def test_a_run_in_tokens_resumes_to_the_weights_of_the_same_steps():
    stopped(4, steps=None, tokens=12 * 128, dropout=0.1)
    assert train(steps=None, tokens=12 * 128, dropout=0.1) == RUN
    recipe = {name: settings_of(RUN)[name] for name in ("weight_decay", "embedding_decay", "lr")}
    assert_same_weights(RUN, train(steps=12, dropout=0.1, **recipe))


def test_a_budget_of_another_kind_counts_the_steps_so_far():
    train()
    with pytest.raises(gptlet.Error, match="12 steps.*--tokens"):
        gptlet.train(out=RUN, tokens=12 * 128)
    assert saved_step(gptlet.train(out=RUN, tokens=15 * 128)) == 15
    assert saved_step(gptlet.train(out=RUN, epochs=0.5)) > 15
    with pytest.raises(gptlet.Error, match="--epochs"):
        gptlet.train(out=RUN, epochs=0.4)


@pytest.mark.parametrize("warmup", [4, 0.2])
@pytest.mark.parametrize("schedule", ["wsd", "cosine", "constant"])
def test_every_rate_follows_the_schedule(schedule, warmup):
    log = rows(train(steps=20, warmup=warmup, schedule=schedule, lr=0.01, min_lr=0.001, muon_lr=0.02))
    heights = {
        "wsd": [min(1, (20 - step) / 14) for step in range(4, 20)],
        "cosine": [(1 + math.cos(math.pi * step / 16)) / 2 for step in range(16)],
        "constant": [1] * 16,
    }[schedule]
    expected = [0.0025, 0.005, 0.0075, 0.01] + [0.001 + 0.009 * height for height in heights]
    assert [row["lr"] for row in log] == pytest.approx(expected)
    assert [row["muon_lr"] / 2 for row in log] == pytest.approx(expected)
