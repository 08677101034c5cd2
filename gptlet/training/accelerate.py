"""Set a model up for the training step: its matrix products, activation checkpointing, torch.compile and DDP."""

import os
import shutil
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gptlet.model.gpt import GPT
from gptlet.run.weights import has_gpt2_weights
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.terminal import note
from gptlet.tokens.corpus import Corpus, Tokens
from gptlet.training.matmul import choose_products
from gptlet.training.recipe import Speed, planned_tokens

COMPILE_FROM_SECONDS = 280
USUAL_GPU = Speed(flops=1e14, launch_seconds=0.003, layer_launch_seconds=0.001)  # an estimate


def accelerate(model: GPT, settings: Settings, tokens: Tokens, runtime: Runtime) -> nn.Module:
    """Return what the training step should call. It shares its weights with `model`."""
    choose_products(model, settings, runtime)
    if settings.activation_checkpointing:
        for block in model.h:
            block.forward = MethodType(_checkpointed_forward, block)

    network: Any = model
    if compiles(settings, runtime):
        note("The first step compiles the model, which can take minutes.")
        rows_differ_in_length = tokens.row_length(settings.context) != settings.context
        network = torch.compile(model, dynamic=rows_differ_in_length)
    elif settings.compile:
        note_no_compiler(runtime.device)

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


def compiles(settings: Settings, runtime: Runtime) -> bool:
    return bool(settings.compile) and can_compile(runtime.device)


def compiling_pays(settings: Settings, corpus: Corpus, speed: Speed, runtime: Runtime) -> bool:
    """Compiling takes a minute or so, and saves a share of the time. So only a run of several minutes repays it."""
    if runtime.device.type != "cuda":
        return False
    vocab_size, step_tokens = corpus.tokenizer.vocab_size, settings.batch_size * settings.context
    steps = planned_tokens(settings, corpus, speed) / step_tokens
    if not settings.minutes:  # nothing is measured, so that the same command always does the same
        speed = replace(USUAL_GPU, flops=runtime.world_size * USUAL_GPU.flops)
    return steps * speed.step_seconds(settings.model_config(vocab_size), step_tokens) >= COMPILE_FROM_SECONDS


def _checkpointed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Activation checkpointing: to save memory, run the block's own forward again in the backward pass."""
    forward = type(block).forward
    if block.training:
        return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)
    return forward(block, *args, **kwargs)


def can_compile(device: torch.device) -> bool:
    """Whether the tools are installed that torch.compile builds its kernels with."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        c_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or shutil.which("cl")
        return has_headers and has_triton() and bool(c_compiler)
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return has_headers and bool(shutil.which(os.environ.get("CXX", usual)))


def note_no_compiler(device: torch.device) -> None:
    tools = "Triton, a C compiler" if device.type == "cuda" else "a C++ compiler"
    note(f"Going on without torch.compile, which needs {tools} and Python's header files.")
