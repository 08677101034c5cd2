"""How fast this machine trains, from a few real steps on a small model of their own. --minutes is sized by it."""

import math
import time
from dataclasses import replace

import torch

from gptlet.model.gpt import GPT, initialize
from gptlet.runtime import Runtime, own_torch_state
from gptlet.settings import Settings
from gptlet.training import recipe
from gptlet.training.matmul import choose_products, training_dtype
from gptlet.training.optimizer import make_optimizer
from gptlet.training.recipe import Speed

TRIALS = [(128, 3e9), (256, 5e10), (768, 8e11)]  # a width, and the FLOPs of a step. A fast device goes on to the next.
LONG_ENOUGH = 0.02  # seconds for a step, of which launching its kernels is then a small part
VOCAB_SIZE, CONTEXT = 2048, 64


def measure_speed(settings: Settings, device: torch.device, world_size: int) -> Speed:
    flops = world_size * _peak_flops(settings, device)
    if device.type == "cpu":  # which launches nothing, and whose overhead `recipe.efficiency` covers
        return Speed(flops)
    # Steps on one short sequence are all launching.
    trial = _trial_settings(settings, TRIALS[0][0])
    one, three = (_step_seconds(replace(trial, n_layer=n_layer), 1, device) for n_layer in (1, 3))
    each_layer = min(max(0, three - one) / 2, one)
    return Speed(flops, one - each_layer, each_layer)


def _peak_flops(settings: Settings, device: torch.device) -> float:
    """The FLOP/s at which one process would train a very wide model. `recipe.efficiency` gives the share of others."""
    for n_embd, step_flops in TRIALS:
        trial = _trial_settings(settings, n_embd)
        sequence_flops = CONTEXT * recipe.flops_per_token(trial.model_config(VOCAB_SIZE))
        rows = max(4, round(step_flops / sequence_flops))
        seconds = _step_seconds(trial, rows, device)
        if seconds >= LONG_ENOUGH:
            break
    return rows * sequence_flops / seconds / recipe.efficiency(trial.n_embd)


def _trial_settings(settings: Settings, n_embd: int) -> Settings:
    """One block, with the run's own options, and its own width if that is known and quick to try."""
    if (settings.n_embd or 0) > 768:
        settings, n_embd = replace(settings, n_embd=None, n_head=None), 768  # type: ignore[arg-type]
    settings = recipe.with_shape(replace(settings, n_layer=1, context=CONTEXT, dropout=0.0), 1, n_embd, CONTEXT)
    # A wide model's real batches are large enough to hide Muon's work.
    optimizer = "adamw" if settings.init or settings.n_embd > 256 else settings.optimizer or "muon"
    settings = replace(settings, min_lr=0.0)
    return replace(
        settings, optimizer=optimizer, lr=1e-4, muon_lr=1e-4, muon_momentum=0.9, beta1=0.9, beta2=0.9, weight_decay=0.1
    )


def _step_seconds(settings: Settings, rows: int, device: torch.device) -> float:
    with own_torch_state(device, tf32=True):
        return _best_step_seconds(settings, rows, Runtime(device, training_dtype(settings, device)))


def _best_step_seconds(settings: Settings, rows: int, runtime: Runtime) -> float:
    """The best of a few, since noise only ever adds, and the first also sets things up."""
    model = GPT(settings.model_config(VOCAB_SIZE))
    initialize(model)
    model.to(runtime.device)
    choose_products(model, settings, runtime)
    optimizer = make_optimizer(model, settings, runtime.dtype)
    ids = torch.randint(VOCAB_SIZE, (rows, CONTEXT), device=runtime.device)

    best, total = math.inf, 0.0
    for step in range(8):
        started = time.perf_counter()
        with runtime.autocast:
            loss = model(ids, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        runtime.synchronize()
        seconds = time.perf_counter() - started
        best, total = min(best, seconds), total + seconds
        if step >= 2 and total > 0.5:
            break
    return best
