"""What Weights & Biases is sent: a copy of what the run folder records."""

import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from gptlet.files import read_json, slug, write_json
from gptlet.formats.exporting import Export, export_folder
from gptlet.formats.tensors import open_tensors, weights_metadata
from gptlet.inference.loading import load_language_model
from gptlet.run.code import code_hash, read_copy
from gptlet.run.compare import training_facts
from gptlet.run.folder import SAMPLES, Row, read_rows, read_run
from gptlet.run.wandb_session import WandbSession
from gptlet.settings import DEFAULTS, NOT_STORED
from gptlet.terminal import note

PROJECTS = "wandb.json"  # those that the run's rows have been sent to
MAX_TABLE_ROWS = 10_000  # wandb shows no more
TABLE_SECONDS = 30  # the table of samples is sent whole, so no more often than this


def is_sent(row: Row) -> bool:
    """Every evaluation, and every step up to 1,000. Then every tenth, and from 10,000 every hundredth."""
    step = row["step"]
    return "val_loss" in row or step % (1 if step < 1000 else 10 if step < 10_000 else 100) == 0


def _config(folder: Path, parameter_count: int) -> dict[str, Any]:
    """A local path is cut to its last part, so that runs from different machines compare."""

    def short(path: str) -> str:
        return Path(path).name if os.path.isabs(path) else path

    stored, metadata = read_run(folder)
    config = {
        name: value for name, value in (DEFAULTS | stored).items() if value is not None and name not in NOT_STORED
    }
    config |= {name: [short(path) for path in config[name]] for name in ("text", "val")}
    config |= {name: short(config[name]) for name in ("init", "tokenizer") if name in config}
    config |= {name: metadata[name] for name in ("text_hash", "val_hash") if metadata.get(name)}
    return config | {"parameter_count": parameter_count, "code_hash": code_hash(read_copy(folder))}


class WandbLog:
    """A project that is new to the run is first sent all that the folder has recorded so far."""

    def __init__(self, folder: Path, project: str | None, parameter_count: int, uploads_model: bool) -> None:
        self.folder, self.uploads_model = folder, uploads_model
        self.session = session = WandbSession()
        self.table_sent_at = -math.inf
        self.has_new_samples = False
        with session.optional():
            _, metadata = read_run(folder)
            config = _config(folder, parameter_count)
            session.start(project, metadata["wandb_id"], config, folder, 4 * parameter_count if uploads_model else 0)
            if session.working and project not in (projects := projects_of(folder)):
                self.log(read_rows(folder))
                self.has_new_samples = (folder / SAMPLES).exists()
                write_json(folder / PROJECTS, {"projects": [*projects, project]})
            if session.working and session.run.settings.save_code and (folder / "code").is_dir():
                session.in_background(
                    partial(session.run.log_code, str(folder / "code"), f"code-{config['code_hash']}")
                )

    def log(self, rows: Iterable[Row]) -> None:
        for row in filter(is_sent, rows):
            if self.session.working:
                with self.session.optional():
                    self.session.run.log(row)
                    if "val_loss" in row:
                        self._summarize()

    def _summarize(self) -> None:
        """Left to itself the summary has the last figures, which need not be the kept model's."""
        kept = weights_metadata(self.folder)
        figures = {key: float(kept[key]) for key in ("val_loss", "val_bits_per_byte") if key in kept}
        if "step" in kept:
            self.session.run.summary.update(figures | {"best_step": int(kept["step"])})

    def log_samples(self) -> None:
        self.has_new_samples = True
        is_due = time.monotonic() >= self.table_sent_at + TABLE_SECONDS
        if self.session.working and is_due and not self.session.is_uploading():
            self._send_table()

    def _send_table(self) -> None:
        import wandb

        def send() -> None:
            columns = ["step", "prompt", "text"]
            samples = deque(read_rows(self.folder, SAMPLES), MAX_TABLE_ROWS)
            table = wandb.Table(columns=list(columns), data=[[row[key] for key in columns] for row in samples])
            self.session.run.log({"samples": table})

        self.table_sent_at, self.has_new_samples = time.monotonic(), False
        self.session.in_background(send)

    def finish(self, is_finished: bool, exit_code: int = 0) -> None:
        session = self.session
        if session.working:
            with session.optional():
                self._summarize()
                is_keeping_up = session.wait_for_uploads()
                if is_keeping_up and self.has_new_samples:
                    self._send_table()
                    is_keeping_up = session.wait_for_uploads()
                if is_finished and self.uploads_model and not (is_keeping_up and self._send_model()):
                    note(f"wandb did not take the model. To try again, give --out {self.folder} --wandb-model.")
        session.finish(exit_code)

    def _send_model(self) -> bool:
        import wandb

        lm = load_language_model(str(self.folder), "cpu", "float32")
        artifact = wandb.Artifact(f"model-{self.session.run.id}", "model")
        with tempfile.TemporaryDirectory() as scratch:
            exported = Path(scratch, slug(self.folder.resolve().name) or "model")
            export = Export(lm.model, lm.tokenizer, lm.generation, lm.origin)
            export_folder(export, exported, training_facts(str(self.folder)))
            artifact.add_dir(str(exported))  # which copies the files
        self.session.in_background(partial(self.session.run.log_artifact, artifact))
        return self.session.wait_for_uploads()


def projects_of(folder: Path) -> list[str | None]:
    if (folder / PROJECTS).exists():
        return read_json(folder / PROJECTS).get("projects", [])
    return read_run(folder)[1].get("wandb_projects", [])  # as upgrade.py gives them


def log_finished_run(folder: Path, project: str | None, uploads_model: bool) -> None:
    project = project or next(reversed(projects_of(folder)), None) or read_run(folder)[0].get("wandb")
    if project in projects_of(folder) and not uploads_model:
        note(f"{folder} has been logged to {project} already. If that was offline, upload it with wandb sync.")
        return
    with open_tensors(folder / "model.safetensors", framework="numpy") as file:
        parameter_count = sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())
    note(f"Logging what {folder} recorded{', and its model,' if uploads_model else ''} to {project}.")
    WandbLog(folder, project, parameter_count, uploads_model).finish(is_finished=True)
