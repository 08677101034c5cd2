"""A row of metrics for every step, sent to metrics.jsonl, the terminal, loss.png and wandb."""

import json
import math
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

from torch import Tensor

from gptlet.errors import require
from gptlet.run.budget import Budget
from gptlet.run.folder import METRICS, Row, RunFolder
from gptlet.run.wandb_log import WandbLog
from gptlet.terminal import count, duration, note, printable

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

    def __init__(self, folder: RunFolder, budget: Budget, bar: Callable[..., None]) -> None:
        self.folder, self.budget, self.bar, self.state, self.runtime = folder, budget, bar, budget.state, budget.runtime
        self.steps: list[tuple[Row, Figures]] = []
        self.unwritten = b""
        self.read_at = self.told_at = self.state.seconds
        self.recent_losses: list[float] = []
        self.validation = ""  # the latest validation figures, as they are shown
        self.wandb: WandbLog | None = None
        ipython = sys.modules.get("IPython")  # In a Jupyter kernel, progress is one line that is written over.
        is_notebook = ipython and hasattr(ipython.get_ipython(), "kernel")
        self.cell = (
            ipython.display.display({"text/plain": ""}, raw=True, display_id=True) if ipython and is_notebook else None
        )

    def new_row(self) -> Row:
        step = self.state.step
        return {"step": step, "seconds": self.state.seconds, "token_count": step * self.budget.step_tokens}

    def is_due(self) -> bool:
        return self.state.seconds - self.read_at >= 0.5

    def read_steps(self) -> list[Row]:
        """The rows since the last call, with each figure averaged over the processes."""
        steps, self.steps = self.steps, []
        if not steps:
            return []
        speed = len(steps) * self.budget.step_tokens / max(1e-9, self.state.seconds - self.read_at)
        self.read_at = self.state.seconds
        sums = iter(self.runtime.all_reduce([float(value) for _, figures in steps for value in figures.values()]))
        rows = []
        for row, figures in steps:
            means = {key: next(sums) / self.runtime.world_size for key in figures}
            rows.append(row | means | {"step": row["step"], "tokens_per_second": round(speed, 1)})
        return rows

    def write(self, rows: list[Row]) -> None:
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
        self._tell(rows)

    def flush(self, sync: bool = True) -> None:
        if self.runtime.rank == 0:
            with open(self.folder.path / METRICS, "ab", buffering=0) as file:
                while self.unwritten:
                    self.unwritten = self.unwritten[file.write(self.unwritten) :]
                if sync:
                    os.fsync(file.fileno())

    def _tell(self, rows: list[Row]) -> None:
        row, progress = rows[-1], self.budget.progress() if self.state.step else 0
        line, pace = f"step {row['step']:,}", ""
        self.recent_losses += [each["train_loss"] for each in rows if "train_loss" in each]
        del self.recent_losses[: -min(20, 1 + row["step"] // 20)]  # early on, a longer mean would lag far behind
        if "train_loss" in row:
            line += f"  training loss {sum(self.recent_losses) / len(self.recent_losses):.3f}"
            left = (self.state.seconds - self.state.start_seconds) * max(0, 1 / max(progress, 1e-9) - 1)
            pace = f"  {count(row['tokens_per_second'])} tokens/s  {duration(left)} left"
        line += "".join(f"  {key} {value:.4g}" for key, value in row.items() if key not in USUAL)
        if "val_loss" in row:
            bits = row.get("val_bits_per_byte", math.nan)
            self.validation = f"  validation loss {row['val_loss']:.3f} ({bits:.3f} bits/byte)"
        self.bar(completed=progress, description=printable(line + pace))
        has_bar = sys.stderr.isatty()
        if self.cell:
            self.cell.update({"text/plain": f"{min(1, progress):4.0%}  {line}{self.validation}{pace}"}, raw=True)
        elif "val_loss" in row or (not has_bar and self.state.seconds - self.told_at >= 30):
            note(line + (self.validation if "val_loss" in row else "") + ("" if has_bar else pace))
            self.told_at = self.state.seconds
