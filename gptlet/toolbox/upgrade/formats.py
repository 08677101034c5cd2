"""The files of formats 1 to 3: run.toml, the checkpoint, and a prepared folder's manifest."""

from pathlib import Path
from typing import Any

from gptlet.files import write_json
from gptlet.flags import checked
from gptlet.run import folder as run_files
from gptlet.tokens.corpus import PREPARED_FORMAT, hash_tokens
from gptlet.toolbox.settings import TRAIN_DEFAULTS, TrainFlags

EARLIER_READING = {"ignore_other_fields": True, "allow_overlap": True}
RENAMED = {"stretch_step": "start_step", "stretch_seconds": "start_seconds", "owed_row": "pending_eval"}
BY_POSITION = "by position"  # the split of a run that began in an earlier format


def upgraded_manifest(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    if values["format_version"] == PREPARED_FORMAT:
        return values
    values = {"form": "text"} | values
    field = values["options"]["field"] or []
    values["options"] = values["options"] | EARLIER_READING | {"field": [field] if isinstance(field, str) else field}
    values["tokens_hash"] = values.get("tokens_hash") or hash_tokens(folder, values)
    return values


def upgraded_config(values: dict[str, Any]) -> dict[str, Any]:
    """A run.toml, with its [run] table. A file of settings that has none is a user's own, and stays as it is."""
    run = values.get("run")
    if not isinstance(run, dict) or run.get("format_version") not in (1, 2, 3):
        return values
    settings = dict(values)
    if run["format_version"] < 3:
        settings = {"form": "text", "keep": "best"} | EARLIER_READING | settings
        if "init" in settings:
            lacked = {"lora": 0, "new_token_lr": 0.0, "match_frequencies": False}
            settings = lacked | {"max_epochs": 15 if settings["form"] == "pairs" else 5} | settings
        settings = {"max_epochs": 40} | settings
        settings.pop("bigram_steps", None)  # they came before the first step, so the checkpoint has what they taught
        run = {"version": "0.1.0"} | run
        run["wandb_projects"] = [settings["wandb"]] if "wandb" in settings else []  # which have its rows already
    if settings.pop("wandb_model", False):
        run = run | {"wandb_model": True}
    return settings | {"run": run}


def read_any_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings, which may include some that an edit added and this code lacks, and its [run] table."""
    stored, metadata = run_files.read_run(folder)
    values = upgraded_config(stored | {"run": metadata})
    metadata = values.pop("run")
    unknown = {name: values.pop(name) for name in list(values) if name not in TRAIN_DEFAULTS}
    return checked(TrainFlags, values, file=folder / "run.toml") | unknown, metadata


def read_any_checkpoint_metadata(folder: Path) -> dict[str, str]:
    return {RENAMED.get(key, key): value for key, value in run_files.checkpoint_metadata(folder).items()}


def read_any_state(folder: Path) -> run_files.State | None:
    return run_files.state_from(read_any_checkpoint_metadata(folder), folder)


def is_split_by_position(metadata: dict[str, Any]) -> bool:
    return metadata.get("split") == BY_POSITION


def store_wandb_projects(folder: Path, metadata: dict[str, Any]) -> None:
    """Formats 1 and 2 had no file for them."""
    if (projects := metadata.pop("wandb_projects", None)) and not (folder / run_files.WANDB_PROJECTS).exists():
        write_json(folder / run_files.WANDB_PROJECTS, {"projects": projects})
