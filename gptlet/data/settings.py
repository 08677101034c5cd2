"""The options that say how text becomes tokens. Their docstrings are the command's help."""

from dataclasses import dataclass

from gptlet.errors import require
from gptlet.options import option


@dataclass(frozen=True)
class ReadSettings:
    text: tuple[str, ...] = ()
    """Files, folders, globs, URLs, hf:NAME[:CONFIG], or a prepared folder."""
    encoding: str = option()
    """The files' encoding, such as latin-1. Unset: UTF-8, or else a guess that is named."""
    field: str = option()
    """The column or key that holds a record's text, such as body or messages.content."""
    split: str = option()
    """The split of a hub dataset. Unset: train for training, test for evaluation."""
    max_tokens: int = option(least=1)
    """Stop reading after this many tokens."""


@dataclass(frozen=True)
class TextSettings(ReadSettings):
    val: tuple[str, ...] = ()
    """Held-out text. Unset: blocks from all over TEXT are held out."""
    val_fraction: float = option(0.05, least=0, most=0.5)
    """The share of TEXT to hold out, up to 10 MB. With 0, all is trained on."""
    tokenizer: str = "auto"
    """auto (learned from the text), bytes, gpt2, or any model whose tokenizer to use."""
    vocab_size: int = option(least=257, most=2**18)
    """How many tokens the auto tokenizer learns. Unset: sized to the text."""

    def __post_init__(self) -> None:
        require(
            self.vocab_size is None or self.tokenizer == "auto",
            f"--vocab-size is for a learned tokenizer, but that of {self.tokenizer} has its own "
            "size. Leave --vocab-size out.",
        )
