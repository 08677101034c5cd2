"""From a command line to the options that it gives. tyro converts the values and writes the help."""

import io
import os
import re
import sys
import warnings
from contextlib import redirect_stderr
from dataclasses import fields, make_dataclass
from typing import Annotated, Any

import tyro

from gptlet.errors import Error, require
from gptlet.files import decoded
from gptlet.options import checked, flag, suggestion


def parse(kind: type, arguments: list[str], usage: str, words: str = "") -> dict[str, Any]:
    """Return only what was given. Bare words, wherever they stand, go to the field `words`."""
    types = {flag(each.name): each.type for each in fields(kind) if each.name != words}
    negations = {"--no-" + name[2:]: name for name, its_type in types.items() if its_type is bool}
    flags: dict[str, list[str]] = {}
    bare: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        name = name.replace("_", "-")
        if argument == "--":
            bare += rest
        elif argument in ("-h", "--help"):
            _tyro(kind, ["--help"], usage, words)
        elif not re.fullmatch(r"--?[A-Za-z][\w-]*", name):
            bare.append(argument)
        elif name in negations or types.get(name) is bool:
            # A wandb sweep writes --flag=True.
            require(value.lower() in ("", "true", "false"), f"{name} takes no value. Leave it out.")
            positive = negations.get(name, name)
            on = (name == positive) == (value.lower() != "false")
            flags[positive] = [positive if on else "--no-" + positive[2:]]
        elif name in types:
            given = value if equals else next(rest, None)
            require(given is not None and (equals or given not in types), f"{name} needs a value.")
            flags.setdefault(name, []).append(f"{name}={given}")
        else:
            written = [name, *(each.partition("=")[0] for each in rest if each.startswith("--"))]
            hint = suggestion([*map(_key, written)], [*map(_key, [*types, *negations])], flag)
            raise Error(f"there is no flag {name}.{hint or ' --help lists them.'}")
    require(words or not bare, f"{' '.join(bare[:1])!r} is not a flag. --help lists them.")

    result: dict[str, Any] = {words: bare} if bare else {}
    for name, written in flags.items():
        try:
            with redirect_stderr(io.StringIO()):
                values = _tyro(kind, written, usage, words)
        except SystemExit:
            values = None
        key = _key(name)
        # What tyro cannot convert goes on as typed, for `checked` to explain in one line.
        result[key] = getattr(values, key) if values else written[-1].partition("=")[2]
    return checked(kind, result)


def read_prompt(argument: str) -> str:
    """A lone - stands for standard input, less the line end that echo and editors add."""
    if argument == "-":
        return decoded(sys.stdin.buffer.read()).removesuffix("\n")
    unreadable = re.search("[\udc80-\udcff]", argument)  # in this locale
    return decoded(os.fsencode(argument)) if unreadable else argument


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _tyro(kind: type, arguments: list[str], usage: str, words: str) -> Any:
    label = tyro.conf.arg(metavar=f"{words.upper()} ...", help_behavior_hint="")
    positional = [(words, Annotated[tyro.conf.Positional[tuple[str, ...]], label], ())] if words else []
    namespace = {"__doc__": kind.__doc__, "__post_init__": lambda self: None}
    shown = make_dataclass(kind.__name__, positional, bases=(kind,), frozen=True, namespace=namespace)
    markers = (tyro.conf.UseAppendAction, tyro.conf.DisallowNone)
    with warnings.catch_warnings(action="ignore"):  # of fields that are None until chosen
        return tyro.cli(shown, args=arguments, prog=usage, config=markers)
