"""The `gptlet` command. train and sample run the scripts of those names, and the others a module here. Internal."""

import io
import os
import sys
from importlib import import_module

from gptlet import __version__
from gptlet.errors import Error, as_errors
from gptlet.processes import exit_at_once, several_processes
from gptlet.terminal import note

COMMANDS = {
    "train": "train a GPT-2 on your text, or resume or fine-tune one",
    "sample": "continue prompts with a model",
    "runs": "compare runs side by side",
    "eval": "score a model on a text, LAMBADA or HellaSwag",
    "score": "give the probability of sentences, and the surprisal of their words",
    "attention": "show what each token of a prompt attends to",
    "export": "write a model to publish, or a GGUF file for llama.cpp",
    "prepare": "tokenize a text once, into a folder",
    "cache": "show or clear the token cache",
}


def _run(name: str, arguments: list[str], script: str | None) -> None:
    from gptlet.parsing import given_settings, parse_flags
    from gptlet.scripts import import_script
    from gptlet.settings import SampleFlags, SampleSettings, Settings

    if name == "train":
        given = given_settings(parse_flags(Settings, arguments, "gptlet train", words="text"))
        from gptlet.run.launch import train_run  # only now, since torch is slow to import

        train_run(given, script, closing_sample=True)
    elif name == "sample":
        given = parse_flags(SampleFlags, arguments, "gptlet sample", words="prompt")
        if "stop" in given:
            given["stop"] = tuple(stop.replace("\\n", "\n") for stop in given["stop"])
        options = {name: value for name, value in given.items() if hasattr(SampleSettings, name)}
        import_script("sample.py", script).run(SampleFlags(**given), options)
    else:
        import_module(f"gptlet.commands.{name}").run(arguments)


def _failed(name: str, status: int) -> int:
    if name == "train" and several_processes():
        exit_at_once(status)
    return status


def main(arguments: list[str] | None = None, script: str | None = None) -> int:
    """Run a command, and return its exit status. `script` is the train.py or sample.py that was started, if one was."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whatever the locale, no character may crash us
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        with as_errors():
            if name in ("-h", "--help"):
                print("usage: gptlet COMMAND [ARGUMENT ...]\n")
                print(*(f"  {command:10} {what}" for command, what in COMMANDS.items()), sep="\n")
                print("\ngptlet COMMAND --help lists its flags.")
            elif name == "--version":
                print(f"gptlet {__version__}")
            elif name in COMMANDS:
                _run(name, rest, script)
            else:
                raise Error(f"there is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
            sys.stdout.flush()
    except Error as error:
        note(f"error: {error}", every_process=True)
        return _failed(name, 2)
    except KeyboardInterrupt:
        return _failed(name, 130)
    except BrokenPipeError:  # the reader has had enough; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
