"""Plot a run's loss curves, in loss.png."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.files import replacing
from gptlet.run.folder import read_rows


def read_curve(folder: Path, key: str) -> np.ndarray:
    """Read a metric as (2, points) steps and values. Each of at most 300 points is a mean over nearby steps."""
    width = 1 + max((row["step"] for row in read_rows(folder)), default=0) // 300
    points = ((row["step"], row[key]) for row in read_rows(folder) if isinstance(row.get(key), int | float))
    means = [np.mean(list(near), axis=0) for _, near in groupby(points, key=lambda point: point[0] // width)]
    return np.reshape(means, (-1, 2)).T


def plot_losses(folder: Path) -> None:
    with drawing(folder / "loss.png", 7, 4) as figure:
        axes = figure.subplots()
        axes.plot(*read_curve(folder, "train_loss"), linewidth=1.2, label="training")
        axes.plot(*read_curve(folder, "val_loss"), marker="o", markersize=4, label="validation")
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a figure of this many inches, and then save it."""
    from matplotlib.figure import Figure  # with no pyplot, it needs no screen

    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a character is drawn as a box
        figure.savefig(draft, format=path.suffix[1:].lower())
