"""Validation bits per byte against time: train on a text's first 90% and score its last 10%."""

import math
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.common import print_table, text_of
from gptlet.run.folder import read_rows


class BaselineBlock(nn.Module):
    """No biases, and the exact GELU. torch's TransformerEncoderLayer is slower, which would lengthen T."""

    def __init__(self, d: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = (nn.LayerNorm(d, bias=False) for _ in range(2))
        shapes = ((d, 3 * d), (d, d), (d, 4 * d), (4 * d, d))
        self.c_attn, self.attn_proj, self.c_fc, self.mlp_proj = (nn.Linear(*shape, bias=False) for shape in shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.c_attn(self.ln_1(x)).view(*x.shape[:2], 3, 4, -1).transpose(1, 3).unbind(dim=2)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_proj(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp_proj(F.gelu(self.c_fc(self.ln_2(x))))


def baseline(train: str, val: str, device: torch.device) -> tuple[float, float]:
    """The settings of nanoGPT's CPU quick start. Return seconds and bits per byte."""
    torch.manual_seed(0)
    alphabet = {character: i for i, character in enumerate(sorted(set(train + val)))}
    train_ids, val_ids = (torch.tensor([alphabet[c] for c in text], device=device) for text in (train, val))
    stack = nn.Sequential(*(BaselineBlock(128) for _ in range(4)), nn.LayerNorm(128, bias=False))
    wte, wpe = nn.Embedding(len(alphabet), 128), nn.Embedding(64, 128)
    model = nn.ModuleList([wte, wpe, stack]).to(device)
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    for name, weight in matrices.items():
        nn.init.normal_(weight, std=0.02 / 8**0.5 if "proj" in name else 0.02)

    def loss(windows: torch.Tensor) -> torch.Tensor:
        logits = stack(wte(windows[:, :-1]) + wpe.weight) @ wte.weight.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    gains = [weight for weight in model.parameters() if weight.ndim == 1]
    adamw = torch.optim.AdamW(matrices.values(), betas=(0.9, 0.99), weight_decay=0.1)
    adamw.add_param_group({"params": gains, "weight_decay": 0.0})
    windows, started = train_ids.unfold(0, 65, 1), time.perf_counter()
    for step in range(2000):
        cosine = (1 + math.cos(math.pi * max(0, step - 100) / 1900)) / 2
        for group in adamw.param_groups:
            group["lr"] = min(1, (step + 1) / 101) * (1e-4 + 9e-4 * cosine)
        loss(windows[torch.randint(len(windows), (12,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
    seconds, held_out = time.perf_counter() - started, val_ids.unfold(0, 65, 64)
    with torch.no_grad():
        nats = sum(loss(part).item() * len(part) for part in held_out.split(64)) / len(held_out)
    return seconds, nats * len(val) / len(val.encode()) / math.log(2)


def ppmd(train: str, val: str) -> tuple[float, float]:
    """What a text compressor spends on `val` after `train`. Unlike a trained model, it goes on learning from `val`."""
    import pyppmd

    before = len(pyppmd.compress(train.encode(), max_order=6, mem_size=2**28))
    started = time.perf_counter()
    after = len(pyppmd.compress((train + val).encode(), max_order=6, mem_size=2**28))
    return time.perf_counter() - started, 8 * (after - before) / len(val.encode())


def report(
    device: torch.device,
    rounds: int,
    scratch: Path,
    source: Path,
    budgets: list[float],
    with_baseline: bool,
    plot: Path | None,
) -> None:
    text = text_of(source)
    train, val = text[: int(0.9 * len(text))], text[int(0.9 * len(text)) :]
    (scratch / "train.txt").write_bytes(train.encode())
    (scratch / "val.txt").write_bytes(val.encode())
    rows, points, mark = [], [], None
    if with_baseline:
        mark = baseline(train, val, device)
        rows.append(["baseline", "", f"{mark[0]:.1f}", f"{mark[1]:.3f}"])
    if compressor := find_spec("pyppmd") and ppmd(train, val):
        rows.append(["PPMd", "", f"{compressor[0]:.1f}", f"{compressor[1]:.3f}"])
    for budget in budgets:
        results = []
        for seed in range(rounds if budget < 10 else 1):  # short runs are the noisy ones
            run = scratch / f"run-{budget}-{seed}"
            flags = [f"--minutes={budget / 60}", f"--seed={seed}", f"--device={device}", f"--out={run}"]
            command = [sys.executable, "-m", "gptlet", "train", "train.txt", "--val=val.txt", *flags]
            subprocess.run(command, cwd=scratch, check=True)
            log = list(read_rows(run))
            results.append((log[-1]["seconds"], min(row.get("val_bits_per_byte", math.inf) for row in log)))
        seconds, bits = map(statistics.median, zip(*results, strict=True))
        points.append((seconds, bits))
        rows.append(["gptlet", f"{budget:.1f}", f"{seconds:.1f}", f"{bits:.3f}"])
    print_table(f"Time to quality on {source.name}", ["", "Budget (s)", "Taken (s)", "Bits per byte"], rows)

    if plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.4), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.semilogx(*zip(*points, strict=True), "o-", label="gptlet, with only --minutes set")
        if mark:
            axes.plot(*mark, "s", label="nanoGPT's CPU quick-start recipe")
        if compressor:
            axes.axhline(compressor[1], color="gray", linestyle="--", label=f"PPMd, in {compressor[0]:.1f} s")
        axes.set(xlabel="seconds of training", ylabel="validation bits per byte")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25, which="both")
        axes.legend(frameon=False, loc="center right")
        figure.savefig(plot)
