"""The one place where settings are parsed. Flags, TOML files and keywords all end in `checked`."""

import difflib
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gptlet.errors import Error, brief, require
from gptlet.files import decoded, shipped, user_path
from gptlet.help import help_text
from gptlet.settings import BUDGET, Settings
from gptlet.terminal import note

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
    **dict.fromkeys(("min_lr", "decay_lr", "lr_decay_iters", "log_interval", "always_save_checkpoint"), "nothing"),
    **dict.fromkeys(("bias", "backend", "wandb_run_name"), "nothing"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(names: list[str], known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """What the first of `names`, which is unknown, may have meant. nanoGPT's come in crowds, so all are answered."""
    if names[0] in INSTEAD:
        return "\n" + " ".join(f"For {spell(name)} use {INSTEAD[name]}." for name in names if name in INSTEAD)
    close = difflib.get_close_matches(names[0], known, n=1)
    return f" Did you mean {spell(close[0])}?" if close else ""


def _types(kind: type) -> dict[str, Any]:
    """The type of each field. `int | None` counts as int, since None always means unset."""
    hints, types = get_type_hints(kind), {}
    for name in (each.name for each in fields(kind) if each.init):
        types[name] = hints[name]
        if get_origin(hints[name]) in (Union, UnionType):
            types[name] = next(each for each in get_args(hints[name]) if each is not NoneType)
    return types


def checked(kind: type, given: Mapping[str, Any], file: object = None) -> dict[str, Any]:
    """Return `given` with plain values of the right types. None means unset, and is dropped."""
    types, limits = _types(kind), {each.name: each.metadata for each in fields(kind)}
    result = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in types:
            hint = suggestion([name], types) or f" There are: {', '.join(types)}."
            raise Error(f"{f'{file}: ' if file else ''}there is no setting {key!r}.{hint}")
        if value is None:
            continue
        label = f"{file}: {key}" if file else flag(name)
        result[name] = _convert(types[name], value, label)
        least, most = limits[name].get("least"), limits[name].get("most")
        if least is not None and result[name] < least:
            raise Error(f"{label} must be at least {least:,}, not {value}.")
        if most is not None and result[name] > most:
            raise Error(f"{label} must be at most {most:,}, not {value}.")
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
            number = float(value)
            if kind is float and number - number == 0:  # it is finite
                return number
            if kind is int and number.is_integer():  # 1e3 is a whole number too
                return int(number if isinstance(value, str) and not value.isdigit() else value)  # type: ignore[arg-type]
    names = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    require(kind in names, f"{label} has the type {kind}. A setting is a bool, int, float, str, Literal or tuple.")
    raise Error(f"{label} must be {names[kind]}, not {value!r:.60}.")


def parse_flags(kind: type, arguments: list[str], usage: str, words: str = "") -> dict[str, Any]:
    """Return only what was given. Bare words, wherever they stand, go to the field `words`."""
    types = {name: its_type for name, its_type in _types(kind).items() if name != words}
    negations = {f"no_{name}": name for name, its_type in types.items() if its_type is bool}
    given: dict[str, Any] = {}
    bare: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        written, equals, value = argument.partition("=")
        name = _name(written)
        if argument == "--":
            bare += rest
        elif argument in ("-h", "--help"):
            print(help_text(kind, _types(kind), usage, words), end="", flush=True)
            raise SystemExit(0)
        elif not re.fullmatch(r"--?[A-Za-z][\w-]*", written):
            bare.append(argument)
        elif not written.startswith("--") or name not in types | negations:
            names = [name, *(_name(each) for each in rest if each.startswith("--"))]
            hint = suggestion(names, types | negations, flag) or " --help lists them."
            raise Error(f"there is no flag {written.replace('_', '-')}.{hint}")
        elif types.get(name, bool) is bool:
            # A wandb sweep writes --flag=True.
            require(value.lower() in ("", "true", "false"), f"{flag(name)} takes no value. Leave it out.")
            given[name if name in types else negations[name]] = (name in types) == (value.lower() != "false")
        else:
            typed = value if equals else next(rest, None)
            require(typed is not None and (equals or typed not in map(flag, types)), f"{flag(name)} needs a value.")
            if get_origin(types[name]) in (tuple, list):
                given[name] = [*given.get(name, []), typed]
                continue
            if given.get(name, typed) != typed:
                note(f"{flag(name)} takes one value, so {typed} is used, and not {given[name]}.")
            given[name] = typed
    require(words or not bare, f"{' '.join(bare[:1])!r} is not a flag. --help lists them.")
    return checked(kind, ({words: bare} if bare else {}) | given)


def _name(argument: str) -> str:
    return argument.partition("=")[0].lstrip("-").replace("-", "_")


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A budget displaces a budget of either kind."""
    displaced = BUDGET if any(name in above for name in BUDGET) else ()
    return {name: value for name, value in below.items() if name not in displaced} | above


def given_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Only what the user asked for, by flag or by file, and checked."""
    given = {name: value for name, value in checked(Settings, keywords).items() if value != ()}
    if "config" in given:
        path = _find_config(given["config"])
        values = {name: value for name, value in read_toml(path).items() if name != "run"}
        from_file = checked(Settings, values, file=path)
        require("config" not in from_file, f"{path}: one config cannot name another. Merge them.")
        if given.get("tokenizer", "auto") != "auto":
            from_file.pop("vocab_size", None)
        given = overlay(from_file, given)
    first = Path(given["text"][0]) if given.get("text") else Path()
    if first.suffix == ".toml" or first.match("config/*.py"):  # the second is nanoGPT's habit
        note(f"Reading {first} as a text to learn. Settings go in a TOML file, which is given to --config.")
    Settings(**given)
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
