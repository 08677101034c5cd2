"""From logits to the next token. The filters are those of Hugging Face's transformers, in the same order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Dividing a negative logit would raise it, so those are multiplied."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def filter_logits(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply the temperature, and send the logits of tokens that are ruled out to -inf."""
    logits = (logits - logits.amax(dim=-1, keepdim=True)) / sampling.temperature  # (batch, vocab)
    if 0 < sampling.top_k < logits.shape[-1]:
        kth = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth, -math.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(dim=-1).sort(descending=True)
        in_tail = ranked.cumsum(dim=-1) - ranked >= sampling.top_p  # the tokens before it add up to top_p
        in_tail[:, 0] = False
        logits = logits.masked_fill(in_tail.scatter(1, order, in_tail), -math.inf)
    if sampling.min_p > 0:  # the top logit is 0, so exp(logit) is a share of the top probability
        logits = logits.masked_fill(logits < math.log(sampling.min_p), -math.inf)
    return logits


def next_tokens(logits: Tensor, seen: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """(batch, vocab) logits to (batch,) ids. `seen` marks the tokens that each row has had.

    `uniform` is (batch, 1) random numbers from [0, 1).
    """
    logits = logits.float()
    if sampling.repetition_penalty != 1:
        logits = penalize(logits, seen, sampling.repetition_penalty)
    if sampling.temperature < GREEDY_BELOW:
        return logits.argmax(dim=-1)
    # Inverse-CDF sampling: take the token at which the running total of probability passes the random number.
    totals = filter_logits(logits, sampling).exp().cumsum(dim=-1)
    return torch.searchsorted(totals, (1 - uniform) * totals[:, -1:])[:, 0].clamp(max=logits.shape[-1] - 1)
