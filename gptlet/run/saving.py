"""What a run writes: its files at the start, and then its model and its checkpoint. A full disk need not end it."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from gptlet import __version__
from gptlet.edits import write_copy
from gptlet.errors import Error, brief, require
from gptlet.files import RUNS, draft_folder, replacing
from gptlet.hub import WEIGHTS
from gptlet.model.gpt import GPT
from gptlet.run.folder import CHECKPOINT, LAST_RUN, METRICS, SAMPLES, Row, State, kept_figures, truncate_rows, write_run
from gptlet.run.huggingface import load_model, open_model, read_weights, save_model
from gptlet.run.plan import Plan
from gptlet.runtime import Runtime
from gptlet.terminal import note

RETRY_WAITS = (1.0, 4.0)  # seconds, before giving up on a save that has no later chance


def write_start(plan: Plan, state: State, device: str) -> None:
    """Make the folder a run, whether it is new or resumed."""
    folder = plan.folder.path
    if not plan.claim.state:  # what a run that never saved a step has left
        for name in ("config.json", WEIGHTS, CHECKPOINT, METRICS, SAMPLES):
            (folder / name).unlink(missing_ok=True)
    write_run(folder, plan.settings, plan.claim.metadata | {"device": device, "version": __version__})
    write_copy(plan.claim.code, folder, state.step)
    truncate_rows(folder, METRICS, state.step - 1 if state.pending_eval else state.step)
    if (folder / SAMPLES).exists():
        truncate_rows(folder, SAMPLES, state.step)
    plan.corpus.tokenizer.save(folder)
    with suppress(OSError):  # the current folder may be read-only, with --out elsewhere
        RUNS.mkdir(exist_ok=True)
        with replacing(LAST_RUN) as draft:
            draft.write_bytes(os.fsencode(folder))  # a relative path is kept so, which lets the project move


class Saver:
    """Every process calls these methods, and rank 0 writes.

    The folder keeps one model: that of the lowest validation loss so far, or else the latest.
    """

    def __init__(self, model: GPT, plan: Plan, runtime: Runtime) -> None:
        self.model, self.plan, self.runtime, self.tokenizer = model, plan, runtime, plan.corpus.tokenizer
        self.best_loss = runtime.on_rank0(self._loss_to_beat)
        self.kept_step: int | None = None  # of the model that this process wrote last

    def _loss_to_beat(self) -> float | None:
        folder = self.plan.folder.path.absolute()
        kept = kept_figures(folder) if self.plan.claim.state and (folder / "config.json").exists() else {}
        if self.plan.settings.keep != "best" or "val_loss" not in kept or kept.get("step") == "0":
            return None
        try:
            if self.plan.has_other_code:
                load_model(stored := open_model(str(folder)), read_weights(stored), kept)
        except Error:
            note("The model now computes something else than it did, so its best validation loss so far is dropped.")
            return None
        return float(kept["val_loss"])

    def attempt(self, write: Callable[[], object], required: bool, retry: bool = False) -> bool:
        """Return whether `write` worked. If it did not, the earlier files stand."""

        def on_rank0() -> bool:
            for wait in (*RETRY_WAITS, 0) if required or retry else (0,):
                try:
                    write()
                    return True
                except OSError as error:
                    failure = f"could not save to {self.plan.folder.location} ({brief(error)})."
                    time.sleep(wait)
            require(not required, f"{failure}\nMake room. The same command goes on from the last checkpoint.")
            note(f"Training goes on, but it {failure} Its earlier files are intact.")
            return False

        return self.runtime.on_rank0(on_rank0)

    def keep_if_best(self, row: Row, required: bool) -> None:
        """Keep the model that `row` has the figures of, unless the run keeps its best model and has a better."""
        if "val_loss" in row and (self.best_loss is None or row["val_loss"] < self.best_loss):
            figures: Row = {key: row[key] for key in ("step", "val_loss", "val_bits_per_byte") if key in row}
            if self.keep(figures, required) and self.plan.settings.keep == "best":
                self.best_loss = row["val_loss"]

    def keep(self, figures: Row, required: bool) -> bool:
        def write() -> None:
            metadata = {key: repr(value) for key, value in figures.items()}
            if not save_model(self.model, self.tokenizer, self.plan.folder.path, metadata) and self.kept_step is None:
                note("This model is not GPT-2 any more. Its folder says so, and only this code will run it.")

        if is_saved := self.attempt(write, required):
            self.kept_step = figures["step"]
        return is_saved

    def keep_copy(self, step: int) -> None:
        """For --keep-every."""

        def write() -> None:
            folder = self.plan.folder.path / "checkpoints" / f"step-{step}"
            folder.parent.mkdir(exist_ok=True)
            with draft_folder(folder) as draft:
                (draft / "model").mkdir()
                self.tokenizer.save(draft / "model")
                save_model(self.model, self.tokenizer, draft / "model", {"step": str(step)})
                shutil.rmtree(folder, ignore_errors=True)  # a resumed run may take this step again
                os.replace(draft / "model", folder)

        if not self.attempt(write, required=False, retry=True):
            note(f"The model of step {step:,} is lost.")
