"""Records, pairs and `gptlet.load` on a GPU."""

import itertools
import json
import random
import time
from pathlib import Path

import pytest
from helpers import before_step, is_finished, rows, script, train

import gptlet


def test_on_a_card_examples_come_in_few_widths_with_the_same_loss(gpu, monkeypatch):
    pairs = [{"question": "a" * length, "answer": "b"} for length in range(1, 241, 6)]
    options = {"documents": pairs, "tokenizer": "bytes", "context": 250, "batch_size": 1, "n_layer": 1, "steps": 40}
    options |= {"precision": "float32", "optimizer": "adamw"}
    on_a_cpu, widths, get_batch = train((), out="cpu", **options), set(), script().get_batch

    def noting_widths(*arguments):
        batch = get_batch(*arguments)
        widths.update(micro.inputs.shape[1] for micro in batch)
        return batch

    monkeypatch.setattr(script(), "get_batch", noting_widths)
    on_a_card = train((), out="card", device=gpu, **options)
    assert len(widths) <= 16 and max(widths) == 250
    assert rows(on_a_card)[-1]["train_loss"] == pytest.approx(rows(on_a_cpu)[-1]["train_loss"], rel=0.02)


def test_a_step_on_pairs_never_waits_for_the_card(card, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=1e-6).__next__)  # logs go by the clock
    waits, pairs = [], [{"question": "a" * (n % 3 + 1), "answer": "b"} for n in range(20)]
    before_step(monkeypatch, lambda step: waits.append(card.reads + card.uploads))
    train((), documents=pairs, device="cuda", steps=4, eval_every=99, optimizer="adamw", tokenizer="bytes")
    assert waits[2] == waits[3]


def test_a_model_with_large_activations_is_fine_tuned_in_float16_on_very_short_records(device, trained):
    """GPT-2's last hidden states have channels of 100 and more, and short records are a third end-of-text."""
    lm, base = gptlet.load(trained, "cpu"), Path("base")
    lm.model.ln_f.bias.data[0], lm.model.wte.weight.data[:, 0] = 250, 0
    lm.save(base)
    rng = random.Random(0)
    Path("words.jsonl").write_text("".join(json.dumps(rng.choice("abc")) + "\n" for _ in range(3000)))
    run = gptlet.train(
        "words.jsonl", init=base, batch_size=64, steps=12, lr=1e-4, eval_tokens=64, precision="float16", device=device
    )
    assert rows(run)[-1]["grad_norm"] is not None and is_finished(run)
