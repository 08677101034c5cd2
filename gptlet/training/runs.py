"""Run folders: which one a command means, whether it may go on there, and its run.toml."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from gptlet.data.sources import Text, absolute, find_text, find_val, short_name
from gptlet.errors import Error, require
from gptlet.files import numbered, write_text
from gptlet.hub import RUNS, is_local
from gptlet.options import checked, flag
from gptlet.terminal import note
from gptlet.training.settings import BUDGET, EXECUTION, NOT_STORED, Settings, read_toml
from gptlet.training.state import STATE, read_state
from gptlet.training.wandb_log import in_sweep

FORMAT_VERSION = 1
DIVERGED = "diverged.txt"


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    facts: dict[str, Any]  # the [run] table


def read_run(folder: Path) -> Run:
    path = folder / "run.toml"
    values = read_toml(path)
    facts = values.pop("run", None)
    version = facts.get("format_version") if isinstance(facts, dict) else None
    require(isinstance(version, int), f"{path} has no format version. Restore it, or use a new --out.")
    require(facts["format_version"] <= FORMAT_VERSION, f"{folder} was made by a newer gptlet. Upgrade to resume it.")
    return Run(folder, checked(Settings, values, file=path), facts)


def write_run(run: Run) -> None:
    values = {name: value for name, value in run.settings.items() if name not in NOT_STORED and value is not None}
    heading = "# The settings as resolved. --config reads this file, and ignores its [run] table.\n"
    # A file name need not be valid Unicode.
    text = tomli_w.dumps({**values, "run": run.facts}).encode(errors="surrogateescape").decode(errors="replace")
    write_text(run.folder / "run.toml", heading + text)


def new_facts(given: dict[str, Any], text: Text, val: Text) -> dict[str, Any]:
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


def find_run(given: dict[str, Any]) -> tuple[Run | None, Text, Text]:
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
        run = _best_match(given, text, val)
    if run and "val" not in given:
        val = find_val(run.settings.get("val", ()))
    if run and (difference := _difference(run, given, text, val)):
        if "out" not in given:  # its held-out text has been edited
            return None, text, find_val(given.get("val", ()))
        raise Error(
            f"{run.folder} holds another run: {difference}.\n"
            f"Choose a new --out, and to train on from that model, add --init {run.folder}."
        )
    return run, text, val


def _best_match(given: dict[str, Any], text: Text, val: Text) -> Run | None:
    """Of those that match, prefer one started with the same flags, and then the latest."""
    runs, passed_over = [], None
    for path in RUNS.glob("*/run.toml"):
        try:
            run = read_run(path.parent)
        except Error:
            if path.parent.name == short_name(given.get("text", ())):
                raise  # it may well be the run that is meant
            continue
        trial = not in_sweep() or run.facts.get("wandb_id") == os.environ.get("WANDB_RUN_ID")
        difference = _difference(run, given, text, val if "val" in given else None) if trial else None
        if difference and run.folder.name == short_name(given.get("text", ())):
            passed_over = f"This is a new run, since {run.folder} is another: {difference}."
        if trial and not difference:
            same_flags = run.facts.get("given") == _identity(given)
            same_budget = all(given.get(name) == run.settings.get(name) for name in BUDGET)
            runs.append(((same_flags, same_budget, path.stat().st_mtime), run))
    if passed_over and not runs:
        note(passed_over)
    return max(runs, key=lambda entry: entry[0])[1] if runs else None


def _difference(run: Run, given: dict[str, Any], text: Text, val: Text | None) -> str | None:
    if run.facts.get("text_hash") != text.hash:
        return "its text was another, or has been edited since"
    if val and run.facts.get("val_hash") != val.hash:
        return "its held-out text (--val) was another"
    stored = asdict(Settings(**run.settings))
    for name, value in portable(given).items():
        if name in _identity(given) and name != "val" and value != stored[name]:
            return f"its {flag(name)} is {'unset' if stored[name] is None else stored[name]}, not {value}"
    if (run.folder / DIVERGED).exists():
        return "its loss diverged"
    for name in BUDGET:
        if name in given and stored[name] and given[name] < stored[name]:
            return f"its {flag(name)} is {stored[name]:g}, and a budget can only grow"
        if name in given and not stored[name] and (run.folder / STATE).exists():
            state = read_state(run.folder)
            spent = state.step if name == "steps" else state.seconds / 60
            if given[name] <= spent:
                return f"it has had {spent:,.6g} {name} already, and a budget is a total"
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
