"""The training loop: step, evaluate, save. It is the same on a CPU, one GPU or many."""

import math
import time
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from gptlet.data.batches import window_starts
from gptlet.data.blocks import hashed
from gptlet.evaluation import score_text
from gptlet.training.job import Job
from gptlet.training.safekeeping import exit_if_out_of_memory, keep_if_best, save, stop_if_diverged
from gptlet.training.signals import StopRequest


def accumulate_gradients(job: Job) -> Tensor:
    """Work out the gradient of this step's batch, and return this process's share of its loss."""
    settings, runtime, step = job.settings, job.runtime, job.state.step
    starts = window_starts(len(job.corpus.train), settings.context, settings.batch_size, settings.seed, step)
    mine = starts[runtime.rank :: runtime.world_size]
    share = 1 / settings.step_tokens
    if not len(mine):  # more processes than sequences, but each must join the exchange
        mine, share = starts[:1], 0

    micro_batches = np.array_split(mine, math.ceil(len(mine) / settings.micro_batch_size))
    total = torch.zeros((), device=runtime.device)
    for micro_step, micro_batch in enumerate(micro_batches):
        windows = runtime.to_device(job.corpus.train.windows(micro_batch, settings.context + 1))
        if settings.dropout:
            runtime.seed(hashed("dropout", settings.seed, step, runtime.rank, micro_step))
        # Processes exchange gradients only after the last micro-batch.
        alone = runtime.world_size > 1 and micro_step < len(micro_batches) - 1
        with job.network.no_sync() if alone else nullcontext():
            with runtime.autocast():
                loss = share * job.network(windows[:, :-1], targets=windows[:, 1:])
            job.scaler.scale(loss * runtime.world_size).backward()  # DDP takes a mean, not a sum
        total += loss.detach()
    return total


def update_weights(job: Job, lr_scale: float) -> Tensor:
    """Clip the gradient and follow it. Return its norm before clipping."""
    for optimizer in job.optimizers:
        job.scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.settings.grad_clip or math.inf)
    # After an overflow in float16 both optimizers skip the step, and the scaler lowers its scale.
    overflow = job.scaler.is_enabled() and not norm.isfinite()
    for optimizer in job.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_scale
        if not overflow:
            optimizer.step()
        optimizer.zero_grad()
    job.scaler.update()
    return norm


def evaluate(job: Job, stop: StopRequest) -> dict[str, float] | None:
    """The held-out figures, or None if a signal cut the evaluation short."""
    if not len(job.corpus.val):
        return {}
    context, most_tokens = job.settings.context, job.settings.eval_tokens
    rows = 2 * job.settings.micro_batch_size  # it keeps no activations
    score = score_text(job.model, job.corpus.val, job.runtime, context, rows, most_tokens, lambda _: not stop.signal)
    return {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte} if score else None


def train_loop(job: Job, stop: StopRequest) -> int:
    """Train until the budget is spent and return 0, or until a signal comes and return its number."""
    state, schedule, log = job.state, job.schedule, job.log
    origin = time.perf_counter() - state.seconds
    signal = 0.0

    def tick() -> float:
        """Agree on the first process's clock and on any one's signal. Return the time that passed."""
        nonlocal signal
        before, now = state.seconds, time.perf_counter() - origin if job.runtime.rank == 0 else 0
        state.seconds, signal = job.runtime.combine([now, stop.signal], "MAX")
        return state.seconds - before

    while not state.finished and not signal:
        if state.owed_row is None:  # a run that was stopped in an evaluation takes that up first
            lr_scale = schedule.lr_scale()
            with exit_if_out_of_memory(job, save_first=True):
                loss = accumulate_gradients(job)
            norm = update_weights(job, lr_scale)
            state.step += 1
            tick()
            log.add_step(loss, norm, lr_scale)

        over = schedule.is_over()
        evaluating = over or state.owed_row is not None or schedule.evaluation_due()
        saving = over or signal or schedule.save_due()
        if evaluating or saving or log.is_due():
            rows = log.read_steps()  # the only place where we wait for a GPU
            stop_if_diverged(job, rows)
            if evaluating and rows:
                state.owed_row = rows.pop()
            log.write(rows, schedule.progress())

        if state.owed_row is not None and not signal:
            tick()
            figures = evaluate(job, stop)
            schedule.eval_seconds, schedule.evaluated_at = tick(), state.seconds
            if figures is not None:
                row = state.owed_row | figures | {"seconds": state.seconds}
                stop_if_diverged(job, [row])
                keep_if_best(job, row, must=over)
                log.write([row], schedule.progress())
                state.owed_row, state.finished = None, over
                tick()

        if saving or signal:
            save(job, must=bool(state.finished or signal))
            schedule.save_seconds, schedule.saved_at = tick(), state.seconds
    return int(signal)
