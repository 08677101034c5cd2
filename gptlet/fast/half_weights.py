"""Sixteen-bit weights for inference, added at load time.

Decoding reads every weight once for each token, so halving them nearly halves its time. Only the
matrix products change: sums of residuals, LayerNorm and softmax stay in float32.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.errors import require
from gptlet.fast.checks import agrees, probe
from gptlet.fast.kernels import HEAD_CALLS, onednn_linear
from gptlet.fast.measuring import fastest
from gptlet.model.gpt import GPT
from gptlet.runtime import free_memory
from gptlet.terminal import count, note, size

Product = Callable[[Tensor], Tensor]
BAG = 192  # outputs, whose sums fit in a processor's registers


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    if dtype == torch.float16 and _can_pack(weight.device):  # float16 weights, float32 sums
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)
    low, low_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return lambda x: F.linear(x.to(dtype), low, low_bias).float()


def _one_row_product(weight: Tensor, bias: Tensor | None) -> Product:
    """For one row, W x is a sum of W's columns, weighted by x. torch's kernel for that reads memory the fastest."""
    n_out, n_in = weight.shape
    columns = F.pad(weight.half(), (0, 0, 0, -n_out % BAG)).view(-1, BAG, n_in).mT.reshape(-1, BAG).contiguous()
    bags = len(columns) // n_in  # each has n_in pieces of columns, and sums them into BAG outputs
    every = torch.arange(len(columns) + 1, dtype=torch.int32)
    indices, offsets = every[:-1], every[::n_in].clone()
    bias = torch.zeros(1, 1, n_out) if bias is None else bias.view(1, 1, n_out)
    shape, repeated = (1, 1, n_out), (1, bags, n_in)

    def product(x: Tensor) -> Tensor:
        shares = x.expand(repeated).half().view(-1)
        y = torch.embedding_bag(columns, indices, offsets, False, 0, False, shares, True)[0]  # (bags, BAG)
        return y.as_strided(shape, (n_out, n_out, 1)).float().add_(bias)

    return product


def _head_product(wte: Tensor, dtype: torch.dtype, one_row: bool) -> Product:
    """OpenAI's logits sit near -100, where 16 bits are coarse. Their common part stays in float32."""
    mean = wte.mean(dim=0, keepdim=True)
    # Packing is three times as fast in slices, which fit in the processor's cache.
    parts = (rows - mean for rows in wte.split(8192 if _can_pack(wte.device) else len(wte)))
    slices = [_one_row_product(rows, None) if one_row else _product(rows, None, dtype) for rows in parts]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


@dataclass(eq=False, repr=False)
class HalfLinear:
    """Stands in for F.linear with a layer's weights. The layer keeps its own in float32, for training."""

    layer: nn.Linear | nn.Embedding  # the second is the tied head
    dtype: torch.dtype
    lazy: bool
    siblings: list["HalfLinear"]  # all of the model's, which are converted together
    products: dict[bool, Product] = field(default_factory=dict)  # by whether they are for one row
    version: int = 0  # of the weight that they were made from

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self.products.clear()  # the weights may be about to change
        elif not self.lazy or (x.ndim == 3 and x.shape[1] == 1):
            one_row = self.lazy and x.shape[0] == 1
            if self.is_stale(one_row):
                _convert([each for each in self.siblings if each.is_stale(one_row)], one_row)
            return self.products[one_row](x)
        # Reading a prompt is bound by arithmetic, not by memory, and need not wait for the copy.
        elif x.numel() >= 64 * x.shape[-1] and _is_onednn_faster(x.shape[-1], torch.get_num_threads()):
            return onednn_linear(x, self.layer.weight, getattr(self.layer, "bias", None))
        return F.linear(x, self.layer.weight.to(x.dtype), getattr(self.layer, "bias", None))

    def is_stale(self, one_row: bool) -> bool:
        return one_row not in self.products or (
            not torch.compiler.is_compiling() and self.version != self.layer.weight._version
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model converts its own weights."""
        return vars(self) | {"products": {}}

    @torch.no_grad()
    def convert(self, one_row: bool) -> None:
        layer = self.layer
        if self.version != layer.weight._version:
            self.products, self.version = {}, layer.weight._version
        if isinstance(layer, nn.Embedding):
            self.products[one_row] = _head_product(layer.weight, self.dtype, one_row)
        elif one_row:
            self.products[one_row] = _one_row_product(layer.weight, layer.bias)
        else:
            self.products[one_row] = _product(layer.weight, layer.bias, self.dtype)


@cache
def _is_onednn_faster(n_in: int, threads: int) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    x, weight = torch.ones(256, n_in, dtype=torch.float32), torch.ones(1024, n_in, dtype=torch.float32)
    # oneDNN goes first, and so wins a near tie: it is seldom the slower, and noise narrows its lead.
    ways = {"onednn": partial(onednn_linear, x, weight), "blas": partial(F.linear, x, weight)}
    return fastest(f"a product of 256 x {n_in} x 1024", ways)[0] == "onednn"


def _convert(layers: list[HalfLinear], one_row: bool = False) -> None:
    """Packing a matrix takes one core, so do several at once. Other devices get one thread: MPS allows no more."""
    if not layers or not layers[0].layer.weight.is_cpu:
        for layer in layers:
            layer.convert(one_row)
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda layer: layer.convert(one_row), layers))


def _tied_head(model: GPT, x: Tensor) -> Tensor:
    return F.linear(x, model.wte.weight)


def _move(model: GPT, device: torch.device, precision: str) -> None:
    """Where both copies would crowd a GPU, the linear layers keep only their 16-bit weights."""
    parameters, free = sum(weight.numel() for weight in model.parameters()), free_memory(device)
    linear = [layer.weight for layer in model.modules() if type(layer) is nn.Linear]
    linear = [weight for weight in linear if weight is not model.wte.weight]
    needed = (4 if precision == "float32" else 6) * parameters
    if precision != "float32" and needed > free / 2:
        needed -= 4 * sum(weight.numel() for weight in linear)
        for weight in linear:
            weight.data = weight.to(getattr(torch, precision))
    way_out = "--precision float16 or --device cpu" if precision == "float32" else "--device cpu"
    require(
        1.1 * needed < free,
        f"{count(parameters)} parameters in {precision} need about {size(1.1 * needed)}, and {device} has "
        f"{size(free)} free. Use {way_out}.",
    )
    model.to(device)


@torch.no_grad()
def place_for_inference(model: GPT, device: torch.device, precision: str, at_once: bool) -> None:
    """Move a model from the CPU to `device`, and give it 16-bit weights if `precision` calls for them."""
    lazy = False
    if precision == "auto":  # never bfloat16, whose 8 bits of precision do change the results
        parameters = sum(weight.numel() for weight in model.parameters())
        lazy = _can_pack(device) and not at_once
        native = lazy or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0))
        faster = native and parameters > 10_000_000  # a smaller model fits in the processor's cache
        too_large = device.type != "cpu" and 5 * parameters > free_memory(device)
        precision = "float16" if faster or too_large else "float32"
    if device.type != "cpu":
        _move(model, device, precision)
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
