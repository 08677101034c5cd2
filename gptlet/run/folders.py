"""Run folders: their run.toml and their lock."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from gptlet import __version__
from gptlet.data.sources import absolute, short_name
from gptlet.errors import Error, require
from gptlet.files import numbered, write_text
from gptlet.hub import RUNS, is_local
from gptlet.parsing import checked, read_toml
from gptlet.run.metrics import read_rows
from gptlet.run.source import Source, edited_files, read_copy
from gptlet.settings import BUDGET, EXECUTION, MODEL_OPTIONS, NOT_STORED, Settings

FORMAT_VERSION = 2  # of lines, pairs and several fields. Other runs are still written as 1.
DIVERGED = "diverged.txt"
DEFAULTS = asdict(Settings())


@dataclass
class StoredRun:
    folder: Path
    settings: dict[str, Any]
    metadata: dict[str, Any]  # the [run] table
    unknown: dict[str, Any] = field(default_factory=dict)  # settings that an edit added, and that this code lacks

    def edited_files(self, source: Source) -> list[str]:
        """Another version's code differs without anyone's edit, so it is not compared."""
        copy = read_copy(self.folder) if self.metadata.get("version") == __version__ else {}
        return edited_files(copy, source) if copy else []

    def has_trained(self) -> bool:
        return any(row["step"] for row in read_rows(self.folder))


def read_run(folder: Path) -> StoredRun:
    path = folder / "run.toml"
    values = read_toml(path)
    metadata = values.pop("run", None)
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    require(isinstance(version, int), f"{path} has no format version. Restore it, or use a new --out.")
    require(metadata["format_version"] <= FORMAT_VERSION, f"{folder} was made by a newer gptlet. Upgrade to resume it.")
    unknown = {name: values.pop(name) for name in list(values) if name.replace("-", "_") not in DEFAULTS}
    return StoredRun(folder, checked(Settings, values, file=path), metadata, unknown)


def write_run(run: StoredRun) -> None:
    # An option at its default is left out, so that a baseline still resumes when that option's code is gone.
    left_out = {*NOT_STORED, *(name for name in MODEL_OPTIONS if run.settings[name] == DEFAULTS[name])}
    values = {name: value for name, value in run.settings.items() if name not in left_out and value is not None}
    fields, is_text = values.pop("field", ()), values["form"] == "text"
    values |= {"field": fields if fields[1:] else fields[0]} if fields else {}
    if is_text and "form" not in run.metadata.get("given", ()):
        del values["form"]
    metadata = run.metadata | {"format_version": 1 if is_text and not fields[1:] else FORMAT_VERSION}
    heading = "# The settings as resolved. --config reads this file, and ignores its [run] table.\n"
    # A file name need not be valid Unicode.
    text = tomli_w.dumps({**values, "run": metadata}).encode(errors="surrogateescape").decode(errors="replace")
    write_text(run.folder / "run.toml", heading + text)


def new_metadata(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "given": identity_of(given),
        "wandb_id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
    }


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """With paths that mean the same from any folder."""
    changes: dict[str, Any] = {
        name: tuple(map(absolute, settings[name])) for name in ("text", "val") if name in settings
    }
    for name in ("init", "tokenizer"):
        if settings.get(name) not in (None, "auto", "bytes") and is_local(settings[name]):
            changes[name] = absolute(settings[name])
    return settings | changes


def identity_of(given: dict[str, Any]) -> list[str]:
    return sorted(set(given) - {"text", *BUDGET, *EXECUTION, *NOT_STORED})


def is_free(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and all(f.name.startswith(".") for f in folder.iterdir()))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system lets go of this lock when its process dies, however it dies."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Error(f"another process is training into {folder}. Wait for it, or choose a new --out.") from None
    try:
        yield
    finally:
        lock.release()


def new_folder(settings: Settings, locks: ExitStack | None) -> Path:
    """Choose the folder of a new run, and lock it for as long as `locks` is open."""
    for folder in [Path(settings.out)] if settings.out else numbered(RUNS / short_name(settings.text)):
        if is_free(folder):
            try:
                if locks:
                    locks.enter_context(locked(folder))
            except Error:
                continue
            if is_free(folder):  # another process may have finished there just before
                return folder
    raise Error(f"another process is training into {settings.out}. Wait for it, or choose a new --out.")
