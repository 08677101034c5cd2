"""A command's flags and their help, built from its dataclass for argparse."""

import argparse
import functools
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

from gptlet.errors import Error, require
from gptlet.flags import checked, field_types, flag, suggestion
from gptlet.terminal import note

FLAG = re.compile(r"--?[A-Za-z][\w-]*")  # so that "- item" and "-5" are words
# A field, with a comment above it, a comment on its line, or a docstring under it.
DESCRIBED = re.compile(r'^(?:    # (.*)\n)?    (\w+): [^#\n]*(?:# (.*))?(?:\n    r?"""((?s:.*?))""")?', re.MULTILINE)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}.")


def _add_flags(parser: argparse.ArgumentParser, kind: type, words: str) -> None:
    types, described = field_types(kind), _descriptions(kind)
    defaults = {each.name: each.default for each in fields(kind)}
    parser.description = inspect.getdoc(kind)
    parser.usage = "%(prog)s [FLAG ...]"
    parser.argument_default = argparse.SUPPRESS
    if words:
        parser.usage = f"%(prog)s [{words.upper()} ...] [FLAG ...]"
        parser.add_argument_group(words.upper(), described[words])
    for field in described | types:
        if field not in types or field == words:
            continue
        text = described.get(field, "")
        if defaults[field] not in (None, (), MISSING):
            text += f" Default: {defaults[field]}."
        _add_flag(parser, field, types[field], text.replace("%", "%%"))


def _add_flag(parser: argparse.ArgumentParser, name: str, kind: Any, text: str) -> None:
    """Values are collected as typed. `checked` converts them, as it does those of a TOML file."""
    if kind is bool:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        return
    if get_origin(kind) is Literal:
        metavar = "{" + ",".join(map(str, get_args(kind))) + "}"
    elif get_origin(kind) in (tuple, list):
        metavar = get_args(kind)[0].__name__.upper()
        text += " Repeatable."
    else:
        metavar = kind.__name__.upper()
    parser.add_argument(flag(name), action="append", metavar=metavar, help=text)


@functools.cache
def _descriptions(kind: type) -> dict[str, str]:
    described: dict[str, str] = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        for above, name, beside, docstring in DESCRIBED.findall(inspect.getsource(base)):
            described.pop(name, None)  # so that it stands where it was last declared
            described[name] = docstring or beside or above
    return described


def parse(parser: argparse.ArgumentParser, arguments: list[str], kind: type, words: str) -> dict[str, Any]:
    """The settings that were given, checked. Each field of `kind` is a flag, but for `words`: the bare words."""
    _add_flags(parser, kind, words)
    types = {name: its_type for name, its_type in field_types(kind).items() if name != words}
    flags, bare = _spelt_for_argparse(arguments, types)
    parsed, unknown = parser.parse_known_args(flags)
    if unknown:
        names = [_field_name(each) for each in unknown]
        negations = [f"no_{name}" for name in types if types[name] is bool]
        hint = suggestion(names, [*types, *negations], flag) or " --help lists them."
        raise Error(f"there is no flag {unknown[0].partition('=')[0]}.{hint}")
    if bare and not words:
        raise Error(f"{bare[0]!r} is not a flag. --help lists them.")

    given = {name: value for name, value in vars(parsed).items() if name in types}
    for name, values in given.items():
        if types[name] is not bool and get_origin(types[name]) not in (tuple, list):
            given[name] = values[-1]
            if values[0] != values[-1]:
                note(f"{flag(name)} takes one value, so {values[-1]} is used, and not {values[0]}.")
    if bare:
        given[words] = bare
    return checked(kind, given)


def _spelt_for_argparse(arguments: list[str], types: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The flags, each as --a-flag, --no-a-flag or --a-flag=VALUE, and the bare words from among them."""
    opposites = {name: f"no_{name}" for name in types if types[name] is bool}
    opposites |= {negation: name for name, negation in opposites.items()}
    flags: list[str] = []
    bare: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        written, equals, value = argument.partition("=")
        name = _field_name(written)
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


def _field_name(argument: str) -> str:
    return argument.partition("=")[0].lstrip("-").replace("-", "_")
