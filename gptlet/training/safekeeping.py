"""Keep a run safe: save its best model and its state, and stop cleanly when training goes wrong."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gptlet.errors import Error, brief
from gptlet.evaluation import score_text
from gptlet.files import write_text
from gptlet.model.folder import save_weights
from gptlet.terminal import note
from gptlet.training.job import Job
from gptlet.training.metrics import Row
from gptlet.training.runs import DIVERGED
from gptlet.training.state import save_state

RETRY_WAITS = (1.0, 4.0)  # seconds, before giving up on a save that has no later chance


def _attempt(job: Job, write: Callable[[], None], must: bool) -> bool:
    """A full disk need not end a run, since the old files stand and a later save may work."""

    def attempt() -> bool:
        for wait in (*RETRY_WAITS, 0) if must else (0,):
            try:
                write()
                return True
            except OSError as error:
                failure = f"could not save to {job.folder} ({brief(error)}). Its earlier files are intact."
                time.sleep(wait)
        if must:
            raise Error(f"{failure}\nMake room, and run the same command to go on from the last save.")
        note(f"Training goes on, but it {failure} It will try again.")
        return False

    return job.runtime.from_first(attempt)


def keep_if_best(job: Job, row: Row, must: bool) -> None:
    if "val_loss" in row and (job.best_loss is None or row["val_loss"] < job.best_loss):
        metadata = {key: repr(row[key]) for key in ("step", "val_loss", "val_bits_per_byte")}
        if _attempt(job, lambda: save_weights(job.model, job.folder, metadata), must):
            job.best_loss = row["val_loss"]


def log_steps(job: Job, hold_last: bool = False) -> Row | None:
    """Check and log the steps taken since the last call. Only here does training wait for a GPU."""
    rows = job.log.read_steps()
    stop_if_diverged(job, rows)
    held = rows.pop() if hold_last else None
    job.log.write(rows, job.schedule.progress())
    return held


def save(job: Job, must: bool) -> None:
    log_steps(job)
    if job.best_loss is None and job.state.step:  # no loss has vouched for the last update yet
        context = job.settings.context
        score = score_text(job.model, job.corpus.train, job.runtime, context, batch_size=1, most_tokens=context)
        if score and _ruined(job, score.loss):
            _give_up(job, job.state.step, score.loss)

    def write() -> None:
        job.log.flush()
        if job.best_loss is None:  # with nothing to judge by, the latest model is the best
            save_weights(job.model, job.folder, {"step": str(job.state.step)})
        job.state.loss_scale = job.scaler.state_dict()
        save_state(job.folder, job.state, job.model, job.optimizers)

    if _attempt(job, write, must) and not must:
        job.log.plot_now_and_then()


def _ruined(job: Job, loss: float) -> bool:
    """Five times as bad as guessing at random, or not a number."""
    return not loss <= 5 * math.log(job.model.config.vocab_size)


def stop_if_diverged(job: Job, rows: list[Row]) -> None:
    """This sees every row before anything is saved."""
    for index, row in enumerate(rows):
        if "val_loss" in row:
            loss = row["val_loss"]
        elif math.isfinite(row.get("grad_norm", 0)):
            loss = row.get("train_loss", 0)
        else:
            skipped = job.scaler.is_enabled() and job.scaler.get_scale() >= 1  # as float16 does now and then
            loss = 0 if skipped else math.nan
        if row["step"] and _ruined(job, loss):
            job.log.write(rows[: index + 1], job.schedule.progress())
            _give_up(job, row["step"], loss)


def _give_up(job: Job, step: int, loss: float) -> None:
    rates = "--lr" if job.settings.optimizer == "adamw" else "--lr or --muon-lr"
    message = (
        f"the loss diverged at step {step:,} ({loss:.3g}). {job.folder} keeps the last good model.\n"
        f"Start a new run with a lower {rates}."
    )
    _attempt(job, lambda: write_text(job.folder / DIVERGED, message + "\n"), must=False)
    raise Error(message)


@contextmanager
def exit_if_out_of_memory(job: Job, save_first: bool) -> Iterator[None]:
    """`save_first` is for work that leaves the weights as they were."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        error.__traceback__ = None  # its frames hold the tensors that filled the memory
        if save_first and job.runtime.world_size == 1:
            job.model.zero_grad()
            save(job, must=False)
        smaller = job.settings.pass_size(job.runtime.world_size) // 2
        way_out = f"--micro-batch-size {smaller}" if smaller else "--activation-checkpointing"
        raise Error(
            f"{job.runtime.device} ran out of memory after step {job.state.step:,}. "
            f"To go on from the last save, run the same command with {way_out}."
        ) from None
