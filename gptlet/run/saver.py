"""What a run writes as it goes: its best model and its checkpoint. A full disk need not end it."""

import time
from collections.abc import Callable
from pathlib import Path

from gptlet.errors import Error, brief
from gptlet.formats.huggingface import open_model
from gptlet.formats.loading import load_model
from gptlet.formats.reference import gpt2_activation
from gptlet.formats.saving import save_config, save_model, save_weights
from gptlet.formats.tensors import weights_metadata
from gptlet.model.gpt import GPT
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.folder import Row, State, read_state
from gptlet.run.plan import Plan
from gptlet.runtime import Runtime
from gptlet.terminal import note

RETRY_WAITS = (1.0, 4.0)  # seconds, before giving up on a save that has no later chance


class Saver:
    """Every process calls these methods, and rank 0 writes. If a write fails, the earlier files stand."""

    def __init__(self, folder: Path, model: GPT, checkpoint: Checkpoint, plan: Plan, runtime: Runtime) -> None:
        self.folder, self.model, self.checkpoint, self.runtime = folder, model, checkpoint, runtime
        self.tokenizer, self.generation = plan.tokenizer, plan.generation
        kept = weights_metadata(folder) if plan.state and (folder / "config.json").exists() else {}
        self.has_model = bool(kept)
        self.best_loss = float(kept["val_loss"]) if "val_loss" in kept else None  # None until a model has been scored
        self.may_be_stale = self.has_model and plan.has_other_code
        self.has_said_edited = False

    def attempt(self, write: Callable[[], None], required: bool) -> bool:
        def attempt() -> bool:
            for wait in (*RETRY_WAITS, 0) if required else (0,):
                try:
                    write()
                    return True
                except OSError as error:
                    failure = f"could not save to {self.folder} ({brief(error)}). Its earlier files are intact."
                    time.sleep(wait)
            if required:
                raise Error(f"{failure}\nMake room, and run the same command to go on from the last save.")
            note(f"Training goes on, but it {failure} It will try again.")
            return False

        return self.runtime.on_rank0(attempt)

    def forget_stale_model(self) -> None:
        """After an edit, the kept model is no rival if this code would compute something else with its weights."""
        if self.may_be_stale and not self.runtime.on_rank0(self._can_load_kept_model):
            note("The model now computes something else than it did, so its best held-out loss so far is dropped.")
            self.has_model, self.best_loss = False, None
        self.may_be_stale = False

    def _can_load_kept_model(self) -> bool:
        try:
            load_model(open_model(str(self.folder)), self.tokenizer.vocab_size)
        except Error:
            return False
        return True

    def keep_if_best(self, row: Row, required: bool) -> None:
        if "val_loss" not in row or (self.best_loss is not None and row["val_loss"] >= self.best_loss):
            return
        figures: dict[str, str] = {
            key: repr(row[key]) for key in ("step", "val_loss", "val_bits_per_byte") if key in row
        }
        if self.attempt(lambda: self._write_model(figures), required):
            self.has_model, self.best_loss = True, row["val_loss"]

    def keep_latest(self, step: int, required: bool) -> None:
        """With no validation loss to judge by, the latest model is the best."""
        if self.attempt(lambda: self._write_model({"step": str(step)}), required):
            self.has_model = True

    def keep_last_checkpoints_model(self) -> None:
        """For a run that diverged before it had saved any."""

        def write() -> None:
            self.checkpoint.restore()
            self._write_model({"step": str(read_state(self.folder).step)})

        self.attempt(write, required=False)

    def keep_step(self, step: int) -> None:
        folder = self.folder / "checkpoints" / f"step-{step}"
        metadata = {"step": str(step)}
        self.attempt(lambda: save_model(self.model, self.tokenizer, self.generation, folder, metadata), required=False)

    def write_checkpoint(self, state: State) -> None:
        state.loss_scale = self.runtime.scaler.state_dict()
        self.checkpoint.save(state)

    def _write_model(self, metadata: dict[str, str]) -> None:
        activation = gpt2_activation(self.model)
        if not activation and not self.has_said_edited:
            note("This model is not GPT-2 any more. Its folder says so, and only this code will run it.")
            self.has_said_edited = True
        save_weights(self.model, activation, self.folder, metadata)
        save_config(self.model.config, activation, self.generation.token_ids(self.tokenizer.eot), self.folder)
