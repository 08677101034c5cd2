"""The `gptlet` command. train, sample and prepare run the scripts of those names, and the others a module here."""

import io
import os
import sys
from importlib import import_module

from gptlet import __version__
from gptlet.errors import Error, as_errors, require
from gptlet.run.processes import exit_at_once, several_processes
from gptlet.scripts import Entry
from gptlet.settings import PrepareFlags, SampleFlags, Settings
from gptlet.terminal import note

COMMANDS = {
    "train": "train a GPT-2 on your text, or resume or fine-tune one",
    "sample": "continue prompts with a model",
    "runs": "compare runs side by side",
    "eval": "score a model on a text, LAMBADA or HellaSwag",
    "score": "give the probability of sentences and of their words",
    "attention": "show what each token of a prompt attends to",
    "export": "write a model to publish, or a GGUF file for llama.cpp",
    "prepare": "tokenize a text once, into a folder",
    "cache": "show or clear the token cache",
}


def _run(name: str, arguments: list[str], entry: Entry | None) -> None:
    from gptlet.commands import scripted
    from gptlet.commands.arguments import Parser, parse

    parser = Parser(prog="gptlet", epilog="gptlet COMMAND --help lists its flags.")
    parser.add_argument("--version", action="store_true", help="show the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    parsers = {each: subparsers.add_parser(each, help=what, allow_abbrev=False) for each, what in COMMANDS.items()}

    if name in ("-h", "--help"):
        parser.print_help()
    elif name == "--version":
        print(f"gptlet {__version__}")
    elif name == "train":
        scripted.train(parse(parsers[name], arguments, Settings, words="text"), entry)
    elif name == "sample":
        scripted.sample(parse(parsers[name], arguments, SampleFlags, words="prompt"), entry)
    elif name == "prepare":
        scripted.prepare(parse(parsers[name], arguments, PrepareFlags, words="text"), entry)
    else:
        require(name in COMMANDS, f"there is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
        module = import_module(f"{__name__}.{name}")
        module.run(module.Flags(**parse(parsers[name], arguments, module.Flags, module.WORDS)))


def _failed(name: str, status: int) -> int:
    if name == "train" and several_processes():
        exit_at_once(status)
    return status


def main(arguments: list[str] | None = None, entry: Entry | None = None) -> int:
    """Run a command, and return its exit status. A script gives the function that does its work, as `entry`."""
    if arguments is None:
        arguments = sys.argv[1:]
    name, *rest = arguments or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whatever the locale, no character may crash us
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        with as_errors():
            _run(name, rest, entry)
            sys.stdout.flush()
    except Error as error:
        note(f"error: {error}", every_process=True)
        return _failed(name, 2)
    except KeyboardInterrupt:
        return _failed(name, 130)
    except BrokenPipeError:  # the reader has had enough; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
