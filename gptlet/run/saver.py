"""What a run writes as it goes: its best model and its checkpoint. A full disk need not end it."""

import time
from collections.abc import Callable
from pathlib import Path

from gptlet.data.tokenizer import Tokenizer
from gptlet.errors import Error, brief
from gptlet.formats.fingerprint import computes_as, fingerprint, gpt2_activation, matches, tiny_logits
from gptlet.formats.generation import Generation
from gptlet.formats.huggingface import claimed_activation
from gptlet.formats.saving import save_config, save_model, save_weights
from gptlet.formats.tensors import read_metadata, weights_metadata
from gptlet.model.gpt import GPT
from gptlet.run.checkpoint import Checkpoint
from gptlet.run.metrics import Row
from gptlet.run.state import WAY_OUT, State
from gptlet.runtime import Runtime
from gptlet.terminal import note

RETRY_WAITS = (1.0, 4.0)  # seconds, before giving up on a save that has no later chance


class Saver:
    def __init__(
        self,
        folder: Path,
        model: GPT,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        generation: Generation,
        runtime: Runtime,
    ) -> None:
        self.folder, self.model, self.checkpoint = folder, model, checkpoint
        self.tokenizer, self.generation, self.runtime = tokenizer, generation, runtime
        self.tiny_logits = tiny_logits(model.config, type(model))
        self.can_be_loaded = computes_as(model, model.config)  # train.py may have changed it since building it
        self.activation = gpt2_activation(model, self.tiny_logits) if self.can_be_loaded else None
        self.has_model = False  # whether the folder has a config.json and weights that this code computes rightly
        self.best_loss: float | None = None  # of those weights; None until a model has been scored

    def resume(self) -> None:
        """Call this once the checkpoint's weights are in the model."""
        saved = read_metadata(self.checkpoint.path, WAY_OUT).get("fingerprint")
        best = weights_metadata(self.folder)
        same = matches(self.model, self.tiny_logits, saved, claimed_activation(str(self.folder.absolute())))
        if not self.runtime.all_reduce([same], "MIN")[0]:
            note("The model now computes something else than it did, so its best held-out loss so far is dropped.")
        elif best:
            self.has_model, self.best_loss = True, float(best["val_loss"]) if "val_loss" in best else None

    def attempt(self, write: Callable[[], None], required: bool) -> bool:
        """On rank 0. If it fails the old files stand, and a later save may work."""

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

    def _write_model(self, metadata: dict[str, str]) -> None:
        if not self.has_model:
            save_config(self.model.config, self.activation, self.generation.token_ids(self.tokenizer.eot), self.folder)
        save_weights(self.model, self.folder, metadata)
        self.has_model = True

    def keep_if_best(self, row: Row, required: bool) -> None:
        def write() -> None:
            figures = {key: repr(row[key]) for key in ("step", "val_loss", "val_bits_per_byte") if key in row}
            self._write_model(figures | {"fingerprint": fingerprint(self.model, self.tiny_logits)})

        is_best = "val_loss" in row and (self.best_loss is None or row["val_loss"] < self.best_loss)
        if is_best and self.attempt(write, required):
            self.best_loss = row["val_loss"]

    def keep_step(self, step: int) -> None:
        folder = self.folder / "checkpoints" / f"step-{step}"
        self.attempt(
            lambda: save_model(self.model, self.tokenizer, self.generation, folder, {"step": str(step)}), required=False
        )

    def write_checkpoint(self, state: State) -> None:
        computes = fingerprint(self.model, self.tiny_logits)
        if self.best_loss is None:  # with nothing to judge by, the latest model is the best
            self._write_model({"step": str(state.step), "fingerprint": computes})
        state.loss_scale = self.runtime.scaler.state_dict()
        self.checkpoint.save(state, computes)
