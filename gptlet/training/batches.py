"""What a step trains on, which is a pure function of the seed and the step number, and what evaluation scores."""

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
    inputs: Tensor  # (sequences, time)
    targets: Tensor  # the same tokens shifted by one, or only those at `scored`
    scored: tuple[Tensor, Tensor] | None  # None if every target counts, as in a text. Else their rows and columns
    fraction: float  # of the targets that a process has in this step: 1/4 for each of 4 equal micro-batches
    seed: int  # for dropout


def get_batch(tokens: Tokens, settings: Settings, step: int, runtime: Runtime) -> list[MicroBatch]:
    """This process's part of a step's batch."""
    rows = tokens.training_rows(settings, step)  # (batch,)
    counts = tokens.target_counts(rows, settings.context)
    fractions = runtime.world_size * counts / counts.sum()  # DDP then takes the mean over processes
    mine = np.arange(runtime.rank, len(rows), runtime.world_size)
    if not len(mine):  # This rank has no data. Run a zero-weight batch so that DDP's all-reduce does not hang.
        mine, fractions = np.arange(1), 0 * fractions

    batch = []
    parts = np.array_split(mine, math.ceil(len(mine) / settings.micro_batch_size))  # they differ by a row at most
    for index, part in enumerate(parts):
        inputs, targets = tokens.read(rows[part], settings.context)
        scored = None
        if (targets == IGNORE).any():  # The costly head skips those. They are found here, to avoid a GPU sync.
            in_rows, in_columns = np.nonzero(targets != IGNORE)
            targets = targets[in_rows, in_columns]
            scored = runtime.to_device(in_rows), runtime.to_device(in_columns)
        elif settings.compile and len(part) < len(parts[0]):  # a second shape would be compiled anew
            inputs = np.concatenate([inputs, inputs[:1]])
            targets = np.concatenate([targets, np.full_like(targets[:1], IGNORE)])
        fraction = float(fractions[part].sum())
        seed = hashed("dropout", settings.seed, step, runtime.rank, index)
        batch.append(MicroBatch(runtime.to_device(inputs), runtime.to_device(targets), scored, fraction, seed))
    return batch


def eval_batches(tokens: Tokens, context: int, batch_size: int, max_tokens: int, runtime: Runtime) -> Iterator[Batch]:
    """This process's part of the tokens to score. Past `max_tokens`, evenly spaced rows stand for the whole."""
    mine = tokens.scoring_rows(context, max_tokens)[runtime.rank :: runtime.world_size]
    for at in range(0, len(mine), batch_size):
        yield tokens.read_to_score(mine[at : at + batch_size], context)
