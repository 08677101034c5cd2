"""What a step trains on, which is a pure function of the seed and the step number, and what evaluation scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gptlet.data.order import window_starts
from gptlet.data.shards import Tokens
from gptlet.hashing import hashed
from gptlet.runtime import Runtime
from gptlet.settings import Settings

IGNORE = -100  # a target that is not scored


@dataclass
class MicroBatch:
    inputs: Tensor  # (sequences, context)
    targets: Tensor  # the same tokens, shifted by one
    share: float  # its weight in the step's loss
    seed: int  # for dropout


def get_batch(tokens: Tokens, settings: Settings, step: int, runtime: Runtime) -> list[MicroBatch]:
    """This process's part of a step's batch."""
    starts = window_starts(len(tokens), settings.context, settings.batch_size, settings.seed, step)
    mine = starts[runtime.rank :: runtime.world_size]
    sequence_share = runtime.world_size / settings.batch_size  # DDP averages over processes, and we want the sum
    if not len(mine):  # This rank has no data. Run a zero-weight batch so that DDP's all-reduce does not hang.
        mine, sequence_share = starts[:1], 0

    windows = runtime.to_device(tokens.windows(mine, settings.context + 1))  # (sequences, context + 1)
    batch = []
    for index, part in enumerate(windows.tensor_split(math.ceil(len(mine) / settings.micro_batch_size))):
        seed = hashed("dropout", settings.seed, step, runtime.rank, index)
        batch.append(MicroBatch(part[:, :-1], part[:, 1:], len(part) * sequence_share, seed))
    return batch


def eval_batches(
    tokens: Tokens, context: int, batch_size: int, most_tokens: int, runtime: Runtime
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inputs and targets that predict each token once, in windows that do not overlap. Processes share them.

    Past `most_tokens`, evenly spaced windows stand for the whole. End-of-text is never a target.
    """
    count = math.ceil((len(tokens) - 1) / context)
    used = min(count, math.ceil(most_tokens / context))
    mine = (np.arange(used) * count // used * context)[runtime.rank :: runtime.world_size]
    width = min(context, len(tokens) - 1)
    for at in range(0, len(mine), batch_size):
        starts = mine[at : at + batch_size]
        windows = tokens.windows(starts, width + 1)  # (batch, width + 1)
        inputs, targets = windows[:, :-1], windows[:, 1:]
        past_the_end = starts[:, None] + 1 + np.arange(width) >= len(tokens)
        yield inputs, np.where(past_the_end | (targets == tokens.tokenizer.eot), IGNORE, targets)
