"""The data pipeline: find a text, read it, split it and tokenize it, unless the token cache has it already.

docs/text-to-batch.md follows one sentence through it.
"""

import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gptlet.edits import code_hash, code_in
from gptlet.errors import require
from gptlet.files import file_digest, file_version, slug, user_path
from gptlet.hashing import hashed
from gptlet.settings import TextSettings
from gptlet.tokens.cache import Manifest, Request, find_or_write, prepared_as_asked
from gptlet.tokens.corpus import MANIFEST, Corpus, is_prepared, open_corpus
from gptlet.tokens.reading import built_in_text, read_file, unpacked_name
from gptlet.tokens.split import Block, Split, cut_blocks
from gptlet.tokens.tokenizer import Tokenizer, learn_tokenizer
from gptlet.tokens.tokenizing import BYTES_PER_TOKEN, MAX_VOCAB, sample_blocks, vocab_sizes, write_split

BUILT_IN = "python-reference"  # the name of the text that is used when none is given
READING = ("encoding", "max_tokens", "val_fraction", "allow_overlap")  # the settings that change the tokens
MAKE_TOKENS = ("text", "reading", "split", "tokenizer", "tokenizing", "corpus")  # the code that decides the tokens


@dataclass(frozen=True)
class Text:
    """A text and its --val. Each is known by a hash of its content, so it may be moved or renamed."""

    name: str  # the NAME in runs/NAME and data/NAME
    path: Path | None  # a file or a prepared folder. None is the built-in text
    val_path: Path | None
    hash: str
    val_hash: str
    versions: dict[Path, tuple[int, ...]]


def find_text(texts: tuple[str, ...], vals: tuple[str, ...]) -> Text:
    """Locate and hash the text and its --val, without tokenizing. `texts` and `vals` each hold at most one path."""
    path, val = (find_file(names[0]) if names else None for names in (texts, vals))
    require(not (val and is_prepared(val)), "--val cannot be a prepared folder. Give --val to gptlet prepare.")
    versions = {each: file_version(each) for each in (path, val) if each}
    name = name_of(path) if path else BUILT_IN
    return Text(name, path, val, content_hash(path), content_hash(val) if val else "", versions)


def name_of(path: Path) -> str:
    path = Path(os.path.abspath(path))  # . has no name of its own
    return slug(path.name if path.is_dir() else unpacked_name(path).stem) or "text"


def find_file(name: str) -> Path:
    path = user_path(name)
    require(name and path.exists(), f"there is no file or folder {name:.200}. Check the name, or where it has moved.")
    if is_prepared(path):
        require((path / MANIFEST).exists(), f"{name} is only half prepared. Delete it and prepare it again.")
    else:
        require(path.is_file(), f"{name} is a pipe or a device. Save it as a file first.")
    return path


def content_hash(path: Path | None) -> str:
    if path and is_prepared(path):
        return open_corpus(path).manifest["tokens_hash"]
    content = b"text" + file_digest(path) if path else b"built-in" + built_in_text().encode()
    return hashlib.sha256(content).hexdigest()[:16]


def load_corpus(text: Text, settings: TextSettings, tokenizer: Tokenizer | None, max_vocab: int = MAX_VOCAB) -> Corpus:
    """Return a text's tokens, from its prepared folder, from the cache, or made now by `tokenize`.

    With no `tokenizer`, one of at most `max_vocab` tokens is learned from the text.
    """
    if text.path and is_prepared(text.path):
        return prepared_as_asked(open_corpus(text.path), settings, READING, tokenizer)
    key = f"{hashed(text.hash, text.val_hash, tokens_code_hash()):016x}"
    request = Request(key, text.name, text.versions, settings, READING, tokenizer, max_vocab)
    folder = find_or_write(request, partial(tokenize, text, request))  # it calls `tokenize` unless they are cached
    return open_corpus(folder, tokenizer)


def tokens_code_hash() -> str:
    """A hash of the code that makes tokens. It is part of the cache key, so an edit there gets fresh tokens."""
    code = code_in(Path(__file__).parent, "tokens")
    return code_hash({name: text for name, text in code.items() if Path(name).stem in MAKE_TOKENS})


def tokenize(text: Text, request: Request, folder: Path) -> tuple[Tokenizer, Manifest]:
    """Split the text, learn a tokenizer if none is given, and write the ids into `folder`, in files called shards."""
    settings, tokenizer = request.settings, request.tokenizer
    notes: list[str] = []

    def read(path: Path | None) -> Iterator[Block]:
        return cut_blocks(read_file(path, str(path), settings.encoding, notes) if path else [built_in_text()])

    read_val = partial(read, text.val_path) if text.val_path else None
    split = Split(partial(read, text.path), read_val, settings)
    manifest: Manifest = {"form": "text", "text_hash": text.hash, "val_fraction": split.fraction}
    if tokenizer is None:  # merges are learned from the training text alone, in an extra pass over it
        sample, length = sample_blocks(split.training_blocks(), BYTES_PER_TOKEN * (settings.max_tokens or math.inf))
        manifest |= vocab_sizes(length, settings.vocab_size, request.max_vocab)
        tokenizer = learn_tokenizer(sample, manifest["vocab_size"])
    manifest |= write_split(split, tokenizer, folder, settings.max_tokens)
    return tokenizer, manifest | {"notes": [*dict.fromkeys(notes), *manifest["notes"]]}
