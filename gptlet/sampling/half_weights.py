"""Sixteen-bit weights for inference, added at load time.

Decoding reads every weight once for each token, so halving them nearly halves its time. Only the
matrix products change: sums of residuals, LayerNorm and softmax stay in float32.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.errors import require
from gptlet.model.gpt import GPT
from gptlet.run.weights import count_parameters
from gptlet.runtime import free_memory
from gptlet.terminal import size
from gptlet.training.matmul import is_onednn_faster, onednn_linear

Product = Callable[[Tensor], Tensor]
BAG = 192  # outputs, whose sums fit in a processor's registers


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, one_row: bool) -> Product:
    if one_row:
        return _one_row_product(weight, bias)
    if dtype == torch.float16 and _can_pack(weight.device):  # float16 weights, float32 sums
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)
    half_weight = weight.to(dtype)
    half_bias = None if bias is None else bias.to(dtype)
    return lambda x: F.linear(x.to(dtype), half_weight, half_bias).float()


def _one_row_product(weight: Tensor, bias: Tensor | None) -> Product:
    """For one row, W x is a sum of W's columns, weighted by x. torch's kernel for that reads memory the fastest."""
    n_out, n_in = weight.shape
    padded = F.pad(weight.half(), (0, 0, 0, -n_out % BAG)).view(-1, BAG, n_in)  # (bags, BAG, n_in)
    bags = len(padded)  # each has n_in pieces of columns, and sums them into BAG outputs
    columns = padded.mT.reshape(-1, BAG).contiguous()  # (bags * n_in, BAG)
    indices = torch.arange(len(columns), dtype=torch.int32)
    offsets = torch.arange(0, len(columns) + 1, n_in, dtype=torch.int32)
    bias = torch.zeros(1, 1, n_out, dtype=torch.float32) if bias is None else bias.view(1, 1, n_out)

    def product(x: Tensor) -> Tensor:
        shares = x.expand(1, bags, n_in).half().view(-1)
        y = torch.embedding_bag(columns, indices, offsets, False, 0, False, shares, True)[0]  # (bags, BAG)
        return y.as_strided((1, 1, n_out), (n_out, n_out, 1)).float().add_(bias)

    return product


def _head_product(wte: Tensor, dtype: torch.dtype, one_row: bool) -> Product:
    """OpenAI's logits sit near -100, where 16 bits are coarse. Their common part stays in float32."""
    mean = wte.mean(dim=0, keepdim=True)
    # Packing is three times as fast in slices, which fit in the processor's cache.
    parts = wte.split(8192 if _can_pack(wte.device) else len(wte))
    slices = [_product(rows - mean, None, dtype, one_row) for rows in parts]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


class HalfWeights:
    """Gives a model's linear layers and its head products with 16-bit copies of their weights."""

    def __init__(self, model: GPT, dtype: torch.dtype, decoding_only: bool) -> None:
        self.dtype, self.head = dtype, model.wte
        # On a CPU, reading a prompt is bound by arithmetic and not by memory, so it need not wait for the copies.
        self.decoding_only = decoding_only
        self.products: dict[bool, dict[nn.Module, Product]] = {}  # by whether they are for one row, and by layer
        self.layers = [layer for layer in model.modules() if type(layer) is nn.Linear]  # a subclass may differ
        for layer in self.layers:
            layer.forward = partial(self.linear, layer)  # type: ignore[method-assign]
        model.head_linear = self.head_linear
        if not decoding_only:
            self.convert(one_row=False)

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        is_decoding = x.ndim == 3 and x.shape[1] == 1
        if self.decoding_only and not is_decoding:
            multiply = onednn_linear if is_onednn_faster() and x.numel() >= 64 * x.shape[-1] else F.linear
            return multiply(x, layer.weight, getattr(layer, "bias", None))
        one_row = self.decoding_only and len(x) == 1
        if one_row not in self.products:
            self.convert(one_row)
        return self.products[one_row][layer](x)

    def head_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_tied = weight is self.head.weight and bias is None  # an edited model's may not be
        return self.linear(self.head, x) if is_tied else F.linear(x, weight, bias)

    def convert(self, one_row: bool) -> None:
        @torch.no_grad()
        def product_of(layer: Any) -> Product:
            if layer is self.head:
                return _head_product(layer.weight, self.dtype, one_row)
            return _product(layer.weight, layer.bias, self.dtype, one_row)

        layers = [self.head, *self.layers]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing a matrix takes one core
            map_layers = pool.map if self.head.weight.is_cpu else map  # MPS allows only one thread
            self.products[one_row] = dict(zip(layers, map_layers(product_of, layers), strict=True))


def _move(model: GPT, device: torch.device, precision: str) -> None:
    """Where both copies would crowd a GPU, the linear layers keep only their 16-bit weights."""
    parameters, free = count_parameters(model), free_memory(device)
    needed = (4 if precision == "float32" else 6) * parameters
    if precision != "float32" and needed > free / 2:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight is not model.wte.weight:
                layer.weight.data = layer.weight.to(getattr(torch, precision))
                needed -= 4 * layer.weight.numel()
    way_out = "--precision float16 or --device cpu" if precision == "float32" else "--device cpu"
    require(1.1 * needed < free, f"the model in {precision} needs more than the {size(free)} free. Use {way_out}.")
    model.to(device)


@torch.no_grad()
def place_for_inference(model: GPT, device: torch.device, precision: str, kind: type = HalfWeights) -> Any:
    """Move a model from the CPU to `device`, and return the 16-bit weights that `precision` gives it, if any."""
    decoding_only = False
    if precision == "auto":  # never bfloat16, whose 8 bits of precision do change the results
        parameters = count_parameters(model)
        decoding_only = _can_pack(device)
        has_kernels = decoding_only or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0))
        is_faster = has_kernels and parameters > 10_000_000  # a smaller model fits in the processor's cache
        is_too_large = device.type != "cpu" and 5 * parameters > free_memory(device)
        precision = "float16" if is_faster or is_too_large else "float32"
    if device.type != "cpu":
        _move(model, device, precision)
    return None if precision == "float32" else kind(model, getattr(torch, precision), decoding_only)
