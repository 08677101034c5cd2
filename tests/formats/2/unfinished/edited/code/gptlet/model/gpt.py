"""GPT-2 (Radford et al., 2019). The weights have OpenAI's names, so its files load as they are.

wte, wpe: token and position embeddings. h: the blocks. ln: LayerNorm. c_attn, c_fc, c_proj: linear layers.
Their starting values come from `initialize`, at the end of this file.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import CausalSelfAttention
from .cache import KVCache
from .config import GPTConfig


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        x = self.c_fc(x)  # (batch, time, 4 * n_embd)
        x = F.relu(x).square()
        return self.c_proj(x)  # (batch, time, n_embd)


class Block(nn.Module):
    """Tokens exchange information in attention, then each works on its own in the MLP."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = CausalSelfAttention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        x = x + self.drop(self.mlp(self.ln_2(x)))
        return x


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # what each token is
        self.wpe = nn.Embedding(config.context, config.n_embd)  # where it stands
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)

    def forward(self, ids: Tensor, targets: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """Map (batch, time) ids to logits or, given targets, to the loss.

        Edit the three methods below, and not this one: evaluation and sampling call them directly.
        """
        x = self.hidden_states(ids, cache)
        return self.logits(x) if targets is None else self.loss(x, targets)

    def hidden_states(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        time = ids.shape[1]
        if time > self.config.context:
            raise ValueError(f"{time} tokens overflow a context of {self.config.context}")
        positions = torch.arange(time, device=ids.device) if cache is None else cache.advance(time)

        x = self.wte(ids)  # (batch, time, n_embd)
        x = x + self.wpe(positions)
        x = self.drop(x)
        for block in self.h:
            x = block(x, positions, cache)
        return self.ln_f(x)

    def logits(self, x: Tensor) -> Tensor:
        """The head is tied: a token's logit is the dot product of x with that token's embedding."""
        return F.linear(x, self.wte.weight)  # (..., vocab)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """What training minimises: the mean cross-entropy, from hidden states x. A target of -100 is not scored."""
        logits = self.logits(x).flatten(0, 1)  # (batch * time, vocab)
        return F.cross_entropy(logits, targets.flatten())


@torch.no_grad()
def initialize(model: GPT, classic: bool = False) -> None:
    """Draw the weights that training starts from. This replaces what __init__ gave to Linear and Embedding layers.

    `classic` is GPT-2's own start. The default, "quick", has larger matrices, whose sizes were found by trial.
    After it, training/embeddings.py also fits wte and wpe to the text.
    """
    std = 0.02 if classic else 0.5 / math.sqrt(model.config.n_embd)
    # c_proj adds to the residual stream, whose variance should not grow with depth.
    residual_std = std / math.sqrt(2 * model.config.n_layer) * (1 if classic else 0.3)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.weight.normal_(std=residual_std if name.endswith("c_proj") else std)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            layer.bias.zero_()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off for a while."""
    was_training = model.training
    if was_training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()
