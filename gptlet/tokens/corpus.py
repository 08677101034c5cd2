"""The tokenized dataset on disk, and the windows that batches are cut from. On a first read, see `Tokens.read`.

A corpus is a folder with the tokenizer's files, manifest.json, and shards: train-NNNN.bin and val-NNNN.bin.
A shard holds up to 100M little-endian ids, with no header, and with end-of-text before each document.
"""

import hashlib
import math
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.errors import Error, require
from gptlet.files import read_json
from gptlet.settings import Settings
from gptlet.terminal import count, size
from gptlet.tokens.order import window_starts
from gptlet.tokens.tokenizer import Tokenizer, load_tokenizer

MANIFEST = "manifest.json"  # it lists the shards
FIRST_SHARD = "train-0000.bin"
PREPARED_FORMAT = 3
SHARD_TOKENS = 100_000_000
ID_TYPES = {"uint16": "<u2", "uint32": "<u4"}
IGNORE = -100  # a target that is not scored
Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets, each (rows, time)


class Tokens:
    """The training or the validation shards, read as one long array of ids.

    A batch is made of windows of that array. The argument `rows` gives the position at which each window starts.
    `within`, `row_length` and `target_counts` are trivial here. A subclass may have rows of differing lengths.
    """

    def __init__(self, folder: Path, shards: list[dict[str, Any]], id_type: str, tokenizer: Tokenizer) -> None:
        self.folder, self.dtype, self.tokenizer = folder, np.dtype(ID_TYPES[id_type]), tokenizer
        self.paths = [folder.absolute() / Path(shard["file"]).name for shard in shards]
        self.offsets = np.cumsum([0, *(shard["token_count"] for shard in shards)])  # of each shard, and of the end
        self.epoch_tokens = len(self)  # the tokens in one epoch
        self.byte_count = sum(shard["byte_count"] for shard in shards)  # of the text

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getstate__(self) -> dict[str, Any]:
        """Leave the memory maps out when this is sent to another process, which makes its own."""
        return {name: value for name, value in vars(self).items() if name != "maps"}

    @cached_property
    def maps(self) -> list[mmap.mmap]:
        """Memory-map the shards. Only the parts that are used get read, so a corpus may be larger than memory."""
        maps = []
        for path in self.paths:
            with open(path, "rb") as file:
                maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return maps

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Read (len(starts), length) ids. A window that passes the last token wraps around to the first."""
        positions = (starts[:, None] + np.arange(length)) % len(self)
        shard_of = np.searchsorted(self.offsets, positions, side="right") - 1
        ids = np.empty(positions.shape, dtype=np.int64)
        for shard in np.flatnonzero(np.bincount(shard_of.ravel())):
            here, mapped = shard_of == shard, self.maps[shard]
            ids[here] = np.frombuffer(mapped, self.dtype)[positions[here] - self.offsets[shard]]
            if len(mapped) > 2**24 and hasattr(mmap, "MADV_DONTNEED"):
                mapped.madvise(mmap.MADV_DONTNEED)  # release the pages, or they would count as this process's memory
        if ids.size and ids.max() >= self.tokenizer.vocab_size:
            raise Error(f"the tokens in {self.folder} are damaged. Delete it and prepare it again.")
        return ids

    def text_hash(self) -> str:
        """A hash of the text's length and its first half megabyte, which is the same with any tokenizer."""
        ids = self.windows(np.array([0]), min(len(self), 2**20))[0].tolist()
        text = b"".join(self.tokenizer.token_bytes[index] for index in ids if index != self.tokenizer.eot)
        return hashlib.sha256(text[: 2**19] + str(self.byte_count).encode()).hexdigest()[:16]

    def within(self, context: int) -> "Tokens":
        """These tokens without the rows that are longer than `context`. A plain text has no such rows."""
        return self

    def row_length(self, context: int) -> float:
        """The tokens in a row, on average."""
        return context

    def training_rows(self, settings: Settings, step: int) -> np.ndarray:
        """Where each window of this step's batch starts, for all processes together."""
        return window_starts(len(self), settings.context, settings.batch_size, settings.seed, step)

    def target_counts(self, rows: np.ndarray, context: int) -> np.ndarray:
        """How many targets of each row are trained on."""
        return np.full(len(rows), context)

    def read(self, rows: np.ndarray, context: int) -> Batch:
        """Read the (inputs, targets) of these windows. A token's target is the token after it."""
        windows = self.windows(rows, context + 1)  # (rows, context + 1)
        return windows[:, :-1], windows[:, 1:]

    def scoring_rows(self, context: int, max_tokens: int) -> np.ndarray:
        """Where evaluation's windows start. They do not overlap, so that each token is scored once."""
        return context * evenly_spaced(math.ceil((len(self) - 1) / context), max_tokens / context)

    def read_to_score(self, rows: np.ndarray, context: int) -> Batch:
        """Like `read`, but targets that are end-of-text, or past the end, are IGNORE: they are not text."""
        inputs, targets = self.read(rows, min(context, len(self) - 1))
        past_the_end = rows[:, None] + 1 + np.arange(targets.shape[1]) >= len(self)
        return inputs, np.where(past_the_end | (targets == self.tokenizer.eot), IGNORE, targets)

    def default_prompt(self, is_fine_tune: bool) -> str:
        """The prompt for samples during training. A fine-tune gets the text's first words, to set its style."""
        if not is_fine_tune:
            return ""
        ids = self.windows(np.array([1]), 12)[0].tolist() + [self.tokenizer.eot]
        return self.tokenizer.decode(ids[: ids.index(self.tokenizer.eot)]).rpartition(" ")[0].strip()


def evenly_spaced(total: int, wanted: float) -> np.ndarray:
    """All of range(total) or, if fewer are wanted, that many from all over it."""
    used = max(0, min(total, math.ceil(wanted - 1e-6)))
    return np.arange(used) * total // max(1, used)


@dataclass
class Corpus:
    folder: Path
    manifest: dict[str, Any]
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens

    def describe(self) -> str:
        training = f"{size(self.train.byte_count)} as {count(self.train.epoch_tokens)} tokens"
        held_out = size(self.val.byte_count) if self.val.epoch_tokens else "none"
        return f"{training}, {held_out} held out, vocabulary of {self.tokenizer.vocab_size:,}"


def is_prepared(folder: Path) -> bool:
    """Whether this is a prepared folder. A half-made or damaged one counts, so that it is never read as text."""
    return (folder / FIRST_SHARD).exists() or ((folder / "merges.txt").exists() and (folder / MANIFEST).exists())


def has_shards(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether every shard that the manifest lists is there, at its full size."""
    with suppress(KeyError, TypeError, FileNotFoundError):
        id_size = np.dtype(ID_TYPES[manifest["id_type"]]).itemsize
        shards = manifest["train"] + manifest["val"]
        return all((folder / each["file"]).stat().st_size == each["token_count"] * id_size for each in shards)
    return False


def open_corpus(folder: Path, tokenizer: Tokenizer | None = None, manifest: dict[str, Any] | None = None) -> Corpus:
    """Open a prepared folder. The tokenizer and the manifest are read from it, unless they are given."""
    manifest = manifest or read_json(folder / MANIFEST)
    require(has_shards(folder, manifest), f"{folder} is half prepared or cut short. Delete it and prepare it again.")
    tokenizer = tokenizer or load_tokenizer(str(folder.absolute()))
    with suppress(KeyError, TypeError, ValueError):
        train = Tokens(folder, manifest["train"], manifest["id_type"], tokenizer)
        val = Tokens(folder, manifest["val"], manifest["id_type"], tokenizer)
        if tokenizer.hash == manifest["tokenizer_hash"] and {"tokens_hash", "options", "notes"} <= manifest.keys():
            return Corpus(folder, manifest, tokenizer, train, val)
    raise Error(f"the manifest or the tokenizer in {folder} is damaged. Delete the folder and prepare it again.")


def id_type(tokenizer: Tokenizer) -> str:
    return "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"


def write_shards(chunks: Iterable[np.ndarray], tokenizer: Tokenizer, stem: Path) -> list[dict[str, Any]]:
    """Write bare little-endian ids to STEM-0000.bin and on, and return their manifest entries."""
    shards: list[dict[str, Any]] = []
    stream = filter(len, chunks)
    ids = next(stream, None)
    if ids is not None and ids[0] != tokenizer.eot:
        ids = np.insert(ids, 0, tokenizer.eot)
    while ids is not None:
        name = f"{stem.name}-{len(shards):04d}.bin"
        token_count = byte_count = 0
        with open(stem.with_name(name), "wb") as file:
            while ids is not None and token_count < SHARD_TOKENS:
                part, rest = np.split(ids, [SHARD_TOKENS - token_count])
                file.write(part.astype(ID_TYPES[id_type(tokenizer)]).tobytes())
                token_count += len(part)
                byte_count += int(tokenizer.byte_counts.take(part).sum())
                ids = rest if len(rest) else next(stream, None)
            file.flush()
            os.fsync(file.fileno())
        shards.append({"file": name, "token_count": token_count, "byte_count": byte_count})
    return shards


def hash_tokens(folder: Path, manifest: dict[str, Any]) -> str:
    """A hash of the tokenizer and all the shards. A resumed run checks by this that it has the same data."""
    total = hashlib.sha256(manifest["tokenizer_hash"].encode())
    for role in ("train", "val"):
        token_count = sum(shard["token_count"] for shard in manifest[role])
        total.update(f"{role} {token_count}".encode())
        for path in sorted(folder.glob(f"{role}-*.bin")):
            with open(path, "rb") as file:
                hashlib.file_digest(file, lambda: total)
    return total.hexdigest()[:16]
