"""Samples as a run trains."""

import json

import pytest
from helpers import RUN, assert_same_weights, is_finished, script, stopped, train


def samples(run=RUN):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


def test_a_sample_is_what_the_model_of_that_step_writes(capsys, cli):
    train(prompt=["The", "A list"], sample_every=5, keep_every=1)
    err = capsys.readouterr().err
    assert [(row["step"], row["prompt"]) for row in samples()] == [
        (n, p) for n in (5, 10, 12) for p in ("The", "A list")
    ]
    for row in samples():
        model = RUN / "checkpoints" / f"step-{row['step']}"
        _, out, _ = cli("sample", row["prompt"], "--model", model, "--max-new-tokens=60", "--seed=0", "--json")
        assert row["text"] == json.loads(out)["text"]
    assert err.count("A list") == 3


def test_watching_changes_no_weight(device):
    options = {"dropout": 0.2, "device": device}
    assert_same_weights(train(out="plain", **options), train(out="watched", prompt="The", sample_every=3, **options))


def test_a_resumed_run_has_each_sample_once():
    def crash():
        raise KeyboardInterrupt  # as a second Ctrl-C does, with no save

    stopped(9, crash, sample_every=2, save_every=5)
    assert samples(train(sample_every=2, save_every=5)) == samples(train(out="unbroken", sample_every=2))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"steps": 20}, [20]), ({"steps": 20, "prompt": "A"}, [4, 8, 12, 16, 20]), ({"steps": 125}, [50, 100, 125])],
)
def test_a_sample_follows_each_fifth_of_the_budget_and_unasked_ones_are_50_steps_apart(settings, steps):
    assert [row["step"] for row in samples(train(**settings))] == steps


def test_a_sample_that_fails_does_not_end_the_run(monkeypatch, capsys):
    forward = script().GPT.forward

    def failing(model, ids, targets=None, cache=None, **options):
        return 1 / 0 if cache else forward(model, ids, targets, **options)

    monkeypatch.setattr(script().GPT, "forward", failing)
    assert is_finished(train(sample_every=2)) and capsys.readouterr().err.count("division by zero") == 1


def test_a_figure_that_a_user_adds_is_shown(monkeypatch, capsys):
    train_step = script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *arguments: train_step(*arguments) | {"mine": 2.5})
    train()
    assert "mine 2.5" in capsys.readouterr().err
