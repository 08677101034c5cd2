"""gptlet attention"""

import json
from dataclasses import dataclass
from pathlib import Path

import gptlet
from gptlet.commands.prompts import read_prompt
from gptlet.errors import require
from gptlet.files import user_path
from gptlet.settings import ModelSettings, option
from gptlet.terminal import note, show

WORDS = "prompt"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags(ModelSettings):
    """Show how much each token of PROMPT attends to each earlier one."""

    prompt: tuple[str, ...] = ()
    """The text to look at; - reads it from standard input."""
    layer: int = option(minimum=0)
    """Only this layer, counted from 0. Unset: all, which the table averages."""
    head: int = option(minimum=0)
    """Only this head, counted from 0. Unset: all, which the table averages."""
    out: str = option()
    """Draw a map for each layer and head into this picture (.png, .svg or .pdf)."""
    json: bool = False
    """Print tokens and weights[layer][head][query][key] as JSON."""


def run(flags: Flags) -> None:
    require(len(flags.prompt) == 1, 'give one PROMPT, in quotes: gptlet attention "the dog barks".')
    require(
        flags.out is None or Path(flags.out).suffix.lower() in (".png", ".svg", ".pdf"),
        f"--out must end in .png, .svg or .pdf, and {flags.out} does not.",
    )
    prompt = read_prompt(flags.prompt[0])
    model = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    from gptlet.inference import attention_maps

    maps = attention_maps.look(model, prompt, flags.layer, flags.head)
    if flags.out:
        attention_maps.draw(maps, user_path(flags.out))
        note(f"Drew {flags.out}.")
    if flags.json:
        show(json.dumps({"tokens": maps.tokens, "weights": maps.weights.tolist()}))
    else:
        show(attention_maps.as_table(maps))
