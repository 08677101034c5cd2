"""`Run` is all that train.py's loop sees of time, disk and terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from gptlet.errors import Error, is_out_of_memory, require
from gptlet.files import write_text
from gptlet.formats.huggingface import open_model
from gptlet.formats.loading import load_to_fine_tune
from gptlet.formats.weights import count_parameters, empty_model
from gptlet.hashing import hashed
from gptlet.inference.language_model import LanguageModel
from gptlet.model.gpt import GPT, initialize
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.clock import Clock, exit_as_signalled, stop_requests
from gptlet.run.code import Code
from gptlet.run.divergence import first_diverged, is_diverged, plain_loss
from gptlet.run.folder import DIVERGED, Row, State
from gptlet.run.log import Figures, Log, scalars
from gptlet.run.plan import Plan
from gptlet.run.reports import announce, report, resume_command
from gptlet.run.saver import Saver
from gptlet.run.starting import write_start
from gptlet.run.wandb_log import WandbLog
from gptlet.run.wandb_session import in_sweep
from gptlet.run.watching import Watcher
from gptlet.runtime import Runtime
from gptlet.settings import fill
from gptlet.terminal import note
from gptlet.tokens.corpus import Corpus
from gptlet.training import frequencies, lora, new_tokens
from gptlet.training.accelerate import ADDED_IN_TRAINING, compiles, compiling_pays
from gptlet.training.batches import eval_batches
from gptlet.training.embeddings import start_from_text
from gptlet.training.evaluate import Batches
from gptlet.training.recipe import in_steps
from gptlet.training.schedule import lr_scale


class Run:
    """Every process has one, and calls the same methods in the same order. Only rank 0 writes and prints."""

    def __init__(self, plan: Plan, corpus: Corpus, runtime: Runtime, folder: Path, code: Code) -> None:
        self.plan, self.corpus, self.runtime, self.folder, self.code = plan, corpus, runtime, folder, code
        settings = in_steps(plan.settings, corpus)
        self.settings = settings = fill(settings, compile=compiling_pays(settings, corpus, plan.speed, runtime))
        self.state = replace(plan.state) if plan.state else State()
        eval_tokens = min(settings.eval_tokens, len(corpus.val))
        step_tokens = round(settings.batch_size * corpus.sequence_length(settings.context))
        self.budget = Budget(
            settings, plan.settings.budget, self.state, runtime, step_tokens, len(corpus.train), eval_tokens
        )
        self.log = Log(step_tokens, runtime, self.state, folder)
        self.cleanup = ExitStack()
        self.started = False
        self.updating = False  # whether the optimizer may have changed only some of the weights
        self.saved_step = self.state.step
        self.is_compiling = compiles(settings, runtime)  # until the first step has been taken

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.state.step

    def initial_model(self, kind: type[GPT]) -> GPT:
        """On the device. If the run resumes, its weights are filled in by `track`."""
        settings, config = self.settings, self.plan.config
        torch.default_generator.manual_seed(hashed("weights", settings.seed))
        if self.plan.state:
            model = empty_model(config, kind)
        elif settings.init:
            model = load_to_fine_tune(open_model(settings.init), config, kind)
            if ids := [self.plan.tokenizer.vocab[token] for token in settings.add_token]:
                new_tokens.start_at_the_mean(model, ids)
        else:
            model = kind(config)
            initialize(model, classic=settings.initial_weights == "classic")
            if settings.initial_weights == "quick":
                with Clock() as clock:  # this is learning already, so it is on the budget's clock
                    start_from_text(model, self.corpus.train_tokens)
                [self.state.seconds] = self.runtime.all_reduce([clock.now()], "MAX")
                self.state.start_seconds = self.state.seconds  # the schedule begins with the first step
        if settings.lora:
            lora.add_adapters(model, settings.lora)
        if settings.new_token_lr and (ids := list(self.plan.tokenizer.new_tokens.values())):
            new_tokens.train_apart(model, ids)
        return model.to(self.runtime.device).train()

    def track(self, model: GPT, optimizer: Optimizer, **others: Any) -> None:
        """Restore these if the run resumes, and save them from here on. `others` need `state_dict` and its loader."""
        self.model, self.optimizer = model, optimizer
        plan = self.plan = replace(self.plan, parameter_count=count_parameters(model, but_for=ADDED_IN_TRAINING))
        announce(plan, self.corpus, self.runtime, self.folder, optimizer)
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "updating", True))
        checkpoint = Checkpoint(self.folder, model, optimizer, others)
        if plan.state:
            checkpoint.restore()
            if self.state.loss_scale:
                self.runtime.scaler.load_state_dict(self.state.loss_scale)
        self.saver = Saver(self.folder, model, checkpoint, plan, self.runtime)
        lm = LanguageModel(model, plan.tokenizer, plan.generation)
        self.watcher = Watcher(lm, self.corpus, self.settings, self.budget, self.folder)

    def start(self) -> None:
        """Make the folder a run that can be resumed, and then start the clock."""
        settings, runtime = self.settings, self.runtime
        if settings.init and not self.plan.state and len(self.corpus.val):  # the original is the model to beat
            self.state.pending_eval = self.log.new_row()
        elif not self.plan.state:
            self._match_frequencies()
        runtime.on_rank0(lambda: write_start(self.folder, self.plan, self.state, self.code, runtime.describe()))
        if not self.plan.state:
            with Clock() as clock:
                self.saver.attempt(lambda: self.saver.write_checkpoint(self.state), required=True)
            [seconds] = runtime.all_reduce([clock.now()], "MAX")
            self.budget.save_seconds = 4 * seconds  # later saves have the optimizer's state and the model too
        if runtime.rank == 0 and (settings.wandb or in_sweep()):
            self.log.wandb = WandbLog(self.folder, settings.wandb, self.plan.parameter_count, settings.wandb_model)
        clock = self.cleanup.enter_context(Clock(self.state.seconds))
        self.budget.start(clock, self.cleanup.enter_context(stop_requests()))
        self.log.start()
        self.started = True

    def lr_scale(self) -> float:
        """The share of the peak learning rate for the step that begins now."""
        return lr_scale(self.settings, self.budget.steps_done, self.budget.progress(), self.budget.step_progress())

    def end_step(self, figures: Figures) -> None:
        """Count a step, and log its figures."""
        self.updating = False
        if self.state.pending_eval:  # the loop has skipped an evaluation
            self.log.write([self.state.pending_eval], self.budget.progress())
            self.state.pending_eval = None
        if self.is_compiling:  # which the budget does not count
            self.budget.clock.set_back(self.state.seconds)
            self.is_compiling = False
        self.state.step += 1
        self.budget.tick()
        groups = self.optimizer.param_groups
        rates = {"lr": float(groups[0]["lr"])}
        if "parts" in groups[-1]:
            rates["muon_lr"] = groups[-1]["lr"]
        self.log.add_step(rates, figures)
        if self.settings.keep_every and self.step % self.settings.keep_every == 0:
            self.saver.keep_step(self.step)
        if self.runtime.rank == 0 and self.watcher.is_due():
            self._sample()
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
        if not len(self.corpus.val):
            return ()
        rows = settings.pass_size(runtime.world_size)
        batches = eval_batches(self.corpus.val, settings.context, rows, settings.eval_tokens, runtime)
        return takewhile(lambda _: not self.budget.request.signal, batches)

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
        self.saver.forget_stale_model()
        self.saver.keep_evaluated(row, required=is_last)
        self.log.write([row], budget.progress())
        state.pending_eval = None
        state.finished = is_last
        if self.step == 0:  # only now that the original has been scored and kept
            self._match_frequencies()
        budget.tick()

    def is_over(self) -> bool:
        """Whether the budget is spent, or a signal has come."""
        has_taken_last_step = self.state.pending_eval is not None and self.budget.is_spent()
        return self.state.finished or has_taken_last_step or bool(self.budget.signal)

    def save_due(self) -> bool:
        """The first save follows the first step, so that a run can be sampled from then on."""
        if self.step == self.saved_step:
            return False
        return (self.step == 1 and not self.saver.has_model) or self.budget.save_due()

    def save(self) -> None:
        """Write a checkpoint. Before the end, a failure is only noted."""
        if self.is_over() and self.evaluation_due():  # the loop has skipped the last evaluation
            self.record({})
        self._save(required=self.is_over())
        self.budget.save_seconds = self.budget.tick()
        self.budget.saved_at = self.state.seconds

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Around the whole of `fit`: report how it ended, and explain what went wrong."""
        with self.cleanup:
            try:
                yield
                self.log.bar.stop()
                self._last_sample()
                report(self.budget, self.folder, self.settings)
            except KeyboardInterrupt:  # the second Ctrl-C: nothing more is worth waiting for
                if self.started:
                    resume = resume_command(self.folder, self.runtime)
                    note(f"Left at once. To go on from the last checkpoint: {resume}")
                raise
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # its frames hold the tensors that filled the memory
                raise self._out_of_memory() from None
            finally:
                if self.started:
                    self.log.close(sys.exception())
        if signal := self.budget.signal or self.budget.request.signal:
            exit_as_signalled(signal)

    def _match_frequencies(self) -> None:
        if self.settings.match_frequencies:
            tokens = self.corpus.train_tokens
            biases, direction = self.runtime.on_rank0(lambda: frequencies.logit_biases(self.model, tokens))
            frequencies.add_to_head(self.model, biases, direction)

    def _sample(self, show: bool = True) -> None:
        self.watcher.sample(show)
        if self.log.wandb:
            self.log.wandb.log_samples()

    def _last_sample(self) -> None:
        watcher = self.watcher
        is_missing = self.state.finished and watcher.sampled_step != self.step and not watcher.has_failed
        if self.runtime.rank == 0 and is_missing and (watcher.is_asked_for or self.log.wandb):
            self._sample(show=watcher.is_asked_for)

    def _log_steps(self, hold_last: bool = False) -> Row | None:
        """Check and log the steps taken since the last call. Only here does training wait for a GPU."""
        rows = self.log.read_steps()
        self._stop_if_diverged(rows)
        held = rows.pop() if hold_last else None
        self.log.write(rows, self.budget.progress())
        return held

    def _save(self, required: bool) -> None:
        self._log_steps()
        self.saver.forget_stale_model()
        if self.saver.best_loss is None and self.saver.kept_step != self.step:
            if self.step:  # no validation loss vouches for these weights
                loss = plain_loss(self.model, self.corpus, self.settings.context, self.runtime)
                if is_diverged(loss, self.model):
                    self._give_up(self.step, loss)
            self.saver.keep_latest(self.step, required)

        def write() -> None:
            self.log.flush()
            self.saver.write_checkpoint(self.state)

        self.saved_step = self.step
        if self.saver.attempt(write, required) and not required:
            self.log.plot_now_and_then()

    def _stop_if_diverged(self, rows: list[Row]) -> None:
        """This sees every row before anything is saved."""
        if found := first_diverged(rows, self.model, self.corpus, self.settings.context, self.runtime):
            index, loss = found
            self.log.write(rows[: index + 1], self.budget.progress())
            self._give_up(rows[index]["step"], loss)

    def _give_up(self, step: int, loss: float) -> None:
        rates = "--lr" if self.settings.optimizer == "adamw" else "--lr or --muon-lr"
        message = (
            f"the loss diverged at step {step:,} ({loss:.3g}). {self.folder} keeps the last good model.\n"
            f"Start a new run with a lower {rates}."
        )
        if not self.saver.has_model:
            self.saver.keep_last_checkpoints_model()
        self.saver.attempt(lambda: write_text(self.folder / DIVERGED, message + "\n"), required=False)
        raise Error(message)

    def _out_of_memory(self) -> Error:
        if self.started and not self.updating and self.runtime.world_size == 1:
            self.model.zero_grad()
            with suppress(RuntimeError, MemoryError):  # there may be no room for that either
                self._save(required=False)
        smaller = self.settings.pass_size(self.runtime.world_size) // 2
        way_out = f"--micro-batch-size {smaller}" if smaller else "--activation-checkpointing"
        return Error(
            f"{self.runtime.device} ran out of memory after step {self.step:,}. "
            f"To go on from the last checkpoint, run the same command with {way_out}."
        )
