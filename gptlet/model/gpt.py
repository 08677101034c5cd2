"""GPT-2 (Radford et al., 2019). The weights have OpenAI's names, so its files load as they are."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptlet.model.attention import CausalSelfAttention
from gptlet.model.cache import KVCache
from gptlet.model.config import GPTConfig
from gptlet.model.loss import summed_cross_entropy


class MLP(nn.Module):
    def __init__(self, n_embd: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(n_embd, 4 * n_embd)
        self.c_proj = nn.Linear(4 * n_embd, n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """Tokens exchange information in attention, then each works on its own in the MLP."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = CausalSelfAttention(config.n_embd, config.n_head, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = MLP(config.n_embd)
        # The attention weights get no dropout: it would turn the CPU's fused kernel off.
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KVCache | None = None, explicit: bool = False) -> tuple[Tensor, Tensor | None]:
        attended, weights = self.attn(self.ln_1(x), cache, explicit)
        x = x + self.drop(attended)
        x = x + self.drop(self.mlp(self.ln_2(x)))
        return x, weights


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # what each token is
        self.wpe = nn.Embedding(config.context, config.n_embd)  # where it stands
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        self.fast_head: Callable[[Tensor], Tensor] | None = None  # see precision.py
        self.checkpointing = False  # to save memory, compute each block again in the backward pass

    def forward(self, ids: Tensor, cache: KVCache | None = None, targets: Tensor | None = None) -> Tensor:
        """Map (batch, time) ids to (batch, time, vocab) logits or, given targets, a summed loss."""
        x = self.hidden_states(ids, cache)
        return self.logits(x) if targets is None else self.loss(x, targets)

    def embed(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        time = ids.shape[1]
        if time > self.config.context:
            raise ValueError(f"{time} tokens overflow a context of {self.config.context}")
        positions = torch.arange(time, device=ids.device) if cache is None else cache.advance(time)
        return self.drop(self.wte(ids) + self.wpe(positions))  # (batch, time, n_embd)

    def hidden_states(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        x = self.embed(ids, cache)
        for block in self.h:
            if self.checkpointing and self.training:
                x, _ = checkpoint(block, x, use_reentrant=False)
            else:
                x, _ = block(x, cache)
        return self.ln_f(x)

    def logits(self, x: Tensor) -> Tensor:
        """The head is tied: a token's score is the dot product with its own embedding."""
        return F.linear(x, self.wte.weight) if self.fast_head is None else self.fast_head(x)  # (..., vocab)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of `logits(x)`, summed over all tokens."""
        return summed_cross_entropy(x.flatten(0, 1), self.wte.weight, targets.flatten())

    def attention_weights(self, ids: Tensor) -> Tensor:
        x, layers = self.embed(ids), []
        for block in self.h:
            x, weights = block(x, explicit=True)
            layers.append(weights)
        return torch.stack(layers, dim=1)  # (batch, layer, head, query, key)


@contextmanager
def evaluating(model: GPT) -> Iterator[None]:
    """Turn dropout off for a while."""
    if not model.training:
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train()


@torch.no_grad()
def initialize(model: GPT, classic: bool = False) -> None:
    """Draw the weights that training starts from: GPT-2's own, or larger ones that learn sooner."""
    config = model.config
    std = 0.02 if classic else 0.5 / math.sqrt(config.n_embd)
    for name, weight in model.named_parameters():
        if name.endswith("c_proj.weight"):
            # These add to the residual stream, whose variance should not grow with depth.
            weight.normal_(std=std / math.sqrt(2 * config.n_layer) * (1 if classic else 0.3))
        elif weight.ndim == 2:
            weight.normal_(std=std)
        elif name.endswith("bias"):
            weight.zero_()
