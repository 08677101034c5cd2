"""A prepared folder: token shards, their tokenizer, and a manifest that is written last."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptlet.errors import Error, require
from gptlet.files import read_json
from gptlet.formats import upgrade
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.terminal import count, plural, size
from gptlet.text.folders import MANIFEST
from gptlet.tokens.examples import Examples, open_examples
from gptlet.tokens.shards import ID_TYPES, Tokens
from gptlet.tokens.tokenizer import Tokenizer


@dataclass
class Corpus:
    folder: Path
    manifest: dict[str, Any]
    tokenizer: Tokenizer
    train: Tokens | Examples
    val: Tokens | Examples

    @property
    def form(self) -> str:
        return self.manifest["form"]

    @property
    def tokens_hash(self) -> str:
        return self.manifest["tokens_hash"]

    @property
    def train_tokens(self) -> Tokens:
        """As one stream, even if they are separate examples."""
        return self.train.tokens if isinstance(self.train, Examples) else self.train

    @property
    def val_or_train(self) -> Tokens | Examples:
        return self.val if len(self.val) else self.train

    def sequence_length(self, context: int) -> float:
        """The tokens in one row of a batch, on average and without padding."""
        return float(self.train.lengths.mean()) if isinstance(self.train, Examples) else context

    def within(self, context: int) -> "Corpus":
        """Without the examples that are too long."""
        if not (isinstance(self.train, Examples) and isinstance(self.val, Examples)):
            return self
        return replace(self, train=self.train.within(context), val=self.val.within(context))

    def too_long(self, context: int) -> str:
        """What `within` leaves out, if anything."""
        parts = [part for part in (self.train, self.val) if isinstance(part, Examples)]
        parts = [part for part in parts if (part.lengths > context).any()]
        if not parts:
            return ""
        number = sum(int((part.lengths > context).sum()) for part in parts)
        longest = max(part.lengths.max() for part in parts)
        first = int((parts[0].lengths > context).argmax())
        opening = "".join(parts[0].first_exchange(first)[:2])[:60]
        return (
            f"Skipped {plural(number, 'example')} too long for the context of {context:,} tokens (up to {longest:,}). "
            f"The first begins {opening!r}."
        )

    def describe(self) -> str:
        examples, held_out = "", size(self.val.byte_count)
        if isinstance(self.train, Examples) and isinstance(self.val, Examples):
            noun = self.form.removesuffix("s")
            examples = f"{plural(len(self.train.rows), noun)}, "
            held_out = plural(len(self.val.rows), noun)
        return (
            f"{examples}{size(self.train.byte_count)} as {count(len(self.train))} tokens, "
            f"{held_out if len(self.val) else 'none'} held out, vocabulary of {self.tokenizer.vocab_size:,}"
        )


def open_corpus(folder: Path) -> Corpus:
    again = f"Delete {folder} and prepare it again."
    manifest = read_json(folder / MANIFEST)
    try:
        require(
            manifest["format_version"] <= upgrade.FORMAT_VERSION,
            f"{folder} was prepared by a newer gptlet. Upgrade, or prepare the text again.",
        )
        tokenizer = load_tokenizer(str(folder.absolute()))
        require(tokenizer.hash == manifest["tokenizer_hash"], f"{folder} has the wrong tokenizer files. {again}")
        dtype = ID_TYPES[manifest["id_type"]]
        train = Tokens(folder, manifest["train"], dtype, tokenizer)
        val = Tokens(folder, manifest["val"], dtype, tokenizer)
        manifest = upgrade.manifest(manifest, folder)
        is_text = manifest["form"] == "text"
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{folder / MANIFEST} is damaged. {again}") from error
    if is_text:
        return Corpus(folder, manifest, tokenizer, train, val)
    train_examples = open_examples(train, folder / "train")
    val_examples = open_examples(val, folder / "val")
    return Corpus(folder, manifest, tokenizer, train_examples, val_examples)
