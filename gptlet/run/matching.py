"""Which run a command means, and whether it may go on there. Texts and models are known by content, not by path."""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlet.data.identity import Text, file_digest, find_text, find_val
from gptlet.data.preparing import Request, cached_corpus
from gptlet.data.sources import relocated, short_name
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import Error, require
from gptlet.formats.huggingface import weight_files
from gptlet.hub import RUNS, is_local
from gptlet.parsing import flag
from gptlet.run.folders import DEFAULTS, DIVERGED, StoredRun, identity_of, is_free, portable, read_run
from gptlet.run.source import Source
from gptlet.run.state import State, read_state
from gptlet.run.wandb_log import in_sweep
from gptlet.settings import BUDGET, MODEL_OPTIONS, Settings
from gptlet.terminal import command, note

OTHER_TEXT = "its text was another, or has been edited since"
OTHER_VAL = "its held-out text (--val) was another"


def model_hash(name: str) -> str:
    """Of a local model's weights. A model on the hub goes by its name."""
    files = []
    with suppress(Error):
        files = weight_files(name) if Path(name).is_absolute() else []
    digests = [_digest(file, file.stat().st_mtime_ns, file.stat().st_ino) for file in files]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if files else ""


@functools.lru_cache(maxsize=64)
def _digest(file: Path, *version: int) -> bytes:
    return file_digest(file)


def _where_it_is_now(run: StoredRun) -> StoredRun:
    paths = {
        name: tuple(relocated(each, run.folder) for each in run.settings.get(name, ())) for name in ("text", "val")
    }
    return replace(run, settings=run.settings | paths)


def find_run(given: dict[str, Any], source: Source) -> tuple[StoredRun | None, Text, Text]:
    """The run that these settings go on with, if there is one, with its text and held-out text."""
    run = None
    if "out" in given and (Path(given["out"]) / "run.toml").exists():
        run = _where_it_is_now(read_run(Path(given["out"])))
    elif "out" in given:
        out = Path(given["out"])
        lost = " (a model, but no run.toml: --init can train on from it)" * (out / "config.json").exists()
        require(is_free(out), f"{out} holds other files{lost}. Choose a new or empty --out.")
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
    if run and (difference := _difference(run, given, text, val)):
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
        same_flags = run.metadata.get("given") == identity_of(given)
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
        # Comparing tokens means tokenizing, so it is kept for runs that were given a text of this name.
        if differences and short_name(run.settings.get("text", ())) == short_name(given.get("text", ())):
            with suppress(Error):
                its_val = val if "val" in given else find_val(_where_it_is_now(run).settings["val"])
                differences = differences if _difference(run, baseline | given, text, its_val) else []
        if not differences:
            runs.append(run)
        elif is_namesake or text.has_hash(run.metadata.get("text_hash")):
            others.append(((-len(differences), *preference(run)), run.folder, differences[0]))

    runs.sort(key=preference, reverse=True)
    for run in runs:
        if not run.edited_files(source) or not run.has_trained():  # an edit that crashed leaves nothing to keep
            return _where_it_is_now(run)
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
        note(f"This is a new run, since {folder} does not match: {difference}.")
    return None


def _as_typed(value: object) -> str:
    if value is None or value == ():
        return "unset"
    return " and ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _differences(run: StoredRun, given: dict[str, Any], text: Text, val: Text | None) -> Iterator[str]:
    """The reasons why a command cannot go on with this run."""
    if not text.has_hash(run.metadata.get("text_hash")):
        yield OTHER_TEXT
    if val and not val.has_hash(run.metadata.get("val_hash")):
        yield OTHER_VAL
    for name in run.unknown:
        yield f"it has {flag(name)}, which this code lacks"
    stored = DEFAULTS | {"form": "text"} | run.settings
    for name, value in portable(given).items():
        if name in identity_of(given) and name != "val" and not _is_same(run, name, value, stored[name]):
            instead = "which has changed since" if stored[name] == value else f"not {_as_typed(value)}"
            yield f"its {flag(name)} is {_as_typed(stored[name])}, {instead}"
    if (run.folder / DIVERGED).exists():
        yield "its loss diverged"
    for name in BUDGET:
        if name in given and stored[name] and given[name] < stored[name]:
            yield f"its {flag(name)} is {stored[name]:g}, and a budget can only grow"
        if name in given and not stored[name] and (state := _readable_state(run.folder)):
            spent = state.step if name == "steps" else state.seconds / 60
            if given[name] <= spent:
                yield f"it has trained for {spent:,.6g} {name} already, and {flag(name)} counts those too"


def _difference(run: StoredRun, given: dict[str, Any], text: Text, val: Text) -> str:
    """The first of those reasons, if any. Other bytes are none if they give the run's own tokens."""
    differences = list(_differences(run, given, text, val))
    tokens_hash = run.metadata.get("tokens_hash")
    was_prepared = tokens_hash == run.metadata.get("text_hash")
    if (
        differences
        and {*differences} <= {OTHER_TEXT, OTHER_VAL}
        and tokens_hash
        and not (text.is_prepared or was_prepared)
    ):
        with suppress(Error):
            values: dict[str, Any] = {"form": "text"} | run.settings
            settings = Settings(**values | {name: given[name] for name in given.keys() & {"text", "val"}})
            request = Request(text, val, settings, load_tokenizer(str(run.folder.absolute())))
            if cached_corpus(request).tokens_hash == tokens_hash:
                return ""
    return differences[0] if differences else ""


def _is_same(run: StoredRun, name: str, value: Any, stored: Any) -> bool:
    if name == "form":
        return value in (stored, "auto")
    if name not in ("init", "tokenizer") or not stored or not (Path(value).is_absolute() and is_local(value)):
        return value == stored
    if name == "tokenizer":
        with suppress(Error):
            return load_tokenizer(value).hash == load_tokenizer(str(run.folder.absolute())).hash
    elif run.metadata.get("init_hash"):
        return run.metadata["init_hash"] == model_hash(value)
    return value in (stored, relocated(stored, run.folder))


def _readable_state(folder: Path) -> State | None:
    """A damaged one is reported if its run is chosen, and must not stop the search."""
    with suppress(Error, OSError):
        return read_state(folder)
    return None
