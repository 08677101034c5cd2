"""Samples as a run trains."""

import json
import time

import pytest
from helpers import RUN, assert_same_weights, before_step, is_finished, script, stopped, train

import gptlet


def samples(run=RUN):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


def test_a_sample_is_what_the_model_of_that_step_writes(capsys):
    train(prompt=["The", "A list"], sample_every=5, keep_every=1)
    err = capsys.readouterr().err
    assert [(row["step"], row["prompt"]) for row in samples()] == [
        (n, p) for n in (5, 10, 12) for p in ("The", "A list")
    ]
    for row in samples():
        lm = gptlet.load(RUN / "checkpoints" / f"step-{row['step']}")
        assert row["text"] == lm.generate(row["prompt"], max_new_tokens=60, seed=0)[0].text
    assert "step 10  sample:\n  | A list" in err


def test_watching_changes_no_weight(device):
    options = {"dropout": 0.2, "device": device}
    assert_same_weights(train(out="plain", **options), train(out="watched", prompt="The", sample_every=3, **options))


def test_a_resumed_run_has_each_sample_once():
    def crash():
        raise KeyboardInterrupt  # as a second Ctrl-C does, with no save

    stopped(9, crash, sample_every=2, save_every=5)
    assert samples(train(sample_every=2, save_every=5)) == samples(train(out="unbroken", sample_every=2))


def test_unasked_samples_are_few_and_take_little_of_the_budget(monkeypatch):
    """By a clock on which a step takes a second, and a token of a sample a hundredth."""
    now, forward = [0.0], script().GPT.forward

    def timed_forward(model, ids, targets=None, **options):
        now[0] += 0.01 if targets is None and len(ids) == 1 else 0
        return forward(model, ids, targets, **options)

    monkeypatch.setattr(script().GPT, "forward", timed_forward)
    monkeypatch.setattr("gptlet.run.clock.Clock.now", lambda self: now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    before_step(monkeypatch, lambda step: now.__setitem__(0, now[0] + 1))
    train(steps=20)
    assert [row["step"] for row in samples()] == [4, 8, 12, 16] and all(row["text"] for row in samples())
    assert 20.2 < now[0] <= 20 * 1.03


def test_a_model_of_pairs_answers_its_prompt(capsys):
    options = {"documents": [{"question": "Is it?", "answer": "No"}] * 40, "tokenizer": "bytes", "context": 32}
    run = train((), steps=60, sample_every=60, **options)
    assert samples(run) == [{"step": 60, "prompt": "Is it?", "text": "No"}]
    assert "  | Q: Is it?\n  | A: No" in capsys.readouterr().err
    with pytest.raises(gptlet.Error, match="--prompt cannot be used.*no room for an answer"):
        train((), prompt="Why? " * 10, out="other", **options)


def test_a_sample_that_fails_does_not_end_the_run(monkeypatch, capsys):
    monkeypatch.setattr(gptlet.LanguageModel, "stream", lambda *_, **__: 1 / 0)
    assert is_finished(train(sample_every=2)) and capsys.readouterr().err.count("goes on without samples") == 1


def test_a_figure_that_a_user_adds_is_shown(monkeypatch, capsys):
    train_step = script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *arguments: train_step(*arguments) | {"mine": 2.5})
    train()
    assert "  mine 2.5  " in capsys.readouterr().err
