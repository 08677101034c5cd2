"""The embeddings of added tokens. They have much further to go than the rest, which may even be frozen.

So a change to those rows alone is trained beside the embeddings, at its own learning rate, and added in on saving.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.gpt import GPT


class NewTokens(nn.Module):
    """The head is tied, so the change acts in two places."""

    ids: Tensor

    def __init__(self, ids: list[int], n_embd: int) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(len(ids), n_embd))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.head_linear: Callable[..., Tensor] = F.linear  # the product with all of the embeddings
        self.is_merged = False

    def add_to_embeddings(self, wte: nn.Module, inputs: tuple[Tensor], embeddings: Tensor) -> Tensor:
        if self.is_merged:
            return embeddings
        is_token = inputs[0][..., None] == self.ids  # (batch, time, new tokens)
        return embeddings + is_token.to(self.change.dtype) @ self.change

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.head_linear(x, weight, bias)  # (..., vocab)
        if self.is_merged:
            return logits
        with torch.autocast(x.device.type, enabled=False):
            extra = F.linear(x.float(), self.change)  # (..., new tokens)
        return logits.index_add(-1, self.ids, extra.to(logits.dtype))


@torch.no_grad()
def start_at_the_mean(model: GPT, ids: list[int]) -> None:
    """Its logit is then the mean of all the others, so that a new token leaves their probabilities nearly alone."""
    wte = model.wte.weight
    wte[ids] = wte[: min(ids)].mean(dim=0)


def train_apart(model: GPT, ids: list[int]) -> None:
    new_tokens = NewTokens(ids, model.config.n_embd)
    model.new_tokens = new_tokens
    model.wte.register_forward_hook(new_tokens.add_to_embeddings)
    model.head_linear = new_tokens.logits


@contextmanager
def merged(model: GPT) -> Iterator[None]:
    """For a while, the embeddings have the change in them."""
    new_tokens = getattr(model, "new_tokens", None)
    if not isinstance(new_tokens, NewTokens):
        yield
        return
    wte = model.wte.weight.data
    before = wte[new_tokens.ids]
    wte[new_tokens.ids] = before + new_tokens.change.data
    model.new_tokens, new_tokens.is_merged = None, True  # type: ignore[assignment]
    try:
        yield
    finally:
        wte[new_tokens.ids] = before
        model.new_tokens, new_tokens.is_merged = new_tokens, False
