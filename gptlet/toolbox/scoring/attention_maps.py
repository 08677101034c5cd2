"""A prompt's attention weights, as a table for the terminal and as a picture."""

from pathlib import Path

import torch
from torch import Tensor

from gptlet.errors import require
from gptlet.run.plot import drawing
from gptlet.terminal import printable
from gptlet.toolbox.sampling.language_model import LanguageModel
from gptlet.toolbox.scoring.sentences import token_strings

MAX_WEIGHTS = 40_000_000  # GPT-2 124M reaches this at 527 tokens


def select(lm: LanguageModel, prompt: str, layer: int | None, head: int | None) -> tuple[list[str], Tensor]:
    """The tokens, and their (layer, head, query, key) weights."""
    config, ids = lm.model.config, lm.tokenizer.encode(prompt)
    for name, index, count in (("layer", layer, config.n_layer), ("head", head, config.n_head)):
        require((index or 0) < count, f"--{name} runs from 0 to {count - 1} in this model, not {index}.")
    max_length = min(config.context, int((MAX_WEIGHTS / config.n_layer / config.n_head) ** 0.5))
    require(len(ids) <= max_length, f"the prompt has {len(ids):,} tokens. For this model give 1 to {max_length:,}.")
    layers = slice(None) if layer is None else [layer]
    heads = slice(None) if head is None else [head]
    return token_strings(lm.tokenizer, ids), lm.attention(prompt)[layers][:, heads]


def _label(token: str) -> str:
    """Short, on one line, and never blank."""
    return printable(token.strip(" ")).replace("\n", "\\n").replace("\t", "\\t")[:14] or "_"


def as_table(tokens: list[str], weights: Tensor) -> str:
    """A row for each query and a column for each key, with the mean over the layers and heads."""
    labels = [_label(token).rjust(4) for token in tokens]
    margin = max(map(len, labels))
    lines = ["  ".join([" " * margin, *labels])]
    for query, row in enumerate(weights.mean(dim=(0, 1)).tolist()):
        cells = [f"{row[key]:{len(labels[key])}.2f}" for key in range(query + 1)]
        lines.append("  ".join([labels[query].rjust(margin), *cells]))
    return "\n".join(lines)


def draw(tokens: list[str], weights: Tensor, first_layer: int, first_head: int, path: Path) -> None:
    """One mosaic, a row of maps for each layer: hundreds of separate axes would take a minute."""
    rows, columns, time, _ = weights.shape
    pitch = time + 1  # a map, and the gap after it
    future = torch.ones(time, time, dtype=torch.bool).triu(1)
    tiles = torch.nn.functional.pad(weights.masked_fill(future, torch.nan), (0, 1, 0, 1), value=torch.nan)
    mosaic = tiles.transpose(1, 2).reshape(rows * pitch, columns * pitch)

    inches = min(max(0.125 * pitch, 0.8, 4.5 / max(rows, columns)), 40 / max(rows, columns), 10)  # of one map
    labelled = range(0, time, 1 + int(0.1 * pitch / inches))  # as many tokens as have room
    with drawing(path, columns * inches + 2.4, rows * inches + 1.6) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(mosaic.numpy(), vmin=0, vmax=1, interpolation="nearest"), shrink=0.5)
        axes.set(xlabel="key (attended to)", ylabel="query")
        for axis, titles, name, first, count, turn in (
            (axes.xaxis, axes.secondary_xaxis("top"), "head", first_head, columns, 90),
            (axes.yaxis, axes.secondary_yaxis("right"), "layer", first_layer, rows, 0),
        ):
            places = [tile * pitch + i for tile in range(count) for i in labelled]
            labels = [_label(tokens[i]) for i in labelled] * count
            axis.set_ticks(places, labels, rotation=turn, fontsize=8, parse_math=False)
            middles = [tile * pitch + (time - 1) / 2 for tile in range(count)]
            titles.set_ticks(middles, [f"{name} {first + tile}" for tile in range(count)])
