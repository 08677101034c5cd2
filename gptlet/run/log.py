"""A row of metrics for every step, sent to metrics.jsonl, the terminal and wandb."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from gptlet.errors import require
from gptlet.run.folder import METRICS, Row, State
from gptlet.run.plot import plot_losses
from gptlet.run.wandb_log import WandbLog
from gptlet.runtime import Runtime
from gptlet.terminal import count, duration, note, notebook_line, printable, progress_bar

Figures = Mapping[str, Tensor | float]
# Any other figure is one that the user has added, and is shown by its name.
USUAL = {"step", "seconds", "token_count", "tokens_per_second", "lr", "muon_lr", "grad_norm"}
USUAL |= {"train_loss", "val_loss", "val_bits_per_byte"}


def scalars(figures: Figures) -> dict[str, Tensor | float]:
    """Copies that stay as they are now. Tensors stay on their device."""
    for key, value in figures.items():
        is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
        require(is_scalar, f"the figure {key!r} is not a single number, so it cannot be logged. Take its mean, say.")
    return {key: v.detach().clone() if isinstance(v, Tensor) else float(v) for key, v in figures.items()}


class Log:
    """A step's figures stay on the device until `read_steps`, to avoid a GPU sync in every step."""

    def __init__(self, step_tokens: int, runtime: Runtime, state: State, folder: Path) -> None:
        self.step_tokens, self.runtime, self.state, self.folder = step_tokens, runtime, state, folder
        self.steps: list[tuple[Row, Figures]] = []
        self.unwritten = b""
        self.read_at = self.told_at = self.plotted_at = state.seconds
        self.recent_losses: list[float] = []
        self.wandb: WandbLog | None = None
        self.bar = progress_bar()
        self.in_notebook = notebook_line()
        self.validation = ""  # the latest validation figures, as they are shown
        self.task = self.bar.add_task("starting", total=1)

    def start(self) -> None:
        self.read_at = self.state.seconds
        self.bar.start()

    def close(self, error: BaseException | None) -> None:
        self.bar.stop()
        with suppress(OSError):
            self.flush()
        if not isinstance(error, KeyboardInterrupt):
            self.plot()
            if self.wandb:
                self.wandb.finish(self.state.finished, exit_code=int(error is not None))

    def new_row(self) -> Row:
        step = self.state.step
        return {"step": step, "seconds": self.state.seconds, "token_count": step * self.step_tokens}

    def add_step(self, rates: dict[str, float], figures: Figures) -> None:
        self.steps.append((self.new_row() | rates, scalars(figures)))

    def is_due(self) -> bool:
        return self.state.seconds - self.read_at >= 0.5

    def read_steps(self) -> list[Row]:
        """The rows since the last call, with each figure averaged over the processes."""
        steps, self.steps = self.steps, []
        if not steps:
            return []
        speed = len(steps) * self.step_tokens / max(1e-9, self.state.seconds - self.read_at)
        self.read_at = self.state.seconds
        sums = iter(self.runtime.all_reduce([float(value) for _, figures in steps for value in figures.values()]))
        rows = []
        for row, figures in steps:
            means = {key: next(sums) / self.runtime.world_size for key in figures}
            rows.append(row | means | {"step": row["step"], "tokens_per_second": round(speed, 1)})
        return rows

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
        row = rows[-1]
        line, pace = f"step {row['step']:,}", ""
        self.recent_losses += [each["train_loss"] for each in rows if "train_loss" in each]
        del self.recent_losses[: -min(20, 1 + row["step"] // 20)]  # early on, a longer mean would lag far behind
        if "train_loss" in row:
            line += f"  training loss {sum(self.recent_losses) / len(self.recent_losses):.3f}"
        line += "".join(f"  {key} {value:.4g}" for key, value in row.items() if key not in USUAL)
        if "train_loss" in row:
            left = (self.state.seconds - self.state.start_seconds) * max(0, 1 / max(progress, 1e-9) - 1)
            pace = f"  {count(row['tokens_per_second'])} tokens/s  {duration(left)} left"
            self.bar.update(self.task, completed=progress, description=printable(line + pace))
        if "val_loss" in row:
            self.validation = f"  validation loss {row['val_loss']:.3f}"
            if "val_bits_per_byte" in row:
                self.validation += f" ({row['val_bits_per_byte']:.3f} bits/byte)"

        if self.in_notebook:
            self.in_notebook(f"{min(1, progress):4.0%}  {line}{self.validation}{pace}")
        elif "val_loss" in row:
            note(line + self.validation + (pace if self.bar.disable else ""))
            self.told_at = self.state.seconds
        elif self.bar.disable and self.state.seconds - self.told_at >= 30:
            note(line + pace)
            self.told_at = self.state.seconds

    def plot(self) -> None:
        if self.runtime.rank == 0:
            with suppress(OSError):
                plot_losses(self.folder)

    def plot_now_and_then(self) -> None:
        if self.state.seconds - self.plotted_at >= 300:
            self.plotted_at = self.state.seconds
            self.plot()
