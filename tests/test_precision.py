"""Mixed precision."""

import math
from pathlib import Path

import pytest
import torch
from helpers import flags, is_finished, rows, script, train

from gptlet.tokens.reading import built_in_text

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("start", ["muon", "adamw", "fine-tune"])
def test_mixed_precision_learns_as_float32_does(device, start, trained):
    """The long form is `python -m benchmarks precision`."""
    Path("new.txt").write_text(built_in_text()[40_000:60_000].title(), encoding="utf-8")  # new to `trained` too
    settings = {"init": trained} if start == "fine-tune" else {"optimizer": start, "lr": 0.01, "muon_lr": 0.01}
    precisions = ["float32", "float16"]
    if device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False):
        precisions.append("bfloat16")
    runs = [train("new.txt", out=each, steps=20, precision=each, device=device, **settings) for each in precisions]
    exact, *low = (rows(run)[-1]["val_bits_per_byte"] for run in runs)
    assert low == pytest.approx([exact] * len(low), abs=0.02) and exact not in low
    assert rows(runs[0])[-1]["val_loss"] < rows(runs[0])[0].get("val_loss", rows(runs[0])[1]["train_loss"]) - 0.02


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_overflow_in_float16_skips_the_step_for_all_weights(device, optimizer, monkeypatch):
    train_step, unchanged = script().train_step, []

    def overflowing(model, *rest):
        before = [weight.clone() for weight in model.parameters()]
        factor = math.inf if len(unchanged) == 5 else 1
        with model.h[0].mlp.c_fc.weight.register_hook(lambda grad: factor * grad):  # one of Muon's
            figures = train_step(model, *rest)
        unchanged.append(all(map(torch.equal, before, model.parameters())))
        return figures

    monkeypatch.setattr(script(), "train_step", overflowing)
    run = train(precision="float16", device=device, optimizer=optimizer)
    assert unchanged[4:7] == [False, True, False] and rows(run)[5]["grad_norm"] is None
    assert is_finished(run)


def test_the_commands_run_in_the_cards_own_precision(gpu, cli):
    status, _, err = cli(
        "train", "book.txt", *flags(steps=12, device="auto", dropout=0.1), "--activation-checkpointing"
    )
    native = "bfloat16" if torch.cuda.get_device_capability(CUDA) >= (8, 0) else "float16"
    assert status == 0 and f" {native}" in err and "edited" not in err
    for precision in ("auto", "float16"):
        status, out, err = cli("sample", "a", "b c", "--max-new-tokens=20", "--top-p=0.9", "--precision", precision)
        assert status == 0 and out.startswith("a") and "edited" not in err
