"""What a step trains on, which is a pure function of the seed and the step number, and what evaluation scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gptlet.hashing import hashed
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.tokens.examples import IGNORE, Examples
from gptlet.tokens.order import window_starts
from gptlet.tokens.shards import Tokens

Data = Tokens | Examples  # one long text, or separate examples: pairs or lines


@dataclass
class MicroBatch:
    inputs: Tensor  # (sequences, time)
    targets: Tensor  # the same tokens shifted by one or, of examples, only those at `scored`
    scored: tuple[Tensor, Tensor] | None  # of examples: the rows and columns at which an answer's tokens are predicted
    fraction: float  # of the targets that a process has in this step: 1/4 for each of 4 equal micro-batches
    seed: int  # for dropout


def read(data: Data, rows: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. `rows` says where each window of a text starts, or which examples to take."""
    if isinstance(data, Examples):
        return data.padded(rows)
    windows = data.windows(rows, context + 1)  # (rows, context + 1)
    return windows[:, :-1], windows[:, 1:]


def widened(inputs: np.ndarray, targets: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Pad to one of four widths in each doubling. cuDNN and MPS build a plan for every shape that they meet."""
    width = inputs.shape[1]
    multiple = max(8, 2 ** (width - 1).bit_length() // 8)
    padding = [(0, 0), (0, max(0, min(context, multiple * math.ceil(width / multiple)) - width))]
    return np.pad(inputs, padding), np.pad(targets, padding, constant_values=IGNORE)


def get_batch(data: Data, settings: Settings, step: int, runtime: Runtime) -> list[MicroBatch]:
    """This process's part of a step's batch."""
    if isinstance(data, Examples):
        rows = window_starts(len(data.rows), 1, settings.batch_size, settings.seed, step)
        scored = data.rows["scored"][rows]
    else:
        rows = window_starts(len(data), settings.context, settings.batch_size, settings.seed, step)
        scored = np.full(len(rows), settings.context)
    fractions = runtime.world_size * scored / scored.sum()  # DDP then takes the mean over processes
    mine = np.arange(runtime.rank, len(rows), runtime.world_size)
    if not len(mine):  # This rank has no data. Run a zero-weight batch so that DDP's all-reduce does not hang.
        mine, fractions = np.arange(1), 0 * fractions

    batch = []
    passes = math.ceil(len(mine) / settings.micro_batch_size)
    for index, part in enumerate(np.array_split(mine, passes)):
        inputs, targets = read(data, rows[part], settings.context)
        places = None
        if isinstance(data, Examples):
            if runtime.device.type != "cpu":
                inputs, targets = widened(inputs, targets, settings.context)
            in_rows, in_columns = np.nonzero(targets != IGNORE)  # here, since a GPU would make the host wait for them
            targets = targets[in_rows, in_columns]
            places = runtime.to_device(in_rows), runtime.to_device(in_columns)
        fraction = float(fractions[part].sum())
        seed = hashed("dropout", settings.seed, step, runtime.rank, index)
        batch.append(MicroBatch(runtime.to_device(inputs), runtime.to_device(targets), places, fraction, seed))
    return batch


def eval_batches(
    data: Data, context: int, batch_size: int, max_tokens: int, runtime: Runtime
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each example once or, of a text, each token once, in windows that do not overlap. Processes share them.

    Past `max_tokens`, evenly spaced ones stand for the whole.
    """
    if isinstance(data, Examples):
        count, stride, length = len(data.rows), 1, data.lengths.mean()
    else:
        count, stride, length = math.ceil((len(data) - 1) / context), context, context
    used = min(count, math.ceil(max_tokens / length - 1e-6))
    evenly_spaced = np.arange(used) * count // used * stride
    mine = evenly_spaced[runtime.rank :: runtime.world_size]
    for at in range(0, len(mine), batch_size):
        rows = mine[at : at + batch_size]
        inputs, targets = read(data, rows, min(context, len(data) - 1))
        if isinstance(data, Tokens):  # in which end-of-text is not scored
            past_the_end = rows[:, None] + 1 + np.arange(targets.shape[1]) >= len(data)
            targets = np.where(past_the_end | (targets == data.tokenizer.eot), IGNORE, targets)
        elif runtime.device.type != "cpu":
            inputs, targets = widened(inputs, targets, context)
        yield inputs, targets
