"""gptlet eval"""

import json
from dataclasses import dataclass
from typing import Literal

import gptlet
from gptlet.errors import require
from gptlet.hub import newest_run
from gptlet.parsing import parse_flags
from gptlet.settings import ModelSettings, ReadSettings, option, values_of
from gptlet.terminal import show


@dataclass(frozen=True)
class Flags(ReadSettings, ModelSettings):
    """Score a model on all of TEXT: for a fair figure, one that it was not trained on.

    With no TEXT, LAMBADA and HellaSwag come from the hub.
    """

    task: Literal["text", "lambada", "hellaswag"] = "text"
    """What TEXT holds."""
    limit: int = option(least=1, most=10**12)
    """Score only this many examples or, of a text, windows of the model's context."""
    json: bool = False
    """Print the figures as one JSON object."""


def run(arguments: list[str]) -> None:
    flags = Flags(**parse_flags(Flags, arguments, "gptlet eval", words="text"))
    require(flags.text or flags.task != "text", "name a TEXT to score, or a --task: lambada or hellaswag.")
    reading = ReadSettings(**values_of(ReadSettings, flags))
    name = flags.model or newest_run()
    from gptlet import tasks

    examples = [] if flags.task == "text" else tasks.read_examples(flags.task, reading, flags.limit)
    model = gptlet.load(name, flags.device, flags.precision, tokenizer=flags.tokenizer)
    if flags.task == "text":
        figures = tasks.evaluate_text(model, name, reading, flags.limit)
    elif flags.task == "lambada":
        figures = tasks.evaluate_lambada(model, examples, (flags.field or [None])[-1])
    else:
        figures = tasks.evaluate_hellaswag(model, examples)

    if flags.json:
        show(json.dumps(figures))
        return
    for key, value in figures.items():
        show(f"{key.replace('_', ' '):14} {value:{',' if isinstance(value, int) else ',.4f'}}")
