"""`Run` does the training loop's bookkeeping: the budget, logging, checkpoints, and keeping the best model."""

import math
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch.optim import Optimizer

from gptlet import __version__
from gptlet.edits import write_copy
from gptlet.errors import Error, brief, is_out_of_memory, require
from gptlet.files import draft_folder, write_text
from gptlet.hub import WEIGHTS
from gptlet.model.gpt import GPT
from gptlet.run import folder as run_files
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.claim import take_new_folder
from gptlet.run.folder import CHECKPOINT, DIVERGED, Row, State
from gptlet.run.huggingface import save_model
from gptlet.run.log import Figures, Log
from gptlet.run.plan import Plan, print_plan
from gptlet.runtime import Runtime, own_torch_state
from gptlet.terminal import duration, note, note_once, plural, working
from gptlet.training.accelerate import should_compile
from gptlet.training.batches import eval_batches
from gptlet.training.evaluate import Batches, evaluate
from gptlet.training.schedule import lr_scale


@contextmanager
def open_run(plan: Plan, runtime: Runtime) -> Iterator["Run"]:
    """Yield a Run, in a locked folder. Afterwards, report how it ended, or what to do if memory ran out."""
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
    """A run in progress.

    With several GPUs, each has its own process and Run, and all call the same methods in the same order.
    Only the first process (rank 0) writes and prints.
    """

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.plan, self.corpus, self.runtime = plan, plan.corpus, runtime
        self.settings = replace(plan.settings, compile=should_compile(plan.settings, plan.corpus, plan.speed, runtime))
        self.state = plan.claim.state or State()
        self.first_step = self.state.step
        self.budget = Budget(self.settings, plan.corpus, self.state, runtime)
        self.cleanup = ExitStack()
        self.is_whole = False  # whether the weights are those of a finished step, and so may be saved
        self.kept_step: int | None = None  # of the model that this process wrote last
        self.best_loss = plan.best_loss  # the kept model's validation loss, or infinity if none was chosen by it
        self.loss_limit = 5 * math.log(plan.config.vocab_size)  # five times the loss of guessing

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.state.step

    def track(self, model: GPT, optimizer: Optimizer, **others: Any) -> None:
        """Load these from the checkpoint, if any, and save them in each later one.

        Each of `others` needs `state_dict` and `load_state_dict`.
        """
        self.model, self.optimizer = model, optimizer
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "is_whole", False))
        self.log = Log(self.plan, self.budget, model)
        self.checkpoint = Checkpoint(model, optimizer, others)
        if self.plan.claim.state:
            self.checkpoint.restore(self.plan.folder.path, self.plan.claim.checkpoint)
        if self.state.loss_scale:
            self.runtime.scaler.load_state_dict(self.state.loss_scale)

    def start(self) -> None:
        """Write the run's first files, and then start the clock."""
        self.runtime.on_rank0(self._write_first_files)
        if self.step == 0 and not self.settings.init:  # the weights to fall back on, should the first step diverge
            self._write("the checkpoint", self._write_checkpoint)
        self.log.open(bar=self.cleanup.enter_context(working("starting", total=1)))
        self.budget.start(self.cleanup)
        self.cleanup.push(self.log.close)

    def lr_scale(self) -> float:
        """The share of the peak learning rate for the step that begins now."""
        return lr_scale(self.settings, self.budget.steps_done, self.budget.progress(), self.budget.step_progress())

    def end_step(self, figures: Figures) -> None:
        """Count a step, and log its figures. If an evaluation is due, its row waits for `record` to add `val_loss`."""
        self._write_pending_row()  # in case the loop has skipped an evaluation
        was_compiling = self.step == self.first_step and self.settings.compile
        self.state.step += 1
        self.is_whole = True
        self.budget.tick(counts=not was_compiling)
        self.log.add_step(self.optimizer, figures)
        if self.settings.keep_every and self.step % self.settings.keep_every == 0:
            self._write(f"the model of step {self.step}", self._write_model_copy)
        if self.log.sample_due():
            self.log.write_samples()
        if self.budget.is_spent() or self.budget.calls_for_evaluation():
            rows = self.log.read_steps()
            self.state.pending_eval = rows.pop()
            self.log.write(rows)
            self.budget.tick()
        elif self.log.is_due():
            rows = self.log.read_steps()
            self.log.write(rows)
            self._check_losses(rows[-1])

    def evaluation_due(self) -> bool:
        """Whether to measure the validation loss now. `end_step` has decided that."""
        return self.state.pending_eval is not None and not self.budget.signal

    def val_batches(self) -> Batches:
        """The batches of validation text. Ctrl-C cuts them short, and `record` then drops the result."""
        rows = self.settings.pass_size(self.runtime.world_size)
        batches = eval_batches(self.corpus.val, self.settings.context, rows, self.settings.eval_tokens, self.runtime)
        return takewhile(lambda _: not self.budget.own_signal, batches)

    def record_original(self, figures: Figures) -> None:
        """Log the figures of the model that a fine-tune starts from. That model is never the one that is kept."""
        self.budget.eval_seconds = self.budget.tick()
        self.state.start_seconds = self.state.seconds  # the warm-up begins with the first step
        if figures and not self.budget.signal:
            self.log.write([self.log.new_row(figures)])

    def record(self, figures: Figures) -> None:
        """Log an evaluation's figures, and keep the model unless an earlier one had a lower `val_loss`."""
        state, budget = self.state, self.budget
        if not state.pending_eval:
            raise Error("run.record needs run.evaluation_due(). To evaluate more often, use --eval-every.")
        is_last = budget.is_spent()
        budget.eval_seconds = budget.tick()
        budget.evaluated_at = state.seconds
        if budget.signal:
            return
        row = state.pending_eval
        row.update(self.log.new_row(figures))
        self._check_losses(row)
        if row.get("val_loss", math.inf) < self.best_loss:
            self._keep_model(row)
        self._write_pending_row()
        state.finished = is_last
        budget.tick()

    def is_over(self) -> bool:
        """Whether the budget is spent, or a signal has come."""
        has_taken_last_step = self.state.pending_eval is not None and self.budget.is_spent()
        return self.state.finished or has_taken_last_step or bool(self.budget.signal)

    def save_due(self) -> bool:
        return self.step > self.first_step and self.budget.save_due()

    def save(self) -> None:
        """Write a checkpoint. If no best model has been chosen by validation loss, save the latest model too."""
        if self.step == 0:  # there is nothing to keep yet
            return
        self.log.write(self.log.read_steps())
        self._check_weights()
        if self.best_loss == math.inf and self.kept_step != self.step:
            self._keep_model({"step": self.step})
        self.state.loss_scale = self.runtime.scaler.state_dict()
        self._write("the checkpoint", self._write_checkpoint)
        self.budget.save_seconds = self.budget.tick()
        self.budget.saved_at = self.state.seconds
        if not self.is_over():
            self.log.refresh()

    def finish(self) -> None:
        """Print the closing sample and summary, or how to resume if the run was stopped."""
        if self.evaluation_due():  # the loop has skipped the last evaluation
            self.record({})
            self.save()
        folder = self.plan.folder.path
        if not self.state.finished:
            note(f"Stopped and saved at step {self.step:,} in {folder}. The same command goes on from there.")
            return
        self.log.write_samples()
        if not self.budget.steps and self.budget.steps_done >= self.budget.step_limit:
            note("Stopped early, since the text is used up. More text would help; more time would not.")
        kept, first_row = run_files.model_metadata(folder), next(run_files.read_rows(folder), {})
        note(f"Trained {plural(self.step, 'step')} in {duration(self.state.seconds)}.")
        result = f"{folder} keeps the {self.settings.keep} model, from step {int(kept.get('step', 0)):,}"
        if "val_loss" in kept:
            loss, bits = float(kept["val_loss"]), float(kept.get("val_bits_per_byte", "nan"))
            result += f": validation loss {loss:.3f}, {bits:.3f} bits per byte"
            if first_row.get("step") == 0:
                note(f"Validation loss was {first_row['val_loss']:.3f} before fine-tuning, and is {loss:.3f} after.")
        note(f'{result}.\nTo sample from it: gptlet sample --model {shlex.quote(str(folder))} "Your prompt"')

    def out_of_memory(self) -> Error:
        """Save a checkpoint, unless an update was half done, and return the error to raise."""
        if self.is_whole and self.runtime.world_size == 1:
            self.model.zero_grad()
            with suppress(RuntimeError, MemoryError):  # there may be no room for that either
                self.save()
        smaller = self.settings.pass_size(self.runtime.world_size) // 2
        way_out = f"--micro-batch-size {smaller}" if smaller else "--activation-checkpointing"
        cause = f"{self.runtime.device} ran out of memory after step {self.step:,}."
        return Error(f"{cause} To go on from the last checkpoint, run the same command with {way_out}.")

    def _write(self, what: str, write: Callable[[], object]) -> bool:
        """Call `write` on rank 0, and return whether it worked. In mid-run a failure is a note, and not an error."""

        def try_twice() -> bool:
            for wait in (0, 2):  # seconds
                time.sleep(wait)
                try:
                    write()
                    return True
                except OSError as error:
                    failure = f"could not save {what} to {self.plan.folder.location} ({brief(error)})."
            require(self.step > 1 and not self.is_over(), f"{failure}\nMake room, and give the same command again.")
            note(f"Training goes on, but it {failure} Its earlier files are intact.")
            return False

        return self.runtime.on_rank0(try_twice)

    def _write_pending_row(self) -> None:
        if self.state.pending_eval:
            self.log.write([self.state.pending_eval])
            self.state.pending_eval = None

    def _write_first_files(self) -> None:
        plan, folder = self.plan, self.plan.folder.path
        metadata = plan.claim.metadata | {"device": self.runtime.describe(), "version": __version__}
        run_files.write_run(folder, plan.settings, metadata)
        run_files.rewind(folder, self.state)
        write_copy(plan.claim.code, folder, self.step)
        self.corpus.tokenizer.save(folder)
        run_files.set_last_run(folder)

    def _write_model(self, row: Row) -> None:
        metadata = {key: repr(value) for key, value in row.items() if key in ("step", "val_loss", "val_bits_per_byte")}
        if not save_model(self.model, self.corpus.tokenizer, self.plan.folder.path, metadata):
            note_once(f"The model of {self.plan.folder.path} is not GPT-2 any more, and only this code will run it.")

    def _write_model_copy(self) -> None:
        """Save this step's model in checkpoints/step-N, for --keep-every."""
        folder = self.plan.folder.path / "checkpoints" / f"step-{self.step}"
        folder.parent.mkdir(exist_ok=True)
        with draft_folder(folder) as draft:
            (draft / "model").mkdir()
            self.corpus.tokenizer.save(draft / "model")
            save_model(self.model, self.corpus.tokenizer, draft / "model", {"step": str(self.step)})
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run may take this step again
            (draft / "model").replace(folder)

    def _write_checkpoint(self) -> None:
        self.log.flush()  # first, so that no saved step lacks its row
        self.checkpoint.save(self.plan.folder.path, self.state)

    def _keep_model(self, row: Row) -> None:
        if self._write("the model", lambda: self._write_model(row)):
            self.kept_step = row["step"]
            if self.settings.keep == "best":
                self.best_loss = row.get("val_loss", math.inf)

    def _check_losses(self, row: Row) -> None:
        """If a loss is NaN or huge, test the weights. A huge loss alone proves nothing: the loss may be edited."""
        if not all(row.get(key, 0) <= self.loss_limit for key in ("train_loss", "val_loss")):
            self._check_weights()

    def _check_weights(self) -> None:
        """End the run for good if the weights have diverged, judged by the cross-entropy of one window."""
        batches = eval_batches(self.corpus.train, self.settings.context, 1, self.settings.context, self.runtime)
        loss = evaluate(self.model, batches, self.corpus.tokenizer, self.runtime).get("val_loss", 0)
        always_overflows = self.runtime.scaler.get_scale() < 1  # float16 halves its scale at each overflow
        if loss <= self.loss_limit and not always_overflows:
            return
        self._write_pending_row()
        message = f"the loss of {self.plan.folder.path} diverged by step {self.step:,}."
        self._write(DIVERGED, lambda: self._write_divergence(message))
        raise Error(f"{message} Start a new run with a lower --lr.")

    def _write_divergence(self, message: str) -> None:
        """Write diverged.txt. If the run has no model yet, save that of its last good checkpoint."""
        folder = self.plan.folder.path
        write_text(folder / DIVERGED, message + "\n")
        if (folder / CHECKPOINT).exists() and not (folder / WEIGHTS).exists():
            metadata = run_files.checkpoint_metadata(folder)
            self.checkpoint.restore(folder, metadata)
            self._write_model({"step": int(metadata["step"])})
