"""`Run` is all that train.py's loop sees of time, disk and terminal."""

import importlib
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from gptlet import __version__
from gptlet.data.corpus import Corpus
from gptlet.data.shards import Tokens
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import Error, is_out_of_memory, require
from gptlet.files import write_text
from gptlet.formats.huggingface import load_to_fine_tune
from gptlet.formats.weights import count_parameters, empty_model
from gptlet.hashing import hashed
from gptlet.language_model import LanguageModel
from gptlet.model.gpt import GPT, initialize
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.clock import Clock
from gptlet.run.folders import DIVERGED, StoredRun, portable, write_run
from gptlet.run.log import Figures, Log, scalars
from gptlet.run.metrics import Row, truncate_metrics
from gptlet.run.plan import Plan
from gptlet.run.reports import (
    announce,
    note_if_edited,
    note_if_initialized,
    note_unused_flags,
    report,
    resume_command,
)
from gptlet.run.samples import sample_of
from gptlet.run.saver import Saver
from gptlet.run.signals import StepAbandoned, exit_as_signalled, stop_requests
from gptlet.run.source import Source, write_copy
from gptlet.run.state import State
from gptlet.run.wandb_log import WandbLog, in_sweep
from gptlet.runtime import Runtime
from gptlet.terminal import note
from gptlet.training.batches import eval_batches
from gptlet.training.bigrams import fit_bigrams
from gptlet.training.embeddings import start_from_text
from gptlet.training.evaluate import Batches, evaluate


class Run:
    """Every process has one, and calls the same methods in the same order. Only rank 0 writes and prints."""

    def __init__(self, plan: Plan, corpus: Corpus, runtime: Runtime, folder: Path, source: Source) -> None:
        self.plan, self.corpus, self.runtime, self.folder, self.source = plan, corpus, runtime, folder, source
        self.settings = settings = plan.settings
        self.state = replace(plan.state) if plan.state else State()
        eval_tokens = min(settings.eval_tokens, len(corpus.val))
        step_tokens = round(settings.batch_size * corpus.sequence_length(settings.context))
        self.budget = Budget(settings, self.state, runtime, step_tokens, len(corpus.train), eval_tokens)
        self.log = Log(step_tokens, runtime, self.state, folder)
        self.cleanup = ExitStack()
        self.started = False
        self.updating = False  # whether the optimizer may have changed only some of the weights
        self.saved_step = self.state.step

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
            model = load_to_fine_tune(settings.init, config, kind)
        else:
            model = kind(config)
            note_if_initialized(model)
            initialize(model, classic=settings.initial_weights == "classic")
            if settings.initial_weights == "quick" or settings.bigram_steps:
                importlib.import_module("torch._dynamo")  # which the first optimizer would spend a second on
                with Clock() as clock:  # this is learning already, so it is on the budget's clock
                    if settings.initial_weights == "quick":
                        start_from_text(model, self.corpus.train)
                    if settings.bigram_steps and isinstance(self.corpus.train, Tokens):
                        fit_bigrams(model, self.corpus.train, settings)
                self.state.seconds = self.runtime.all_reduce([clock.now()], "MAX")[0]
                self.state.stretch_seconds = self.state.seconds  # the rate's curve begins with the first step
        return model.to(self.runtime.device).train()

    def track(self, model: GPT, optimizer: Optimizer, **others: Any) -> None:
        """Restore these if the run resumes, and save them from here on. `others` need `state_dict` and its loader."""
        self.model, self.optimizer = model, optimizer
        plan = replace(self.plan, parameter_count=count_parameters(model))
        announce(plan, self.corpus, self.runtime, self.folder, optimizer)
        note_unused_flags(plan, optimizer)
        optimizer.register_step_pre_hook(lambda *_: self._begin_update())
        checkpoint = Checkpoint(self.folder, model, optimizer, others)
        if plan.state:
            checkpoint.restore()
            if self.state.loss_scale:
                self.runtime.scaler.load_state_dict(self.state.loss_scale)
        self.saver = Saver(self.folder, model, checkpoint, plan.tokenizer, plan.generation, self.runtime)
        if plan.state:
            self.saver.resume()
        note_if_edited(self.saver)

    def start(self) -> None:
        """Make the folder a whole model that can be resumed, and then start the clock."""
        settings, runtime = self.settings, self.runtime
        if settings.init and not self.plan.state and len(self.corpus.val):  # the original is the model to beat
            self.state.pending_eval = self.log.new_row()
        runtime.on_rank0(self._write_start)
        if not self.saver.has_model:
            with Clock() as clock:
                self._save(required=True)
            self.budget.save_seconds = 2 * runtime.all_reduce([clock.now()], "MAX")[0]
        if runtime.rank == 0 and (settings.wandb or in_sweep()):
            config = {name: value for name, value in asdict(settings).items() if value is not None}
            self.log.wandb = WandbLog(settings.wandb, self.plan.metadata["wandb_id"], config, self.folder, self._sample)
        self.budget.start(
            self.cleanup.enter_context(Clock(self.state.seconds)), self.cleanup.enter_context(stop_requests())
        )
        self.log.start()
        self.started = True

    def lr_scale(self) -> float:
        """The share of the peak learning rate for the step that begins now."""
        # One of several processes cannot drop a step alone: the others would wait for its all-reduce.
        self.budget.request.may_abandon = self.runtime.world_size == 1
        self.budget.request.abandon_step_if_asked()
        return self.budget.lr_scale()

    def end_step(self, figures: Figures) -> None:
        """Count a step, and log its figures."""
        self.updating = self.budget.request.may_abandon = False
        self.state.step += 1
        self.budget.tick()
        groups = self.optimizer.param_groups
        rates = {"lr": float(groups[0]["lr"])}
        if "parts" in groups[-1]:
            rates["muon_lr"] = groups[-1]["lr"]
        self.log.add_step(rates, figures)
        if self.settings.keep_every and self.step % self.settings.keep_every == 0:
            self.saver.keep_step(self.step)
        if self.budget.is_spent() or self.budget.evaluation_due():
            self.state.pending_eval = self._log_steps(hold_last=True)
            self.budget.tick()
        elif self.log.is_due():
            self._log_steps()

    def evaluation_due(self) -> bool:
        return self.state.pending_eval is not None and not self.budget.signal

    def val_batches(self) -> Batches:
        """The held-out text. It is cut short by Ctrl-C, and `record` then drops the result."""
        settings, runtime = self.settings, self.runtime
        if not len(self.corpus.val):
            return ()
        rows = 2 * settings.pass_size(runtime.world_size)  # evaluation keeps no activations
        batches = eval_batches(self.corpus.val, settings.context, rows, settings.eval_tokens, runtime)
        return takewhile(lambda _: not self.budget.request.signal, batches)

    def record(self, figures: Figures) -> None:
        """Log an evaluation's figures, and keep the model if its `val_loss` is the best so far."""
        state, budget, last = self.state, self.budget, self.budget.is_spent()
        require(state.pending_eval, "run.record needs run.evaluation_due(). To evaluate more often, use --eval-every.")
        budget.eval_seconds, budget.evaluated_at = budget.tick(), state.seconds
        if budget.signal:
            return
        row = (state.pending_eval or {}) | {key: float(value) for key, value in scalars(figures).items()}
        row["seconds"] = state.seconds
        self._stop_if_diverged([row])
        self.saver.keep_if_best(row, required=last)
        self.log.write([row], budget.progress())
        state.pending_eval, state.finished = None, last
        budget.tick()

    def is_over(self) -> bool:
        """Whether the budget is spent, or a signal has come."""
        if self.evaluation_due():  # the loop has skipped it
            self.record({})
        return self.state.finished or bool(self.budget.signal)

    def save_due(self) -> bool:
        return self.state.step != self.saved_step and self.budget.save_due()

    def save(self) -> None:
        """Write a checkpoint. Before the end, a failure is only noted."""
        self._save(required=self.state.finished or bool(self.budget.signal))
        self.budget.save_seconds, self.budget.saved_at = self.budget.tick(), self.state.seconds

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Around the whole of `fit`: report how it ended, and explain what went wrong."""
        with self.cleanup:
            try:
                try:
                    yield
                except StepAbandoned:
                    self.model.zero_grad()
                    self.budget.tick()
                    self.save()
                self.log.bar.stop()
                report(self.budget, self.folder)
                if self.log.wandb and not self.budget.signal:
                    self.log.wandb.log_sample(self.step)
            except KeyboardInterrupt:  # the second Ctrl-C: nothing more is worth waiting for
                if self.started:
                    note(f"Left at once. To go on from the last save: {resume_command(self.folder, self.runtime)}")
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

    def _begin_update(self) -> None:
        self.updating, self.budget.request.may_abandon = True, False

    def _write_start(self) -> None:
        metadata = self.plan.metadata | {"device": self.runtime.describe(), "version": __version__}
        write_run(StoredRun(self.folder, portable(asdict(self.settings)), metadata))
        write_copy(self.source, self.folder, self.step)
        truncate_metrics(self.folder, self.step - 1 if self.state.pending_eval else self.step)
        if not (self.plan.state and (self.folder / "tokenizer.json").exists()):
            save_tokenizer(self.plan.tokenizer, self.folder)

    def _sample(self) -> str:
        return "".join(sample_of(LanguageModel(self.model, self.corpus.tokenizer), self.corpus, self.settings))

    def _log_steps(self, hold_last: bool = False) -> Row | None:
        """Check and log the steps taken since the last call. Only here does training wait for a GPU."""
        rows = self.log.read_steps()
        self._stop_if_diverged(rows)
        held = rows.pop() if hold_last else None
        self.log.write(rows, self.budget.progress())
        return held

    def _save(self, required: bool) -> None:
        self._log_steps()
        # There is no validation loss yet, so check for divergence before saving.
        if self.saver.best_loss is None and self.step and self._diverged(loss := self._plain_loss()):
            self._give_up(self.step, loss)

        def write() -> None:
            self.log.flush()
            self.saver.write_checkpoint(self.state)

        self.saved_step = self.step
        if self.saver.attempt(write, required) and not required:
            self.log.plot_now_and_then()

    def _plain_loss(self) -> float:
        """The cross-entropy of one window of the training text."""
        batches = eval_batches(self.corpus.train, self.settings.context, 1, self.settings.context, self.runtime)
        return evaluate(self.model, batches, self.corpus.tokenizer, self.runtime).get("val_loss", 0)

    def _diverged(self, loss: float) -> bool:
        """Five times as bad as guessing at random, or not a number."""
        return not loss <= 5 * math.log(self.model.config.vocab_size)

    def _stop_if_diverged(self, rows: list[Row]) -> None:
        """This sees every row before anything is saved."""
        scaler = self.runtime.scaler
        plain_loss = None
        for index, row in enumerate(rows):
            loss: float = row["val_loss"] if "val_loss" in row else row.get("train_loss", 0)
            if "val_loss" not in row and not math.isfinite(row.get("grad_norm", 0)):
                skipped = scaler.is_enabled() and scaler.get_scale() >= 1  # as float16 does now and then
                loss = 0 if skipped else math.nan
            elif "val_loss" not in row and math.isfinite(loss) and self._diverged(loss):
                loss = plain_loss = plain_loss or self._plain_loss()  # an edited loss may simply be large
            if row["step"] and self._diverged(loss):
                self.log.write(rows[: index + 1], self.budget.progress())
                self._give_up(row["step"], loss)

    def _give_up(self, step: int, loss: float) -> None:
        rates = "--lr" if self.settings.optimizer == "adamw" else "--lr or --muon-lr"
        message = (
            f"the loss diverged at step {step:,} ({loss:.3g}). {self.folder} keeps the last good model.\n"
            f"Start a new run with a lower {rates}."
        )
        self.saver.attempt(lambda: write_text(self.folder / DIVERGED, message + "\n"), required=False)
        raise Error(message)

    def _out_of_memory(self) -> Error:
        self.budget.request.may_abandon = False
        if self.started and not self.updating and self.runtime.world_size == 1:
            self.model.zero_grad()
            with suppress(RuntimeError, MemoryError):  # there may be no room for that either
                self._save(required=False)
        smaller = self.settings.pass_size(self.runtime.world_size) // 2
        way_out = f"--micro-batch-size {smaller}" if smaller else "--activation-checkpointing"
        return Error(
            f"{self.runtime.device} ran out of memory after step {self.step:,}. "
            f"To go on from the last save, run the same command with {way_out}."
        )
