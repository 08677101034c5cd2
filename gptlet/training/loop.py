"""The training loop: step, evaluate, save. It is the same on a CPU, one GPU or many."""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from gptlet.data.batches import window_starts
from gptlet.evaluation import score_text
from gptlet.hashing import hashed
from gptlet.training.clock import Clock
from gptlet.training.job import Job
from gptlet.training.metrics import Row
from gptlet.training.safekeeping import exit_if_out_of_memory, keep_if_best, log_steps, save, stop_if_diverged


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


def train_step(job: Job, clock: Clock) -> None:
    lr_scale = job.schedule.lr_scale()
    with exit_if_out_of_memory(job, save_first=True):
        loss = accumulate_gradients(job)
    norm = update_weights(job, lr_scale)
    job.state.step += 1
    clock.tick()

    job.log.add_step(loss, norm, lr_scale)
    if job.schedule.is_over() or job.schedule.evaluation_due():
        job.state.owed_row = log_steps(job, hold_last=True)  # it is written with its held-out loss
    elif job.log.is_due():
        log_steps(job)


def held_out_figures(job: Job, clock: Clock) -> Row | None:
    """None if a signal cut the scoring short."""
    if not len(job.corpus.val):
        return {}
    context, most_tokens = job.settings.context, job.settings.eval_tokens
    rows = 2 * job.settings.pass_size(job.runtime.world_size)  # it keeps no activations
    score = score_text(
        job.model, job.corpus.val, job.runtime, context, rows, most_tokens, go_on=lambda _: not clock.request.signal
    )
    return {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte} if score else None


def evaluate(job: Job, clock: Clock, row: Row) -> None:
    """Score the model, keep it if it is the best so far, and complete its step's row of metrics."""
    state, schedule, last = job.state, job.schedule, job.schedule.is_over()
    clock.tick()
    figures = held_out_figures(job, clock)
    schedule.eval_seconds, schedule.evaluated_at = clock.tick(), state.seconds
    if figures is not None:
        row = row | figures | {"seconds": state.seconds}
        stop_if_diverged(job, [row])
        keep_if_best(job, row, must=last)
        job.log.write([row], schedule.progress())
        state.owed_row, state.finished = None, last
        clock.tick()


def train_loop(job: Job, clock: Clock) -> None:
    """Train until the budget is spent or a signal comes."""
    state, schedule = job.state, job.schedule
    while not (state.finished or clock.signal):
        if not state.owed_row:  # a run that was stopped in an evaluation takes that up first
            train_step(job, clock)
        if state.owed_row and not clock.signal:
            evaluate(job, clock, state.owed_row)
        if schedule.save_due() and not (state.finished or clock.signal):
            save(job, must=False)
            schedule.save_seconds, schedule.saved_at = clock.tick(), state.seconds
    save(job, must=True)
