"""The data loader. A training batch depends only on the seed and the step number, so resuming needs no loader state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gptlet.hashing import hashed
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.tokens.corpus import IGNORE, Batch, Tokens


@dataclass
class MicroBatch:
    """The part of a batch that goes through the model in one forward and backward pass.

    In a plain text every target is scored. A subclass of Tokens may mark some as IGNORE, such as padding.
    """

    inputs: Tensor  # (sequences, time)
    targets: Tensor  # the same tokens shifted by one, less any that are not scored
    scored: tuple[Tensor, Tensor] | None  # the rows and columns of the scored targets, or None if all are
    fraction: float  # the weight of this micro-batch's loss: 1/4 for each of 4 equal micro-batches
    seed: int  # for dropout


def get_batch(tokens: Tokens, settings: Settings, step: int, runtime: Runtime) -> list[MicroBatch]:
    """Read this process's share of a step's batch, cut into micro-batches."""
    rows = tokens.training_rows(settings, step)  # (batch,): where each window starts
    counts = tokens.target_counts(rows, settings.context)
    fractions = runtime.world_size * counts / counts.sum()  # times world_size, because DDP divides by it
    mine = np.arange(runtime.rank, len(rows), runtime.world_size)
    if not len(mine):  # This rank has no data. Run a zero-weight batch so that DDP's all-reduce does not hang.
        mine, fractions = np.arange(1), 0 * fractions

    batch = []
    parts = np.array_split(mine, math.ceil(len(mine) / settings.micro_batch_size))  # they differ by a row at most
    for index, part in enumerate(parts):
        inputs, targets = tokens.read(rows[part], settings.context)
        scored = None
        if (targets == IGNORE).any():  # The head will skip these. They are found on the CPU, to avoid a GPU sync.
            in_rows, in_columns = np.nonzero(targets != IGNORE)
            targets = targets[in_rows, in_columns]
            scored = runtime.to_device(in_rows), runtime.to_device(in_columns)
        elif settings.compile and len(part) < len(parts[0]):  # pad, or torch would compile a second shape
            inputs = np.concatenate([inputs, inputs[:1]])
            targets = np.concatenate([targets, np.full_like(targets[:1], IGNORE)])
        fraction = float(fractions[part].sum())
        seed = hashed("dropout", settings.seed, step, runtime.rank, index)
        batch.append(MicroBatch(runtime.to_device(inputs), runtime.to_device(targets), scored, fraction, seed))
    return batch


def eval_batches(tokens: Tokens, context: int, batch_size: int, max_tokens: int, runtime: Runtime) -> Iterator[Batch]:
    """Yield this process's share of the batches to score. Past `max_tokens`, evenly spaced windows are taken."""
    mine = tokens.scoring_rows(context, max_tokens)[runtime.rank :: runtime.world_size]
    for at in range(0, len(mine), batch_size):
        yield tokens.read_to_score(mine[at : at + batch_size], context)
