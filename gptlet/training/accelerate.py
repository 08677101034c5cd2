"""Set a model up for the training step: its matrix products, activation checkpointing, torch.compile and DDP."""

from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gptlet.errors import brief, is_out_of_memory
from gptlet.model.gpt import GPT
from gptlet.run.weights import has_gpt2_weights
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.terminal import note
from gptlet.tokens.corpus import Corpus, Tokens
from gptlet.training.matmul import choose_products
from gptlet.training.recipe import Speed, planned_tokens

COMPILE_FROM_SECONDS = 280


def accelerate(model: GPT, settings: Settings, tokens: Tokens, runtime: Runtime) -> nn.Module:
    """Return the module for the training step to call. It shares its weights with `model`."""
    choose_products(model, settings, runtime)
    if settings.activation_checkpointing:
        for block in model.h:
            block.forward = MethodType(_checkpointed_forward, block)

    network: Any = model
    if settings.compile:
        note("The first step compiles the model, which can take minutes.")
        rows_differ_in_length = tokens.row_length(settings.context) != settings.context
        network = _compiled(model, dynamic=rows_differ_in_length)

    if runtime.world_size > 1:
        backend = "nccl" if runtime.device.type == "cuda" and dist.is_nccl_available() else "gloo"
        network = DistributedDataParallel(
            network,
            process_group=dist.new_group(backend=backend),
            gradient_as_bucket_view=True,
            # GPT-2 uses all of its weights in every pass. Make this True if your edit leaves one of those out.
            find_unused_parameters=not has_gpt2_weights(model),
        )
    return network


def _compiled(model: GPT, dynamic: bool) -> nn.Module:
    """Wrap the model in torch.compile. If compiling fails, at the first call, the uncompiled model takes over."""
    from torch._functorch import config

    network: Any = torch.compile(model, dynamic=dynamic)
    compiled_forward = network.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            with config.patch(force_non_lazy_backward_lowering=True):  # so that the backward pass fails here too
                return compiled_forward(*args, **kwargs)
        except Exception as error:  # torch raises many kinds
            if is_out_of_memory(error):
                raise
            note(f"Going on without torch.compile, which failed ({brief(error)}).", every_process=True)
        network.forward = model.__call__
        return model(*args, **kwargs)

    network.forward = forward
    return network


def should_compile(settings: Settings, corpus: Corpus, speed: Speed, runtime: Runtime) -> bool:
    """Whether to use torch.compile. It takes about a minute, so only a CUDA run of several minutes gains by it."""
    if settings.compile is not None or runtime.device.type != "cuda":
        return bool(settings.compile) and can_compile(runtime.device)
    vocab_size, step_tokens = corpus.tokenizer.vocab_size, settings.batch_size * settings.context
    steps = planned_tokens(settings, corpus, speed) / step_tokens
    if not settings.minutes:  # a usual GPU is assumed, so that the same command always does the same
        speed = Speed(flops=runtime.world_size * 1e14, launch_seconds=0.003, layer_launch_seconds=0.001)
    seconds = steps * speed.step_seconds(settings.model_config(vocab_size), step_tokens)
    return seconds >= COMPILE_FROM_SECONDS and can_compile(runtime.device)


def _checkpointed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Activation checkpointing: to save memory, run the block's own forward again in the backward pass."""
    forward = type(block).forward
    if block.training:
        return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)
    return forward(block, *args, **kwargs)


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile works here, tried on one addition. If it fails, a note says why."""
    try:
        torch.compile(lambda x: x + 1, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # torch raises many kinds
        note(f"Going on without torch.compile ({brief(error)}). It needs a C++ compiler, Python.h and on CUDA Triton.")
        return False
    return True
