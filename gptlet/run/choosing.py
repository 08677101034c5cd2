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
from gptlet.errors import Error, require
from gptlet.files import RUNS, file_digest, numbered
from gptlet.flags import flag
from gptlet.formats.hub import is_local
from gptlet.formats.huggingface import open_model, weight_files
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.run.code import Code, edited_files, read_copy
from gptlet.run.folder import DIVERGED, State, is_run, locked, read_rows, read_run, read_state
from gptlet.run.wandb_log import in_sweep
from gptlet.settings import BUDGET, DEFAULTS, EXECUTION, NOT_STORED, Settings
from gptlet.terminal import command, note
from gptlet.text.sources import absolute, relocated, short_name
from gptlet.tokens.identity import Texts


def fixed_flags(given: dict[str, Any]) -> list[str]:
    """Those of the given settings that a run keeps for good, but for its text."""
    return sorted(set(given) - {"text", *BUDGET, *EXECUTION, *NOT_STORED})


def describe_command(given: dict[str, Any], texts: Texts) -> dict[str, Any]:
    """All that a command says of the run that it wants. run.toml keeps it."""
    said = {name: given[name] for name in fixed_flags(given) if given[name] != DEFAULTS[name]}
    said = {name: list(value) if isinstance(value, tuple) else value for name, value in said.items()}
    said |= Settings(**given).budget
    said["text"] = texts.train.hash
    if "val" in said:
        said["val"] = texts.val.hash
    if "init" in said:
        said["init"] = model_identity(said["init"])
    if "tokenizer" in said and is_local(said["tokenizer"]):
        said["tokenizer"] = load_tokenizer(said["tokenizer"]).hash
    if in_sweep():
        said["wandb_trial"] = os.environ.get("WANDB_RUN_ID", "")
    return said


def model_identity(name: str) -> str:
    """The hash of a local model's weights. A model on the hub goes by its name."""
    if not is_local(name):
        return name
    digests = [file_digest(file) for file in weight_files(open_model(name))]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def run_started_by(said: dict[str, Any], text: tuple[str, ...], code: Code) -> Path | None:
    """If there is none, say how the nearest differs."""
    name = short_name(text)
    folders = [path for path in RUNS.glob(f"{name}*") if re.fullmatch(r"(-\d+)?", path.name.removeprefix(name))]
    differences = {}
    for folder in sorted(filter(is_run, folders), key=lambda path: (len(path.name), path.name)):
        differences[folder] = _differences(folder, said, code)
        if not differences[folder]:
            return folder
    if trained := [folder for folder in differences if not is_free(folder)]:
        nearest = min(reversed(trained), key=lambda folder: len(differences[folder]))
        note(f"This is a new run, since {nearest} does not match: {'; '.join(differences[nearest])}.")
        if not (nearest / DIVERGED).exists():
            note(f"That one stays as it is. To go on with it: {command('train', '--out', nearest)}")
    return None


def _differences(folder: Path, said: dict[str, Any], code: Code) -> list[str]:
    _, metadata = read_run(folder)
    if metadata.get("version") != __version__:
        return ["it is from another version of gptlet"]
    theirs = metadata.get("command")
    if theirs is None:
        return ["it was trained with more than one version of the code"]
    differences = []
    if edited := edited_since(folder, metadata, code):
        differences.append(f"the code has been edited: {', '.join(edited)}")
    if (folder / DIVERGED).exists():
        differences.append("its loss diverged")
    for name in theirs | said:
        if theirs.get(name) == said.get(name):
            continue
        if name == "text":
            differences.append("its text was another, or has been edited since")
        elif name == "wandb_trial":
            differences.append("it is another trial")
        elif name in ("val", "init", "tokenizer"):
            differences.append(f"its {flag(name)} was another, or has changed since")
        else:
            differences.append(f"its {flag(name)} was {_as_typed(theirs.get(name))}")
    return differences


def edited_since(folder: Path, metadata: dict[str, Any], code: Code) -> list[str]:
    """Another version's code differs without anyone's edit, so it is not compared."""
    copy = read_copy(folder) if metadata.get("version") == __version__ else {}
    return edited_files(copy, code) if copy else []


def is_empty(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir()))


def is_free(folder: Path) -> bool:
    """A run that never took a step, as when an edit crashed, holds nothing to keep."""
    if is_run(folder):
        with suppress(Error, OSError):
            return read_state(folder).step == 0 and not any(row["step"] for row in read_rows(folder))
    return is_empty(folder)


def claim_folder(settings: Settings, locks: ExitStack) -> Path:
    """The folder of a new run, locked for as long as `locks` is open."""
    folders = [Path(settings.out)] if settings.out else numbered(RUNS / short_name(settings.text))
    for folder in filter(is_free, folders):
        if settings.dry_run:
            return folder
        with suppress(Error):
            locks.enter_context(locked(folder))
            if is_free(folder):  # another process may have finished there just before
                return folder
    raise Error(f"another process is training into {settings.out}. Wait for it, or choose a new --out.")


def another_run(folder: Path, difference: str) -> Error:
    return Error(
        f"{folder} holds another run: {difference}.\n"
        f"Choose a new --out, and to train on from that model, add --init {folder}."
    )


def require_same_settings(
    folder: Path, stored: dict[str, Any], metadata: dict[str, Any], given: dict[str, Any]
) -> None:
    """Of a run that --out names. Its text, and how that is decoded, are judged by their tokens instead."""
    if (folder / DIVERGED).exists():
        raise another_run(folder, "its loss diverged")
    if unknown := [name for name in stored if name not in DEFAULTS]:
        raise another_run(folder, f"it has {flag(unknown[0])}, which this code lacks")
    for name in fixed_flags(given):
        ours, theirs = given[name], stored.get(name, DEFAULTS[name])
        if name in ("val", "encoding") or (name, ours) == ("form", "auto"):
            continue
        if name == "init" and theirs:
            # The earliest runs have the model's path in place of its hash.
            is_same = metadata["init_hash"] == model_identity(ours)
            is_same = is_same or relocated(metadata["init_hash"], folder) == absolute(ours)
        elif name == "tokenizer" and is_local(ours):
            is_same = load_tokenizer(ours).hash == load_tokenizer(str(folder)).hash
        else:
            is_same = ours == theirs
        if not is_same:
            instead = "which has changed since" if theirs == absolute(str(ours)) else f"not {_as_typed(ours)}"
            raise another_run(folder, f"its {flag(name)} is {_as_typed(theirs)}, {instead}")


def require_no_less_budget(folder: Path, stored: dict[str, Any], state: State, given: dict[str, Any]) -> None:
    for name, spent in (("steps", state.step), ("minutes", state.seconds / 60)):
        if name not in given:
            continue
        if name in stored:
            difference = f"its {flag(name)} is {stored[name]:g}, and a budget can only grow"
            is_enough = given[name] >= stored[name]
        else:
            difference = f"it has trained for {spent:,.6g} {name} already, and {flag(name)} counts those too"
            is_enough = given[name] > spent
        if not is_enough:
            raise another_run(folder, difference)


def require_empty(out: Path) -> None:
    hint = " (a model, but no run.toml: --init can train on from it)" if (out / "config.json").exists() else ""
    require(is_empty(out), f"{out} holds other files{hint}. Choose a new or empty --out.")


def _as_typed(value: object) -> str:
    if value in (None, (), []):
        return "unset"
    return " and ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
