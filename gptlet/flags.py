"""From a command line, keywords or a TOML file to checked settings. Flags are built from a dataclass's fields."""

import argparse
import inspect
import math
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from gptlet.errors import Error, NotOnTheList, brief, require
from gptlet.files import shipped, user_path
from gptlet.settings import flag, overlay
from gptlet.terminal import note_once
from gptlet.tokens.reading import decoded

Arguments = list[str] | dict[str, Any]  # a command line, or the keywords of `gptlet.train`
FLAG = re.compile(r"--?[A-Za-z][\w-]*")  # so that "- item" and "-5" are words
# A field, with a comment above it, a comment on its line, or a docstring under it.
DESCRIBED = re.compile(r'^(?:    # (.*)\n)?    (\w+): [^#\n]*(?:# (.*))?(?:\n    r?"""((?s:.*?))""")?', re.MULTILINE)


class UnknownSettings(NotOnTheList):
    names: list[str]  # as the user spelt them


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}.")


def read_flags(kind: type, arguments: Arguments, command: str, words: str) -> dict[str, Any]:
    """Only the settings that were given, checked. Each field of `kind` is a flag, but for `words`: the bare words."""
    values = arguments if isinstance(arguments, dict) else _parse(kind, arguments, command, words)
    return {name: value for name, value in checked(kind, values).items() if value != ()}


def _parse(kind: type, arguments: list[str], command: str, words: str) -> dict[str, Any]:
    types = {name: its_type for name, its_type in field_types(kind).items() if name != words}
    flags, bare = _spelt_for_argparse(arguments, types)
    parsed, unknown = _parser_for(kind, command, words).parse_known_args(flags)
    _require_known([each.partition("=")[0] for each in unknown], "there is no flag")
    require(words or not bare, f"{' '.join(bare)!r} is not a flag. --help lists them.")
    given = vars(parsed)
    for name, values in given.items():
        if name == "stop":
            given[name] = [stop.replace("\\n", "\n") for stop in values]
        elif types[name] is not bool and get_origin(types[name]) not in (tuple, list):
            given[name] = values[-1]
            if values[0] != values[-1]:
                note_once(f"{flag(name)} takes one value, so {values[-1]} is used, and not {values[0]}.")
    return given | {words: bare} if bare else given


def _parser_for(kind: type, command: str, words: str) -> Parser:
    """It collects values as they were typed. `checked` converts them, as it does those of a TOML file."""
    types = field_types(kind)
    helps: dict[str, str] = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        for above, name, beside, docstring in DESCRIBED.findall(inspect.getsource(base)):
            helps.pop(name, None)  # so that it stands where it was last declared
            helps[name] = docstring or beside or above
    usage = f"gptlet {command} {f'[{words.upper()} ...] ' if words else ''}[FLAG ...]"
    parser = Parser(usage=usage, description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    if words:
        parser.add_argument_group(words.upper(), helps[words])
    for name in (name for name in helps | types if name in types and name != words):
        its_type, default = types[name], getattr(kind, name, None)
        text = helps.get(name, "").replace("%", "%%") + ("" if default in (None, ()) else f" Default: {default}.")
        if its_type is bool:
            parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif get_origin(its_type) is Literal:
            parser.add_argument(flag(name), action="append", metavar="|".join(map(str, get_args(its_type))), help=text)
        else:
            text += " Repeatable." if get_origin(its_type) else ""
            parser.add_argument(flag(name), action="append", metavar="VALUE", help=text)
    return parser


def _spelt_for_argparse(arguments: list[str], types: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The flags, each as --a-flag, --no-a-flag or --a-flag=VALUE, and the bare words from among them."""
    opposites = {name: f"no_{name}" for name in types if types[name] is bool}
    opposites |= {negation: name for name, negation in opposites.items()}
    flags: list[str] = []
    bare: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        written, equals, value = argument.partition("=")
        name = written.lstrip("-").replace("-", "_")
        written = written.replace("_", "-")
        if argument == "--":
            bare += rest
        elif not FLAG.fullmatch(written):
            bare.append(argument)
        elif name in opposites:  # a wandb sweep writes --flag=False
            require(value.lower() in ("", "true", "false"), f"{written} takes no value. Leave it out.")
            flags.append(flag(opposites[name]) if value.lower() == "false" else written)
        elif name in types and not equals:  # joined, since a value such as --- begins as a flag does
            following = next(rest, None)
            require(following is not None and following not in map(flag, types), f"{written} needs a value.")
            flags.append(f"{written}={following}")
        else:
            flags.append(written + equals + value)
    return flags, bare


def _require_known(unknown: list[str], complaint: str) -> None:
    if unknown:
        error = UnknownSettings(f"{complaint} {unknown[0]}.")
        error.names = unknown
        raise error


def field_types(kind: type) -> dict[str, Any]:
    """The type of each field. `int | None` counts as int, since None always means unset."""
    types = get_type_hints(kind)
    for name, hint in types.items():
        if get_origin(hint) in (Union, UnionType):
            types[name] = next(each for each in get_args(hint) if each is not NoneType)
    return {each.name: types[each.name] for each in fields(kind) if each.init}


def checked(kind: type, given: Mapping[str, Any], file: object = None) -> dict[str, Any]:
    """Return `given` with plain values of the right types. None means unset, and is dropped."""
    types, limits = field_types(kind), {each.name: each.metadata for each in fields(kind)}
    where = f"{file}: " if file else ""
    _require_known([key for key in given if key.replace("-", "_") not in types], f"{where}there is no setting")
    result = {}
    for key, value in given.items():
        if value is not None:
            name = key.replace("-", "_")
            label, low, high = where + key if file else flag(name), limits[name].get("low"), limits[name].get("high")
            result[name] = _convert(types[name], value, label)
            require(low is None or result[name] >= low, f"{label} must be at least {low or 0:,}, not {value}.")
            require(high is None or result[name] <= high, f"{label} must be at most {high or 0:,}, not {value}.")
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
            if kind is float and math.isfinite(number):
                return number
            if number.is_integer():  # 1e3 is a whole number too, but a float would round a large seed
                return int(str(value)) if str(value).isdigit() else int(number)
    names = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    require(kind in names, f"{label} has the type {kind}. A setting is a bool, int, float, str, Literal or tuple.")
    raise Error(f"{label} must be {names[kind]}, not {value!r:.60}.")


def with_config(kind: type, given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, over the `values` of their --config file."""
    values = {name: value for name, value in values.items() if name != "run"}  # a run.toml serves as a config too
    from_file = checked(kind, values, file=given["config"])
    require("config" not in from_file, f"{given['config']}: one config cannot name another. Merge them.")
    if given.get("tokenizer", "auto") != "auto":
        from_file.pop("vocab_size", None)
    return overlay(from_file, given)


def read_config(name: str) -> dict[str, Any]:
    """`name` is a preset in configs/, or a file."""
    presets = {path.stem: path for path in sorted(shipped("configs").glob("*.toml"))}
    path = presets.get(name, user_path(name))
    require(path.is_file(), f"there is no file or preset {name}. The presets are {', '.join(presets)}.")
    return read_toml(path)


def read_toml(path: Path) -> dict[str, Any]:
    require(path.stat().st_size < 10**7, f"{path} is too large to be a file of settings. Check the name.")
    try:
        return tomllib.loads(decoded(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        way_out = "Strings need quotes, and a Windows path needs 'single' ones."
        raise Error(f"{path} is not valid TOML: {brief(error)}. {way_out}") from error
