"""What a model computes on its way to the logits: attention weights and hidden states."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from gptlet.errors import require
from gptlet.model.attention import CausalSelfAttention
from gptlet.model.gpt import GPT


@torch.no_grad()
def attention_weights(model: GPT, ids: Tensor) -> Tensor:
    """(batch, layer, head, query, key). The fused kernel keeps no weights, so they come from the equations."""
    layers = []

    def attend(layer: CausalSelfAttention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        heads = type(layer).attend(layer, q, k, v, positions)
        layers.append(layer.attention_weights(q, k, positions))
        require(
            (layers[-1] @ v - heads).norm() <= 1e-3 * heads.norm(),
            "attend and attention_weights in model/attention.py differ, so these would not be the model's weights.\n"
            "Make your edit in attention_weights, and have attend call that.",
        )
        return heads

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, CausalSelfAttention):
                stack.enter_context(patch.object(layer, "attend", partial(attend, layer)))
        model(ids)
    require(layers, "this edited model never calls CausalSelfAttention.attend, so there are no weights to show.")
    return torch.stack(layers, dim=1)


@torch.no_grad()
def hidden_states(model: GPT, ids: Tensor) -> Tensor:
    """(batch, layer + 1, time, n_embd): what each block is given, and last what the head is, after ln_f."""
    states = []
    with ExitStack() as stack:
        for block in model.h:
            stack.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].clone())))
        last = model.hidden_states(ids)
    return torch.stack([*states, last], dim=1)
