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
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gptlet.errors import Error, NeedsToolbox, brief, require
from gptlet.files import shipped, user_path
from gptlet.settings import flag, overlay
from gptlet.terminal import note_once
from gptlet.tokens.reading import decoded

Arguments = list[str] | dict[str, Any]  # a command line, or the keywords of `gptlet.train`
FLAG = re.compile(r"--?[A-Za-z][\w-]*")  # so that "- item" and "-5" are not taken for flags
# A field, with its help: a comment above it, a comment beside it, or a docstring below it.
DESCRIBED = re.compile(r'^(?:    # (.*)\n)?    (\w+): [^#\n]*(?:# (.*)|\n    """(.*)""")?', re.MULTILINE)
HEADING = re.compile(r"^    # (.*):\n", re.MULTILINE)  # a comment that ends in a colon starts a group in --help
TYPE_NAMES = {int: "a whole number", float: "a number", str: "a string"}


class UnknownSettings(NeedsToolbox):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names  # as the user spelt them


def read_flags(kind: type, arguments: Arguments, command: str, words: str) -> dict[str, Any]:
    """Return the settings that were given, checked. Each field of `kind` is a flag, but `words` is positional."""
    values = arguments if isinstance(arguments, dict) else parse(kind, arguments, command, words)
    return {name: value for name, value in checked(kind, values).items() if value != ()}


def parse(kind: type, arguments: list[str], command: str, words: str) -> dict[str, Any]:
    """Parse a command line. argparse would refuse `--stop ---`, --n_layer and a sweep's --x=False."""
    types = {name: its_type for name, its_type in field_types(kind).items() if name != words}
    given: dict[str, Any] = {}
    bare: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        written, equals, value = argument.partition("=")
        name = written.lstrip("-").replace("-", "_")
        if argument in ("-h", "--help"):
            exit_with_help(kind, command, words)
        elif argument == "--":
            bare.extend(rest)
        elif not FLAG.fullmatch(written):
            bare.append(argument)
        elif types.get(name) is bool:
            given[name] = value if equals else True
        elif name in types:
            value = value if equals else next(rest, written)
            require(equals or value not in (written, *map(flag, types)), f"{written} needs a value.")
            if get_origin(types[name]) in (tuple, list):
                value = value.replace("\\n", "\n") if name == "stop" else value
                given.setdefault(name, []).append(value)
                continue
            if name in given and given[name] != value:
                note_once(f"{written} takes one value, so {value} is used, and not {given[name]}.")
            given[name] = value
        elif types.get(name.removeprefix("no_")) is bool and not equals:
            given[name.removeprefix("no_")] = False
        else:
            given[written] = value  # for `checked` to refuse, with any others
    require(words or not bare, f"{' '.join(bare)!r} is not a flag. --help lists them.")
    return given | {words: bare} if bare else given


def described_fields(kind: type) -> dict[str, tuple[str, str]]:
    """The heading and the help text of each field, read from the comments in the source of the dataclass `kind`."""
    described: dict[str, tuple[str, str]] = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        parts = ["", *HEADING.split(inspect.getsource(base))]  # headings alternate with the source below them
        for heading, source in zip(parts[::2], parts[1::2], strict=True):
            for above, name, beside, below in DESCRIBED.findall(source):
                if heading:  # a field that is declared again under a heading moves there
                    described.pop(name, None)
                inherited_heading, _ = described.get(name, ("", ""))
                described[name] = (heading or inherited_heading, beside or above or below)
    return described


def exit_with_help(kind: type, command: str, words: str) -> None:
    """Print --help: the most used flags first, then the others under their headings."""
    described, types = described_fields(kind), field_types(kind)
    most_used = getattr(kind, "MOST_USED", ())
    names = sorted(types.keys() & described, key=[*most_used, *described].index)
    headings = {name: "Most used" if name in most_used else described[name][0] for name in names if name != words}

    usage = f"gptlet {command} {words.upper()} [FLAG ...]"
    parser = argparse.ArgumentParser(usage=usage, description=kind.__doc__, add_help=False)
    groups = {heading: parser.add_argument_group(heading) for heading in dict.fromkeys(headings.values()) if heading}
    groups[""] = parser.add_argument_group("Other flags" if groups else "Flags")
    for name in names:
        its_type, default = types[name], getattr(kind, name, None)
        text = described[name][1].replace("%", "%%") + ("" if default in (None, ()) else f" Default: {default}.")
        if name == words:
            parser.add_argument(words.upper(), help=text)
            continue
        group = groups[headings[name]]
        if its_type is bool:
            group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif get_origin(its_type) is Literal:
            group.add_argument(flag(name), choices=get_args(its_type), help=text)
        else:
            metavar = "N" if its_type in (int, float) else "VALUE"
            group.add_argument(flag(name), metavar=metavar, help=f"{text} Repeatable." if get_args(its_type) else text)
    parser.print_help()
    parser.exit()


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
    if unknown := [key for key in given if key.replace("-", "_") not in types]:
        raise UnknownSettings(f"{where}there is no setting {unknown[0]}.", unknown)
    result = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    for name, value in result.items():
        label, low, high = where + name if file else flag(name), limits[name].get("low"), limits[name].get("high")
        result[name] = _convert(types[name], value, label)
        require(low is None or result[name] >= low, f"{label} must be at least {low}, not {value}.")
        require(high is None or result[name] <= high, f"{label} must be at most {high}, not {value}.")
    return result


def _convert(kind: Any, value: Any, label: str) -> Any:
    if get_origin(kind) in (tuple, list):
        values = value if isinstance(value, list | tuple) else [value]
        return get_origin(kind)(_convert(get_args(kind)[0], each, label) for each in values)
    if kind is bool:
        kind = Literal[True, False]
    if get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        require(str(value).lower() in choices, f"{label} must be one of {', '.join(choices)}, not {value!r:.60}.")
        return choices[str(value).lower()]
    if kind is str and (isinstance(value, str | os.PathLike) or type(value).__name__ == "device"):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
            if kind is float and math.isfinite(number):
                return number
            if number.is_integer():  # 1e3 is a whole number too, but a float would round a large seed
                return int(str(value)) if str(value).isdigit() else int(number)
    raise Error(f"{label} must be {TYPE_NAMES.get(kind, kind)}, not {value!r:.60}.")


def with_config(kind: type, given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Merge the flags that were given with the `values` of their --config file. The flags win."""
    values = {name: value for name, value in values.items() if name != "run"}  # a run.toml serves as a config too
    from_file = checked(kind, values, file=given["config"])
    require("config" not in from_file, f"{given['config']}: one config cannot name another. Merge them.")
    if given.get("tokenizer", "auto") != "auto":
        from_file.pop("vocab_size", None)
    return overlay(from_file, given)


def read_config(name: str) -> dict[str, Any]:
    """Read a --config, which is the name of a preset in configs/ or the path of a TOML file."""
    presets = {path.stem: path for path in sorted(shipped("configs").glob("*.toml"))}
    path = presets.get(name, user_path(name))
    require(path.is_file(), f"there is no file or preset {name}. The presets are {', '.join(presets)}.")
    return read_toml(path)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decoded(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML ({brief(error)}). Strings need 'quotes'.") from error
