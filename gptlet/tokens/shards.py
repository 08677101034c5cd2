"""Token ids on disk, in shards."""

import hashlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.errors import Error, require
from gptlet.tokens.tokenizer import Tokenizer

SHARD_TOKENS = 100_000_000
ID_TYPES = {"uint16": "<u2", "uint32": "<u4"}


def id_type(tokenizer: Tokenizer) -> str:
    return "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"


def write_shards(blocks: Iterable[np.ndarray], tokenizer: Tokenizer, stem: Path) -> list[dict[str, Any]]:
    """Write bare little-endian ids to STEM-0000.bin and on, and return their manifest entries."""
    shards: list[dict[str, Any]] = []
    stream = filter(len, blocks)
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
    """Of the tokenizer, the training tokens and the validation tokens, each in its role."""
    total = hashlib.sha256(manifest["tokenizer_hash"].encode())
    for role in ("train", "val"):
        token_count = sum(shard["token_count"] for shard in manifest[role])
        total.update(f"{role} {token_count}".encode())
        names = [Path(shard["file"]).name for shard in manifest[role]]
        if manifest["form"] != "text":
            names += [f"{role}-examples.bin", f"{role}-scored.bin"]
        for name in names:
            with open(folder / name, "rb") as file:
                hashlib.file_digest(file, lambda: total)
    return total.hexdigest()[:16]


class Tokens:
    """Memory-mapped shards, read as one long array."""

    def __init__(self, folder: Path, shards: list[dict[str, Any]], dtype: str, tokenizer: Tokenizer) -> None:
        self.folder, self.dtype, self.tokenizer = folder, np.dtype(dtype), tokenizer
        self.byte_count = sum(shard["byte_count"] for shard in shards)
        self.offsets = np.cumsum([0, *(shard["token_count"] for shard in shards)])
        self.maps = []
        for shard in shards:
            path = folder / Path(shard["file"]).name
            whole = path.is_file() and path.stat().st_size == shard["token_count"] * self.dtype.itemsize
            require(whole, f"{path} is missing or cut short. Delete {folder} and prepare it again.")
            with open(path, "rb") as file:
                self.maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids. After the last token comes the first again."""
        positions = (starts[:, None] + np.arange(length)) % len(self)
        shard_of = np.searchsorted(self.offsets, positions, side="right") - 1
        ids = np.empty(positions.shape, dtype=np.int64)
        for shard in np.flatnonzero(np.bincount(shard_of.ravel())):
            here, mapped = shard_of == shard, self.maps[shard]
            ids[here] = np.frombuffer(mapped, self.dtype)[positions[here] - self.offsets[shard]]
            if len(mapped) > 2**24 and hasattr(mmap, "MADV_DONTNEED"):
                mapped.madvise(mmap.MADV_DONTNEED)  # or every page we touch counts as our memory
        if ids.size and ids.max() >= self.tokenizer.vocab_size:
            raise Error(f"the tokens in {self.folder} are damaged. Delete it and prepare it again.")
        return ids
