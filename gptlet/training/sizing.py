"""Measure the machine: its training speed, to size a model for --minutes, and the micro-batch that fits its memory."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch

from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.runtime import Runtime, choose_device, free_memory, own_torch_state
from gptlet.settings import Settings
from gptlet.terminal import duration, note, size
from gptlet.training import recipe
from gptlet.training.batches import MicroBatch
from gptlet.training.matmul import choose_products, training_dtype
from gptlet.training.optimizer import make_optimizer
from gptlet.training.recipe import Speed

TRIALS = [(128, 3e9), (256, 5e10), (768, 8e11)]  # a width, and the FLOPs of a step. A fast device goes on to the next.
LONG_ENOUGH = 0.02  # seconds for a step, of which launching its kernels is then a small part
VOCAB_SIZE, CONTEXT = 2048, 64  # of a trial
TrainStep = Callable[..., object]


def measure_speed(settings: Settings, train_step: TrainStep, world_size: int) -> Speed:
    """Time a few calls of `train_step` on a small model. Only --minutes is timed, so other budgets repeat."""
    device = choose_device(settings.device)  # so that a missing device is reported before any work
    if not settings.minutes:
        return Speed()
    for n_embd, step_flops in TRIALS:
        trial = _trial_settings(settings, n_embd)
        sequence_flops = CONTEXT * recipe.flops_per_token(trial.model_config(VOCAB_SIZE))
        rows = max(4, round(step_flops / sequence_flops))
        if (seconds := _step_seconds(trial, train_step, rows, device)) >= LONG_ENOUGH:
            break
    flops = world_size * rows * sequence_flops / seconds / recipe.efficiency(trial.n_embd)
    if device.type == "cpu":  # a CPU launches no kernels, and `recipe.efficiency` covers its overhead
        return Speed(flops)
    trial = _trial_settings(settings, TRIALS[0][0])  # a step on one short sequence times only kernel launches
    one, three = (_step_seconds(replace(trial, n_layer=n_layer), train_step, 1, device) for n_layer in (1, 3))
    each_layer = min(max(0, three - one) / 2, one)
    return Speed(flops, one - each_layer, each_layer)


def _trial_settings(settings: Settings, n_embd: int) -> Settings:
    """Settings for the model to time: one block, with the run's options, and its width if that is small."""
    if (settings.n_embd or 0) > 768:
        settings, n_embd = replace(settings, n_embd=None, n_head=None), 768  # type: ignore[arg-type]
    settings = recipe.with_shape(replace(settings, n_layer=1, context=CONTEXT, dropout=0.0), 1, n_embd, CONTEXT)
    # A wide model's real batches are large enough to hide Muon's work.
    optimizer = "adamw" if settings.init or settings.n_embd > 256 else settings.optimizer or "muon"
    settings = replace(settings, optimizer=optimizer, min_lr=0.0, lr=1e-4, muon_lr=1e-4)
    return replace(settings, muon_momentum=0.9, beta1=0.9, beta2=0.9, weight_decay=0.1)


def _step_seconds(settings: Settings, train_step: TrainStep, rows: int, device: torch.device) -> float:
    """The shortest of a few timed steps. Noise only ever adds time, and so does the first step's set-up."""
    runtime = Runtime(device, training_dtype(settings, device))
    times: list[float] = []
    with own_torch_state(device, tf32=True):
        model = GPT(settings.model_config(VOCAB_SIZE))
        choose_products(model.to(device), settings, runtime)
        optimizer = make_optimizer(model, settings, runtime.dtype)
        ids = torch.randint(VOCAB_SIZE, (rows, CONTEXT), device=device)
        batch = [MicroBatch(inputs=ids, targets=ids, scored=None, fraction=1.0, seed=0)]
        while len(times) < 3 or (len(times) < 8 and sum(times) < 0.5):
            started = time.perf_counter()
            train_step(model, optimizer, batch, 1.0, settings.grad_clip, runtime)
            runtime.synchronize()
            times.append(time.perf_counter() - started)
    return min(times)


def require_time_for_a_step(settings: Settings, given: dict[str, Any], speed: Speed) -> None:
    """Refuse, before tokenizing, a model so large that one step would take far longer than --minutes."""
    if settings.minutes and given.keys() & {"batch_size", "context", "n_layer", "n_embd"}:
        config = GPTConfig(257, settings.context or 32, settings.n_layer or 1, 1, settings.n_embd or 64)
        seconds = (settings.batch_size or 1) * config.context * recipe.flops_per_token(config) / speed.flops
        if seconds > max(10, 2 * 60 * settings.minutes):
            _refuse(settings, f"one step takes {duration(seconds)} or more. Lower --batch-size, or raise --minutes.")


def _refuse(settings: Settings, message: str) -> None:
    """Raise an error or, in a dry run, only print it."""
    require(settings.dry_run, message)
    note(f"This run would be refused here: {message}")


def memory_needs(config: GPTConfig, parameters: int, settings: Settings, runtime: Runtime) -> tuple[float, float]:
    """Estimate training's memory in bytes: the fixed part, and the part for each sequence in a micro-batch."""
    # Weights, gradients and two moments (or Muon's one and its work space), all in float32. DDP adds its buckets.
    fixed = (20 if runtime.world_size > 1 else 16) * parameters
    fixed += 12 * config.vocab_size * config.n_embd  # the tied weights get a gradient as the head and as embeddings
    if settings.lora:  # A frozen weight has no gradient or moments, but in mixed precision it has a 16-bit copy.
        fixed = (4 if runtime.dtype == torch.float32 else 6) * parameters
        adapters = 16 * config.n_layer * config.n_embd * settings.lora  # a block's four matrices have 16 widths in all
        fixed += 20 * adapters
        fixed += (4 if settings.freeze_embeddings else 24) * config.vocab_size * config.n_embd

    # From here on, bytes for one token.
    is_float32 = runtime.dtype == torch.float32
    block = (68 if is_float32 else 44) * config.n_embd  # activations that are kept for the backward pass
    if settings.dropout:
        block += 8 * config.n_embd  # its masks
    block_gradients = block / 4
    if runtime.device.type == "mps":  # whose fused attention has no backward pass, so it keeps the weights
        block += (4 if is_float32 else 6) * config.n_head * settings.context
        block_gradients += 8 * config.n_head * settings.context
    loss = 12 * config.vocab_size  # the log-softmax, its gradient, and that of the logits
    if settings.activation_checkpointing:  # only each block's input is kept, and one block at a time is run again
        token = config.n_layer * 4 * config.n_embd + max(loss, block) + block_gradients
    else:
        token = config.n_layer * block + loss + block_gradients
    return fixed, token * settings.context


def micro_batch_for(
    fixed: float, each: float, parameters: int, settings: Settings, runtime: Runtime, is_given: bool
) -> int:
    """Choose the micro-batch size that fits in every process. A size that the user gave is tried as it is."""
    device, free = runtime.device, free_memory(runtime.device)
    if fixed + each >= free:
        cause = f"training needs about {size(fixed + each)}, and {size(free)} is free."
        total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
        may_fit = (4 if settings.lora else 16) * parameters < total
        way_out = "Choose a smaller model or --context, or try --activation-checkpointing or, to fine-tune, --lora 32."
        if is_given and may_fit:
            note(f"Memory may run out: {cause}")
        elif may_fit:
            _refuse(settings, f"{cause}\n{way_out} To try all the same, give --micro-batch-size 1.")
        else:
            _refuse(settings, f"{cause}\n{way_out}")
    if is_given:
        return settings.micro_batch_size
    [fits] = runtime.all_reduce([max(1, int(0.8 * (free - fixed) / each))], "MIN")
    fast_enough = max(1, int(1.5e9 / each) if device.type == "cpu" else 2**16 // settings.context)  # more is no faster
    # A resumed run keeps its micro-batch where that still fits: dropout depends on it, and it may have been given.
    return min(int(fits), settings.micro_batch_size or min(settings.batch_size, fast_enough))
