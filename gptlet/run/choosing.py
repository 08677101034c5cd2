"""Which folder a command trains into.

--out names it. Otherwise it is the first of runs/NAME, runs/NAME-2, ... that the same command started, with the same
text and code, or else the first free one. Texts and local models are known by their content.
"""

import hashlib
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from gptlet import __version__
from gptlet.errors import Error
from gptlet.files import RUNS, file_digest, is_empty, numbered
from gptlet.flags import flag
from gptlet.formats.hub import is_local
from gptlet.formats.huggingface import open_model, weight_files
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.run.code import Code, edited_since
from gptlet.run.folder import DIVERGED, State, is_run, locked, read_rows, read_run, read_state
from gptlet.settings import BUDGET, DEFAULTS, EXECUTION, NOT_STORED, Settings
from gptlet.terminal import command, note
from gptlet.text.sources import absolute, relocated, short_name
from gptlet.tokens.identity import Texts


def fixed_flags(given: dict[str, Any]) -> list[str]:
    """Those of the given settings that a run keeps for good, but for its text."""
    return sorted(set(given) - {"text", *BUDGET, *EXECUTION, *NOT_STORED})


def describe_command(given: dict[str, Any], texts: Texts) -> dict[str, str]:
    """All that a command says of the run that it wants. run.toml keeps it."""
    said = {name: _by_content(name, given[name]) for name in fixed_flags(given) if given[name] != DEFAULTS[name]}
    said |= Settings(**given).budget
    said |= {"text": texts.train.hash, "val": texts.val.hash}
    if "WANDB_SWEEP_ID" in os.environ:  # each trial is a run of its own
        said["wandb"] = os.environ.get("WANDB_RUN_ID")
    return {name: str(value) for name, value in said.items()}


def _by_content(name: str, value: Any) -> Any:
    if name == "init" and is_local(value):
        digests = [file_digest(file) for file in weight_files(open_model(value))]
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    return load_tokenizer(value).hash if name == "tokenizer" and is_local(value) else value


def run_started_by(said: dict[str, str], name: str, code: Code) -> Path | None:
    """Among runs/NAME, runs/NAME-2, ... If there is none, say how the nearest differs."""
    folders = [path for path in RUNS.glob(f"{name}*") if re.fullmatch(r"(-\d+)?", path.name.removeprefix(name))]
    differences = {}
    for folder in sorted(filter(is_run, folders), key=lambda path: (len(path.name), path.name)):
        differences[folder] = _differences(folder, said, code)
        if not differences[folder]:
            return folder
    if trained := [folder for folder in differences if not is_free(folder)]:
        nearest = min(trained, key=lambda folder: len(differences[folder]))
        note(f"This is a new run, since {nearest} does not match: {'; '.join(differences[nearest])}.")
        if not (nearest / DIVERGED).exists() and not edited_since(nearest, read_run(nearest)[1], code):
            note(f"To resume that one instead: {command('train', '--out', nearest)}")
    return None


def _differences(folder: Path, said: dict[str, str], code: Code) -> list[str]:
    _, metadata = read_run(folder)
    if (folder / DIVERGED).exists():
        return ["its loss diverged"]
    if metadata.get("version") != __version__ or "command" not in metadata:
        return ["it was trained, in whole or in part, by another version of the code"]
    names = [name for name in metadata["command"] | said if metadata["command"].get(name) != said.get(name)]
    if len(budgets := [name for name in names if name in BUDGET]) > 1:  # of two kinds
        names = [*(name for name in names if name not in budgets), "budget"]
    differences = [f"its {name if name in ('text', 'budget') else flag(name)} was different" for name in names]
    if edited := edited_since(folder, metadata, code):
        differences.append(f"the code has been edited: {', '.join(edited)}")
    return differences


def is_free(folder: Path) -> bool:
    """A run that never took a step, as when an edit crashed, holds nothing to keep."""
    with suppress(Error, OSError):
        return is_empty(folder) or (read_state(folder).step == 0 and not any(row["step"] for row in read_rows(folder)))
    return False


def claim_folder(settings: Settings, locks: ExitStack) -> Path:
    """The folder of a new run, locked for as long as `locks` is open."""
    folders = [Path(settings.out)] if settings.out else numbered(RUNS / short_name(settings.text))
    for folder in filter(is_free, folders):
        with suppress(Error):
            if not settings.dry_run:
                locks.enter_context(locked(folder))
            if is_free(folder):  # another process may have finished there just before
                return folder
    raise Error(f"another process is training into {settings.out}. Wait for it, or choose a new --out.")


def refusal(folder: Path, difference: str) -> Error:
    return Error(
        f"{folder} holds another run: {difference}.\n"
        f"Choose a new --out, and to train on from that model, add --init {folder}."
    )


def require_same_settings(
    folder: Path, stored: dict[str, Any], metadata: dict[str, Any], given: dict[str, Any]
) -> None:
    """Of a run that --out names. Its text, and how that is decoded, are judged by their tokens instead."""
    if (folder / DIVERGED).exists():
        raise refusal(folder, "its loss diverged")
    if unknown := [name for name in stored if name not in DEFAULTS]:
        raise refusal(folder, f"it has {flag(unknown[0])}, which this code lacks")
    for name in fixed_flags(given):
        if name in ("val", "encoding"):
            continue
        theirs = stored.get(name, DEFAULTS[name])
        same = [theirs, "auto"] if name == "form" else [theirs]
        if name == "tokenizer":
            same.append(load_tokenizer(str(folder)).hash)
        elif name == "init" and theirs:
            same = [metadata["init_hash"]]
            if relocated(metadata["init_hash"], folder) == absolute(given[name]):  # the earliest runs have a path there
                continue
        if _by_content(name, given[name]) not in same:
            instead = "which has changed since" if theirs == absolute(str(given[name])) else f"not {given[name]}"
            raise refusal(folder, f"its {flag(name)} is {'unset' if theirs in (None, ()) else theirs}, {instead}")


def require_no_less_budget(folder: Path, stored: dict[str, Any], state: State, given: dict[str, Any]) -> None:
    for name in BUDGET:
        if name in given and given[name] < stored.get(name, 0):
            raise refusal(folder, f"its {flag(name)} is {stored[name]:g}, and a budget can only grow")
    if "minutes" in given and "minutes" not in stored and given["minutes"] <= (spent := state.seconds / 60):
        raise refusal(folder, f"it has trained for {spent:,.6g} minutes already, and --minutes counts those too")


def require_steps_left(folder: Path, state: State, budget: dict[str, float], steps: int | None) -> None:
    """`steps` is `budget` in that unit, unless it is in minutes."""
    if steps and budget != state.budget and steps <= state.step:
        [name] = budget
        raise refusal(folder, f"it has trained for {state.step:,} steps already, and {flag(name)} counts those too")
