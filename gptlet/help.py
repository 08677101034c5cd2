"""A command's --help, written from its dataclass."""

import argparse
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

# A field, with a comment above it, a comment on its line, or a docstring under it.
DESCRIBED = re.compile(r'^(?:    # (.*)\n)?    (\w+): [^#\n]*(?:# (.*))?(?:\n    r?"""((?s:.*?))""")?', re.MULTILINE)


def help_text(kind: type, types: dict[str, Any], usage: str, words: str) -> str:
    """argparse only lays it out. Flags are read in parsing.py."""
    described: dict[str, str] = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        for above, name, beside, docstring in DESCRIBED.findall(inspect.getsource(base)):
            described.pop(name, None)  # so that it stands where it was last declared
            described[name] = docstring or beside or above

    line = f"{usage} {f'[{words.upper()} ...] ' if words else ''}[FLAG ...]"
    parser = argparse.ArgumentParser(usage=line, description=inspect.getdoc(kind))
    defaults = {each.name: each.default for each in fields(kind)}
    for name in (name for name in described | types if name in types):
        default = "" if defaults[name] in (None, (), MISSING) else f" Default: {defaults[name]}."
        text = (described.get(name, "") + default).replace("%", "%%")
        flag, origin = "--" + name.replace("_", "-"), get_origin(types[name])
        if name == words:
            parser.add_argument(name.upper(), help=text)
        elif types[name] is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif origin is Literal:
            parser.add_argument(flag, choices=get_args(types[name]), help=text)
        elif origin in (tuple, list):
            parser.add_argument(flag, metavar=get_args(types[name])[0].__name__.upper(), help=f"{text} Repeatable.")
        else:
            parser.add_argument(flag, metavar=types[name].__name__.upper(), help=text)
    return parser.format_help()
