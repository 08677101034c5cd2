"""Loss curves: a run's loss.png, and several runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gptlet.files import save_figure
from gptlet.run.folder import read_rows
from gptlet.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 300


class Curve:
    """The means of neighbouring points, of which there are never too many to hold or to draw."""

    def __init__(self) -> None:
        self.bins: list[list[float]] = []  # the sum of steps, the sum of values, and their count
        self.width = 1
        self.lowest: tuple[float, int] | None = None

    def add(self, step: int, value: float) -> None:
        self.lowest = min(self.lowest or (value, step), (value, step))
        if not self.bins or self.bins[-1][2] == self.width:
            if len(self.bins) == MAX_POINTS:
                self.bins = np.reshape(self.bins, (-1, 2, 3)).sum(axis=1).tolist()  # neighbours are merged
                self.width *= 2
            self.bins.append([0, 0, 0])
        self.bins[-1] = [total + new for total, new in zip(self.bins[-1], (step, value, 1), strict=True)]

    def points(self) -> np.ndarray:
        """(2, points): steps and values."""
        sums = np.reshape(self.bins, (-1, 3)).T
        return sums[:2] / sums[2]


def read_curves(folder: Path, *keys: str) -> list[Curve]:
    curves = {key: Curve() for key in keys}
    for row in read_rows(folder):
        for key, curve in curves.items():
            if isinstance(row.get(key), int | float):
                curve.add(row["step"], row[key])
    return list(curves.values())


def _figure(width: float) -> "Figure":
    from matplotlib.figure import Figure  # with no pyplot, it needs no screen

    return Figure(figsize=(width, 4), dpi=120, layout="constrained")


def plot_losses(folder: Path) -> None:
    train, val = read_curves(folder, "train_loss", "val_loss")
    figure = _figure(7)
    axes = figure.subplots()
    if train.bins:
        axes.plot(*train.points(), linewidth=1.2, marker="." if len(train.bins) < 20 else "", label="training")
    if val.lowest:
        axes.plot(*val.points(), marker="o", markersize=4, label="validation")
        loss, step = val.lowest
        axes.plot(step, loss, "ko", markersize=11, fillstyle="none", label=f"lowest: {loss:.3f} at step {step:,}")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.25)
    if train.bins or val.bins:
        axes.legend(frameon=False)
    save_figure(figure, folder / "loss.png")


def plot_runs(folders: Sequence[Path], path: Path) -> None:
    """Validation figures are in bits per byte, which compares across tokenizers and losses."""
    figure, lines = _figure(11), []
    left, right = figure.subplots(1, 2)
    for index, folder in enumerate(folders):
        train, val = read_curves(folder, "train_loss", "val_bits_per_byte")
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
        left.plot(*train.points(), linewidth=1, **style)
        lines += right.plot(*val.points(), marker="o", markersize=4, **style)
    for axes, label in ((left, "training loss"), (right, "validation bits per byte")):
        axes.set(xlabel="step", ylabel=label)
        axes.grid(alpha=0.25)
    legend = right.legend(lines, [f" {printable(str(folder))}" for folder in folders], frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)
