"""The one place where settings are checked, whether they came as flags, in a TOML file or as keywords."""

import difflib
import math
import numbers
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gptlet.errors import Error, brief, require
from gptlet.files import decoded, user_path
from gptlet.formats import upgrade
from gptlet.scripts import shipped
from gptlet.settings import BUDGET, Settings

# What people bring from nanoGPT, and what to use instead. The nearest spelling is often another thing.
INSTEAD = {
    "dataset": "the text itself, as TEXT",
    "block_size": "--context",
    "gradient_accumulation_steps": "--batch-size, which counts a whole step's sequences",
    "max_iters": "--steps",
    "warmup_iters": "--warmup",
    "learning_rate": "--optimizer adamw --lr",
    "eval_interval": "--eval-every",
    "eval_iters": "--eval-tokens, which counts tokens and not batches",
    "eval_only": "gptlet eval",
    "init_from": "--init MODEL to fine-tune, the same command to resume, or --model to sample",
    "resume": "the same command as before",
    "out_dir": "--out to train, or --model to sample",
    "dtype": "--precision",
    "start": "the words themselves, as PROMPT",
    **dict.fromkeys(("wandb_log", "wandb_project"), "--wandb PROJECT"),
    "wandb_run_name": "the variable WANDB_NAME",
    "decay_lr": "--schedule cosine or --schedule constant",
    "lr_decay_iters": "--steps, since the schedule spans the budget",
    **dict.fromkeys(("log_interval", "always_save_checkpoint", "bias", "backend", "bigram_steps"), "nothing"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(names: list[str], known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """What the first of `names`, which is unknown, may have meant. nanoGPT's come in crowds, so all are answered."""
    if names[0] in INSTEAD:
        return "\n" + " ".join(f"For {spell(name)} use {INSTEAD[name]}." for name in names if name in INSTEAD)
    close = difflib.get_close_matches(names[0], known, n=1)
    return f" Did you mean {spell(close[0])}?" if close else ""


def field_types(kind: type) -> dict[str, Any]:
    """The type of each field. `int | None` counts as int, since None always means unset."""
    hints = get_type_hints(kind)
    return {each.name: _without_none(hints[each.name]) for each in fields(kind) if each.init}


def _without_none(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType):
        return next(each for each in get_args(hint) if each is not NoneType)
    return hint


def checked(kind: type, given: Mapping[str, Any], file: object = None) -> dict[str, Any]:
    """Return `given` with plain values of the right types. None means unset, and is dropped."""
    types = field_types(kind)
    limits = {each.name: each.metadata for each in fields(kind)}
    result = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in types:
            where = f"{file}: " if file else ""
            hint = suggestion([name], types) or f" There are: {', '.join(types)}."
            raise Error(f"{where}there is no setting {key!r}.{hint}")
        if value is None:
            continue
        label = f"{file}: {key}" if file else flag(name)
        result[name] = _convert(types[name], value, label)
        minimum, maximum = limits[name].get("minimum"), limits[name].get("maximum")
        if minimum is not None and result[name] < minimum:
            raise Error(f"{label} must be at least {minimum:,}, not {value}.")
        if maximum is not None and result[name] > maximum:
            raise Error(f"{label} must be at most {maximum:,}, not {value}.")
    return result


def _convert(kind: Any, value: Any, label: str) -> Any:
    if get_origin(kind) in (tuple, list):
        values = value if isinstance(value, list | tuple) else [value]
        return get_origin(kind)(_convert(get_args(kind)[0], each, label) for each in values)
    if get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        require(str(value).lower() in choices, f"{label} must be one of {', '.join(choices)}, not {value!r:.60}.")
        return choices[str(value).lower()]
    if kind is str and (isinstance(value, str | os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    if kind is bool and isinstance(value, bool):
        return value
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return _as_number(kind, value)
    names = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    require(kind in names, f"{label} has the type {kind}. A setting is a bool, int, float, str, Literal or tuple.")
    raise Error(f"{label} must be {names[kind]}, not {value!r:.60}.")


def _as_number(kind: type, value: Any) -> float:
    number = float(value)
    if kind is float and math.isfinite(number):
        return number
    if not number.is_integer():
        raise ValueError(value)
    if isinstance(value, str) and not value.isdigit():  # 1e3 is a whole number too
        return int(number)
    return int(value)  # a float would round a large seed


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A budget displaces a budget of any kind."""
    displaced = BUDGET if any(name in above for name in BUDGET) else ()
    return {name: value for name, value in below.items() if name not in displaced} | above


def given_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Only what the user asked for, by flag or by file, and checked."""
    given = {name: value for name, value in checked(Settings, keywords).items() if value != ()}
    if "config" in given:
        path = _find_config(given["config"])
        values = upgrade.run_toml(read_toml(path))
        values.pop("run", None)
        from_file = checked(Settings, values, file=path)
        require("config" not in from_file, f"{path}: one config cannot name another. Merge them.")
        if given.get("tokenizer", "auto") != "auto":
            from_file.pop("vocab_size", None)
        given = overlay(from_file, given)
    Settings(**given)  # which checks them against each other
    return given


def read_toml(path: Path) -> dict[str, Any]:
    require(path.stat().st_size < 10**7, f"{path} is too large to be a file of settings. Check the name.")
    try:
        return tomllib.loads(decoded(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        hint = "Strings need quotes, and a Windows path needs 'single' ones."
        raise Error(f"{path} is not valid TOML: {brief(error)}. {hint}") from error


def _find_config(name: str) -> Path:
    presets = {path.stem: path for path in sorted(shipped("configs").glob("*.toml"))}
    path = presets.get(name, user_path(name))
    require(path.is_file(), f"there is no file or preset {name}. The presets are {', '.join(presets)}.")
    return path
