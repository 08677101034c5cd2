"""What `make gpu` measures. gpu.py runs each part in a process of its own, and collects what it prints."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

import gptlet
from benchmarks import machine, sampling, training
from benchmarks.common import GPT2, in_turns, random_folder
from gptlet.commands import main
from gptlet.run.folder import read_rows
from gptlet.run.weights import count_parameters, outline_of
from gptlet.runtime import Runtime, choose_dtype
from gptlet.settings import Settings
from gptlet.terminal import size
from gptlet.training.sizing import memory_needs

CUDA = torch.device("cuda", 0)
REAL = torch.cuda.is_available()
CONFIG = GPT2 if REAL else replace(GPT2, context=32, n_layer=2, n_head=2, n_embd=16)


def timed(figure: str) -> str:
    return figure if REAL else "not timed (simulated)"


@contextmanager
def saying_if_eager() -> Iterator[None]:
    """Figures that are called compiled must be so."""
    with redirect_stderr(io.StringIO()) as notes:
        yield
    for line in notes.getvalue().splitlines():
        if "without torch.compile" in line:
            print(f"{line} So the figures below are eager ones.")


def commands(scratch: Path) -> None:
    """As a first user would, with everything left to gptlet."""
    budget = (
        ["--minutes=0.25"] if REAL else ["--steps=20", "--n-embd=32", "--n-layer=1", "--context=16", "--batch-size=4"]
    )
    run = scratch / "first-run"
    with redirect_stderr(sys.stdout) if REAL else nullcontext():  # the plan and its speeds belong in the report
        assert main(["train", "--device=cuda", f"--out={run}", *budget]) == 0
    rows = list(read_rows(run))
    first, best = rows[0]["train_loss"], min(row.get("val_loss", float("inf")) for row in rows)
    print(f"\nThe loss fell from {first:.2f} to {best:.2f}, held out. A sample, drawn on the card:")
    assert (
        best < first and main(["sample", "A function", "--device=cuda", f"--model={run}", "--max-new-tokens=40"]) == 0
    )


def train(scratch: Path, who: str, how: str, optimizer: str) -> None:
    if who == "transformers" and not find_spec("transformers"):
        print("transformers is not installed.")
        return
    shape = batch, context, _ = training.shape(CUDA) if REAL else (2, 32, 4)
    folder, peak_flops = random_folder(scratch, CONFIG), machine.peak_flops(CUDA) if REAL else 1
    runtime = Runtime(CUDA, choose_dtype("auto", CUDA))
    print(f"{batch} x {context} tokens a step on {runtime.describe()}")
    measure = training.theirs if who == "transformers" else partial(training.ours, optimizer=optimizer)
    with saying_if_eager():
        seconds, peak = measure(folder, CUDA, shape, compile=how == "compiled")
    estimate = ""
    if who == "gptlet":
        fixed, each = memory_needs(
            CONFIG, count_parameters(outline_of(CONFIG)), Settings(context=context, batch_size=batch), runtime
        )
        estimate = f" (gptlet estimates {size(fixed + each * batch)})"
    speed = batch * context / seconds
    used = f"{training.utilisation(speed, context, peak_flops):.0%} of the {peak_flops / 1e12:,.0f} TFLOP/s measured"
    print(f"Optimizer: {optimizer}\nTokens/s: {timed(f'{speed:,.0f}')}\nUtilisation: {timed(used)}")
    print(f"Peak memory: {size(peak)}{estimate}")


def lora(scratch: Path) -> None:
    """From random weights, since there may be no network. It reads the built-in text."""
    steps = 40 if REAL else 3
    folder = random_folder(scratch, CONFIG)
    run = gptlet.train(init=folder, out=scratch / "lora", lora=32, steps=steps, eval_tokens=256, device="cuda")
    first, *_, last = rows = list(read_rows(run))
    assert last["val_loss"] < first["val_loss"]
    speed = (rows[-2]["token_count"] - rows[1]["token_count"]) / (rows[-2]["seconds"] - rows[1]["seconds"])
    print(f"The validation loss fell from {first['val_loss']:.2f} to {last['val_loss']:.2f}.")
    print(f"Tokens/s: {timed(f'{speed:,.0f}')}\nPeak memory: {size(torch.cuda.max_memory_allocated(CUDA))}")


def decode(scratch: Path, how: str) -> None:
    folder = random_folder(scratch, CONFIG)
    lm = gptlet.load(folder, "cuda", "auto" if REAL else "float16", compile=how == "compiled")
    rivals = {f"gptlet, {how}": sampling.ours(lm)}
    if how == "eager" and find_spec("transformers"):
        rivals["transformers"] = sampling.transformers_model(folder, CUDA)
    for batch, count in [(1, 128), (16, 64)] if REAL else [(1, 4), (16, 4)]:
        prompts = [lm.tokenizer.encode(f"{row:02} begins a prompt of eight tokens")[:8] for row in range(batch)]
        for name, generate in rivals.items():
            with saying_if_eager():
                generate(prompts, count)  # compiling and recording happen here
            [seconds] = in_turns({name: partial(generate, prompts, count)}, 3).values()
            print(f"Batch {batch}, {name}, tokens/s: {timed(f'{batch * count / seconds:,.0f}')}")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    with nullcontext() if REAL else import_module("tests.simulated_gpu").simulated_gpu("T4"):
        globals()[name](Path(os.environ["GPTLET_SCRATCH"]), *arguments)
