"""gptlet sample"""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any

import gptlet
from gptlet.commands.flags import parse, read_prompt
from gptlet.errors import require
from gptlet.model.sample_settings import SampleSettings
from gptlet.options import ModelSettings
from gptlet.terminal import note, show


@dataclass(frozen=True)
class Flags(SampleSettings, ModelSettings):
    """Continue each PROMPT. With none, a terminal is asked for prompts until Ctrl-D."""

    prompt: tuple[str, ...] = ()
    """Text to continue. Several run as one batch, and - reads one from standard input."""
    compile: bool = False
    """Decode with torch.compile and, on a GPU, CUDA graphs. It starts slowly."""
    json: bool = False
    """Print a line of JSON for each sample: prompt, text, token_ids and finish."""


def run(arguments: list[str]) -> None:
    given = parse(Flags, arguments, "gptlet sample", words="prompt")
    given["stop"] = tuple(stop.replace("\\n", "\n") for stop in given.get("stop", ()))
    flags = Flags(**given)
    require(flags.prompt.count("-") < 2, "standard input holds one prompt. Give - only once.")
    prompts = [read_prompt(prompt) for prompt in flags.prompt]
    if prompts[1:] and not any(" " in prompt for prompt in prompts) and not flags.json:
        note(f"These are {len(prompts)} prompts. To make them one, put quotes around them.")
    if not prompts and sys.stdin and not sys.stdin.isatty():
        note("The prompt is empty. To read one from standard input, give - as the prompt.")
    model = gptlet.load(flags.model, flags.device, flags.precision, compile=flags.compile)
    options = {each.name: getattr(flags, each.name) for each in fields(SampleSettings)}
    if prompts or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        _write(model, prompts or [""], options, flags.json)
        return

    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() its history and line editing)
    note("Type some text for the model to continue; \\n is a newline. Ctrl-C stops a sample, Ctrl-D leaves.")
    while True:
        try:
            prompt = input("> ")
        except EOFError:
            show("")
            return
        try:
            _write(model, [prompt.replace("\\n", "\n")], options, flags.json)
        except KeyboardInterrupt:
            show("")


def _write(model: "gptlet.LanguageModel", prompts: list[str], options: dict[str, Any], as_json: bool) -> None:
    if len(prompts) * options["num_samples"] == 1 and not as_json:
        pieces = model.stream(prompts[0], **options)
        show(prompts[0], end="")
        for piece in pieces:
            show(piece, end="")
        show("")
        return
    for index, sample in enumerate(model.generate(prompts, **options)):
        show(json.dumps(asdict(sample)) if as_json else ("\n---\n" if index else "") + sample.prompt + sample.text)
