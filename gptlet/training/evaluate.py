"""The validation loss. It is always the plain cross-entropy of the logits, even if you edit GPT.loss."""

import math
from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import Runtime
from gptlet.tokens.corpus import IGNORE, Batch
from gptlet.tokens.tokenizer import Tokenizer

Batches = Iterable[Batch]


def batch_loss(model: GPT, inputs: Tensor, targets: Tensor, runtime: Runtime) -> Tensor:
    """The cross-entropy, summed over all scored targets."""
    scored = targets != IGNORE
    with runtime.autocast:
        logits = model(inputs, logits_at=scored)  # (scored targets, vocab)
    return F.cross_entropy(logits.float(), targets[scored], reduction="sum")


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
    """Return the validation loss, and bits per byte, which compares across tokenizers. Any key you add is logged."""
    nats, token_count, byte_count = total_loss(model, batches, tokenizer, runtime)
    if not token_count:
        return {}
    return {"val_loss": nats / token_count, "val_bits_per_byte": nats / math.log(2) / max(1, byte_count)}
