"""The run folder: its lock, run.toml, metrics.jsonl, and all else in it that can be read without torch."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import tomli_w
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from gptlet.errors import Error, brief, require
from gptlet.files import (
    RUNS,
    absolute,
    is_empty,
    read_json,
    remove_drafts,
    replacing,
    require_utf8,
    user_path,
    write_text,
)
from gptlet.flags import read_toml
from gptlet.hub import WEIGHTS, is_local
from gptlet.settings import DEFAULTS, MODEL_OPTIONS, NOT_STORED, Settings
from gptlet.terminal import note

RUN_FORMAT = 4
CHECKPOINT, METRICS, SAMPLES, DIVERGED = "state.safetensors", "metrics.jsonl", "samples.jsonl", "diverged.txt"
WANDB_PROJECTS = "wandb.json"  # it lists the wandb projects that the run has been logged to
LAST_RUN = RUNS / ".last-run"
WAY_OUT = "The model beside it is untouched: to train on from that, give its folder to --init."
Row = dict[str, Any]  # of metrics or of samples


class RunFolder:
    """The folder that this process trains into, and its lock. The system releases the lock if the process dies."""

    location = Path()
    lock: FileLock | None = None

    def take(self, path: Path) -> bool:
        """Lock this folder, unless another process has it."""
        self.close()
        lock = FileLock(path.absolute() / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self.location, self.lock, self.lock_file = path, lock, (path / ".lock").stat()
        remove_drafts(path)
        return True

    def close(self) -> None:
        if self.lock:
            self.lock.release()
        self.lock = None

    @property
    def path(self) -> Path:
        """Where the folder is now. Use this for every write, since the user may move the folder during training."""
        if self.lock and not self._is_our_lock(self.location / ".lock"):
            found = [Path(file.path) for file in psutil.Process().open_files() if self._is_our_lock(Path(file.path))]
            if not found:
                raise OSError("the run's folder has been deleted, or moved to another disk")
            note(f"{self.location} has been moved to {found[0].parent}, and the run goes on there.")
            self.location = found[0].parent
        return self.location

    def _is_our_lock(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(path.stat(), self.lock_file)
        return False

    def __getstate__(self) -> dict[str, Any]:
        """Send other processes the path alone, without the lock."""
        return {"location": self.location}


def is_run(folder: Path) -> bool:
    return (folder / "run.toml").exists()


def run_of(model: Path) -> Path | None:
    """The run folder that a model belongs to, as its kept model or in its checkpoints/. Otherwise None."""
    folder = model.resolve().parents[1] if model.resolve().parent.name == "checkpoints" else model
    return folder if is_run(folder) else None


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read run.toml. Return its settings, unchecked, and its [run] table of metadata."""
    values = read_toml(folder / "run.toml")
    metadata = values.pop("run", None)
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    require(version in range(1, RUN_FORMAT + 1), f"{folder}/run.toml is damaged, or from a newer gptlet. Upgrade.")
    return values, metadata


def write_run(folder: Path, settings: Settings, metadata: dict[str, Any]) -> None:
    values = {name: value for name, value in asdict(settings).items() if name not in NOT_STORED and value is not None}
    # An added option is left out at its default, so that a run which does not use it resumes without that code.
    for each in fields(settings):
        if (each.name in MODEL_OPTIONS or each.name not in DEFAULTS) and values.get(each.name) == each.default:
            values.pop(each.name, None)
    values |= {name: [absolute(path) for path in values[name]] for name in ("text", "val")}
    for name in ("init", "tokenizer"):
        if values.get(name) not in (None, "auto", "bytes") and is_local(values[name]):
            values[name] = absolute(values[name])
    values["run"] = metadata | {"format_version": RUN_FORMAT}
    heading = "# The settings as resolved. --config reads this file, and ignores its [run] table.\n"
    # A file name need not be valid Unicode.
    text = tomli_w.dumps(values).encode(errors="surrogateescape").decode(errors="replace")
    write_text(folder / "run.toml", heading + text)


def with_stored_text(given: dict[str, Any], exists: Callable[[Path], object] = Path.exists) -> dict[str, Any]:
    """Make --out a usable path. If it names a run, add that run's text and --val, where none is given."""
    if "out" not in given:
        return given
    out = user_path(given["out"]) / (os.environ.get("WANDB_RUN_ID", "") if in_sweep() else "")  # one for each trial
    require_utf8(out)
    stored = read_run(out)[0] if is_run(out) else {}
    texts = {name: tuple(relocated(path, out, exists) for path in stored.get(name, ())) for name in ("text", "val")}
    return {name: paths for name, paths in texts.items() if paths} | given | {"out": str(out)}


def relocated(stored: str, run: Path, exists: Callable[[Path], object] = Path.exists) -> str:
    """Find a path that a run has stored, even if the project's folder has moved. Its content is checked later."""
    path, run = Path(str(stored)), run.absolute()
    if not path.is_absolute() or exists(path):
        return stored
    for start, folder in product(range(1, len(path.parts)), run.parents[:3]):
        moved = folder.joinpath(*path.parts[start:])
        if moved != run and exists(moved):
            return str(moved)
    return stored


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def wandb_projects(folder: Path) -> list[str | None]:
    return read_json(folder / WANDB_PROJECTS).get("projects", []) if (folder / WANDB_PROJECTS).exists() else []


def set_last_run(folder: Path) -> None:
    with suppress(OSError):  # the current folder may be read-only, with --out elsewhere
        RUNS.mkdir(exist_ok=True)
        with replacing(LAST_RUN) as draft:
            draft.write_bytes(os.fsencode(folder))  # a relative path is kept so, which lets the project move


def last_run(quietly: bool = False) -> str:
    """The run last trained from the current folder or, if that is gone, the newest under runs/."""
    folder = Path(os.fsdecode(LAST_RUN.read_bytes())) if LAST_RUN.is_file() else None
    if not (folder and is_run(folder)):
        others = list(RUNS.glob("*/run.toml"))
        require(others, "there is no run under runs/. Train one, or name a model, as in --model gpt2.")
        folder = max(others, key=lambda path: path.stat().st_mtime).parent
    require(not (folder / DIVERGED).exists(), f"the loss of the last run, {folder}, diverged. Name the model to use.")
    if not quietly:
        note(f"Using {folder}, the run that was trained last.")
    return str(folder)


@dataclass
class State:
    """How far a run has come. No RNG state or data loader position is needed: both follow from the seed and step."""

    step: int = 0
    seconds: float = 0.0  # the budget's clock
    finished: bool = False
    budget: dict[str, float] = field(default_factory=dict)
    # The step and the time at which that budget was given. The learning rate schedule starts there.
    start_step: int = 0
    start_seconds: float = 0.0
    loss_scale: dict[str, Any] = field(default_factory=dict)
    pending_eval: Row | None = None  # this step's row of metrics, until it has its validation loss


def state_from(metadata: dict[str, str], folder: Path) -> State | None:
    """Read the State from a checkpoint's metadata. None if the run has not saved a step yet."""
    if not metadata or metadata.get("step") == "0":
        return None
    with unless_damaged(folder / CHECKPOINT, WAY_OUT):
        return State(**{key: json.loads(metadata[key]) for key in asdict(State())})


@contextmanager
def unless_damaged(path: Path, way_out: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, ValueError) as error:
        raise Error(f"{path} is cut short or damaged ({brief(error)}). {way_out}") from error


@contextmanager
def open_tensors(path: Path, way_out: str = "Copy or download it again.", framework: str = "pt") -> Iterator[Any]:
    with unless_damaged(path, way_out), safe_open(path, framework) as file:
        yield file


def _metadata(path: Path, way_out: str) -> dict[str, str]:
    if not path.is_file():
        return {}
    with open_tensors(path, way_out, "numpy") as file:
        return file.metadata() or {}


def checkpoint_metadata(folder: Path) -> dict[str, str]:
    return _metadata(folder / CHECKPOINT, WAY_OUT)


def model_metadata(folder: Path) -> dict[str, str]:
    """The metadata of model.safetensors. In a run it has the kept model's step and validation loss."""
    return _metadata(folder / WEIGHTS, "Restore it or, in a run, delete it: --out RUN then writes the latest weights.")


def read_rows(folder: Path, name: str = METRICS) -> Iterator[Row]:
    """Yield the rows of metrics.jsonl or samples.jsonl, one at a time, since a long run has millions."""
    with suppress(FileNotFoundError), open(folder / name, "rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill can leave half a line
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    yield row


def is_free(folder: Path) -> bool:
    """Whether a new run may use this folder: it is empty, or its run crashed before it saved a step."""
    with suppress(Error, OSError):
        if not is_run(folder) or (folder / DIVERGED).exists():
            return is_empty(folder)
        has_model = (folder / WEIGHTS).exists() and model_metadata(folder).get("step") not in ("0", "1")
        has_rows = any(row["step"] > 1 for row in read_rows(folder))
        return checkpoint_metadata(folder).get("step", "0") == "0" and not (has_model or has_rows)
    return False


def rewind(folder: Path, state: State) -> None:
    """On resuming, drop the metrics and samples of steps after the checkpoint, since those are taken again."""
    if state.step == 0:
        for name in ("config.json", WEIGHTS, CHECKPOINT, METRICS, SAMPLES):
            (folder / name).unlink(missing_ok=True)
    last_row = state.step - 1 if state.pending_eval else state.step
    for name, last_step in ((METRICS, last_row), (SAMPLES, state.step)):
        with replacing(folder / name) as draft, open(draft, "w", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(row) + "\n" for row in read_rows(folder, name) if row["step"] <= last_step)
