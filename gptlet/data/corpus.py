"""A prepared folder: token shards, their tokenizer, and a manifest that is written last."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gptlet.data.examples import Examples, open_examples
from gptlet.data.shards import ID_TYPES, Tokens
from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import Error, require
from gptlet.files import read_json
from gptlet.terminal import plural

FORMAT_VERSION = 2  # of lines and pairs. A folder of plain text is still written as 1.
MANIFEST = "manifest.json"


@dataclass
class Corpus:
    folder: Path
    manifest: dict[str, Any]
    tokenizer: Tokenizer
    train: Tokens | Examples
    val: Tokens | Examples

    @property
    def form(self) -> str:
        return self.manifest.get("form", "text")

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
        parts = [
            part for part in (self.train, self.val) if isinstance(part, Examples) and (part.lengths > context).any()
        ]
        if not parts:
            return ""
        count, longest = sum(int((part.lengths > context).sum()) for part in parts), max(p.lengths.max() for p in parts)
        first = "".join(parts[0].first_exchange(int((parts[0].lengths > context).argmax())))
        return (
            f"Skipped {plural(count, 'example')} too long for the context of {context:,} tokens (up to {longest:,}). "
            f"The first begins {first[:60]!r}."
        )

    @cached_property
    def tokens_hash(self) -> str:
        """Version 0.1 did not store it."""
        return self.manifest.get("tokens_hash") or hash_tokens(self.folder, self.manifest)


def hash_tokens(folder: Path, manifest: dict[str, Any]) -> str:
    """Of the tokenizer, the training tokens and the held-out tokens, each in its role."""
    total = hashlib.sha256(manifest["tokenizer_hash"].encode())
    for role in ("train", "val"):
        total.update(f"{role} {sum(shard['token_count'] for shard in manifest[role])}".encode())
        names = [Path(shard["file"]).name for shard in manifest[role]]
        names += [f"{role}-examples.bin", f"{role}-scored.bin"] * (manifest.get("form", "text") != "text")
        for name in names:
            with open(folder / name, "rb") as file:
                hashlib.file_digest(file, lambda: total)
    return total.hexdigest()[:16]


def is_prepared(folder: Path) -> bool:
    """True of a half-made or damaged one too, which must not be read as a folder of texts."""
    marks = [folder / "train-0000.bin", folder / "merges.txt", folder / MANIFEST]
    return folder.is_dir() and (marks[0].exists() or (marks[1].exists() and marks[2].exists()))


def open_corpus(folder: Path) -> Corpus:
    again = f"Delete {folder} and prepare it again."
    manifest = read_json(folder / MANIFEST)
    try:
        require(
            manifest["format_version"] <= FORMAT_VERSION,
            f"{folder} was prepared by a newer gptlet. Upgrade, or prepare the text again.",
        )
        tokenizer = load_tokenizer(str(folder.absolute()))
        require(tokenizer.hash == manifest["tokenizer_hash"], f"{folder} has the wrong tokenizer files. {again}")
        dtype = ID_TYPES[manifest["id_type"]]
        train, val = (Tokens(folder, manifest[part], dtype, tokenizer) for part in ("train", "val"))
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{folder / MANIFEST} is damaged. {again}") from error
    if manifest.get("form", "text") == "text":
        return Corpus(folder, manifest, tokenizer, train, val)
    return Corpus(
        folder, manifest, tokenizer, open_examples(train, folder / "train"), open_examples(val, folder / "val")
    )
