"""The options of generation. Their docstrings are the help of `gptlet sample`."""

from dataclasses import dataclass

from gptlet.errors import require
from gptlet.options import option


@dataclass(frozen=True)
class SampleSettings:
    max_new_tokens: int = option(200, least=0)
    """The most tokens to add to each prompt."""
    num_samples: int = option(1, least=1, most=100_000)
    """How many continuations of each prompt."""
    seed: int = option(least=0, most=2**63 - 1)
    """The same seed gives the same text. Unset: new text every time."""
    temperature: float = option(0.8, least=0, most=10**6)
    """Lower is safer, and 0 always takes the likeliest token."""
    top_k: int = option(0, least=0)
    """Draw from only this many of the likeliest tokens; 0 is all."""
    top_p: float = option(1.0, least=0, most=1)
    """Draw from the fewest tokens whose probabilities add up to this."""
    min_p: float = option(0.0, least=0, most=1)
    """Leave out tokens under this share of the top token's probability."""
    repetition_penalty: float = option(1.0, least=0.001, most=10**6)
    """Above 1, tokens that are already in the text get less likely."""
    stop: tuple[str, ...] = ()
    r"""End a sample just before this string; \n is a newline."""

    def __post_init__(self) -> None:
        require(all(self.stop), "--stop cannot be empty: every sample would end at once.")
