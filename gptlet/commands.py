"""The `gptlet` command. train, sample and prepare run the scripts of those names. The others are the toolbox's."""

import ctypes
import importlib.util
import io
import os
import platform
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from gptlet import __version__, handover
from gptlet.errors import Error, as_errors, require
from gptlet.files import shipped
from gptlet.terminal import discard_output, note, show

SCRIPTS = {"train": "train.py", "sample": "sample.py", "prepare": "data/prepare.py"}
COMMANDS = {
    "train": "train a GPT-2 on your text, or resume or fine-tune one",
    "sample": "continue prompts with a model",
    "prepare": "tokenize a text once, into a folder",
} | handover.TOOLBOX_COMMANDS


def main(arguments: list[str] | None = None) -> int:
    return exit_status(run_command, sys.argv[1:] if arguments is None else arguments)


def run_command(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        listed = "".join(f"  {command:11}{what}\n" for command, what in COMMANDS.items())
        show(f"usage: gptlet [--version] COMMAND ...\n\n{listed}\ngptlet COMMAND --help lists its flags.")
    elif name == "--version":
        show(f"gptlet {__version__}")
    elif name in SCRIPTS:
        handover.exit_if_help(name, rest)  # now, since the script imports torch, which is slow
        import_script(SCRIPTS[name]).main(rest)
    else:
        require(name in COMMANDS, f"there is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
        handover.toolbox_module("commands.others", f"{name} is not one of the trainer's commands.").main(name, rest)


@cache
def import_script(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"gptlet.{Path(name).stem}_py", shipped(name).resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def exit_status(main: Callable[[list[str]], object], arguments: list[str]) -> int:
    """Call a script's `main`. A user's mistake is a line on stderr and status 2, and not a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whatever the locale, no character may crash us
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    keep_freed_memory()
    status = 0
    try:
        with as_errors():
            main(arguments)
    except Error as error:
        note(f"error: {error}", every_process=True)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader has had enough
        discard_output(sys.stdout)
    if status and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os._exit(status)  # a clean exit would wait for all-reduces that the failed process will never join
    return status


def keep_freed_memory() -> None:
    """glibc gives a large tensor's memory back to Linux, which must clear it again for the next step, page by page.

    Keeping it makes a step 5 to 15% faster. That cannot be undone, so only a command does it, and not `gptlet.train`.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max = -1, -4  # the numbers of these two settings
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never shrink the heap
        ctypes.CDLL(None).mallopt(mmap_max, 0)  # and put every tensor in it
