"""Training tokens a second for GPT-2 124M. Each turn has a process of its own, to measure its memory."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import machine
from benchmarks.common import GPT2, gpt2_folder, print_table
from gptlet.commands import import_script, keep_freed_memory
from gptlet.model.gpt import GPT
from gptlet.runtime import Runtime, choose_dtype, own_torch_state
from gptlet.settings import Settings, TextSettings
from gptlet.tokens.text import find_text, load_corpus
from gptlet.tokens.tokenizer import load_tokenizer
from gptlet.toolbox.models.huggingface import open_any_model
from gptlet.training.accelerate import accelerate, can_compile
from gptlet.training.batches import get_batch
from gptlet.training.optimizer import make_optimizer
from gptlet.training.recipe import flops_per_token

Shape = tuple[int, int, int]  # batch, context and steps. The first third of the steps is not timed.


def shape(device: torch.device) -> Shape:
    if device.type == "cuda":
        large = torch.cuda.mem_get_info(device)[1] > 70e9
        return (32, 1024, 45) if large else (4, 1024, 24)
    return 2, 512, 6


def peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def utilisation(tokens_per_second: float, context: int, peak_flops: float) -> float:
    return tokens_per_second * flops_per_token(replace(GPT2, context=context)) / peak_flops


def seconds_per_step(step: Callable[[int], object], steps: int, runtime: Runtime) -> float:
    """Only steps are timed: nothing is evaluated, logged or saved."""
    untimed = steps // 3
    with own_torch_state(runtime.device, tf32=True):
        for number in range(steps):
            if number == untimed:
                runtime.synchronize()
                started = time.perf_counter()
            step(number)
        runtime.synchronize()
    return (time.perf_counter() - started) / (steps - untimed)


def ours(folder: Path, device: torch.device, shape: Shape, compile: bool, optimizer: Any) -> tuple[float, float]:
    """train.py's own step and batches, in a process that is set up as that script's is."""
    keep_freed_memory()
    batch, context, steps = shape
    runtime, config = Runtime(device, choose_dtype("auto", device)), open_any_model(str(folder)).config
    settings = Settings(context=context, batch_size=batch, micro_batch_size=batch, optimizer=optimizer)
    settings = replace(settings, compile=compile and can_compile(device))
    settings = replace(settings, lr=1e-4, muon_lr=1e-4, muon_momentum=0.95, beta1=0.9, beta2=0.999, weight_decay=0.01)
    model = GPT(config)
    optimizer = make_optimizer(model.to(device), settings, runtime.dtype)
    tokens = load_corpus(find_text((), ()), TextSettings(), load_tokenizer(str(folder))).train
    network, train_step = accelerate(model, settings, tokens, runtime), import_script("train.py").train_step

    def step(number: int) -> None:
        train_step(network, optimizer, get_batch(tokens, settings, number, runtime), 1.0, 1.0, runtime)

    return seconds_per_step(step, steps, runtime), peak_memory(device)


def theirs(folder: Path, device: torch.device, shape: Shape, compile: bool) -> tuple[float, float]:
    """transformers as its Trainer runs it: fused attention and fused AdamW. No dropout, as in ours."""
    import transformers

    batch, context, steps = shape
    runtime = Runtime(device, choose_dtype("auto", device))
    config = transformers.GPT2Config.from_pretrained(folder, embd_pdrop=0.0, resid_pdrop=0.0, attn_pdrop=0.0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    adamw = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    network = torch.compile(model) if compile and can_compile(device) else model

    def step(number: int) -> None:
        ids = torch.randint(config.vocab_size, (batch, context), device=device)
        with runtime.autocast:
            loss = network(ids, labels=ids, use_cache=False).loss
        runtime.scaler.scale(loss).backward()
        runtime.scaler.unscale_(adamw)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        runtime.scaler.step(adamw)
        runtime.scaler.update()
        adamw.zero_grad()

    return seconds_per_step(step, steps, runtime), peak_memory(device)


def report(device: torch.device, rounds: int, scratch: Path, peak_flops: float) -> None:
    folder, (batch, context, _) = gpt2_folder(scratch), shape(device)
    compile = device.type == "cuda"
    rivals = {"gptlet, AdamW": partial(ours, compile=compile, optimizer="adamw")}
    if device.type == "cuda":  # at a CPU's batch size, orthogonalizing would cost more than the batch
        rivals["gptlet, Muon"], rounds = partial(ours, optimizer="muon", compile=True), 1
    if find_spec("transformers"):
        rivals["transformers, AdamW"] = partial(theirs, compile=compile)
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, measure in rivals.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results[name].append(process.submit(measure, folder, device, shape(device)).result())
            # On a shared machine one moment's peak can be below what training then reaches.
            peak_flops = max(peak_flops, machine.peak_flops(device))

    rows, reference = [], np.median(results["gptlet, AdamW"], axis=0)[0]
    for name, turns in results.items():
        seconds, memory = np.median(turns, axis=0)
        speed = batch * context / seconds
        used = utilisation(speed, context, peak_flops)
        rows.append([name, f"{speed:,.0f} ({seconds / reference:.2f})", f"{memory / 1e9:.1f} GB", f"{used:.0%}"])
    header = ["", "Tokens/s (gptlet's multiple)", "Peak memory", f"Share of {peak_flops / 1e9:,.0f} GFLOP/s"]
    print_table(f"Training, {batch} x {context} tokens a step", header, rows)
