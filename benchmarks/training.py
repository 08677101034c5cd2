"""Training tokens a second for GPT-2 124M. Each turn has a process of its own, to measure its memory."""

import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch

import gptlet
from benchmarks import machine
from benchmarks.common import GPT2, gpt2_folder, print_table
from gptlet.runtime import Runtime, choose_dtype
from gptlet.toolbox.models.huggingface import open_any_model
from gptlet.training.recipe import flops_per_token

Shape = tuple[int, int, int]  # batch, context and steps. The first third of the steps is not timed.


def shape(device: torch.device) -> Shape:
    if device.type == "cuda":
        large = torch.cuda.mem_get_info(device)[1] > 70e9
        return (32, 1024, 45) if large else (4, 1024, 24)
    return 2, 512, 6  # the save that follows the first step is then not timed


def peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def utilisation(tokens_per_second: float, context: int, peak_flops: float) -> float:
    return tokens_per_second * flops_per_token(replace(GPT2, context=context)) / peak_flops


def ours(folder: Path, device: torch.device, shape: Shape, optimizer: str, compile: bool) -> tuple[float, float]:
    """The real loop, batches and logging included."""
    batch, context, steps = shape
    with tempfile.TemporaryDirectory() as name:
        np.random.default_rng(0).integers(50_000, size=2_000_000).astype("<u2").tofile(f"{name}/train.bin")
        run = gptlet.train(
            f"{name}/train.bin",
            out=f"{name}/run",
            config="gpt2-124m",
            **{name: getattr(open_any_model(str(folder)).config, name) for name in ("n_layer", "n_head", "n_embd")},
            initial_weights="classic",
            tokenizer=folder,
            val_fraction=0,
            eval_every=steps // 3,
            optimizer=optimizer,
            lr=1e-4,
            batch_size=batch,
            micro_batch_size=batch,
            context=context,
            steps=steps,
            device=str(device),
            compile=compile,
        )
        clock = [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    # The host runs ahead of a GPU, but waits for it at each evaluation, which here has nothing to score.
    return (clock[-1] - clock[steps // 3 - 1]) / (steps - steps // 3), peak_memory(device)


def theirs(folder: Path, device: torch.device, shape: Shape) -> tuple[float, float]:
    """transformers as its Trainer runs it: fused attention and fused AdamW. No dropout, as in ours."""
    import transformers

    batch, context, steps = shape
    runtime = Runtime(device, choose_dtype("auto", device))
    torch.backends.cuda.matmul.allow_tf32 = True
    config = transformers.GPT2Config.from_pretrained(folder, embd_pdrop=0.0, resid_pdrop=0.0, attn_pdrop=0.0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    adamw, clock = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(steps):
        ids = torch.randint(50_000, (batch, context), device=device)
        with runtime.autocast:
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        runtime.synchronize()
        clock.append(time.perf_counter())
    return np.diff(clock[steps // 3 - 1 :]).mean(), peak_memory(device)


def report(device: torch.device, rounds: int, scratch: Path, peak_flops: float) -> None:
    folder, (batch, context, _) = gpt2_folder(scratch), shape(device)
    rivals = {"gptlet, AdamW": partial(ours, optimizer="adamw", compile=device.type == "cuda")}
    if device.type == "cuda":  # at a CPU's batch size, orthogonalizing would cost more than the batch
        rivals["gptlet, Muon"], rounds = partial(ours, optimizer="muon", compile=True), 1
    if find_spec("transformers"):
        rivals["transformers, AdamW"] = partial(theirs)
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
