"""gptlet score"""

import json
import sys
from dataclasses import asdict, dataclass

import gptlet
from gptlet.commands.prompts import read_prompt
from gptlet.errors import require
from gptlet.settings import ModelSettings
from gptlet.terminal import note, printable, show

STYLES = ((16, "bold reverse red"), (10, "bold yellow"), (0, "none"))  # from this many bits
WORDS = "sentence"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags(ModelSettings):
    """Print each SENTENCE's log probability, and the surprisal of each of its words in bits."""

    sentence: tuple[str, ...] = ()
    """Text to score. - reads one sentence from each line of standard input."""
    json: bool = False
    """Print a line of JSON for each: text, token_ids, tokens, logprobs, logprob and words."""


def _show_score(score: "gptlet.Score") -> None:
    from rich.console import Console
    from rich.text import Text

    line = Text(f"{score.logprob:9.3f} ")
    for word, bits in score.words:
        style = next((style for min_bits, style in STYLES if float(bits) >= min_bits), "none")
        line.append(" ").append(printable(str(word)), style).append(f" ({bits:.1f})", "dim")
    if sys.stdout.isatty():
        Console().print(line, soft_wrap=True)
    else:
        show(line.plain.rstrip())


def run(flags: Flags) -> None:
    require(flags.sentence, "give a SENTENCE in quotes, or - to read one from each line of standard input.")
    require(flags.sentence.count("-") < 2, "standard input can be read only once. Give - only once.")
    sentences = []
    for argument in flags.sentence:
        sentences += read_prompt(argument).split("\n") if argument == "-" else [read_prompt(argument)]
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    if not flags.json:
        note("Each line has the natural log of a sentence's probability, and then its words with their bits.")
    for at in range(0, len(sentences), 512):
        for score in lm.score(sentences[at : at + 512]):
            if flags.json:
                show(json.dumps(asdict(score)))
            else:
                _show_score(score)
