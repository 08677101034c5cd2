"""The `gptlet` command. train, sample and prepare run the scripts of those names, and the toolbox runs the rest."""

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
    """Call a script's `main`, and return the exit status. A gptlet.Error is printed with no traceback, and gives 2."""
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
    except BrokenPipeError:  # as when the output is piped to `head`
        discard_output(sys.stdout)
    if status and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os._exit(status)  # a clean exit would wait for all-reduces that the failed process will never join
    return status


def keep_freed_memory() -> None:
    """Make glibc's malloc keep freed memory, which Linux would otherwise clear again for every step.

    A step gets 5 to 15% faster, for up to a fifth more peak memory. The setting cannot be undone, so only the commands
    make it, and not `gptlet.train`. There, set MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000 for the same gain.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max = -1, -4  # glibc's M_TRIM_THRESHOLD and M_MMAP_MAX
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never shrink the heap
        ctypes.CDLL(None).mallopt(mmap_max, 0)  # and put every tensor in it
