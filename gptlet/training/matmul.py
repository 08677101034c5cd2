"""Faster ways to do a linear layer's matrix product in training: by oneDNN, or in 16 bits. Only rounding differs."""

import functools
import platform
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.model.gpt import GPT
from gptlet.runtime import Runtime, choose_dtype
from gptlet.settings import Settings


@functools.cache
def is_onednn_faster() -> bool:
    """On AMD processors with AVX-512, oneDNN's float32 product is over twice as fast as MKL's, which torch calls."""
    cpuinfo = Path("/proc/cpuinfo")
    vendor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AuthenticAMD" in vendor and has_avx512 and torch.backends.mkldnn.is_available()


def training_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    """The dtype for mixed precision, or float32 for none."""
    if device.type != "cpu":
        return choose_dtype(settings.precision, device)
    if settings.cpu_matmul:
        return choose_dtype(settings.precision, device, bfloat16=settings.cpu_matmul == "bfloat16")
    # In a narrow model, the casts to bfloat16 cost more time than the faster products save.
    return choose_dtype(settings.precision, device, bfloat16=settings.n_embd >= 256)


def choose_products(model: GPT, settings: Settings, runtime: Runtime) -> None:
    """Give the model's linear layers and head the fastest matrix product for this device and dtype."""
    wants_onednn = settings.cpu_matmul == "onednn" if settings.cpu_matmul else is_onednn_faster()
    has_onednn = runtime.device.type == "cpu" and torch.backends.mkldnn.is_available() and not settings.compile
    if runtime.dtype != torch.float32:
        model.head_linear = CentredHead(runtime.dtype) if settings.init else padded_linear
    elif wants_onednn and has_onednn:
        model.head_linear = onednn_linear
        for layer in model.modules():
            if type(layer) is nn.Linear:  # a subclass may compute something else
                layer.forward = MethodType(_onednn_forward, layer)  # type: ignore[method-assign]


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, with its forward and backward products done by oneDNN."""
    if x.ndim < 2 or not x.numel() or x.dtype != torch.float32:  # as an edited model may give
        return F.linear(x, weight, bias)
    return _OneDNNLinear.apply(x, weight, bias)


def _onednn_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return onednn_linear(x, layer.weight, layer.bias)


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. A 1x1 F.conv2d reaches oneDNN too, but takes three times as long on a large vocabulary."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        n_out, n_in = weight.shape
        grad, x_rows = grad.reshape(-1, n_out), x.reshape(-1, n_in)
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _onednn_product(grad, weight.T).view(x.shape)
        if ctx.needs_input_grad[1]:  # grad.T @ x. oneDNN copies a transposed first factor, so take the smaller copy
            if len(grad) * n_out <= (len(grad) + n_out) * n_in:
                weight_grad = _onednn_product(grad.T, x_rows.T)
            else:
                weight_grad = _onednn_product(x_rows.T, grad.T).T.contiguous()
        if ctx.needs_input_grad[2]:
            bias_grad = grad.sum(dim=0)
        return x_grad, weight_grad, bias_grad


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for the head. In 16 bits on CUDA it pads the vocabulary to a multiple of 64, for tensor cores."""
    padding = -len(weight) % 64
    if not (padding and weight.is_cuda and bias is None and torch.is_autocast_enabled("cuda")):
        return F.linear(x, weight, bias)
    padded = F.pad(weight.to(torch.get_autocast_dtype("cuda")), (0, 0, 0, padding))
    return F.linear(x, padded)[..., : len(weight)]


class CentredHead:
    """A fine-tune's head in mixed precision. OpenAI's logits sit near -100, where 16 bits are too coarse.

    So the mean embedding is taken out of the 16-bit product, and its part of the logits is added back in float32.
    That costs a float32 copy of the logits, which a new model is spared: its logits start near 0.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.kept: tuple[Tensor, Tensor, Tensor] | None = None  # a frozen head's row sums, mean and centred weights

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return F.linear(x, weight, bias)
        is_frozen_on_a_cpu = weight.is_cpu and not weight.requires_grad and not torch.compiler.is_compiling()
        mean, centred = self._centre_once(weight) if is_frozen_on_a_cpu else self._centre(weight)
        logits = padded_linear(x, centred) + (x.float() * mean).sum(dim=-1, keepdim=True)
        return logits if bias is None else logits + bias

    def _centre(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        mean = weight.detach().mean(dim=0)
        return mean, (weight - mean).to(self.dtype)

    def _centre_once(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Centre a frozen head once and keep the result, since centring is half of a small step's time."""
        row_sums = weight.sum(dim=1)  # a cheap way to notice a change to the weights
        if self.kept is None or not self.kept[0].equal(row_sums):
            self.kept = (row_sums, *self._centre(weight))
        return self.kept[1:]
