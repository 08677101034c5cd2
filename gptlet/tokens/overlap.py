"""Find the training text that the validation text has too, by content. It is then left out of training."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.tokens.shards import ID_TYPES, id_type
from gptlet.tokens.tokenizer import Tokenizer

# Shorter things recur by nature. White space does not count, or indentation would be most of a passage of code.
MIN_PASSAGE = 50  # bytes
MIN_DOCUMENT = 20
# So does a passage that the training text has this often, such as a template or a licence. Nor does it count.
BOILERPLATE_COUNT = 20
MAX_BOILERPLATE = 0.8  # of the validation text
BOILERPLATE_CHUNKS = 8  # in which that is counted
MAX_PASSAGES = 2**21  # that are remembered. Of a longer validation text, passages that begin further apart are
CHUNK, MARGIN = 2**18, 2**12  # tokens that are looked at together, and those on either side that come along
BASE = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2**64. It is odd, so it has an inverse
Shards = list[dict[str, Any]]


@dataclass
class Chunk:
    ids: np.ndarray
    own: slice  # the part that is not margin


@dataclass
class Spans:
    starts: np.ndarray  # among the tokens that count
    ends: np.ndarray
    hashes: np.ndarray


def chunks_of(path: Path, tokenizer: Tokenizer) -> Iterator[Chunk]:
    dtype = np.dtype(ID_TYPES[id_type(tokenizer)])
    for at in range(0, path.stat().st_size // dtype.itemsize, CHUNK):
        start = max(0, at - MARGIN)
        ids = np.fromfile(path, dtype, count=at - start + CHUNK + MARGIN, offset=start * dtype.itemsize)
        yield Chunk(ids, slice(at - start, at - start + CHUNK))


class Passages:
    """The hashes of a text's passages and of its short documents."""

    def __init__(
        self, folder: Path, shards: Shards, tokenizer: Tokenizer, boilerplate: "Passages | None" = None
    ) -> None:
        self.eot, self.boilerplate = tokenizer.eot, boilerplate
        self.sizes = np.array([len(piece.strip()) for piece in tokenizer.token_bytes]) * (tokenizer.byte_counts > 0)
        self.powers = _powers(BASE)
        self.inverse_powers = _powers(pow(BASE, -1, 2**64))
        self.stride = math.ceil(sum(shard["token_count"] for shard in shards) / MAX_PASSAGES)
        hashes = []
        for shard in shards:
            for chunk in chunks_of(folder / shard["file"], tokenizer):
                passages, documents = self._spans(chunk.ids, self.weights(chunk.ids))
                hashes += [passages.hashes[:: self.stride], documents.hashes]
        self.keep(np.sort(np.concatenate(hashes)))

    def keep(self, hashes: np.ndarray) -> None:
        self.hashes = hashes
        self.may_have = np.zeros(2**24, bool)  # by a hash's top bits, which spares most passages the search
        self.may_have[hashes >> 40] = True

    def weights(self, ids: np.ndarray) -> np.ndarray:
        """The bytes of each token that count."""
        sizes = self.sizes.take(ids)
        return sizes * ~self.boilerplate.covers(ids, sizes) if self.boilerplate else sizes

    def covers(self, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each token of another text, whether it lies in one of these passages or documents."""
        places = np.flatnonzero(weights)
        edges = np.zeros(len(ids) + 1, np.int64)  # +1 where such a span begins, and -1 where it ends
        for spans, reach in zip(self._spans(ids, weights), (self.stride - 1, 0), strict=True):
            found = self._has(spans.hashes)
            np.add.at(edges, places[np.maximum(spans.starts[found] - reach, 0)], 1)
            np.add.at(edges, places[np.minimum(spans.ends[found] + reach, len(places)) - 1] + 1, -1)
        return (edges.cumsum()[:-1] > 0) & (ids != self.eot)

    def counts_in(self, ids: np.ndarray) -> np.ndarray:
        """How often another text has each of `hashes`."""
        passages, _ = self._spans(ids, self.weights(ids))
        found = np.sort(passages.hashes[self._has(passages.hashes)])
        return found.searchsorted(self.hashes, "right") - found.searchsorted(self.hashes, "left")

    def _spans(self, ids: np.ndarray, weights: np.ndarray) -> tuple[Spans, Spans]:
        """From each token the shortest span of MIN_PASSAGE bytes, and the documents that are shorter than that."""
        places = np.flatnonzero(weights)
        lengths = np.concatenate([[0], weights[places].cumsum()])  # the bytes before each place
        mixed = (ids[places].astype(np.uint64) + 1) * 0xBF58476D1CE4E5B9
        sums = np.zeros(len(places) + 1, np.uint64)  # from which any span has its hash in one step
        np.cumsum((mixed ^ mixed >> 32) * self.powers[: len(places)], out=sums[1:])

        def spans(starts: np.ndarray, ends: np.ndarray) -> Spans:
            return Spans(starts, ends, (sums[ends] - sums[starts]) * self.inverse_powers[starts])

        bounds = places.searchsorted(np.concatenate([[0], np.flatnonzero(ids == self.eot), [len(ids)]]))
        sizes = np.diff(lengths[bounds])  # of the documents
        is_short = (sizes >= MIN_DOCUMENT) & (sizes < MIN_PASSAGE)

        ends = lengths.searchsorted(lengths[:-1] + MIN_PASSAGE)
        ends = ends[ends <= len(places)]
        starts = np.arange(len(ends))
        # A passage stays in its document, unless it is a row of those that are too short to be known alone.
        document_of = np.repeat(np.arange(len(sizes)), np.diff(bounds))
        first, last = document_of[starts], document_of[ends - 1]
        is_tiny = sizes < MIN_DOCUMENT
        is_passage = (first == last) | (is_tiny[first] & is_tiny[last])
        return spans(starts[is_passage], ends[is_passage]), spans(bounds[:-1][is_short], bounds[1:][is_short])

    def _has(self, hashes: np.ndarray) -> np.ndarray:
        found = self.may_have[hashes >> 40]
        candidates = hashes[found]
        found[found] = self.hashes.take(self.hashes.searchsorted(candidates), mode="clip") == candidates
        return found


def validation_passages(folder: Path, train: Shards, val: Shards, tokenizer: Tokenizer) -> Passages:
    """Apart from boilerplate. Where most of it recurs so often, that is no template: the text itself is copies."""
    passages = Passages(folder, val, tokenizer)
    counts = np.zeros(len(passages.hashes), np.int64)
    for chunk in islice(chunks_of(folder / train[0]["file"], tokenizer), BOILERPLATE_CHUNKS):
        counts += passages.counts_in(chunk.ids[chunk.own])
    is_boilerplate = counts >= BOILERPLATE_COUNT
    if not is_boilerplate.any() or is_boilerplate.mean() > MAX_BOILERPLATE:
        return passages
    passages.keep(passages.hashes[is_boilerplate])
    return Passages(folder, val, tokenizer, boilerplate=passages)


def _powers(base: int) -> np.ndarray:
    factors = np.full(CHUNK + 2 * MARGIN + 1, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()


def without_shared(path: Path, val: Passages, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """A shard's tokens. A document that goes whole takes its end-of-text with it."""
    for chunk in chunks_of(path, tokenizer):
        weights = val.weights(chunk.ids)
        is_shared = val.covers(chunk.ids, weights)
        if is_shared.any():
            documents = (chunk.ids == tokenizer.eot).cumsum()  # the number of each token's
            has_lost = np.bincount(documents, is_shared) > 0
            has_left = np.bincount(documents, weights * ~is_shared) > 0
            is_shared |= (has_lost & ~has_left)[documents]
        yield chunk.ids[chunk.own][~is_shared[chunk.own]]


def example_hash(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(ids.astype(np.uint32).tobytes(), digest_size=8).digest())
