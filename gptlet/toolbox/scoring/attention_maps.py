"""A prompt's attention weights, as a table for the terminal and as a picture."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gptlet.errors import require
from gptlet.run.plot import drawing
from gptlet.terminal import printable
from gptlet.toolbox.compare.table import table
from gptlet.toolbox.sampling.language_model import LanguageModel
from gptlet.toolbox.scoring.sentences import token_strings

MAX_WEIGHTS = 40_000_000  # GPT-2 124M reaches this at 527 tokens
MAX_LABELS = 24


@dataclass
class Maps:
    tokens: list[str]
    layers: list[int]
    heads: list[int]
    weights: Tensor  # (layer, head, query, key)


def look(lm: LanguageModel, prompt: str, layer: int | None, head: int | None) -> Maps:
    config, ids = lm.model.config, lm.tokenizer.encode(prompt)
    for name, index, count in (("layer", layer, config.n_layer), ("head", head, config.n_head)):
        require((index or 0) < count, f"--{name} runs from 0 to {count - 1} in this model, not {index}.")
    max_length = min(config.context, int((MAX_WEIGHTS / config.n_layer / config.n_head) ** 0.5))
    require(0 < len(ids) <= max_length, f"the prompt has {len(ids):,} tokens. For this model give 1 to {max_length:,}.")

    layers = list(range(config.n_layer)) if layer is None else [layer]
    heads = list(range(config.n_head)) if head is None else [head]
    return Maps(token_strings(lm.tokenizer, ids), layers, heads, lm.attention(prompt)[layers][:, heads])


def _label(token: str) -> str:
    """Short, on one line, and never blank."""
    if not token:
        return "..."  # the first bytes of a character
    label = printable(token.strip(" ")).replace("\n", "\\n").replace("\t", "\\t")
    return label[:14] or "_"


def as_table(maps: Maps) -> str:
    """A row for each query. Where the keys do not fit side by side, each row's strongest are listed."""
    layers = f"layer {maps.layers[0]}" if len(maps.layers) == 1 else f"the mean of {len(maps.layers)} layers"
    heads = f"head {maps.heads[0]}" if len(maps.heads) == 1 else f"the mean of {len(maps.heads)} heads"
    title = f"How much each row's token attends to each earlier one ({layers}, {heads}):\n\n"
    labels = [_label(token) for token in maps.tokens]
    mean = maps.weights.mean(dim=(0, 1)).tolist()  # (query, key)

    width = max(map(len, labels)) + sum(max(4, len(label)) + 2 for label in labels)
    if width <= shutil.get_terminal_size((120, 0)).columns:
        rows = [[labels[i], *(f"{weight:.2f}" for weight in row[: i + 1])] for i, row in enumerate(mean)]
        return title + table(["", *labels], rows, justify="right")
    rows = []
    for i, row in enumerate(mean):
        strongest = sorted(range(i + 1), key=lambda j: -row[j])[:4]
        rows.append([f"{i} {labels[i]}", *(f"{row[j]:.2f} {labels[j]} ({j})" for j in strongest)])
    return title + table(["Query", "Strongest keys", "", "", ""], rows)


def draw(maps: Maps, path: Path) -> None:
    """One mosaic, a row of maps for each layer: hundreds of separate axes would take a minute."""
    rows, columns, time, _ = maps.weights.shape
    gap = max(1, time // 12)
    pitch = time + gap
    future = torch.ones(time, time, dtype=torch.bool).triu(1)
    tiles = torch.nn.functional.pad(maps.weights.masked_fill(future, torch.nan), (0, gap, 0, gap), value=torch.nan)
    mosaic = tiles.transpose(1, 2).reshape(rows * pitch, columns * pitch)[:-gap, :-gap]

    labelled = time <= MAX_LABELS * (3 if rows * columns == 1 else 1)
    inches = min(max(0.125 * pitch if labelled else 1.5, 4.5 / max(rows, columns), 0.8), 40 / max(rows, columns))
    with drawing(path, columns * inches + 2.4, rows * inches + 1.6) as figure:
        axes = figure.subplots()
        image = axes.imshow(mosaic.numpy(), cmap="viridis", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, shrink=min(1, 4 / (rows * inches)), label="attention weight")
        axes.spines[:].set_visible(False)
        axes.set(xlabel="key (attended to)", ylabel="query")
        shown = range(time) if labelled else range(0, time, time // 4)
        labels = [_label(maps.tokens[i]) if labelled else str(i) for i in shown]
        for axis, titles, name, numbers, turn in (
            (axes.xaxis, axes.secondary_xaxis("top").xaxis, "head", maps.heads, 90),
            (axes.yaxis, axes.secondary_yaxis("right").yaxis, "layer", maps.layers, 0),
        ):
            corners = [tile * pitch for tile in range(len(numbers))]
            places = [corner + i for corner in corners for i in shown]
            axis.set_ticks(places, labels * len(numbers), rotation=turn, fontsize=8, parse_math=False)
            titles.set_ticks([corner + (time - 1) / 2 for corner in corners], [f"{name} {n}" for n in numbers])
            titles.axes.spines[:].set_visible(False)
            for each in (axis, titles):
                each.set_tick_params(length=0)
