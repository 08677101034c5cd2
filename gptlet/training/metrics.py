"""A row of metrics for every step, sent to metrics.jsonl, the terminal and wandb."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.files import write_text
from gptlet.runtime import Runtime
from gptlet.terminal import count, note, progress_bar
from gptlet.training.plot import plot_losses
from gptlet.training.settings import Settings
from gptlet.training.state import State
from gptlet.training.wandb_log import WandbLog

METRICS = "metrics.jsonl"
Row = dict[str, Any]


def read_rows(folder: Path) -> list[Row]:
    rows = []
    if (folder / METRICS).exists():
        for line in (folder / METRICS).read_bytes().splitlines():
            with suppress(ValueError):  # a kill can leave half a line
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


def cut_back(folder: Path, state: State) -> None:
    """Drop the rows of steps that a resumed run will take again."""
    last = state.step if state.owed_row is None else state.step - 1
    write_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in read_rows(folder) if row["step"] <= last))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class Log:
    """Losses stay on the device until `read_steps`, so that a GPU is rarely waited for."""

    def __init__(self, settings: Settings, runtime: Runtime, state: State, folder: Path) -> None:
        self.settings, self.runtime, self.state, self.folder = settings, runtime, state, folder
        self.steps: list[tuple[Row, Tensor, Tensor]] = []
        self.unwritten = b""
        self.read_at = self.told_at = self.plotted_at = state.seconds
        self.recent_losses: list[float] = []
        self.wandb: WandbLog | None = None
        self.bar = progress_bar()
        self.task = self.bar.add_task("starting", total=1)

    @contextmanager
    def showing(self) -> Iterator[None]:
        try:
            with self.bar:
                yield
        finally:
            with suppress(OSError):
                self.flush()

    def add_step(self, loss: Tensor, norm: Tensor, lr_scale: float) -> None:
        step, settings = self.state.step, self.settings
        row = {"step": step, "seconds": self.state.seconds, "token_count": step * settings.step_tokens}
        row["lr"] = settings.lr * lr_scale
        if settings.optimizer == "muon":
            row["muon_lr"] = settings.muon_lr * lr_scale
        self.steps.append((row, loss, norm))

    def is_due(self) -> bool:
        return self.state.seconds - self.read_at >= 0.5

    def read_steps(self) -> list[Row]:
        if not self.steps:
            return []
        rows, losses, norms = zip(*self.steps, strict=True)
        speed = len(rows) * self.settings.step_tokens / max(1e-9, self.state.seconds - self.read_at)
        self.steps, self.read_at = [], self.state.seconds
        summed = self.runtime.combine(torch.stack(losses).tolist())
        return [
            row | {"train_loss": loss, "grad_norm": norm, "tokens_per_second": round(speed, 1)}
            for row, loss, norm in zip(rows, summed, torch.stack(norms).tolist(), strict=True)
        ]

    def write(self, rows: list[Row], progress: float) -> None:
        self.read_at = self.state.seconds
        if self.runtime.rank or not rows:
            return
        # JSON has no infinity, which is the norm of a step that float16 skipped.
        finite = [{key: value if math.isfinite(value) else None for key, value in row.items()} for row in rows]
        self.unwritten += "".join(json.dumps(row) + "\n" for row in finite).encode()
        with suppress(OSError):  # the next save tries again, and says so if it cannot
            self.flush(sync=False)
        if self.wandb:
            self.wandb.log(finite)
        self._tell(rows, progress)

    def flush(self, sync: bool = True) -> None:
        if self.runtime.rank == 0:
            with open(self.folder / METRICS, "ab", buffering=0) as file:
                while self.unwritten:
                    self.unwritten = self.unwritten[file.write(self.unwritten) :]
                if sync:
                    os.fsync(file.fileno())

    def _tell(self, rows: list[Row], progress: float) -> None:
        row, line = rows[-1], f"step {rows[-1]['step']:,}"
        self.recent_losses = [*self.recent_losses, *(r["train_loss"] for r in rows if "train_loss" in r)][-20:]
        if "train_loss" in row:
            line += f"  train loss {sum(self.recent_losses) / len(self.recent_losses):.3f}"
            left = (self.state.seconds - self.state.stretch_seconds) * max(0, 1 / max(progress, 1e-9) - 1)
            pace = f"  {count(row['tokens_per_second'])} tokens/s  {duration(left)} left"
            self.bar.update(self.task, completed=progress, description=line + pace)
        else:
            pace = ""
        if "val_loss" in row:
            held_out = f"  held-out loss {row['val_loss']:.3f} ({row['val_bits_per_byte']:.3f} bits/byte)"
            note(line + held_out + (pace if self.bar.disable else ""))
            self.told_at = self.state.seconds
        elif self.bar.disable and self.state.seconds - self.told_at >= 30:
            note(line + pace)
            self.told_at = self.state.seconds

    def plot(self) -> None:
        if self.runtime.rank == 0:
            with suppress(OSError):
                plot_losses(read_rows(self.folder), self.folder / "loss.png")

    def plot_now_and_then(self) -> None:
        if self.state.seconds - self.plotted_at >= 300:
            self.plotted_at = self.state.seconds
            self.plot()
