"""The loop: what it learns, what it scores, and which model it keeps."""

import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EOT,
    TEXT,
    Writer,
    is_finished,
    logits_of,
    metadata_of,
    rows,
    saved_step,
    script,
    settings_of,
    train,
    write,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet
from gptlet.tokens.order import window_starts
from gptlet.tokens.reading import built_in_text

RUN_FILES = {
    *("config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json"),
    *("run.toml", "metrics.jsonl", "samples.jsonl", "loss.png", "state.safetensors", "code"),
}


@pytest.mark.plots
def test_one_text_file_is_enough_for_a_trained_model(device, cli):
    run = gptlet.train("book.txt", steps=60 if device == "cpu" else 25, device=device)
    assert run == Path("runs/book") and {file.name for file in run.glob("[!.]*")} == RUN_FILES
    assert len({file.stat().st_mode for file in run.glob("[!.]*.*")}) == 1
    assert rows(run)[-1]["val_loss"] < 0.9 * rows(run)[0]["train_loss"]
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    sample = json.loads(cli("sample", "The", "--device", device, "--max-new-tokens=5", "--seed=0", "--json")[1])
    assert len(sample["token_ids"]) == 5


def test_300_bytes_train_with_a_shorter_context():
    assert settings_of(gptlet.train(write("short.txt", TEXT[:300]), steps=3))["context"] < 32


def test_too_little_text_is_refused_with_how_much_is_needed():
    with pytest.raises(gptlet.Error, match="32 tokens"):
        gptlet.train(write("short.txt", "Too short."), steps=3)
    assert not Path("runs").exists()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_micro_batches_do_not_change_the_update(optimizer):
    whole, *split = (logits_of(train(out=str(n), micro_batch_size=n, optimizer=optimizer)) for n in (8, 4, 3))
    for logits in split:
        assert_close(logits, whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize("warmup", [0.1, 4])
def test_the_learning_rate_follows_its_schedule(warmup):
    rates = [row["lr"] for row in rows(train(steps=40, warmup=warmup, lr=0.01))]
    assert rates == pytest.approx([0.01 * min(1, (step + 1) / 4, (1 - step / 40) / 0.7) for step in range(40)])


def test_clipping_bounds_the_gradient_that_the_optimizer_sees():
    run = train(steps=1, optimizer="adamw", beta1=0, grad_clip=0.01)
    means = [t.flatten() for key, t in load_file(run / "state.safetensors").items() if key.endswith("exp_avg")]
    assert torch.cat(means).norm().item() == pytest.approx(0.01, rel=1e-3) and rows(run)[0]["grad_norm"] > 0.1


def test_the_last_step_is_evaluated_and_saved():
    run = train(steps=11, eval_every=4, save_every=5)
    assert [row["step"] for row in rows(run)] == list(range(1, 12))
    assert [row["step"] for row in rows(run) if "val_loss" in row] == [4, 8, 11]
    assert (saved_step(run), is_finished(run)) == (11, True)


def test_the_best_model_stays_when_the_held_out_loss_rises(capsys):
    Path("few.txt").write_text(TEXT[:1500])
    Path("book.txt").write_text(TEXT[1500:], "utf-8")
    run = train("few.txt", val="book.txt", steps=150, eval_every=10, dropout=0, weight_decay=0, eval_tokens=999)
    best = min((row for row in rows(run) if "val_loss" in row), key=lambda row: row["val_loss"])
    assert best["step"] < 150 and f"step {best['step']}" in capsys.readouterr().err
    assert float(metadata_of(run / "model.safetensors")["val_loss"]) == best["val_loss"]
    before = (run / "model.safetensors").read_bytes()
    train("few.txt", out=run, steps=160)
    assert (run / "model.safetensors").read_bytes() == before and saved_step(run) == 160


def test_with_nothing_held_out_the_last_model_is_kept():
    run = train(val_fraction=0)
    latest = load_file(run / "state.safetensors")["model/wte.weight"]
    assert torch.equal(load_file(run / "model.safetensors")["transformer.wte.weight"], latest)
    assert not any("val_loss" in row for row in rows(run))


def test_validation_figures_are_the_plain_cross_entropy_of_every_token_of_text(device):
    held_out = f"The naïve 中文 statement.{EOT}{built_in_text()[-500:]}"
    Path("val.txt").write_text(held_out, encoding="utf-8")
    run = train(val="val.txt", dropout=0.5, device=device, precision="float32")
    lm, nats = Writer.of(run), []
    ids = torch.tensor(lm.tokenizer.encode(EOT + held_out))
    for inputs, targets in zip(ids[:-1].split(16), ids[1:].split(16), strict=True):
        losses = F.cross_entropy(lm.model(inputs[None])[0], targets, reduction="none")
        nats += losses[targets != lm.tokenizer.eot].tolist()
    byte_count = len(held_out.replace(EOT, "").encode())
    assert rows(run)[-1]["val_loss"] == pytest.approx(sum(nats) / len(nats), rel=1e-3)
    assert rows(run)[-1]["val_bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / byte_count, rel=1e-3)


def test_training_has_its_dropout_again_after_evaluating():
    often, never, none = (
        [row["train_loss"] for row in rows(train(out=name, dropout=dropout, eval_every=every))]
        for name, dropout, every in (("a", 0.3, 1), ("b", 0.3, 99), ("c", 0, 99))
    )
    assert often == never != none


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0}, {"precision": "float16"}, {"save_every": 1}])
def test_a_diverged_run_keeps_the_last_good_model(settings):
    with pytest.raises(gptlet.Error, match="diverged"):
        train(lr=1000, steps=50, **settings)
    assert logits_of("runs/book").abs().max() < 100


def test_weights_that_diverge_between_evaluations_are_never_saved(monkeypatch):
    train_step, steps = script().train_step, itertools.count(1)

    def ruining_step_6(model, *rest):
        figures = train_step(model, *rest)
        if next(steps) == 6:
            model.ln_f.weight.data.fill_(math.nan)
        return figures

    monkeypatch.setattr(script(), "train_step", ruining_step_6)
    with pytest.raises(gptlet.Error, match="diverged"):
        train(eval_every=4, save_every=1)
    assert saved_step("runs/book") == 5 and logits_of("runs/book").isfinite().all()


def test_a_wide_model_does_not_start_so_badly_that_it_seems_to_diverge():
    run = train(n_layer=1, n_embd=1024, tokenizer="bytes", optimizer="adamw", steps=1, eval_tokens=16)
    assert rows(run)[0]["train_loss"] < 17


def test_keep_every_keeps_the_model_of_each_such_step():
    run = train(steps=7, keep_every=3, val_fraction=0)
    assert [path.name for path in sorted(run.glob("checkpoints/[!.]*"))] == ["step-3", "step-6"]
    train(out=run, steps=9, val_fraction=0)
    assert logits_of(run / "checkpoints/step-9").equal(logits_of(run))
    assert not logits_of(run / "checkpoints/step-3").equal(logits_of(run / "checkpoints/step-6"))


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_visits_each_window_once(seed):
    rng = random.Random(seed)
    token_count, context, batch = rng.choice([9, 300, 50_000]) + seed, rng.randint(2, 9), rng.randint(1, 70)
    count = -(-token_count // context)
    steps = range(3 * count // batch + 1)
    starts = np.concatenate([window_starts(token_count, context, batch, seed, step) for step in steps])
    epochs = starts[: 3 * count].reshape(3, count)
    for epoch in epochs:
        assert sorted(epoch - epoch.min()) == list(range(0, count * context, context))
    if count > 1000:
        assert np.abs(np.corrcoef([np.arange(count), *epochs]) - np.eye(4)).max() < 0.06


def test_the_keys_in_a_run_folder():
    run = train()
    step = {"step", "seconds", "token_count", "train_loss", "lr", "muon_lr", "grad_norm", "tokens_per_second"}
    assert rows(run)[0].keys() == step and rows(run)[-1].keys() == step | {"val_loss", "val_bits_per_byte"}
    assert rows(train(optimizer="adamw"))[0].keys() == step - {"muon_lr"}
    tuned = gptlet.train("book.txt", init=run, steps=1)
    assert rows(tuned)[0].keys() == {"step", "seconds", "token_count", "val_loss", "val_bits_per_byte"}

    stored = settings_of(run)
    assert {"format_version", "text_hash", "val_hash", "given", "wandb_id", "device"} <= stored["run"].keys()
    assert {"format", "step", "val_loss", "val_bits_per_byte"} <= metadata_of(run / "model.safetensors").keys()
