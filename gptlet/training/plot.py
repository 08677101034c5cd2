"""loss.png"""

from pathlib import Path
from typing import Any

import numpy as np

from gptlet.files import replacing


def plot_losses(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # with no pyplot, it needs no screen

    train, val = (
        np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2)
        for key in ("train_loss", "val_loss")
    )
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if len(train):
        means = np.array([part.mean(axis=0) for part in np.array_split(train, min(200, len(train)))])
        axes.plot(*means.T, linewidth=1.2, marker="." if len(means) < 20 else "", label="training")
    if len(val):
        axes.plot(*val.T, marker="o", markersize=4, label="held-out")
        step, loss = val[val[:, 1].argmin()]
        axes.plot(step, loss, "ko", markersize=11, fillstyle="none", label=f"kept: {loss:.3f} at step {step:,.0f}")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.25)
    if len(train) or len(val):
        axes.legend(frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, format="png")
