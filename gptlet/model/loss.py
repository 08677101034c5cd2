"""The head and its cross-entropy, worked out a few rows at a time.

Logits are by far the largest tensor in training: 50,257 numbers for every token. Their gradient is
simply softmax(logits) - onehot(target), so each chunk can hand on its share and be thrown away.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -1  # a target that is not scored


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Few enough rows to spare the memory, and enough to keep the matrix products efficient."""
    return max(512, (2**19 if device.type == "cpu" else 2**27) >> (vocab_size - 1).bit_length())


def summed_cross_entropy(x: Tensor, wte: Tensor, targets: Tensor) -> Tensor:
    """The sum of -log softmax(x wteᵀ)[target] over (tokens, n_embd) hidden states."""
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocast else wte.dtype
    # Tensor cores are fastest on multiples of 64. Padding lives here alone, never in the weights.
    padding = -len(wte) % 64 if kind == "cuda" else 0
    return ChunkedCrossEntropy.apply(x, wte, targets, dtype, padding, torch.is_grad_enabled())


def log_p_and_error(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """log softmax(logits)[wanted], and softmax(logits) - onehot(wanted), which may overwrite the logits."""
    if torch.compiler.is_compiling():  # which fuses all this, but could not fuse a scatter
        log_p, onehot = logits.log_softmax(dim=-1), torch.arange(logits.shape[1], device=logits.device) == wanted
        return log_p.gather(1, wanted), log_p.exp() - onehot.to(log_p.dtype)
    p = torch.softmax(logits, dim=-1, out=logits if logits.is_cpu else None)
    log_p = p.gather(1, wanted).clamp(min=1e-37).log()
    return log_p, p.scatter_add_(1, wanted, -torch.ones_like(log_p))


class ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, wte: Tensor, targets: Tensor, dtype: torch.dtype, padding: int, grad: bool
    ) -> Tensor:
        vocab_size = len(wte)
        head = wte
        if dtype != wte.dtype:
            # OpenAI's logits sit near -100, where 16 bits are too coarse. Softmax ignores a shift.
            head = (wte - wte.mean(dim=0)).to(dtype)
        if padding:
            head = F.pad(head, (0, 0, 0, padding))

        total = x.new_zeros((), dtype=wte.dtype)
        x_grads, wte_grad = [], torch.zeros_like(head, dtype=wte.dtype) if grad else head
        rows = min(len(x), chunk_rows(vocab_size, x.device))
        # A CPU gets new memory a page at a time, so there the chunks share one buffer.
        buffer = head.new_empty(rows, len(head)) if x.is_cpu and not torch.compiler.is_compiling() else None
        for chunk, wanted in zip(x.to(dtype).split(rows), targets[:, None].split(rows), strict=True):
            scored, wanted = wanted != IGNORE, wanted.clamp(min=0)  # (rows, 1)
            out = None if buffer is None else buffer[: len(chunk)]
            logits = torch.mm(chunk, head.T, out=out).to(wte.dtype)  # (rows, vocab + padding)
            if padding:
                logits[:, vocab_size:] = -math.inf
            if grad:
                log_p, error = log_p_and_error(logits, wanted)
                error = error.to(dtype)
                x_grads.append(error @ head * scored)  # (rows, n_embd)
                if dtype == wte.dtype:
                    wte_grad.addmm_(error.T, chunk * scored)
                else:
                    wte_grad += error.T @ (chunk * scored)
            else:
                log_p = logits.log_softmax(dim=-1).gather(1, wanted)
            total = total - (log_p * scored).sum()
        if grad:
            ctx.save_for_backward(torch.cat(x_grads).to(x.dtype), wte_grad[:vocab_size])
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, wte_grad = ctx.saved_tensors
        return x_grad * scale, wte_grad * scale, None, None, None, None
