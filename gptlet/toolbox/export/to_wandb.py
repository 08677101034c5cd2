"""Log a run that is finished already to Weights & Biases, and upload its model."""

import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from gptlet.edits import read_copy
from gptlet.errors import require
from gptlet.run.claim import IN_USE
from gptlet.run.folder import (
    RunFolder,
    in_sweep,
    is_run,
    model_metadata,
    open_tensors,
    wandb_projects,
    with_stored_text,
)
from gptlet.run.wandb_log import TIMEOUT, WandbLog, wandb_config
from gptlet.terminal import note
from gptlet.toolbox.export.exporting import export_folder
from gptlet.toolbox.sampling.language_model import load_language_model
from gptlet.toolbox.sources.sources import exists
from gptlet.toolbox.upgrade.formats import read_any_run, read_any_state, store_wandb_projects

UPLOAD_SPEED = 1e6  # bytes a second, for which finishing allows time


def take_finished_run(given: dict[str, Any], folder: RunFolder) -> bool:
    """Whether the flags name a finished run, and ask nothing else of it. That is logged without its text and code."""
    if given.keys() - {"text", "val", "wandb"} != {"out"} or in_sweep():
        return False
    path, stored = Path(given["out"]), with_stored_text({"out": given["out"]}, exists)
    if not is_run(path) or any(given.get(name) != stored.get(name) for name in ("text", "val")):
        return False
    require(folder.take(path), IN_USE.format(path))
    state = read_any_state(path)
    return bool(state and state.finished and model_metadata(path))


def log_finished_run(folder: RunFolder, project: str | None, uploads_model: bool | None) -> None:
    path = folder.path
    stored, metadata = read_any_run(path)
    store_wandb_projects(path, metadata)
    project = project or next(reversed(wandb_projects(path)), None) or stored.get("wandb")
    require_a_project(project)
    if project in wandb_projects(path) and not uploads_model:
        note(f"{path} has been logged to {project} already. If that was offline, upload it with wandb sync.")
        return
    with open_tensors(path / "model.safetensors", framework="numpy") as file:
        parameter_count = sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())
    config = wandb_config(stored, metadata, read_copy(path), parameter_count)
    wait = TIMEOUT + (4 * parameter_count / UPLOAD_SPEED if uploads_model else 0)
    log = WandbLog(folder, project, metadata["wandb_id"], config, wait)
    if uploads_model and log.is_working:
        with log.optional():
            if not _send_model(log, path):
                note(f"wandb did not take the model. To try again, give --out {path} --wandb-model.")
    log.finish()


def require_a_project(project: str | None) -> None:
    require(project or in_sweep(), "--wandb-model needs a project. Add --wandb PROJECT.")


def _send_model(log: WandbLog, folder: Path) -> bool:
    import wandb

    artifact = wandb.Artifact(f"model-{log.run.id}", "model")
    with tempfile.TemporaryDirectory() as scratch:
        export_folder(load_language_model(folder, "cpu", "float32"), Path(scratch, "model"), half=False, force=False)
        artifact.add_dir(f"{scratch}/model")  # which copies the files
    return log.upload(partial(log.run.log_artifact, artifact))
