"""Sixteen-bit weights for inference, swapped in at load time.

Decoding reads every weight once for each token, so halving them nearly halves its time. Only the
matrix products change: sums of residuals, LayerNorm and softmax stay in float32.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.gpt import GPT

Product = Callable[[Tensor], Tensor]


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    if dtype == torch.float16 and _can_pack(weight.device):  # float16 weights, float32 sums
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)
    low, low_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return lambda x: F.linear(x.to(dtype), low, low_bias).float()


def _head_product(wte: Tensor, bias: None, dtype: torch.dtype) -> Product:
    """OpenAI's logits sit near -100, where 16 bits are coarse. Their common part stays in float32."""
    mean = wte.mean(dim=0, keepdim=True)
    # Packing is three times as fast in slices, which fit in the processor's cache.
    slices = [_product(rows - mean, bias, dtype) for rows in wte.split(8192 if _can_pack(wte.device) else len(wte))]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


class LowLinear(nn.Module):
    """A linear layer that keeps its float32 weights, for training, beside a 16-bit copy."""

    def __init__(self, weight: Tensor, bias: Tensor | None, make: Callable[..., Product], lazy: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.make, self.lazy = weight, bias, make, lazy
        self.product: Product | None = None
        self.family: list[LowLinear] = []  # all of the model's, which are converted together

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self.product = None  # the weights may be about to change
        # Reading a prompt is bound by arithmetic, not by memory, and need not wait for the copy.
        elif not self.lazy or (x.ndim == 3 and x.shape[1] == 1):
            if self.product is None:
                _convert(self.family)
            return self.product(x)  # type: ignore[misc]
        return F.linear(x, self.weight, self.bias)


def _convert(layers: list[LowLinear]) -> None:
    """Packing a matrix takes one core, so do several at once."""

    @torch.no_grad()
    def convert(layer: LowLinear) -> None:
        layer.product = layer.make(layer.weight, layer.bias)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(convert, layers))


def lower_precision(model: GPT, precision: str, at_once: bool) -> None:
    device, lazy = model.wte.weight.device, False
    if precision == "auto":  # never bfloat16, whose 8 bits of precision do change the results
        large = model.config.parameter_count > 10_000_000  # smaller ones sit in the processor's cache
        lazy = _can_pack(device) and not at_once
        native = lazy or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0))
        precision = "float16" if large and native else "float32"
    if precision == "float32":
        return
    linear, head = (partial(make, dtype=getattr(torch, precision)) for make in (_product, _head_product))
    layers = [LowLinear(model.wte.weight, None, head, lazy)]
    model.fast_head = layers[0].forward  # as a plain function it stays out of the state dict
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                layers.append(LowLinear(layer.weight, layer.bias, linear, lazy))
                setattr(parent, name, layers[-1])
    for layer in layers:
        layer.family = layers
    if not lazy:
        _convert(layers)
