"""Half-precision (16-bit) weights for inference, added when a model is loaded. Skip this on a first read.

Decoding reads every weight once for each token, so halving their size nearly halves its time. There are three modes:

products   Matrix products use 16-bit weights. The residual stream, LayerNorm and softmax stay in float32.
sampling   Like products, but only in passes with a KV cache. This is a CPU's default, so scoring there is float32.
stream     The residual stream is in 16 bits too, and the head in float32. This is for an uncompiled GPU, where
           casting around each product would launch two thirds more kernels. An edited model never gets it.

The mean KL divergence of GPT-2 from float32 is 4e-7 with float16 products, 4e-6 as a stream, and over 1e-4 in bfloat16.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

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
Mode = Literal["products", "sampling", "stream"]
BAG = 192  # outputs, whose sums fit in a processor's registers


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def _product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, one_row: bool) -> Product:
    """Return a linear layer as a function that uses 16-bit weights."""
    if one_row:
        return _one_row_product(weight, bias)
    if dtype == torch.float16 and _can_pack(weight.device):  # float16 weights, float32 sums
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default.op  # without Python's checks of each call
        return lambda x: multiply(x, packed)
    half_weight = weight.to(dtype)
    half_bias = None if bias is None else bias.to(dtype)
    return lambda x: F.linear(x.to(dtype), half_weight, half_bias).float()


def _one_row_product(weight: Tensor, bias: Tensor | None) -> Product:
    """Return W x + b for a single row x, as a weighted sum of W's columns: the fastest kernel with AVX-512."""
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
    """Return the head with 16-bit weights. The logits' common part, near -100 in GPT-2, stays in float32."""
    mean = wte.mean(dim=0, keepdim=True)
    # Packing is three times as fast in slices, which fit in the processor's cache.
    parts = wte.split(8192 if _can_pack(wte.device) else len(wte))
    slices = [_product(rows - mean, None, dtype, one_row) for rows in parts]
    return lambda x: torch.cat([product(x) for product in slices], dim=-1).add_(F.linear(x, mean))


def _in_half_stream(layer: Any, dtype: torch.dtype) -> Product:
    """Return a layer as a function whose weights, input and output are all in 16 bits."""
    weight = layer.weight.to(dtype)
    if isinstance(layer, nn.Embedding):
        return lambda ids: F.embedding(ids, weight)
    bias = layer.bias.to(dtype)
    if isinstance(layer, nn.Linear):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    return lambda x: F.layer_norm(x.to(dtype), weight.shape, weight, bias, layer.eps)


class HalfWeights:
    """Gives a model's layers and its head 16-bit copies of their weights."""

    def __init__(self, model: GPT, dtype: torch.dtype, mode: Mode) -> None:
        self.dtype, self.mode, self.head = dtype, mode, model.wte
        self.has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        self.has_cache = False  # in the forward pass that is running
        self.products: dict[bool, dict[nn.Module, Product]] = {}  # by whether they are for one row, and by layer
        kinds = (nn.Linear, nn.LayerNorm, nn.Embedding) if mode == "stream" else (nn.Linear,)
        # By their exact type, since a subclass may compute something else.
        self.layers = [layer for layer in model.modules() if type(layer) in kinds and layer is not model.ln_f]
        for layer in self.layers:
            layer.forward = partial(self.forward, layer)
        if mode == "stream":
            model.ln_f.register_forward_pre_hook(_to_float32)
        else:
            model.head_linear = self.head_linear
        if mode == "sampling":
            model.register_forward_pre_hook(self._note_cache, with_kwargs=True)
        else:
            self.convert(one_row=False)

    def _note_cache(self, model: GPT, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_cache = kwargs.get("cache") is not None

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        one_row = False
        if self.mode == "sampling":
            is_decoding = x.ndim == 3 and x.shape[1] == 1
            # With AVX-512 one row has its own copies, and a prompt is not worth a second set.
            if not self.has_cache or (self.has_avx512 and not is_decoding):
                multiply = onednn_linear if is_onednn_faster() and x.numel() >= 64 * x.shape[-1] else F.linear
                return multiply(x, layer.weight, getattr(layer, "bias", None))
            one_row = self.has_avx512 and len(x) == 1
        if one_row not in self.products:
            self.convert(one_row)
        return self.products[one_row][layer](x)

    def head_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_tied = weight is self.head.weight and bias is None  # an edited model's may not be
        return self.forward(self.head, x) if is_tied else F.linear(x, weight, bias)

    def convert(self, one_row: bool) -> None:
        @torch.no_grad()
        def product_of(layer: Any) -> Product:
            if self.mode == "stream":
                return _in_half_stream(layer, self.dtype)
            if layer is self.head:
                return _head_product(layer.weight, self.dtype, one_row)
            return _product(layer.weight, layer.bias, self.dtype, one_row)

        layers = list(dict.fromkeys([self.head, *self.layers]))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing a matrix takes one core
            map_layers = pool.map if self.head.weight.is_cpu else map  # MPS allows only one thread
            self.products[one_row] = dict(zip(layers, map_layers(product_of, layers), strict=True))


def _to_float32(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def _move(model: GPT, device: torch.device, precision: str) -> None:
    """Move the model to a GPU. If memory is short, the linear layers keep only their 16-bit weights."""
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
def place_for_inference(
    model: GPT, device: torch.device, precision: str, is_eager_gpt2: bool = False, kind: type = HalfWeights
) -> Any:
    """Move a model from the CPU to `device`, and return the 16-bit weights that `precision` gives it, if any."""
    mode: Mode = "sampling" if precision == "auto" and _can_pack(device) else "products"
    if precision == "auto":  # never bfloat16, whose 8 bits of precision do change the results
        parameters = count_parameters(model)
        has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
        is_large = parameters > 10_000_000  # a smaller model fits in the processor's cache
        is_faster = (_can_pack(device) or has_tensor_cores) and is_large
        is_too_large = device.type != "cpu" and 5 * parameters > free_memory(device)
        precision = "float16" if is_faster or is_too_large else "float32"
    if device.type != "cpu":
        _move(model, device, precision)
        mode = "stream" if precision == "float16" and is_eager_gpt2 else mode
    return None if precision == "float32" else kind(model, getattr(torch, precision), mode)
