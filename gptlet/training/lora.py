"""LoRA (Hu et al., 2021): a matrix W is frozen, and a change of low rank, B A, is trained beside it.

W then needs no gradient and no optimizer state. A saved model has W + B A in W's place, and so is plain GPT-2.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.gpt import GPT
from gptlet.runtime import device_of, free_memory

MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
SCALE = 5  # the paper's alpha / rank. It lets B A move faster than the vectors, which share its learning rate


class Adapter(nn.Module):
    def __init__(self, n_in: int, n_out: int, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(rank, n_in) / math.sqrt(n_in))
        self.b = nn.Parameter(torch.zeros(n_out, rank))  # so that training starts from the model as it is

    def forward(self, x: Tensor) -> Tensor:
        """Two thin products. Forming B A would cost as much as training W."""
        narrow = SCALE * F.linear(x, self.a)  # (..., rank)
        return F.linear(narrow, self.b)  # (..., n_out)


def add_adapters(model: GPT, rank: int) -> None:
    """Biases, LayerNorms and positions are small, and go on being trained."""
    for name, layer in list(model.named_modules()):
        if name.endswith(MATRICES) and isinstance(layer, nn.Linear):
            layer.weight.requires_grad_(False)
            layer.lora = Adapter(layer.in_features, layer.out_features, rank)
            layer.register_forward_hook(_add_change)


def _add_change(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """torch calls this after the layer's own forward: W x + b becomes W x + b + B A x."""
    return output if layer.lora is None else output + layer.lora(inputs[0])


@contextmanager
def merged(model: GPT) -> Iterator[None]:
    """For a while, the model has W + B A and no adapters. W is kept, since subtracting would not restore it exactly."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(getattr(layer, "lora", None), Adapter)]
    has_room = 1.25 * sum(layer.weight.nbytes for layer in layers) < free_memory(device_of(model))
    parked = []
    try:
        for layer in layers:
            weight, adapter = layer.weight.data, layer.lora
            parked.append((layer, adapter, weight if has_room else weight.cpu()))
            # As (in, out) in memory, like the file, so that saving needs no further copy.
            transposed = (SCALE * adapter.a.data.T @ adapter.b.data.T).add_(weight.T)
            layer.weight.data, layer.lora = transposed.T, None
        yield
    finally:
        for layer, adapter, weight in parked:
            layer.weight.data, layer.lora = weight.to(layer.weight.device), adapter


def adapter_parameters(n_layer: int, n_embd: int, rank: int) -> int:
    """The inputs and outputs of a block's four matrices add up to 16 times its width."""
    return 16 * n_layer * n_embd * rank
