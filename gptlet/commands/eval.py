"""gptlet eval"""

import json
from dataclasses import dataclass
from typing import Literal

import gptlet
from gptlet.errors import require
from gptlet.settings import ModelSettings, ReadSettings, option, values_of
from gptlet.terminal import show

WORDS = "text"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags(ReadSettings, ModelSettings):
    """Score a model on all of TEXT: for a fair figure, one that it was not trained on.

    With no TEXT, LAMBADA and HellaSwag come from the hub.
    """

    task: Literal["text", "lambada", "hellaswag"] = "text"
    """What TEXT holds."""
    limit: int = option(minimum=1, maximum=10**12)
    """Score only this many examples or, of a text, windows of the model's context."""
    json: bool = False
    """Print the figures as one JSON object."""


def run(flags: Flags) -> None:
    require(flags.text or flags.task != "text", "name a TEXT to score, or a --task: lambada or hellaswag.")
    reading = ReadSettings(**values_of(ReadSettings, flags))
    from gptlet.run.folder import last_run

    name = flags.model or last_run()
    from gptlet.inference import tasks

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
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        show(f"{key.replace('_', ' '):14} {number}")
