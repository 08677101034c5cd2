"""What a run writes as it goes: its model and its checkpoint. A full disk need not end it."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gptlet.errors import Error, brief, require
from gptlet.files import draft_folder
from gptlet.formats.huggingface import open_model
from gptlet.formats.loading import load_model
from gptlet.formats.reference import computes_gpt2, gpt2_activation
from gptlet.formats.saving import save_config, save_weights, write_model
from gptlet.formats.tensors import weights_metadata
from gptlet.model.gpt import GPT
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.folder import Row, State, read_state
from gptlet.run.plan import Plan
from gptlet.runtime import Runtime
from gptlet.terminal import note
from gptlet.training import lora, new_tokens

RETRY_WAITS = (1.0, 4.0)  # seconds, before giving up on a save that has no later chance


def _error_of(write: Callable[[], None], waits: tuple[float, ...]) -> OSError | None:
    """It is tried again after each wait."""
    for wait in (*waits, 0):
        try:
            write()
            return None
        except OSError as error:
            last_error = error
            time.sleep(wait)
    return last_error


class Saver:
    """Every process calls these methods, and rank 0 writes. If a write fails, the earlier files stand."""

    def __init__(self, folder: Path, model: GPT, checkpoint: Checkpoint, plan: Plan, runtime: Runtime) -> None:
        self.folder, self.model, self.checkpoint, self.runtime = folder, model, checkpoint, runtime
        self.tokenizer, self.generation = plan.tokenizer, plan.generation
        self.base_activation = None if plan.state else plan.base_activation
        kept = weights_metadata(folder) if plan.state and (folder / "config.json").exists() else {}
        self.has_model = bool(kept)
        self.keeps_best = plan.settings.keep == "best"
        self.best_loss = float(kept["val_loss"]) if self.keeps_best and "val_loss" in kept else None
        self.kept_step: int | None = None  # of the model that this process wrote last
        self.may_be_stale = self.has_model and plan.has_other_code
        self.has_said_edited = False

    def attempt(self, write: Callable[[], None], required: bool) -> bool:
        def attempt() -> bool:
            error = _error_of(write, RETRY_WAITS if required else ())
            if error:
                failure = f"could not save to {self.folder} ({brief(error)}). Its earlier files are intact."
                require(not required, f"{failure}\nMake room. The same command goes on from the last checkpoint.")
                note(f"Training goes on, but it {failure} It will try again.")
            return not error

        return self.runtime.on_rank0(attempt)

    def forget_stale_model(self) -> None:
        """After an edit, the kept model is no rival if this code would compute something else with its weights."""
        if self.may_be_stale and not self.runtime.on_rank0(self._can_load_kept_model):
            note("The model now computes something else than it did, so its best validation loss so far is dropped.")
            self.has_model, self.best_loss = False, None
        self.may_be_stale = False

    def _can_load_kept_model(self) -> bool:
        try:
            load_model(open_model(str(self.folder)), self.tokenizer.vocab_size)
        except Error:
            return False
        return True

    def keep_evaluated(self, row: Row, required: bool) -> None:
        """Unless the run keeps its best model, and has a better."""
        if "val_loss" not in row or (self.best_loss is not None and row["val_loss"] >= self.best_loss):
            return
        figures: dict[str, str] = {
            key: repr(row[key]) for key in ("step", "val_loss", "val_bits_per_byte") if key in row
        }
        if self.attempt(lambda: self._write_model(figures), required):
            self.has_model, self.kept_step = True, row["step"]
            if self.keeps_best:
                self.best_loss = row["val_loss"]

    def keep_latest(self, step: int, required: bool) -> None:
        if self.attempt(lambda: self._write_model({"step": str(step)}), required):
            self.has_model, self.kept_step = True, step

    def keep_last_checkpoints_model(self) -> None:
        """For a run that diverged before it had saved any."""

        def write() -> None:
            self.checkpoint.restore()
            self._write_model({"step": str(read_state(self.folder).step)})

        self.attempt(write, required=False)

    def keep_step(self, step: int) -> None:
        folder = self.folder / "checkpoints" / f"step-{step}"

        def write() -> None:
            folder.parent.mkdir(exist_ok=True)
            with draft_folder(folder) as draft:
                (draft / "model").mkdir()
                with self._merged():
                    write_model(self.model, self.tokenizer, self.generation, draft / "model", {"step": str(step)})
                shutil.rmtree(folder, ignore_errors=True)  # a resumed run may take this step again
                os.replace(draft / "model", folder)

        def attempt() -> None:
            if error := _error_of(write, RETRY_WAITS):
                note(f"The model of step {step:,} is lost: it could not be saved ({brief(error)}). Training goes on.")

        self.runtime.on_rank0(attempt)

    def write_checkpoint(self, state: State) -> None:
        state.loss_scale = self.runtime.scaler.state_dict()
        self.checkpoint.save(state)

    @contextmanager
    def _merged(self) -> Iterator[None]:
        with lora.merged(self.model), new_tokens.merged(self.model):
            yield

    def _write_model(self, metadata: dict[str, str]) -> None:
        with self._merged():
            # Before any step these are a GPT-2's own weights, and a quick look shows whether the code still runs them.
            is_original = (
                metadata["step"] == "0" and self.base_activation and computes_gpt2(self.model, self.base_activation)
            )
            activation = self.base_activation if is_original else gpt2_activation(self.model)
            save_weights(self.model, activation, self.folder, metadata)
        save_config(self.model.config, activation, self.generation.token_ids(self.tokenizer.eot), self.folder)
        if not activation and not self.has_said_edited:
            note("This model is not GPT-2 any more. Its folder says so, and only this code will run it.")
            self.has_said_edited = True
