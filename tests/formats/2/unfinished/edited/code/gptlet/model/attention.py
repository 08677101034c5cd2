"""Multi-head causal self-attention. docs/attention.md follows one word through this file."""

import math

import torch
from torch import Tensor, nn

from .cache import KVCache
from .config import GPTConfig


class CausalSelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)  # W_Q, W_K and W_V of every head, stacked
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)  # W_O

    def forward(self, x: Tensor, positions: Tensor, cache: KVCache | None = None) -> Tensor:
        """`positions` says where x's tokens stand: (time,), or (batch, time) if the rows differ in length."""
        batch, time, n_embd = x.shape
        qkv = self.c_attn(x).view(batch, time, 3, self.config.n_head, -1)  # (batch, time, 3, head, d = n_embd / n_head)
        q, k, v = qkv.transpose(1, 3).unbind(dim=2)  # each (batch, head, time, d)
        if cache is not None:
            k, v = cache.store(self.layer, k, v, positions)  # (batch, head, earlier and new tokens, d)
        heads = self.attend(q, k, v, positions)  # (batch, head, time, d)
        concatenated = heads.transpose(1, 2).reshape(batch, time, n_embd)
        return self.c_proj(concatenated)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        """Attention(Q, K, V) = softmax(Q Kᵀ / √d) V, in which token i sees only tokens j ≤ i."""
        i = positions[..., None, :, None]  # each query's position, as (..., 1, query, 1)
        j = torch.arange(k.shape[2], device=k.device)  # each key's position
        scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[3])  # (batch, head, query, key)
        weights = scores.masked_fill(j > i, -math.inf).softmax(dim=-1)
        return weights @ v  # (batch, head, query, d)
