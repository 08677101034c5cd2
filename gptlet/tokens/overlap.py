"""Find the training text that the validation text has too, by content. It is then left out of training."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.tokens.shards import ID_TYPES, id_type
from gptlet.tokens.tokenizer import Tokenizer

# Shorter things recur by nature. White space does not count, or indentation would be most of a passage of code.
MIN_PASSAGE = 50  # bytes
MIN_DOCUMENT = 20
MAX_PASSAGES = 2**21  # that are remembered. Of a longer validation text, passages that begin further apart are
CHUNK, MARGIN = 2**18, 2**12  # tokens that are looked at together, and those on either side that come along
BASE = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2**64. It is odd, so it has an inverse
Shards = list[dict[str, Any]]


@dataclass
class Chunk:
    ids: np.ndarray
    own: slice  # the part that is not margin


def chunks_of(path: Path, tokenizer: Tokenizer) -> Iterator[Chunk]:
    dtype = np.dtype(ID_TYPES[id_type(tokenizer)])
    for at in range(0, path.stat().st_size // dtype.itemsize, CHUNK):
        start = max(0, at - MARGIN)
        ids = np.fromfile(path, dtype, count=at - start + CHUNK + MARGIN, offset=start * dtype.itemsize)
        yield Chunk(ids, slice(at - start, at - start + CHUNK))


class ValidationText:
    """The hashes of its passages and of its short documents."""

    def __init__(self, folder: Path, shards: Shards, tokenizer: Tokenizer) -> None:
        self.eot = tokenizer.eot
        self.weights = np.array([len(piece.strip()) for piece in tokenizer.token_bytes]) * (tokenizer.byte_counts > 0)
        self.powers = _powers(BASE)
        self.inverse_powers = _powers(pow(BASE, -1, 2**64))
        self.stride = math.ceil(sum(shard["token_count"] for shard in shards) / MAX_PASSAGES)
        hashes = []
        for shard in shards:
            for chunk in chunks_of(folder / shard["file"], tokenizer):
                places, sums = self._prefix_sums(chunk.ids)
                starts, ends = self._passages(chunk.ids, places)
                hashes.append(self._hashes(sums, starts[:: self.stride], ends[:: self.stride]))
                hashes.append(self._hashes(sums, *self._short_documents(chunk.ids, places)))
        self.hashes = np.sort(np.concatenate(hashes))
        self.may_have = np.zeros(2**24, bool)  # by a hash's top bits, which spares most passages the search
        self.may_have[self.hashes >> 40] = True

    def shared(self, ids: np.ndarray) -> np.ndarray:
        """For each token, whether it lies in a passage or a document that the validation text has."""
        places, sums = self._prefix_sums(ids)
        edges = np.zeros(len(ids) + 1, np.int64)  # +1 where such a span begins, and -1 where it ends
        spans = [(*self._passages(ids, places), self.stride - 1), (*self._short_documents(ids, places), 0)]
        for starts, ends, reach in spans:
            found = self._has(self._hashes(sums, starts, ends))
            np.add.at(edges, places[np.maximum(starts[found] - reach, 0)], 1)
            np.add.at(edges, places[np.minimum(ends[found] + reach, len(places)) - 1] + 1, -1)
        return (edges.cumsum()[:-1] > 0) & (ids != self.eot)

    def _prefix_sums(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of the tokens that count, and sums from which any span of those has its hash in one step."""
        places = np.flatnonzero(self.weights.take(ids))
        mixed = (ids[places].astype(np.uint64) + 1) * 0xBF58476D1CE4E5B9
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum((mixed ^ mixed >> 32) * self.powers[: len(places)], out=sums[1:])
        return places, sums

    def _hashes(self, sums: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (sums[ends] - sums[starts]) * self.inverse_powers[starts]

    def _lengths(self, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The bytes before each of `places`, and after the last."""
        return np.concatenate([[0], self.weights.take(ids[places]).cumsum()])

    def _passages(self, ids: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each token, the shortest span of MIN_PASSAGE bytes."""
        lengths = self._lengths(ids, places)
        ends = lengths.searchsorted(lengths[:-1] + MIN_PASSAGE)
        ends = ends[ends <= len(places)]
        return np.arange(len(ends)), ends

    def _short_documents(self, ids: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds = places.searchsorted([*np.flatnonzero(ids == self.eot), len(ids)])
        sizes = np.diff(self._lengths(ids, places)[bounds])
        is_short = (sizes >= MIN_DOCUMENT) & (sizes < MIN_PASSAGE)
        return bounds[:-1][is_short], bounds[1:][is_short]

    def _has(self, hashes: np.ndarray) -> np.ndarray:
        found = self.may_have[hashes >> 40]
        candidates = hashes[found]
        found[found] = self.hashes.take(self.hashes.searchsorted(candidates), mode="clip") == candidates
        return found


def _powers(base: int) -> np.ndarray:
    factors = np.full(CHUNK + 2 * MARGIN + 1, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()


def without_shared(path: Path, val: ValidationText, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """A shard's tokens. A document that goes whole takes its end-of-text with it."""
    for chunk in chunks_of(path, tokenizer):
        is_shared = val.shared(chunk.ids)
        if is_shared.any():
            documents = (chunk.ids == tokenizer.eot).cumsum()  # the number of each token's
            has_lost = np.bincount(documents, is_shared) > 0
            has_left = np.bincount(documents, val.weights.take(chunk.ids) * ~is_shared) > 0
            is_shared |= (has_lost & ~has_left)[documents]
        yield chunk.ids[chunk.own][~is_shared[chunk.own]]


def example_hash(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(ids.astype(np.uint32).tobytes(), digest_size=8).digest())
