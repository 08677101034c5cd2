"""Sixteen-bit weights for inference, added at load time.

Decoding reads every weight once for each token, so halving them nearly halves its time. Only the
matrix products change: sums of residuals, LayerNorm and softmax stay in float32.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.fast.checks import agrees, probe
from gptlet.fast.kernels import HEAD_CALLS
from gptlet.model.gpt import GPT
from gptlet.runtime import device_of
from gptlet.terminal import note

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


def _head_product(wte: Tensor, dtype: torch.dtype) -> Product:
    """OpenAI's logits sit near -100, where 16 bits are coarse. Their common part stays in float32."""
    mean = wte.mean(dim=0, keepdim=True)
    # Packing is three times as fast in slices, which fit in the processor's cache.
    slices = [_product(rows - mean, None, dtype) for rows in wte.split(8192 if _can_pack(wte.device) else len(wte))]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


@dataclass(eq=False, repr=False)
class HalfLinear:
    """Stands in for F.linear with a layer's weights. The layer keeps its own in float32, for training."""

    layer: nn.Linear | nn.Embedding  # the second is the tied head
    dtype: torch.dtype
    lazy: bool
    siblings: list["HalfLinear"]  # all of the model's, which are converted together
    product: Product | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self.product = None  # the weights may be about to change
        # Reading a prompt is bound by arithmetic, not by memory, and need not wait for the copy.
        elif not self.lazy or (x.ndim == 3 and x.shape[1] == 1):
            if self.product is None:
                _convert(self.siblings)
            return self.product(x)  # type: ignore[misc]
        return F.linear(x, self.layer.weight, getattr(self.layer, "bias", None))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model converts its own weights."""
        return vars(self) | {"product": None}

    @torch.no_grad()
    def convert(self) -> None:
        if isinstance(self.layer, nn.Embedding):
            self.product = _head_product(self.layer.weight, self.dtype)
        else:
            self.product = _product(self.layer.weight, self.layer.bias, self.dtype)


def _convert(layers: list[HalfLinear]) -> None:
    """Packing a matrix takes one core, so do several at once."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(HalfLinear.convert, layers))


def _tied_head(model: GPT, x: Tensor) -> Tensor:
    return F.linear(x, model.wte.weight)


@torch.no_grad()
def use_half_weights(model: GPT, precision: str, at_once: bool) -> None:
    device, lazy = device_of(model), False
    if precision == "auto":  # never bfloat16, whose 8 bits of precision do change the results
        large = sum(weight.numel() for weight in model.parameters()) > 10_000_000  # or it fits in the CPU's cache
        lazy = _can_pack(device) and not at_once
        native = lazy or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0))
        precision = "float16" if large and native else "float32"
    if precision == "float32":
        return

    dtype, layers = getattr(torch, precision), list[HalfLinear]()
    x = probe(2, model.config.n_embd, device=device)
    if agrees(model, ["logits"], _tied_head, [x], HEAD_CALLS, [model.wte.weight]):
        layers.append(HalfLinear(model.wte, dtype, lazy, layers))
        model.logits = layers[-1]  # type: ignore[method-assign]
    else:
        note("GPT.logits has been edited, so it runs as written, and not with 16-bit tied weights.")
    for layer in model.modules():
        if type(layer) is nn.Linear:  # a subclass may compute something else
            layers.append(HalfLinear(layer, dtype, lazy, layers))
            layer.forward = layers[-1]  # type: ignore[method-assign, assignment]
    if not lazy:
        _convert(layers)
