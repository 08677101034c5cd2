"""Multi-head causal self-attention. docs/attention.md follows one word through this file."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.cache import KVCache


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention(Q, K, V) = softmax(Q Kᵀ / √d) V, in which token i sees only tokens j ≤ i."""
    time, d = q.shape[-2:]
    if visible is None:
        visible = torch.ones(time, time, dtype=torch.bool, device=q.device).tril()
    scores = q @ k.transpose(-2, -1) / math.sqrt(d)  # (batch, head, query, key)
    weights = scores.masked_fill(~visible, -math.inf).softmax(dim=-1)
    return weights @ v, weights  # (batch, head, query, d), (batch, head, query, key)


class CausalSelfAttention(nn.Module):
    def __init__(self, n_embd: int, n_head: int, layer: int) -> None:
        super().__init__()
        self.n_head = n_head
        self.layer = layer
        self.c_attn = nn.Linear(n_embd, 3 * n_embd)  # W_Q, W_K and W_V of every head, stacked
        self.c_proj = nn.Linear(n_embd, n_embd)  # W_O

    def forward(self, x: Tensor, cache: KVCache | None = None, explicit: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if `explicit`, the weights. The fused kernel never forms them."""
        batch, time, n_embd = x.shape
        qkv = self.c_attn(x).view(batch, time, 3, self.n_head, -1)
        q, k, v = qkv.transpose(1, 3).unbind(dim=2)  # each (batch, head, time, d)

        visible = None
        if cache is not None:
            k, v = cache.store(self.layer, k, v)  # (batch, head, earlier and new tokens, d)
            # is_causal would line the new queries up with the first keys, not with the last.
            visible = cache.visible

        if explicit:
            heads, weights = attend(q, k, v, visible)
        else:
            heads = F.scaled_dot_product_attention(q, k, v, visible, is_causal=cache is None)
            weights = None

        concatenated = heads.transpose(1, 2).reshape(batch, time, n_embd)
        return self.c_proj(concatenated), weights
