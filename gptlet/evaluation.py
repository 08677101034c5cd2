"""How well a model predicts text: its loss, perplexity and bits per byte."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gptlet.data.shards import Tokens
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.loss import IGNORE
from gptlet.runtime import Runtime


@dataclass(frozen=True)
class Score:
    nats: float
    token_count: int
    byte_count: int

    @property
    def loss(self) -> float:
        return self.nats / self.token_count

    @property
    def bits_per_byte(self) -> float:
        """The one figure that compares across tokenizers."""
        return self.nats / math.log(2) / max(1, self.byte_count)


@torch.no_grad()
def score_text(
    model: GPT,
    tokens: Tokens,
    runtime: Runtime,
    context: int,
    batch_size: int,
    most_tokens: int | None = None,
    go_on: Callable[[int], bool] = lambda scored: True,
) -> Score | None:
    """Predict each token once, in windows that do not overlap. End-of-text is never a target.

    Past `most_tokens`, evenly spaced windows stand for the whole. Processes share the windows.
    `go_on` hears of each batch, and if it says no, the result is None.
    """
    count = math.ceil((len(tokens) - 1) / context)
    used = min(count, math.ceil((most_tokens or len(tokens)) / context))
    starts = (np.arange(used) * count // used * context)[runtime.rank :: runtime.world_size]
    width = min(context, len(tokens) - 1)

    sums, token_count, byte_count, stopped = [], 0, 0, False
    for at in range(0, len(starts), batch_size):
        batch = starts[at : at + batch_size]
        windows = tokens.windows(batch, width + 1)  # (batch, width + 1)
        targets = windows[:, 1:]
        scored = (targets != tokens.tokenizer.eot) & (batch[:, None] + 1 + np.arange(width) < len(tokens))
        token_count += int(scored.sum())
        byte_count += int(tokens.tokenizer.byte_counts[targets[scored]].sum())
        ids, wanted = runtime.to_device(windows)[:, :-1], runtime.to_device(np.where(scored, targets, IGNORE))
        with evaluating(model), runtime.autocast():
            sums.append(model(ids, targets=wanted))
        if stopped := not go_on(targets.size):
            break

    nats, *counts, any_stopped = runtime.combine([sum(map(float, sums)), token_count, byte_count, stopped])
    return None if any_stopped else Score(nats, max(1, int(counts[0])), int(counts[1]))
