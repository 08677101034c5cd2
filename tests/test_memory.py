"""The estimate of memory, and what happens when there is too little."""

import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    RUN,
    Writer,
    assert_same_weights,
    before_step,
    is_finished,
    random_model,
    rows,
    saved_step,
    script,
    set_free_memory,
    settings_of,
    train,
)

import gptlet
from gptlet import runtime
from gptlet.settings import Settings
from gptlet.training.sizing import memory_needs


def test_a_model_that_is_too_large_is_refused_before_it_is_built():
    with pytest.raises(gptlet.Error, match="needs .* TB"):
        train(n_layer=500, n_embd=50_000)
    assert not Path("runs").exists()


def test_a_dry_run_says_that_a_model_would_be_refused(capsys):
    train(n_layer=500, n_embd=50_000, dry_run=True)
    assert "refused" in capsys.readouterr().err


def test_the_micro_batch_is_sized_from_free_memory(monkeypatch):
    set_free_memory(monkeypatch, 20_000_000)
    assert 1 < settings_of(train(batch_size=256, steps=2))["micro_batch_size"] < 256


def test_an_estimate_that_is_too_careful_can_be_overruled(monkeypatch, capsys):
    set_free_memory(monkeypatch, 1000)
    with pytest.raises(gptlet.Error, match="--micro-batch-size 1"):
        train()
    assert is_finished(train(micro_batch_size=1)) and "Memory may run out" in capsys.readouterr().err
    with pytest.raises(gptlet.Error, match="--activation-checkpointing") as refusal:
        train(n_layer=500, n_embd=50_000, micro_batch_size=1)
    assert "--micro-batch-size" not in str(refusal.value)


def test_a_later_shortage_of_memory_exits_resumably(monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, lambda step: torch.empty(2**60 if step == 7 else 0, dtype=torch.uint8))
        with pytest.raises(gptlet.Error, match="out of memory after step 7.*--micro-batch-size 4"):
            train()
    assert saved_step(Path("runs/book")) == 7
    assert_same_weights(train(), train(out="unbroken"))


def test_a_shortage_of_memory_in_the_last_evaluation_leaves_it_to_be_done(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(gptlet.Error, match="out of memory after step 12"):
        patch.setattr(script(), "evaluate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        train(eval_every=99)
    assert saved_step(RUN) == 12 and not is_finished(RUN)
    assert "val_loss" in rows(train())[-1] and saved_step(RUN) == 12


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": 2000, "n_layer": 1},
        {"tokenizer": "bytes", "n_layer": 4},
        {"tokenizer": "bytes", "n_layer": 4, "activation_checkpointing": True},
        {"tokenizer": "bytes", "n_layer": 4, "precision": "float32"},
    ],
    ids=["mostly logits", "mostly blocks", "checkpointing", "float32"],
)
def test_the_estimate_is_near_the_cards_peak(card, settings, capsys):
    train(device="cuda", n_embd=64, batch_size=32, context=32, steps=2, val_fraction=0, optimizer="adamw", **settings)
    estimate = 1e6 * float(re.search(r"about ([\d.]+) MB for tensors", capsys.readouterr().err)[1])
    assert 0.95 * card.peak < estimate < 1.4 * card.peak


CROWDED = {"device": "cuda", "batch_size": 128, "n_embd": 64, "steps": 1, "tokenizer": "bytes", "eval_tokens": 64}


def test_the_micro_batch_that_is_chosen_fits_on_the_card(card):
    card.memory = 12e6
    assert 1 < settings_of(train(**CROWDED))["micro_batch_size"] < 128 and card.peak > card.memory / 2


def test_a_micro_batch_that_does_not_fit_on_the_card_ends_resumably(card):
    card.memory = 12e6
    with pytest.raises(gptlet.Error, match="ran out of memory after step 0.*--micro-batch-size 64"):
        train(micro_batch_size=128, **CROWDED)
    assert train(micro_batch_size=32, **CROWDED) == RUN and is_finished(RUN)


def test_the_estimate_for_mps_allows_for_unfused_attention():
    model = random_model(n_layer=3, n_head=1, n_embd=64, context=1024).train()  # heads as wide as GPT-2's
    ids, kept = torch.zeros(1, 1024, dtype=torch.long), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with unfused, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(ids, ids)
    settings, on_cpu = Settings(context=1024, batch_size=1), runtime.Runtime(torch.device("cpu"))
    cpu, mps = (
        memory_needs(model.config, 0, settings, replace(on_cpu, device=torch.device(kind)))[1]
        for kind in ("cpu", "mps")
    )
    assert cpu < sum(kept.values()) < mps < 2 * sum(kept.values())


def test_resuming_holds_no_more_than_a_row_of_metrics_at_a_time():
    def peak(repeats):
        train(out=(run := Path(str(repeats))), steps=2)
        (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().splitlines(keepends=True)[0] * repeats)
        tracemalloc.start()
        try:
            train(out=run, steps=3)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2) + 2_000_000 > peak(10_000)


def test_a_sample_that_memory_cannot_hold_is_refused(monkeypatch):
    set_free_memory(monkeypatch, 10**4)
    with pytest.raises(gptlet.Error, match="memory"):
        Writer.random().generate("a")
