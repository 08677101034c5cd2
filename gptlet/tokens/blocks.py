"""Cut the stream of text into blocks: the unit that is tokenized, and held out or trained on."""

import heapq
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np

from gptlet.hashing import hashed
from gptlet.text.template import END_OF_TEXT
from gptlet.tokens.tokenizer import WORD_END, Tokenizer

BLOCK = 4096  # characters, roughly
LINE_END = re.compile(r"\n(?<=\S\n)")  # with the literal first, the search is fast
ANY_WORD_END = re.compile(WORD_END)
EMPTY_DOCUMENTS = re.compile(f"{re.escape(END_OF_TEXT)}(?:{re.escape(END_OF_TEXT)})+")


def block_size(length: float) -> int:
    """A short text gets short blocks, so that what is held out still comes from all over it."""
    return int(min(BLOCK, max(length / 400, min(length / 40, 256), 4)))


def cut_blocks(pieces: Iterable[str], size: int | None = None, max_length: float = 1e9) -> Iterator[str]:
    """Blocks depend on the text alone, not on its pieces. `max_length` bounds the length that will be used."""
    held: list[str] = []
    length = 0
    for piece in chain(pieces, [None]):
        held.append(piece or "")
        length += len(held[-1])
        if piece is not None and length < 400 * BLOCK:
            continue
        text = EMPTY_DOCUMENTS.sub(END_OF_TEXT, "".join(held))
        start = 0
        if piece is None:
            text = text.removesuffix(END_OF_TEXT)
        size = size or block_size(min(length, max_length))
        while start < len(text) - (0 if piece is None else 10 * BLOCK):
            stop = _next_cut(text, start + size, size)
            yield text[start:stop]
            start = stop
        held, length = [text[start:]], len(text) - start


def _next_cut(text: str, at: int, size: int) -> int:
    """At a document's end if one is near, else at a line's, else at a word's."""
    if (document := text.find(END_OF_TEXT, at, at + size + len(END_OF_TEXT))) >= 0:
        return document
    if line := LINE_END.search(text, at, at + size):
        return line.start()
    limit = at + 8 * size
    if word := ANY_WORD_END.search(text, at, limit):
        return word.end()
    document = text.find(END_OF_TEXT, at, limit + len(END_OF_TEXT))
    return document if document >= 0 else limit


def encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Threads are enough, since tiktoken lets go of the interpreter's lock.

    Each call must win that lock back, so many blocks are encoded as one text and then cut apart.
    """
    lengths = np.array([len(piece) for piece in tokenizer.token_bytes])
    lengths[tokenizer.eot] = len(END_OF_TEXT)

    def encode(batch: list[str]) -> list[np.ndarray]:
        ids = tokenizer.encode_documents("".join(batch))
        block_ends = np.cumsum([len(block.encode()) for block in batch[:-1]])
        return np.split(ids, lengths.take(ids).cumsum().searchsorted(block_ends, side="right"))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    stream = iter(blocks)
    pending: deque[Future[list[np.ndarray]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        while batch := list(islice(stream, 64)):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 6 * cores:  # enough to keep them busy while the next megabytes are read
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def held_out_flags(fraction: float) -> Iterator[bool]:
    """For each block, whether to hold it out: one in every 1/fraction, at a place chosen by hash."""
    held_out = 0  # so far
    for index in count():
        chosen = False
        while fraction and _place_of(held_out, fraction) < index + 1:
            chosen = True
            held_out += 1
        yield chosen


def _place_of(number: int, fraction: float) -> float:
    """Of the held-out block of this number, among all blocks."""
    offset = hashed("held out", number) / 2**63  # from 0 to 1
    return (number + offset) / fraction


@dataclass
class EvenSample:
    """Blocks from all over a stream of any length: those of lowest hash, up to `limit` in weight."""

    limit: int
    weight: int = 0
    heap: list[tuple[int, int, int, Any]] = field(default_factory=list)

    def offer(self, index: int, block: Any, weight: int) -> tuple[bool, list[Any]]:
        """Return whether the block was taken, and the earlier ones that it pushed out."""
        entry = (-hashed("sample", index), index, weight, block)
        if self.heap and self.weight + weight > self.limit and entry < self.heap[0]:
            return False, []
        heapq.heappush(self.heap, entry)
        self.weight += weight
        dropped = []
        while self.weight > self.limit and len(self.heap) > 1:
            *_, its_weight, its_block = heapq.heappop(self.heap)
            self.weight -= its_weight
            dropped.append(its_block)
        return True, dropped

    def blocks(self) -> list[Any]:
        return [entry[3] for entry in sorted(self.heap, key=lambda entry: entry[1])]
