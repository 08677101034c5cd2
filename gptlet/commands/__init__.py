"""The `gptlet` command. train, sample and prepare run the scripts of those names, and the others a module here."""

import io
import os
import sys
from typing import Any

from gptlet import __version__
from gptlet.errors import Error, as_errors, require
from gptlet.run.processes import exit_at_once, several_processes
from gptlet.terminal import note


def _run(arguments: list[str], script: str | None) -> None:
    from gptlet.commands import attention, cache, export, runs, score, scripted
    from gptlet.commands import eval as evaluate
    from gptlet.commands.arguments import Parser, add_command, parse
    from gptlet.settings import PrepareFlags, SampleFlags, Settings

    parser = Parser(prog="gptlet", epilog="gptlet COMMAND --help lists its flags.")
    parser.add_argument("--version", action="store_true", help="show the version")
    commands: Any = parser.add_subparsers(title="commands", metavar="COMMAND")
    add_command(commands, "train", "train a GPT-2 on your text, or resume or fine-tune one", Settings, "text")
    add_command(commands, "sample", "continue prompts with a model", SampleFlags, "prompt")
    add_command(commands, "runs", "compare runs side by side", runs.Flags, "run")
    add_command(commands, "eval", "score a model on a text, LAMBADA or HellaSwag", evaluate.Flags, "text")
    add_command(commands, "score", "give the probability of sentences and of their words", score.Flags, "sentence")
    add_command(commands, "attention", "show what each token of a prompt attends to", attention.Flags, "prompt")
    add_command(commands, "export", "write a model to publish, or a GGUF file for llama.cpp", export.Flags, "model")
    add_command(commands, "prepare", "tokenize a text once, into a folder", PrepareFlags, "text")
    add_command(commands, "cache", "show or clear the token cache", cache.Flags)

    name = arguments[0]
    if name in ("-h", "--help", "--version"):
        print(f"gptlet {__version__}" if name == "--version" else parser.format_help().rstrip())
        return
    require(name in commands.choices, f"there is no command {name!r}. The commands are {', '.join(commands.choices)}.")
    given = parse(parser, commands, arguments)
    if name in ("train", "sample", "prepare"):
        getattr(scripted, name)(given, script)
    else:
        module = sys.modules[f"{__name__}.{name}"]
        module.run(module.Flags(**given))


def _failed(name: str, status: int) -> int:
    if name == "train" and several_processes():
        exit_at_once(status)
    return status


def main(arguments: list[str] | None = None, script: str | None = None) -> int:
    """Run a command, and return its exit status. `script` is the script that was started, if one was."""
    if arguments is None:
        arguments = sys.argv[1:]
    arguments = arguments or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whatever the locale, no character may crash us
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        with as_errors():
            _run(arguments, script)
            sys.stdout.flush()
    except Error as error:
        note(f"error: {error}", every_process=True)
        return _failed(arguments[0], 2)
    except KeyboardInterrupt:
        return _failed(arguments[0], 130)
    except BrokenPipeError:  # the reader has had enough; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
