"""Apply the fast paths to a model, for training or for inference."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gptlet.fast.checks import close
from gptlet.fast.compiling import compile_for_training
from gptlet.fast.kernels import use_chunked_loss, use_fused_attention, use_onednn
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, prefill
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import Runtime, device_of, exact_float32
from gptlet.settings import Settings
from gptlet.terminal import note


def accelerate(model: GPT, settings: Settings, runtime: Runtime) -> nn.Module:
    """Return what the training step should call: the model itself or, with several processes, DDP around it."""
    _note_if_forward_is_edited(model)
    fuse_attention(model)
    in_float32 = runtime.device.type == "cpu" and runtime.dtype == torch.float32
    onednn = settings.cpu_matmul == "onednn" and in_float32 and torch.backends.mkldnn.is_available()
    if onednn := onednn and not settings.compile:
        use_onednn(model)
    if not use_chunked_loss(model, onednn):
        note("GPT.loss or GPT.logits has been edited, so it runs as written, without the faster chunked loss.")
    if settings.activation_checkpointing:
        for block in model.h:
            block.forward = MethodType(_checkpointed(type(block).forward), block)
    long_run = (settings.minutes or 0) >= 10 or (settings.steps or 0) >= 2000
    pays = runtime.device.type == "cuda" and long_run and settings.form == "text"
    if pays if settings.compile is None else settings.compile:
        compile_for_training(model, settings, runtime)
    if runtime.world_size == 1:
        return model
    group = dist.new_group(backend="nccl" if runtime.device.type == "cuda" and dist.is_nccl_available() else "gloo")
    unused = _has_unused_weights(model, settings.context)
    return DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True, find_unused_parameters=unused
    )


def fuse_attention(model: GPT) -> bool:
    if not (fused := use_fused_attention(model)):
        note("CausalSelfAttention.attend has been edited, so it runs as written, without the faster fused kernel.")
    return fused


def _note_if_forward_is_edited(model: GPT) -> None:
    """To spare memory and time, evaluation and sampling call the parts of `forward` one by one."""
    ids = torch.arange(2, device=device_of(model))[None]
    with evaluating(model), exact_float32(ids.device):
        if not close(model(ids), model.logits(model.hidden_states(ids)), 1e-5):
            note("Evaluation and sampling will not see the edit to GPT.forward. Move it to hidden_states or logits.")


def _checkpointed(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Activation checkpointing: to save memory, compute the block again in the backward pass."""

    def method(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if block.training:
            return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)
        return forward(block, *args, **kwargs)

    return method


def _has_unused_weights(model: GPT, context: int) -> bool:
    """An edit may leave some. DDP must then be told, or it waits for their gradients."""
    ids = torch.zeros(1, min(context, 8), dtype=torch.long, device=device_of(model))
    with evaluating(model), torch.enable_grad():
        model(ids, ids).backward()
    unused = any(weight.requires_grad and weight.grad is None for weight in model.parameters())
    model.zero_grad()
    return unused


def cache_works(model: GPT) -> bool:
    """Whether decoding with the KV cache gives the logits of a plain pass. An edit may mix tokens behind its back."""
    device, time = device_of(model), min(model.config.context, 6)
    ids = torch.arange(3 * time, device=device).view(3, time)
    with evaluating(model), exact_float32(device):
        expected = model.logits(model.hidden_states(ids))  # (3, time, vocab)
        for lengths in ([time - 1] * 3, [time - 1, time // 2, 1]):  # rows of one length, and ragged ones
            cache = KVCache(3, time, device)
            try:
                prefill(model, cache, {row: tuple(ids[row, :length].tolist()) for row, length in enumerate(lengths)})
                cache.set_lengths(lengths)
                logits = decode(model, cache, ids[range(3), lengths])
            except (RuntimeError, TypeError, ValueError, IndexError):
                return False
            if not close(logits, expected[range(3), lengths], 1e-4):
                return False
    return True
