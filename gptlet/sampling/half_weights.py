"""Sixteen-bit weights for inference, added at load time.

Decoding reads every weight once for each token, so halving them nearly halves its time. Only the
matrix products change: sums of residuals, LayerNorm and softmax stay in float32.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.errors import require
from gptlet.model.gpt import GPT
from gptlet.run.weights import count_parameters
from gptlet.runtime import free_memory
from gptlet.terminal import count, size
from gptlet.training.matmul import checksum, is_onednn_faster, onednn_linear

Product = Callable[[Tensor], Tensor]
BAG = 192  # outputs, whose sums fit in a processor's registers


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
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
    parts = (rows - mean for rows in wte.split(8192 if _can_pack(wte.device) else len(wte)))
    slices = [_one_row_product(rows, None) if one_row else _product(rows, None, dtype) for rows in parts]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


class HalfLinear:
    """A layer's product with a 16-bit copy of its weights. The layer keeps its own in float32, for training."""

    def __init__(self, layer: nn.Linear | nn.Embedding, owner: "HalfWeights") -> None:
        self.layer = layer  # an Embedding is the tied head
        self.owner = owner
        self.products: dict[bool, Product] = {}  # by whether they are for one row

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.layer, "bias", None)

    def __call__(self, x: Tensor) -> Tensor:
        owner = self.owner
        if owner.is_on and not torch.is_grad_enabled():
            is_decoding = x.ndim == 3 and x.shape[1] == 1
            if is_decoding or not owner.decoding_only:
                one_row = owner.decoding_only and len(x) == 1
                if one_row not in self.products:
                    owner.convert(one_row)
                return self.products[one_row](x)
            if is_onednn_faster() and x.numel() >= 64 * x.shape[-1]:
                return onednn_linear(x, self.layer.weight, self.bias)
        return F.linear(x, self.layer.weight.to(x.dtype), self.bias)

    def as_head(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self(x) if weight is self.layer.weight and bias is None else F.linear(x, weight, bias)

    @torch.no_grad()
    def convert(self, one_row: bool) -> None:
        if isinstance(self.layer, nn.Embedding):
            self.products[one_row] = _head_product(self.layer.weight, self.owner.dtype, one_row)
        elif one_row:
            self.products[one_row] = _one_row_product(self.layer.weight, self.bias)
        else:
            self.products[one_row] = _product(self.layer.weight, self.bias, self.owner.dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model converts its own weights."""
        return vars(self) | {"products": {}}


class HalfWeights:
    """Gives a model's linear layers and its head their 16-bit products, and keeps those true to its weights."""

    def __init__(self, model: GPT, dtype: torch.dtype, decoding_only: bool) -> None:
        self.dtype = dtype
        # On a CPU, reading a prompt is bound by arithmetic and not by memory, so it need not wait for the copies.
        self.decoding_only = decoding_only
        self.is_on = True
        self.made_from: Tensor | None = None  # the checksum of the weights that were copied
        head = HalfLinear(model.wte, self)
        model.head_linear = head.as_head
        self.linears = [head]
        for layer in model.modules():
            if type(layer) is nn.Linear:  # a subclass may compute something else
                self.linears.append(HalfLinear(layer, self))
                layer.forward = self.linears[-1]  # type: ignore[method-assign, assignment]
        model.register_forward_pre_hook(self._drop_if_changed, with_kwargs=True)

    def convert(self, one_row: bool) -> None:
        if self.made_from is None:
            self.made_from = self._checksum()
        if not self.made_from.is_cpu:  # MPS allows only one thread
            for linear in self.linears:
                linear.convert(one_row)
            return
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing a matrix takes one core
            list(pool.map(lambda linear: linear.convert(one_row), self.linears))

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def _checksum(self) -> Tensor:
        return torch.cat([checksum(linear.layer.weight, linear.bias) for linear in self.linears])

    def _drop_if_changed(self, model: GPT, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Once for each text that is begun, and not for each token that is added to it."""
        cache = kwargs.get("cache")
        if self.made_from is None or (cache is not None and cache.longest > 0):
            return
        if self.decoding_only and cache is None and args and args[0].shape[1] > 1:  # the copies will not be used
            return
        if not self.made_from.equal(self._checksum()):
            self.made_from = None
            for linear in self.linears:
                linear.products.clear()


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
    require(
        1.1 * needed < free,
        f"{count(parameters)} parameters in {precision} need about {size(1.1 * needed)}, and {device} has "
        f"{size(free)} free. Use {way_out}.",
    )
    model.to(device)


@torch.no_grad()
def place_for_inference(model: GPT, device: torch.device, precision: str) -> HalfWeights | None:
    """Move a model from the CPU to `device`, and give it 16-bit weights if `precision` calls for them."""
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
    if precision == "float32":
        return None
    half_weights = HalfWeights(model, getattr(torch, precision), decoding_only)
    if not decoding_only:
        half_weights.convert(one_row=False)
    return half_weights
