"""gptlet eval"""

import json
from dataclasses import dataclass

import gptlet
from gptlet.settings import EvalSettings, ModelSettings, values_of
from gptlet.terminal import show

WORDS = "text"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags(EvalSettings, ModelSettings):
    """Score a model on all of TEXT: for a fair figure, one that it was not trained on.

    With no TEXT, a run is scored on its own validation text, and LAMBADA and HellaSwag come from the hub.
    """

    json: bool = False
    """Print the figures as one JSON object."""


def run(flags: Flags) -> None:
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    figures = lm.evaluate(**values_of(EvalSettings, flags) | {"text": flags.text or None})
    if flags.json:
        show(json.dumps(figures))
        return
    for key, value in figures.items():
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        show(f"{key.replace('_', ' '):14} {number}")
