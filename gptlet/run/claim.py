"""Decide whether a command resumes a run or starts a new one, and in which folder.

--out names the run. Without it, the run is the one of runs/NAME, runs/NAME-2, ... that has the same flags, text and
code. If there is none, the run is new. Texts and local models are compared by content, so they may be moved.
"""

import hashlib
import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlet import __version__
from gptlet.edits import Code, edited_since
from gptlet.errors import Error, require
from gptlet.files import RUNS, absolute, file_digest, is_empty, numbered
from gptlet.flags import checked, field_types
from gptlet.hub import is_local
from gptlet.run import folder as run_files
from gptlet.run.folder import DIVERGED, RunFolder, State
from gptlet.run.huggingface import weights_file
from gptlet.settings import BUDGET, EXECUTION, NOT_STORED, S, Settings, flag, overlay
from gptlet.tokens.text import Text
from gptlet.tokens.tokenizer import load_tokenizer

# The text's path and --encoding may differ on resuming, as long as they give the same tokens.
MAY_DIFFER = ("text", "val", "encoding", *BUDGET, *EXECUTION, *NOT_STORED)
IN_USE = "another process is training into {}. Wait for it, or choose a new --out."


@dataclass
class Claim:
    """The run folder that a command will train into, and what is stored there already."""

    folder: RunFolder  # an existing run's folder is locked at once, and a new run's only after planning
    name: str  # of the text
    hashes: dict[str, str]  # from `content_hashes`
    code: Code
    metadata: dict[str, Any]  # run.toml's [run] table
    stored: dict[str, Any] = field(default_factory=dict)  # run.toml's settings. A new run has none
    checkpoint: dict[str, str] = field(default_factory=dict)  # the metadata of state.safetensors

    @property
    def state(self) -> State | None:
        """How far the resumed run had come, or None for a new run."""
        return run_files.state_from(self.checkpoint, self.folder.path)


def content_hashes(given: dict[str, Any], text: Text) -> dict[str, str]:
    """A hash of the text, --val, and any local --init or --tokenizer, by the name of the setting."""
    hashes = {"text": text.hash, "val": text.val_hash}
    if "init" in given and is_local(given["init"]):
        hashes["init"] = hashlib.sha256(file_digest(weights_file(given["init"]))).hexdigest()[:16]
    if given.get("tokenizer", "auto") not in ("auto", "bytes") and is_local(given["tokenizer"]):
        hashes["tokenizer"] = load_tokenizer(given["tokenizer"]).hash
    return hashes


def find_run(
    folder: RunFolder, kind: type[Settings], given: dict[str, Any], name: str, hashes: dict[str, str], code: Code
) -> Claim:
    """Find and lock the run that the `given` flags resume, or else choose a folder for a new one."""
    fixed = sorted(given.keys() - {"text", *BUDGET, *EXECUTION, *NOT_STORED})
    not_default = {each: given[each] for each in fixed if given[each] != getattr(kind, each)}
    trial = {"wandb": os.environ.get("WANDB_RUN_ID")} if run_files.in_sweep() else {}  # a sweep's trials differ
    command = {each: str(value) for each, value in (not_default | kind(**given).budget | hashes | trial).items()}

    path = Path(given["out"]) if "out" in given else run_started_by(command, name, code)
    if path and run_files.is_run(path):
        folder.location = path
        require(given.get("dry_run") or folder.take(path), IN_USE.format(path))
        stored, metadata = run_files.read_run(path)
        checkpoint = run_files.checkpoint_metadata(path)
        if (path / DIVERGED).exists():
            raise refusal(path, "its loss diverged")
        if checkpoint.get("step", "0") == "0" and not run_files.is_free(path):
            raise refusal(path, "its state.safetensors is missing")
        return Claim(folder, name, hashes, code, metadata, stored, checkpoint)

    require(not path or is_empty(path), f"{path} holds other files, and no run.toml. Choose a new or empty --out.")
    folder.location = path or next(filter(run_files.is_free, numbered(RUNS / name)))
    metadata = {"given": fixed, "command": command, "wandb_id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)}
    return Claim(folder, name, hashes, code, metadata | {f"{each}_hash": value for each, value in hashes.items()})


def run_started_by(command: dict[str, str], name: str, code: Code) -> Path | None:
    """The folder under runs/ whose run has this command and this code, if there is one."""
    folders = [path for path in RUNS.glob(f"{name}*") if re.fullmatch(r"(-\d+)?", path.name.removeprefix(name))]
    for folder in sorted(filter(run_files.is_run, folders), key=lambda path: (len(path.name), path.name)):
        _, metadata = run_files.read_run(folder)
        is_same_command = metadata.get("command") == command and metadata.get("version") == __version__
        if is_same_command and not (folder / DIVERGED).exists() and not edited_since(folder, metadata, code):
            return folder
    return None


def take_new_folder(claim: Claim, out: str | None) -> Path:
    """Lock a folder for a new run. Another process may have taken the one that was free during planning."""
    for path in [Path(out)] if out else numbered(RUNS / claim.name):
        # Check again after locking, since another process may have written there in between.
        if run_files.is_free(path) and claim.folder.take(path) and run_files.is_free(path):
            return path
    raise Error(IN_USE.format(path))


def settings_for(kind: type[S], given: dict[str, Any], claim: Claim) -> S:
    """The run's settings. A resumed run keeps those it stored: any flag that differs must be in MAY_DIFFER."""
    if not claim.stored:
        return kind(**overlay(given, kind(**given).budget))
    folder = claim.folder.path
    if unknown := sorted(claim.stored.keys() - field_types(kind).keys()):
        raise refusal(folder, f"it has {flag(unknown[0])}, which this code lacks")
    stored = checked(kind, claim.stored, file=folder / "run.toml")
    require_same_settings(kind, given, stored, claim)
    for name in given.keys() & BUDGET:
        if given[name] < stored.get(name, 0):
            raise refusal(folder, f"its {flag(name)} is {stored[name]:g}, and a budget can only grow")
    if projects := run_files.wandb_projects(folder):  # run.toml lacks a --wandb given after the run finished
        stored["wandb"] = projects[-1]
    return kind(**overlay(stored, {name: value for name, value in given.items() if name in MAY_DIFFER}))


def require_same_settings(kind: type[Settings], given: dict[str, Any], stored: dict[str, Any], claim: Claim) -> None:
    folder = claim.folder.path
    for name in sorted(given.keys() - set(MAY_DIFFER)):
        theirs, ours = stored.get(name, getattr(kind, name)), given[name]
        if (name, ours) == ("tokenizer", "auto"):  # a fine-tune stores "auto" as the name of its --init model
            ours = stored.get("init", "auto")
        if name in claim.hashes and f"{name}_hash" in claim.metadata:  # a model, which may have moved
            if claim.hashes[name] != claim.metadata[f"{name}_hash"]:
                raise refusal(folder, f"its {flag(name)} was different, or has changed since")
        elif theirs not in (ours, absolute(str(ours))):
            raise refusal(folder, f"its {flag(name)} is {theirs}, not {ours}")


def refusal(folder: Path, difference: str) -> Error:
    way_out = f"Choose a new --out, and to train on from that model, add --init {folder}."
    return Error(f"{folder} holds another run: {difference}.\n{way_out}")
