"""The kernels of a training step: fused attention, oneDNN's matrix products, and a chunked loss."""

import math
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gptlet.fast.checks import agrees, probe
from gptlet.model.attention import CausalSelfAttention
from gptlet.model.gpt import GPT
from gptlet.runtime import device_of

ATTENTION_CALLS = {"arange", "__getitem__", "matmul", "div", "mul", "gt", "masked_fill", "softmax"}
HEAD_CALLS = {"linear", "matmul"}
FROZEN_HEADS = WeakIdKeyDictionary()  # by the embeddings that they were made from


def use_fused_attention(model: GPT) -> bool:
    """Replace `attend` in every layer where it is unedited, and return whether that is all of them."""
    device = device_of(model)
    q, k, v = probe(3, 2, model.config.n_head, 5, model.config.n_embd // model.config.n_head, device=device)
    inputs = (q, k, v, torch.arange(5, device=device))
    layers = [module for module in model.modules() if isinstance(module, CausalSelfAttention)]
    unedited = [layer for layer in layers if agrees(layer, ["attend"], fused_attend, inputs, ATTENTION_CALLS)]
    attend = _cpu_attend if device.type == "cpu" else fused_attend
    for layer in unedited:
        layer.attend = MethodType(attend, layer)  # type: ignore[method-assign]
    return unedited == layers


def fused_attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """torch's kernel (FlashAttention, on a GPU) never forms the (query, key) weights."""
    if q.shape[2] == k.shape[2]:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    if q.shape[2] == 1 and positions.ndim == 1:  # the newest token of equally long rows sees every key
        return F.scaled_dot_product_attention(q, k, v)
    # is_causal would line the new queries up with the first keys, not with the last.
    visible = torch.arange(k.shape[2], device=k.device) <= positions[..., None, :, None]
    return F.scaled_dot_product_attention(q, k, v, visible.expand(len(q), 1, -1, -1))


def _cpu_attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """A CPU's bfloat16 kernel is slow on short rows, so those go in float32."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= 128:
        with torch.autocast("cpu", enabled=False):
            return fused_attend(layer, q.float(), k.float(), v.float(), positions)
    return fused_attend(layer, q, k, v, positions)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear on a CPU. On AMD processors with AVX-512, oneDNN is over twice as fast as MKL, which torch calls."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _onednn_weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x. oneDNN copies a first factor that is transposed, so the order that copies less is taken."""
    (rows, n_out), n_in = grad.shape, x.shape[1]
    if rows * n_out <= (rows + n_out) * n_in:
        return onednn_linear(grad.T, x.T)
    return onednn_linear(x.T, grad.T).T.contiguous()


class OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad, x_rows = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        return (
            onednn_linear(grad, weight.T).view(x.shape) if for_x else None,
            _onednn_weight_grad(grad, x_rows) if for_weight else None,
            grad.sum(dim=0) if for_bias else None,
        )


def _onednn_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.ndim < 2 or not x.numel() or x.dtype != torch.float32 or not x.is_cpu:  # as an edited model may give
        return F.linear(x, layer.weight, layer.bias)
    return OneDNNLinear.apply(x, layer.weight, layer.bias)


def use_onednn(model: GPT) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:  # a subclass may compute something else
            layer.forward = MethodType(_onednn_forward, layer)  # type: ignore[method-assign]


def use_chunked_loss(model: GPT, onednn: bool = False) -> bool:
    """Replace `loss` if it and the head are unedited, and return whether they are."""
    wte = model.wte.weight
    with torch.no_grad():
        # Targets that the model bets against, so that smoothing or reweighting them shows.
        targets = torch.arange(6, device=wte.device).view(2, 3)
        x = -wte[targets]  # (batch, time, n_embd)
        x *= 10 / F.linear(x, wte).abs().max().clamp(min=1e-9)
        targets[1, 1] = -100
    if not agrees(model, ["loss", "logits"], chunked_loss, (x, targets), {*HEAD_CALLS, "cross_entropy"}, [wte]):
        return False
    model.loss = MethodType(_onednn_loss if onednn else chunked_loss, model)  # type: ignore[method-assign]
    return True


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Few enough rows to spare the memory, and enough to keep the matrix products efficient."""
    return max(512, (2**19 if device.type == "cpu" else 2**27) >> (vocab_size - 1).bit_length())


def chunked_loss(model: GPT, x: Tensor, targets: Tensor, onednn: bool = False) -> Tensor:
    """The head and its mean cross-entropy, a few rows at a time.

    Logits are by far the largest tensor in training: 50,257 numbers for every token. Their gradient is
    simply softmax(logits) - onehot(target), so each chunk can hand on its share and be thrown away.
    """
    wte, kind = model.wte.weight, x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocast else wte.dtype
    # Tensor cores are fastest on multiples of 64. Padding lives here alone, never in the weights.
    padding = -len(wte) % 64 if kind == "cuda" else 0
    x, targets = x.flatten(0, -2), targets.flatten()
    # Most targets of pairs are not scored. Leaving their rows out would make a GPU sync, but costs a CPU nothing.
    if x.is_cpu and not torch.compiler.is_compiling() and 0 < (scored := targets >= 0).sum() < len(x):
        x, targets = x[scored], targets[scored]
    return SummedCrossEntropy.apply(x, wte, targets, dtype, padding, onednn) / (targets >= 0).sum()


def _onednn_loss(model: GPT, x: Tensor, targets: Tensor) -> Tensor:
    return chunked_loss(model, x, targets, onednn=True)


def log_p_and_error(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """log softmax(logits)[wanted], and softmax(logits) - onehot(wanted), which may overwrite the logits."""
    if torch.compiler.is_compiling():  # which fuses all this, but could not fuse a scatter
        log_p, onehot = logits.log_softmax(dim=-1), torch.arange(logits.shape[1], device=logits.device) == wanted
        return log_p.gather(1, wanted), log_p.exp() - onehot.to(log_p.dtype)
    p = torch.softmax(logits, dim=-1, out=logits if logits.is_cpu else None)
    log_p = p.gather(1, wanted).clamp(min=1e-37).log()
    return log_p, p.scatter_add_(1, wanted, -torch.ones_like(log_p))


def _half_head(wte: Tensor, dtype: torch.dtype) -> Tensor:
    """OpenAI's logits sit near -100, where 16 bits are too coarse. Softmax ignores a shift, so the mean is removed."""
    if wte.requires_grad or not wte.is_cpu or torch.compiler.is_compiling():
        return (wte - wte.mean(dim=0)).to(dtype)
    # On a CPU that is half of a small step, so a frozen head is converted once.
    made_from, head = FROZEN_HEADS.get(wte, (None, None))
    if made_from != (wte._version, dtype):
        head = (wte - wte.mean(dim=0)).to(dtype)
        FROZEN_HEADS[wte] = (wte._version, dtype), head
    return head


class SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, wte: Tensor, targets: Tensor, dtype: torch.dtype, padding: int, onednn: bool
    ) -> Tensor:
        vocab_size = len(wte)
        head = wte if dtype == wte.dtype else _half_head(wte, dtype)
        if padding:
            head = F.pad(head, (0, 0, 0, padding))

        total = x.new_zeros((), dtype=wte.dtype)
        frozen = not ctx.needs_input_grad[1]
        x_grads, wte_grad = [], torch.zeros_like(head[:0] if frozen else head, dtype=wte.dtype)
        rows = min(len(x), chunk_rows(vocab_size, x.device))
        # The head's gradient adds up a chunk's rows, all of which may predict one token. No loss scale reaches
        # in here, so the rows are shrunk until that sum is sure to fit in float16.
        shrink = (2**15 / rows / x.abs().amax().float()).clamp(max=1) if dtype == torch.float16 else 1
        # A CPU gets new memory a page at a time, so there the chunks share one buffer.
        buffer = head.new_empty(rows, len(head)) if x.is_cpu and not torch.compiler.is_compiling() else None
        for chunk, wanted in zip(x.to(dtype).split(rows), targets[:, None].split(rows), strict=True):
            scored, wanted = wanted >= 0, wanted.clamp(min=0)  # (rows, 1)
            out = None if buffer is None else buffer[: len(chunk)]
            logits = onednn_linear(chunk, head) if onednn else torch.mm(chunk, head.T, out=out)
            logits = logits.to(wte.dtype)  # (rows, vocab + padding)
            if padding:
                logits[:, vocab_size:] = -math.inf
            log_p, error = log_p_and_error(logits, wanted)
            total = total - (log_p * scored).sum()
            error = error.to(dtype)
            x_grads.append((onednn_linear(error, head.T) if onednn else error @ head) * scored)  # (rows, n_embd)
            if frozen:
                continue
            if onednn:
                wte_grad += _onednn_weight_grad(error, chunk * scored)
            elif dtype == wte.dtype:
                wte_grad.addmm_(error.T, chunk * scored)
            else:
                wte_grad += error.T @ (chunk * (scored * shrink)).to(dtype)
        if dtype == torch.float16:
            wte_grad /= shrink
        ctx.save_for_backward(torch.cat(x_grads).to(x.dtype), wte_grad[:vocab_size])
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, wte_grad = ctx.saved_tensors
        return x_grad * scale, wte_grad * scale if len(wte_grad) else None, None, None, None, None
