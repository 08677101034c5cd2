"""From logits to the next token. The filters mean what they do in transformers, in its order."""

import math

import torch
from torch import Tensor

from gptlet.model.sample_settings import SampleSettings

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Dividing a negative logit would raise it, so those are multiplied."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def filter_logits(logits: Tensor, settings: SampleSettings) -> Tensor:
    """Apply the temperature, and send the logits of tokens that are ruled out to -inf."""
    logits = (logits - logits.amax(dim=-1, keepdim=True)) / settings.temperature  # (batch, vocab)
    if 0 < settings.top_k < logits.shape[-1]:
        kth = logits.topk(settings.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth, -math.inf)
    if settings.top_p < 1:
        ranked, order = logits.softmax(dim=-1).sort(descending=True)
        needless = ranked.cumsum(dim=-1) - ranked >= settings.top_p  # the likelier ones reach top_p
        needless[:, 0] = False
        logits = logits.masked_fill(needless.scatter(1, order, needless), -math.inf)
    if settings.min_p > 0:  # the top logit is 0, so exp(logit) is a share of the top probability
        logits = logits.masked_fill(logits < math.log(settings.min_p), -math.inf)
    return logits


def next_tokens(logits: Tensor, seen: Tensor, settings: SampleSettings, generator: torch.Generator) -> Tensor:
    """(batch, vocab) logits to (batch,) ids. `seen` marks the tokens that each row has had."""
    logits = logits.float()
    if settings.repetition_penalty != 1:
        logits = penalize(logits, seen, settings.repetition_penalty)
    if settings.temperature < GREEDY_BELOW:
        return logits.argmax(dim=-1)
    # One random number a row, looked up in the running total: multinomial draws one a token.
    totals = filter_logits(logits, settings).exp().cumsum(dim=-1)
    draws = 1 - torch.rand(len(logits), 1, device=logits.device, generator=generator)  # in (0, 1]
    return torch.searchsorted(totals, draws * totals[:, -1:])[:, 0].clamp(max=logits.shape[-1] - 1)
