"""How well a model predicts text. This is the plain cross-entropy of the logits, whatever GPT.loss has become."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from gptlet.data.examples import IGNORE
from gptlet.data.tokenizer import Tokenizer
from torch import Tensor

from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import Runtime

Batches = Iterable[tuple[np.ndarray, np.ndarray]]  # of inputs and targets
ROWS = 128  # of logits at a time. They are large, and new memory is slow to get.


def batch_loss(model: GPT, inputs: Tensor, targets: Tensor, runtime: Runtime) -> Tensor:
    """The sum over all scored targets. The logits are float32, even in mixed precision."""
    total = torch.zeros((), device=runtime.device)
    with runtime.autocast:
        x = model.hidden_states(inputs)[targets != IGNORE]  # (scored targets, n_embd)
    for x_rows, target_rows in zip(x.float().split(ROWS), targets[targets != IGNORE].split(ROWS), strict=True):
        total += F.cross_entropy(model.logits(x_rows), target_rows, reduction="sum")
    return total


def total_loss(model: GPT, batches: Batches, tokenizer: Tokenizer, runtime: Runtime) -> list[float]:
    """The loss in nats, the tokens scored and their bytes of text, each summed over all processes."""
    nats, token_count, byte_count = 0.0, 0, 0
    with evaluating(model):
        for inputs, targets in batches:
            nats += batch_loss(model, runtime.to_device(inputs), runtime.to_device(targets), runtime).item()
            scored = targets[targets != IGNORE]
            token_count += len(scored)
            byte_count += int(tokenizer.byte_counts[scored].sum())
    return runtime.all_reduce([nats, token_count, byte_count])


def evaluate(model: GPT, batches: Batches, tokenizer: Tokenizer, runtime: Runtime) -> dict[str, float]:
    """Bits per byte is the one figure that compares across tokenizers. Any key that you add is logged."""
    nats, token_count, byte_count = total_loss(model, batches, tokenizer, runtime)
    if not token_count:
        return {}
    return {"val_loss": nats / token_count, "val_bits_per_byte": nats / math.log(2) / max(1, byte_count)}
