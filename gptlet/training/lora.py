"""LoRA (Hu et al., 2021): a matrix W is frozen, and a change of low rank, B A, is trained beside it.

W then needs no gradient and no optimizer state. A saved model has W + B A in W's place, and so is plain GPT-2.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.gpt import GPT

MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
SCALE = 5  # the paper's alpha / rank. It lets B A learn faster than the biases, at one learning rate


class Adapter(nn.Module):
    """LoRA's two matrices, A and B, for one linear layer."""

    def __init__(self, weight_name: str, n_in: int, n_out: int, rank: int) -> None:
        super().__init__()
        self.weight_name = weight_name  # of W
        self.a = nn.Parameter(torch.randn(rank, n_in) / math.sqrt(n_in))
        self.b = nn.Parameter(torch.zeros(n_out, rank))  # so that training starts from the model as it is

    def forward(self, x: Tensor) -> Tensor:
        """Compute B A x as two thin products. Forming B A itself would cost as much as training W."""
        narrow = SCALE * F.linear(x, self.a)  # (..., rank)
        return F.linear(narrow, self.b)  # (..., n_out)

    @torch.no_grad()
    def merged_into(self, weight: Tensor) -> Tensor:
        """Return W + B A. In memory it is (in, out), like the model's file, so saving needs no further copy."""
        return (SCALE * self.a.T @ self.b.T).add_(weight.T).T


def add_adapters(model: GPT, rank: int) -> None:
    """Freeze each block's four matrices, and give each an adapter. Biases, LayerNorms and positions still train."""
    for name, layer in list(model.named_modules()):
        if name.endswith(MATRICES) and isinstance(layer, nn.Linear):
            layer.weight.requires_grad_(False)
            layer.lora = Adapter(f"{name}.weight", layer.in_features, layer.out_features, rank)
            layer.register_forward_hook(_add_change)


def _add_change(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """torch calls this after the layer's own forward: W x + b becomes W x + b + B A x."""
    return output + layer.lora(inputs[0])
