"""Does mixed precision learn as float32 does? The same steps and seeds in each, from scratch and in a fine-tune."""

import statistics
from pathlib import Path
from typing import Any

import torch

import gptlet
from benchmarks.common import print_table
from gptlet.run.folder import read_rows

PRECISIONS = ("float32", "bfloat16", "float16")
RUNS: dict[str, dict[str, Any]] = {
    "From scratch, 600 steps": {"steps": 600, "n_layer": 2, "n_embd": 64, "context": 32, "batch_size": 16},
    "distilgpt2, 30 steps": {"steps": 30, "init": "distilgpt2", "context": 64, "batch_size": 2, "eval_tokens": 2048},
}


def report(device: torch.device, rounds: int, scratch: Path, text: Path | None) -> None:
    rows = []
    for number, (name, settings) in enumerate(RUNS.items()):
        means = []
        for precision in PRECISIONS:
            bits = []
            for seed in range(1 if "init" in settings else rounds):
                options: dict[str, Any] = {
                    "out": scratch / f"{number}-{precision}-{seed}",
                    "seed": seed,
                    "eval_every": 10**6,
                }
                run = gptlet.train(text or (), precision=precision, device=str(device), **options, **settings)
                bits.append(list(read_rows(run))[-1]["val_bits_per_byte"])
            means.append(statistics.mean(bits))
        rows.append([name, f"{means[0]:.4f}", *(f"{mean:.4f} ({mean - means[0]:+.4f})" for mean in means[1:])])
    print_table("Validation bits per byte at the last step (and the difference from float32)", ["", *PRECISIONS], rows)
