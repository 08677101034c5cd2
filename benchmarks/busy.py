"""Training tokens a second of the default model, on a quiet CPU and on a busy one."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import print_table
from gptlet.files import shipped
from gptlet.run.folder import read_rows

# What two minutes get on two cores and a megabyte of text. It is fixed, so that the load does not change it.
MODEL = ["--n-layer=1", "--n-embd=160", "--context=64", "--batch-size=32", "--vocab-size=1536", "--val-fraction=0"]
MINUTES, STEPS = "--minutes=0.08", "--steps=50"
LOADS = {"Quiet": (1, 0), "One busy process": (1, 1), "Two runs at once, each": (2, 0)}  # runs, and busy processes


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def tokens_per_second(run_count: int, budget: str, environment: dict[str, str], scratch: Path) -> float:
    """The mean of some runs that start together. The first tenth of their steps is not timed."""
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(run_count)]
    command = [sys.executable, str(shipped("train.py")), *MODEL, budget, "--device=cpu", "--sample-every=1000000"]
    start = partial(subprocess.Popen, env=os.environ | environment, cwd=scratch, stderr=subprocess.PIPE, text=True)
    runs = [start([*command, f"--out={folder}"]) for folder in folders]
    speeds = []
    for run, folder in zip(runs, folders, strict=True):
        _, said = run.communicate()
        if run.returncode:
            raise RuntimeError(said)
        rows = [{"token_count": 0, "seconds": 0.0}, *read_rows(folder)]
        first, last = rows[len(rows) // 10], rows[-1]
        speeds.append((last["token_count"] - first["token_count"]) / (last["seconds"] - first["seconds"]))
    return statistics.mean(speeds)


def report(rounds: int, scratch: Path) -> None:
    rivals: dict[str, tuple[str, dict[str, str]]] = {"--minutes": (MINUTES, {}), "--steps": (STEPS, {})}
    most = torch.get_num_threads()
    for threads in sorted({max(1, most // 2), max(1, most - 1), most}):
        fixed = {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "300000"}  # OpenMP's default, but now the user's
        rivals[f"Always {threads} spinning"] = (MINUTES, fixed)

    columns = []
    for load, (run_count, busy_count) in LOADS.items():
        speeds = defaultdict(list)
        with busy_processes(busy_count):
            for _ in range(rounds):
                for name, (budget, environment) in rivals.items():
                    speeds[name].append(tokens_per_second(run_count, budget, environment, scratch))
                    print(f"{load}, {name}: {speeds[name][-1]:,.0f}", file=sys.stderr)
        medians = [statistics.median(each) for each in speeds.values()]
        columns.append([f"{speed:,.0f} ({speed / max(medians[2:]):.2f})" for speed in medians])
    title = "Training, in tokens/s (and as a share of the best fixed number of threads)"
    print_table(title, ["", *LOADS], list(zip(rivals, *columns, strict=True)))
