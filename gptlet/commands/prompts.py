"""Where prompts come from: the command line, standard input, or someone typing."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from gptlet.errors import require
from gptlet.files import decoded
from gptlet.settings import SampleFlags, require_few_enough
from gptlet.terminal import note, show


def read_prompt(argument: str) -> str:
    """A lone - stands for standard input, less the line end that echo and editors add."""
    if argument == "-":
        require(sys.stdin, "- stands for standard input, which is closed. Give the text itself.")
        return decoded(sys.stdin.buffer.read()).removesuffix("\n")
    unreadable = re.search("[\udc80-\udcff]", argument)  # in this locale
    return decoded(os.fsencode(argument)) if unreadable else argument


def read_prompts(flags: SampleFlags) -> list[str]:
    require(flags.prompt.count("-") < 2, "standard input holds one prompt. Give - only once.")
    require_few_enough(len(flags.prompt), flags)
    prompts = [read_prompt(prompt) for prompt in flags.prompt]
    if not prompts and sys.stdin and not sys.stdin.isatty():
        note("Sampling from an empty prompt. To read one from standard input, give - as the prompt.")
    return prompts


def at_a_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def ask_for_prompts(is_chat: bool) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() its history and line editing)
    what = "a message, or an empty line for a new chat" if is_chat else "some text for the model to continue"
    note(f"Type {what}; \\n is a newline. Ctrl-C stops a sample, Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ").replace("\\n", "\n")
    show("")
