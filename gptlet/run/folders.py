"""Run folders: their run.toml, their lock, and which one a command means."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from gptlet import __version__
from gptlet.data.sources import Text, absolute, find_text, find_val, short_name
from gptlet.errors import Error, require
from gptlet.files import numbered, write_text
from gptlet.hub import RUNS, is_local
from gptlet.parsing import checked, flag, read_toml
from gptlet.run.metrics import read_rows
from gptlet.run.source import Source, edited_files, read_copy
from gptlet.run.state import State, read_state
from gptlet.run.wandb_log import in_sweep
from gptlet.settings import BUDGET, EXECUTION, MODEL_OPTIONS, NOT_STORED, Settings
from gptlet.terminal import command, note

FORMAT_VERSION = 1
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
    heading = "# The settings as resolved. --config reads this file, and ignores its [run] table.\n"
    # A file name need not be valid Unicode.
    text = tomli_w.dumps({**values, "run": run.metadata}).encode(errors="surrogateescape").decode(errors="replace")
    write_text(run.folder / "run.toml", heading + text)


def new_metadata(given: dict[str, Any], text: Text, val: Text) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "text_hash": text.hash,
        "val_hash": val.hash,
        "given": _identity(given),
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


def _identity(given: dict[str, Any]) -> list[str]:
    return sorted(set(given) - {"text", *BUDGET, *EXECUTION, *NOT_STORED})


def find_run(given: dict[str, Any], source: Source) -> tuple[StoredRun | None, Text, Text]:
    """The run that these settings go on with, if there is one, with its text and held-out text."""
    run = None
    if "out" in given and (Path(given["out"]) / "run.toml").exists():
        run = read_run(Path(given["out"]))
    elif "out" in given:
        out = Path(given["out"])
        lost = " (a model, but no run.toml: --init can train on from it)" * (out / "config.json").exists()
        require(_is_free(out), f"{out} holds other files{lost}. Choose a new or empty --out.")
    if run and not given.get("text"):
        try:
            text = find_text(run.settings.get("text", ()))
        except Error as error:
            raise Error(f"{error}\nIt is the text of {run.folder}. If it moved, give its new path too.") from error
    else:
        text = find_text(given.get("text", ()))
    val = find_val(given.get("val", ()))
    if "out" not in given:
        run = _best_match(given, text, val, source)
    if run and "val" not in given:
        val = find_val(run.settings.get("val", ()))
    if run and (difference := next(_differences(run, given, text, val), "")):
        if "out" not in given:  # its held-out text has been edited
            return None, text, find_val(given.get("val", ()))
        raise Error(
            f"{run.folder} holds another run: {difference}.\n"
            f"Choose a new --out, and to train on from that model, add --init {run.folder}."
        )
    return run, text, val


def _best_match(given: dict[str, Any], text: Text, val: Text, source: Source) -> StoredRun | None:
    """Of those that match, prefer one started with the same flags, and then the latest."""

    def preference(run: StoredRun) -> tuple[object, ...]:
        same_flags = run.metadata.get("given") == _identity(given)
        same_budget = all(given.get(name) == run.settings.get(name) for name in BUDGET)
        return same_flags, same_budget, (run.folder / "run.toml").stat().st_mtime

    runs, others = [], []
    for path in RUNS.glob("*/run.toml"):
        is_namesake = path.parent.name == short_name(given.get("text", ()))
        try:
            run = read_run(path.parent)
        except Error:
            if is_namesake:
                raise  # it may well be the run that is meant
            continue
        if in_sweep() and run.metadata.get("wandb_id") != os.environ.get("WANDB_RUN_ID"):
            continue
        # A model option that is left out means the baseline, and not whichever variant came before.
        baseline = {name: DEFAULTS[name] for name in MODEL_OPTIONS if name in run.metadata.get("given", ())}
        differences = list(_differences(run, baseline | given, text, val if "val" in given else None))
        if not differences:
            runs.append(run)
        elif is_namesake or run.metadata.get("text_hash") == text.hash:
            others.append(((-len(differences), *preference(run)), run.folder, differences[0]))

    runs.sort(key=preference, reverse=True)
    for run in runs:
        if not run.edited_files(source) or not run.has_trained():  # an edit that crashed leaves nothing to keep
            return run
    if runs:
        closest = min(runs, key=lambda run: len(run.edited_files(source)))
        state = _readable_state(closest.folder)
        how = (
            "To extend it with this code, raise its budget in"
            if state and state.finished
            else "To resume it with this code"
        )
        note(
            f"This is a new run, since the code has been edited: {', '.join(closest.edited_files(source))}.\n"
            f"{closest.folder} stays as it is. {how}: {command('train', '--out', closest.folder)}"
        )
    elif others:
        _, folder, difference = max(others)
        note(f"This is a new run, since {folder} is another: {difference}.")
    return None


def _differences(run: StoredRun, given: dict[str, Any], text: Text, val: Text | None) -> Iterator[str]:
    """The reasons why a command cannot go on with this run."""
    if run.metadata.get("text_hash") != text.hash:
        yield "its text was another, or has been edited since"
    if val and run.metadata.get("val_hash") != val.hash:
        yield "its held-out text (--val) was another"
    for name in run.unknown:
        yield f"it has {flag(name)}, which this code lacks"
    stored = DEFAULTS | run.settings
    for name, value in portable(given).items():
        if name in _identity(given) and name != "val" and value != stored[name]:
            yield f"its {flag(name)} is {'unset' if stored[name] is None else stored[name]}, not {value}"
    if (run.folder / DIVERGED).exists():
        yield "its loss diverged"
    for name in BUDGET:
        if name in given and stored[name] and given[name] < stored[name]:
            yield f"its {flag(name)} is {stored[name]:g}, and a budget can only grow"
        if name in given and not stored[name] and (state := _readable_state(run.folder)):
            spent = state.step if name == "steps" else state.seconds / 60
            if given[name] <= spent:
                yield f"it has trained for {spent:,.6g} {name} already, and {flag(name)} counts those too"


def _readable_state(folder: Path) -> State | None:
    """A damaged one is reported if its run is chosen, and must not stop the search."""
    with suppress(Error, OSError):
        return read_state(folder)
    return None


def _is_free(folder: Path) -> bool:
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
        if _is_free(folder):
            try:
                if locks:
                    locks.enter_context(locked(folder))
            except Error:
                continue
            if _is_free(folder):  # another process may have finished there just before
                return folder
    raise Error(f"another process is training into {settings.out}. Wait for it, or choose a new --out.")
