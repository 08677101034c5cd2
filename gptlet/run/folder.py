"""What a run folder holds besides its model: run.toml, the state of its checkpoint, and metrics.jsonl. No torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from gptlet.errors import Error, brief, require
from gptlet.files import RUNS, remove_drafts, replacing, write_text
from gptlet.flags import checked, read_toml
from gptlet.formats import upgrade
from gptlet.formats.tensors import open_tensors
from gptlet.settings import DEFAULTS, MODEL_OPTIONS, NOT_STORED, Settings
from gptlet.terminal import note

CHECKPOINT = "state.safetensors"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
DIVERGED = "diverged.txt"
LAST_RUN = RUNS / ".last-run"
WAY_OUT = "The model beside it is untouched: to train on from that, give its folder to --init."
Row = dict[str, Any]


def is_run(folder: Path) -> bool:
    return (folder / "run.toml").exists()


def run_of(model: Path) -> Path | None:
    """The run that a model's folder is, or that has it in checkpoints/."""
    folder = model.resolve().parents[1] if model.resolve().parent.name == "checkpoints" else model
    return folder if is_run(folder) else None


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings, which may include some that an edit added and this code lacks, and its [run] table."""
    path = folder / "run.toml"
    values = upgrade.run_toml(read_toml(path))
    metadata = values.pop("run", None)
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    if not isinstance(version, int):
        raise Error(f"{path} has no format version. Restore it, or use a new --out.")
    require(version <= upgrade.FORMAT_VERSION, f"{folder} was made by a newer gptlet. Upgrade to resume it.")
    unknown = {name: values.pop(name) for name in list(values) if name.replace("-", "_") not in DEFAULTS}
    return checked(Settings, values, file=path) | unknown, metadata


def write_run(folder: Path, settings: dict[str, Any], metadata: dict[str, Any]) -> None:
    # An option at its default is left out, so that a baseline still resumes when that option's code is gone.
    left_out = {*NOT_STORED, *(name for name in MODEL_OPTIONS if settings[name] == DEFAULTS[name])}
    values = {name: value for name, value in settings.items() if name not in left_out and value is not None}
    values["run"] = metadata | {"format_version": upgrade.FORMAT_VERSION}
    heading = "# The settings as resolved. --config reads this file, and ignores its [run] table.\n"
    # A file name need not be valid Unicode.
    text = tomli_w.dumps(values).encode(errors="surrogateescape").decode(errors="replace")
    write_text(folder / "run.toml", heading + text)


@dataclass
class State:
    """How far a run has come. It needs no random state or loader position: a step follows from seed and number."""

    step: int = 0
    seconds: float = 0.0  # the budget's clock
    finished: bool = False
    budget: dict[str, float] = field(default_factory=dict)
    # Where that budget was given. The learning rate's schedule runs from there to its end.
    start_step: int = 0
    start_seconds: float = 0.0
    loss_scale: dict[str, Any] = field(default_factory=dict)
    pending_eval: Row | None = None  # this step's row of metrics, until it has its validation loss

    def as_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in asdict(self).items()}


def checkpoint_metadata(folder: Path) -> dict[str, str]:
    with open_tensors(folder / CHECKPOINT, WAY_OUT, "numpy") as file:
        return upgrade.checkpoint_metadata(file.metadata() or {}, file.keys())


def read_state(folder: Path) -> State:
    metadata = checkpoint_metadata(folder)
    try:
        return State(**{key: json.loads(metadata[key]) for key in asdict(State())})
    except (KeyError, ValueError) as error:
        raise Error(f"{folder / CHECKPOINT} is damaged ({brief(error)}). {WAY_OUT}") from error


def read_rows(folder: Path, name: str = METRICS) -> Iterator[Row]:
    """A line at a time, since a long run has millions."""
    if not (folder / name).exists():
        return
    with open(folder / name, "rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # a kill can leave half a line
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def truncate_rows(folder: Path, name: str, last_step: int) -> None:
    """Drop the rows of steps that a resumed run will take again."""
    with replacing(folder / name) as draft, open(draft, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row) + "\n" for row in read_rows(folder, name) if row["step"] <= last_step)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system lets go of this lock when its process dies, however it dies."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Error(f"another process is training into {folder}. Wait for it, or choose a new --out.") from None
    try:
        remove_drafts(folder)
        yield
    finally:
        lock.release()


def remember_as_last(folder: Path) -> None:
    """A relative path is kept so, which lets the project's folder move."""
    with suppress(OSError):  # the current folder may be read-only, with --out elsewhere
        RUNS.mkdir(exist_ok=True)
        with replacing(LAST_RUN) as draft:
            draft.write_bytes(os.fsencode(folder))


def last_run() -> str:
    """The run last trained from this folder or, if that is gone, the newest under runs/."""
    folder = Path(os.fsdecode(LAST_RUN.read_bytes())) if LAST_RUN.is_file() else None
    if not (folder and is_run(folder)):
        others = list(RUNS.glob("*/run.toml"))
        require(others, "there is no run under runs/. Train one, or name a model, as in --model gpt2.")
        folder = max(others, key=lambda path: path.stat().st_mtime).parent
    require(
        not (folder / DIVERGED).exists(),
        f"the loss of the last run, {folder}, diverged. Train again, or name the model to use, which may be that one.",
    )
    note(f"Using {folder}, the newest run.")
    return str(folder)
