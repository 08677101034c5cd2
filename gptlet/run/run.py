"""`Run` is all that the loop in train.py sees of time, disk and terminal."""

import functools
import math
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch.optim import Optimizer

from gptlet.errors import Error, is_out_of_memory, require
from gptlet.files import write_text
from gptlet.model.gpt import GPT
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.claim import take_new_folder
from gptlet.run.folder import DIVERGED, Row, State, checkpoint_metadata, in_sweep, kept_figures, read_rows, read_run
from gptlet.run.log import Figures, Log, scalars
from gptlet.run.plan import Plan, print_plan
from gptlet.run.plot import plot_losses
from gptlet.run.samples import Samples
from gptlet.run.saving import Saver, write_start
from gptlet.run.wandb_log import TIMEOUT, WandbLog, wandb_config
from gptlet.runtime import Runtime, own_torch_state
from gptlet.terminal import duration, note, plural, working
from gptlet.training.accelerate import should_compile
from gptlet.training.batches import eval_batches
from gptlet.training.evaluate import Batches, evaluate
from gptlet.training.schedule import lr_scale


@contextmanager
def open_run(plan: Plan, runtime: Runtime) -> Iterator["Run"]:
    """Around the whole of training: take the folder, say how the run ended, and explain what went wrong."""
    if not plan.claim.stored:
        plan.folder.location = runtime.on_rank0(lambda: take_new_folder(plan.claim, plan.settings.out))
    for folder in (plan.folder.path, plan.corpus.folder):
        [all_see_it] = runtime.all_reduce([folder.is_dir()], "MIN")
        require(all_see_it, f"some processes cannot see {folder}. Put it, or GPTLET_CACHE, on a disk that all share.")
    print_plan(plan, runtime)
    run = Run(plan, runtime)
    with own_torch_state(runtime.device, tf32=True), run.cleanup:
        try:
            yield run
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            error.__traceback__ = None  # its frames hold the tensors that filled the memory
            raise run.out_of_memory() from None
        run.finish()
    if number := run.budget.signal or run.budget.own_signal:  # end as the signal would have, now that all is saved
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class Run:
    """Every process has one, and calls the same methods in the same order. Only rank 0 writes and prints."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.plan, self.corpus, self.runtime = plan, plan.corpus, runtime
        self.settings = replace(plan.settings, compile=should_compile(plan.settings, plan.corpus, plan.speed, runtime))
        self.state = plan.claim.state or State()
        self.budget = Budget(self.settings, plan.corpus, self.state, runtime)
        self.cleanup = ExitStack()
        self.is_whole = False  # whether the weights are those of a finished step, and so may be saved
        self.is_compiling = bool(self.settings.compile)  # until the first step has been taken
        self.saved_step, self.plotted_at = self.state.step, self.state.seconds

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.state.step

    def track(self, model: GPT, optimizer: Optimizer, **others: Any) -> None:
        """Restore these if the run resumes, and save them from here on. `others` need `state_dict` and its loader."""
        self.model, self.optimizer = model, optimizer
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "is_whole", False))
        self.checkpoint = Checkpoint(self.plan.folder, model, optimizer, others)
        self.saver = Saver(model, self.plan, self.runtime)
        self.samples = Samples(model, self.plan, self.budget)
        if self.plan.claim.state:
            self.checkpoint.restore(self.plan.claim.checkpoint)
            if self.state.loss_scale:
                self.runtime.scaler.load_state_dict(self.state.loss_scale)

    def start(self) -> None:
        """Write the run's first files, and then start the clock."""
        plan, runtime = self.plan, self.runtime
        runtime.on_rank0(lambda: write_start(plan, self.state, runtime.describe()))
        if self.step == 0 and not self.settings.init:  # the weights to fall back on, should the first step diverge
            self.saver.attempt(lambda: self.checkpoint.save(self.state), required=True)
        self.log = Log(plan.folder, self.budget, self.cleanup.enter_context(working("starting", total=1)))
        if runtime.rank == 0 and (self.settings.wandb or in_sweep()):
            config = wandb_config(*read_run(plan.folder.path), plan.claim.code, plan.parameter_count)
            self.log.wandb = WandbLog(
                plan.folder, self.settings.wandb, plan.claim.metadata["wandb_id"], config, TIMEOUT
            )
        self.cleanup.enter_context(self.budget.running())
        self.cleanup.push(self._close_log)

    def lr_scale(self) -> float:
        """The share of the peak learning rate for the step that begins now."""
        return lr_scale(self.settings, self.budget.steps_done, self.budget.progress(), self.budget.step_progress())

    def end_step(self, figures: Figures) -> None:
        """Count a step, and log its figures."""
        if self.state.pending_eval:  # the loop has skipped an evaluation
            self.log.write([self.state.pending_eval])
        self.state.step += 1
        self.budget.tick(counts=not self.is_compiling)
        self.state.pending_eval, self.is_whole, self.is_compiling = None, True, False
        first, last = self.optimizer.param_groups[0], self.optimizer.param_groups[-1]
        rates = {"lr": float(first["lr"])} | ({"muon_lr": last["lr"]} if "parts" in last else {})  # only Muon has parts
        self.log.steps.append((self.log.new_row() | rates, scalars(figures)))
        if self.settings.keep_every and self.step % self.settings.keep_every == 0:
            self.saver.keep_copy(self.step)
        if self.samples.is_due():
            self._draw_samples()
        if self.budget.is_spent() or self.budget.evaluation_due():
            self.state.pending_eval = self._log_steps(hold_last=True)
            self.budget.tick()
        elif self.log.is_due():
            self._log_steps()

    def evaluation_due(self) -> bool:
        return self.state.pending_eval is not None and not self.budget.signal

    def val_batches(self) -> Batches:
        """The validation text. It is cut short by Ctrl-C, and `record` then drops the result."""
        settings, runtime = self.settings, self.runtime
        rows = settings.pass_size(runtime.world_size)
        batches = eval_batches(self.corpus.val, settings.context, rows, settings.eval_tokens, runtime)
        return takewhile(lambda _: not self.budget.own_signal, batches)

    def record_original(self, figures: Figures) -> None:
        """Log the figures of the model that a fine-tune starts from. That model is never the one that is kept."""
        self.budget.eval_seconds = self.budget.tick()
        if figures and not self.budget.signal:
            self.log.write([self.log.new_row() | {key: float(value) for key, value in scalars(figures).items()}])

    def record(self, figures: Figures) -> None:
        """Log an evaluation's figures, and keep the model unless an earlier one had a lower `val_loss`."""
        state, budget = self.state, self.budget
        is_last = budget.is_spent()
        require(state.pending_eval, "run.record needs run.evaluation_due(). To evaluate more often, use --eval-every.")
        budget.eval_seconds = budget.tick()
        budget.evaluated_at = state.seconds
        if budget.signal:
            return
        row = (state.pending_eval or {}) | {key: float(value) for key, value in scalars(figures).items()}
        row["seconds"] = state.seconds
        self._stop_if_diverged([row])
        self.saver.keep_if_best(row, required=is_last)
        self.log.write([row])
        state.pending_eval = None
        state.finished = is_last
        budget.tick()

    def is_over(self) -> bool:
        """Whether the budget is spent, or a signal has come."""
        has_taken_last_step = self.state.pending_eval is not None and self.budget.is_spent()
        return self.state.finished or has_taken_last_step or bool(self.budget.signal)

    def save_due(self) -> bool:
        return self.step != self.saved_step and self.budget.save_due()

    def save(self) -> None:
        """Write a checkpoint. But for the first and the last, a failure is only noted."""
        if self.is_over() and self.evaluation_due():  # the loop has skipped the last evaluation
            self.record({})
        self._save(required=self.is_over() or self.step == 1)
        self.budget.save_seconds = self.budget.tick()
        self.budget.saved_at = self.state.seconds

    def finish(self) -> None:
        folder, state = self.plan.folder.path, self.state
        if not state.finished:
            note(f"Stopped and saved at step {state.step:,} in {folder}. The same command goes on from there.")
            return
        self._draw_samples()
        if not self.budget.steps and self.budget.steps_done >= self.budget.step_limit:
            note("Stopped early, since the text is used up. More text would help; more time would not.")
        kept, original = kept_figures(folder), next(read_rows(folder), {})
        note(f"Trained {plural(state.step, 'step')} in {duration(state.seconds)}.")
        what = f"{folder} keeps the {self.settings.keep} model, from step {int(kept.get('step', 0)):,}"
        loss, bits = (float(kept.get(key, "nan")) for key in ("val_loss", "val_bits_per_byte"))
        note(f"{what}: validation loss {loss:.3f}, {bits:.3f} bits per byte." if "val_loss" in kept else f"{what}.")
        if original.get("step") == 0 and "val_loss" in kept:
            note(f"Validation loss was {original['val_loss']:.3f} before fine-tuning, and is {loss:.3f} after.")
        note(f'To sample from it: gptlet sample --model {shlex.quote(str(folder))} "Your prompt"')

    def out_of_memory(self) -> Error:
        """Save if the weights are whole, and return the error to raise."""
        if self.is_whole and self.runtime.world_size == 1:
            self.model.zero_grad()
            with suppress(RuntimeError, MemoryError):  # there may be no room for that either
                self._save(required=False)
        smaller = self.settings.pass_size(self.runtime.world_size) // 2
        way_out = f"--micro-batch-size {smaller}" if smaller else "--activation-checkpointing"
        cause = f"{self.runtime.device} ran out of memory after step {self.step:,}."
        return Error(f"{cause} To go on from the last checkpoint, run the same command with {way_out}.")

    def _draw_samples(self) -> None:
        if self.runtime.rank == 0:
            self.samples.draw()
            if self.log.wandb:
                self.log.wandb.log_samples()

    def _log_steps(self, hold_last: bool = False) -> Row | None:
        """Check and log the steps taken since the last call. Only here does training wait for a GPU."""
        rows = self.log.read_steps()
        self._stop_if_diverged(rows)
        held = rows.pop() if hold_last else None
        self.log.write(rows)
        return held

    def _save(self, required: bool) -> None:
        if self.step == 0:  # there is nothing to keep yet
            return
        self._log_steps()
        if self.saver.best_loss is None and self.saver.kept_step != self.step:  # no validation loss vouches for these
            self._stop_if_diverged([{"step": self.step, "val_loss": self._plain_loss()}], is_logged=False)
            self.saver.keep({"step": self.step}, required)
        self.saved_step, self.state.loss_scale = self.step, self.runtime.scaler.state_dict()
        self.saver.attempt(self._write_checkpoint, required)
        if self.state.seconds - self.plotted_at >= 300:
            self._plot()

    def _write_checkpoint(self) -> None:
        self.log.flush()  # first, so that no saved step lacks its row
        self.checkpoint.save(self.state)

    def _plot(self) -> None:
        self.plotted_at = self.state.seconds
        with suppress(OSError):
            if self.runtime.rank == 0:
                plot_losses(self.plan.folder.path)

    def _close_log(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(OSError):
            self.log.flush()
        if kind is not KeyboardInterrupt:  # after a second Ctrl-C nothing more is worth waiting for
            self._plot()
            if self.log.wandb:
                self.log.wandb.finish(exit_code=int(kind is not None))

    def _plain_loss(self) -> float:
        """The cross-entropy of one window of the training text."""
        batches = eval_batches(self.corpus.train, self.settings.context, 1, self.settings.context, self.runtime)
        return evaluate(self.model, batches, self.corpus.tokenizer, self.runtime).get("val_loss", 0)

    def _stop_if_diverged(self, rows: list[Row], is_logged: bool = True) -> None:
        """A loss that is five times that of guessing, or not a number. This sees every row before anything is saved."""
        limit, scaler = 5 * math.log(self.plan.config.vocab_size), self.runtime.scaler
        plain_loss = functools.cache(self._plain_loss)
        for index, row in enumerate(rows):
            loss = row["val_loss"] if "val_loss" in row else row.get("train_loss", 0)
            if "val_loss" not in row and not math.isfinite(row.get("grad_norm", 0)):
                loss = 0 if scaler.is_enabled() and scaler.get_scale() >= 1 else math.nan  # float16 skips such a step
            elif "val_loss" not in row and limit < loss < math.inf:  # an edited loss may simply be large
                loss = plain_loss()
            if not loss <= limit:
                self.log.write(rows[: index + 1] if is_logged else [])
                raise self._give_up(f"the loss diverged at step {row['step']:,} ({loss:.3g}).")

    def _give_up(self, cause: str) -> Error:
        folder = self.plan.folder
        has_model = bool(self.plan.claim.state) or self.saver.kept_step is not None
        if not has_model and not self.settings.init:
            self.runtime.on_rank0(lambda: self.checkpoint.restore(checkpoint_metadata(folder.path)))
            has_model = self.saver.keep({"step": 0}, required=False)
        kept = f" {folder.location} keeps the last good model." if has_model else ""
        rates = "--lr" if self.settings.optimizer == "adamw" else "--lr or --muon-lr"
        message = f"{cause}{kept}\nStart a new run with a lower {rates}."
        self.saver.attempt(lambda: write_text(folder.path / DIVERGED, message + "\n"), required=False)
        return Error(message)
