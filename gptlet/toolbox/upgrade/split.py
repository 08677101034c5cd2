"""The split of formats 1 to 3, by position: one block in every 1/fraction is held out.

Files of ids have no lines, and are still split so. Stored runs must find the same blocks again, so nothing may change.
"""

import copy
import heapq
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.hashing import hashed
from gptlet.tokens.cache import Manifest
from gptlet.tokens.corpus import write_shards
from gptlet.tokens.split import MAX_VAL
from gptlet.tokens.tokenizer import END_OF_TEXT, WORD_END, Tokenizer
from gptlet.tokens.tokenizing import BYTES_PER_TOKEN, encode_chunks
from gptlet.toolbox.chat.examples import encode_example, write_examples
from gptlet.toolbox.chat.forms import Example, read_examples
from gptlet.toolbox.corpus.id_files import FULL_BLOCK, block_size, id_blocks, only_ids
from gptlet.toolbox.models.tokenizer import FullTokenizer
from gptlet.toolbox.records.documents import Reading, read_each, read_text

LINE_END = re.compile(r"\n(?<=\S\n)")  # with the literal first, the search is fast
ANY_WORD_END = re.compile(WORD_END)
EMPTY_DOCUMENTS = re.compile(f"{re.escape(END_OF_TEXT)}(?:{re.escape(END_OF_TEXT)})+")


class ByPosition:
    """Read `training` as far as you like. `validation` then has what was held out of that."""

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction
        self.heap: list[tuple[int, int, int, Any]] = []  # the chosen blocks of lowest hash, up to MAX_VAL bytes

    def training(self, blocks: Iterable[Any], byte_count: Callable[[Any], int]) -> Iterator[Any]:
        """The first block is always trained on."""
        put_back, heap_size, chosen_count = [], 0, 0
        for index, block in enumerate(blocks):
            is_chosen = False
            while self.fraction and self._place_of(chosen_count) < index + 1:
                is_chosen = True
                chosen_count += 1
            if not (is_chosen and index and (size := byte_count(block))):
                yield block
                continue
            entry = (-hashed("sample", index), index, size, copy.copy(block))
            if self.heap and heap_size + size > MAX_VAL and entry < self.heap[0]:
                yield block
                continue
            heapq.heappush(self.heap, entry)
            heap_size += size
            while heap_size > MAX_VAL and len(self.heap) > 1:
                *_, its_size, its_block = heapq.heappop(self.heap)
                heap_size -= its_size
                put_back.append(its_block)
        yield from put_back

    def validation(self) -> list[Any]:
        return [entry[3] for entry in sorted(self.heap, key=lambda entry: entry[1])]

    def _place_of(self, number: int) -> float:
        """Of the held-out block of this number, among all blocks."""
        offset = hashed("held out", number) / 2**63  # from 0 to 1
        return (number + offset) / self.fraction


def write_by_position(
    train: Reading, val: Reading | None, fraction: float, tokenizer: FullTokenizer, folder: Path
) -> Manifest:
    split, max_tokens = ByPosition(fraction), train.flags.max_tokens
    if train.flags.form == "text":
        blocks = _ids(train, tokenizer, None if fraction else FULL_BLOCK, BYTES_PER_TOKEN * (max_tokens or math.inf))
        kept = split.training(blocks, lambda ids: int(tokenizer.byte_counts[ids].sum()))
        shards = write_shards(_first_tokens(kept, max_tokens or 2**62), tokenizer, folder / "train")
        val_ids = _ids(val, tokenizer, FULL_BLOCK, math.inf) if val else split.validation()
        return {"train": shards, "val": write_shards(val_ids, tokenizer, folder / "val"), "notes": []}

    def example_bytes(example: Example) -> int:
        return int(tokenizer.byte_counts[encode_example(example, tokenizer)[0]].sum())

    examples = split.training(read_examples(train), example_bytes)
    shards = write_examples(examples, tokenizer, folder / "train", max_tokens)
    enough = min(0.5, 2 / max(1, train.report.read["conversation"] + train.report.read["line"]))
    allows_overlap = getattr(train.flags, "allow_overlap", False)
    if 0 < fraction < enough and not split.heap and not allows_overlap:  # 0.3 then held out a larger share
        return write_by_position(train, val, enough, tokenizer, folder)
    val_examples = read_examples(val) if val else split.validation()
    return {"train": shards, "val": write_examples(val_examples, tokenizer, folder / "val"), "notes": []}


def _first_tokens(blocks: Iterator[np.ndarray], wanted: int) -> Iterator[np.ndarray]:
    while wanted > 0 and (batch := list(islice(blocks, 32))):
        ids = np.concatenate(batch)[:wanted]
        wanted -= len(ids)
        yield ids


def _ids(reading: Reading, tokenizer: Tokenizer, size: int | None, max_length: float) -> Iterator[np.ndarray]:
    """Those of each block. Many blocks are encoded as one text, which is then cut apart."""
    if only_ids(reading.sources):
        for source in reading.sources:
            yield from id_blocks(source.path, tokenizer.vocab_size)
        return
    lengths = np.array([len(piece) for piece in tokenizer.token_bytes])
    lengths[tokenizer.eot] = len(END_OF_TEXT)
    blocks = _cut_by_length(read_each(reading, read_text), size, max_length)
    batches, to_encode = tee(iter(lambda: list(islice(blocks, 64)), []))
    for batch, ids in zip(batches, encode_chunks(map("".join, to_encode), tokenizer), strict=True):
        block_ends = np.cumsum([len(block.encode()) for block in batch[:-1]])
        yield from np.split(ids, lengths.take(ids).cumsum().searchsorted(block_ends, side="right"))


def _cut_by_length(pieces: Iterable[str], size: int | None, max_length: float) -> Iterator[str]:
    """Blocks depend on the text alone, not on its pieces. `max_length` bounds the length that will be used."""
    held: list[str] = []
    length = 0
    for piece in chain(pieces, [None]):
        held.append(piece or "")
        length += len(held[-1])
        if piece is not None and length < 400 * FULL_BLOCK:
            continue
        text = EMPTY_DOCUMENTS.sub(END_OF_TEXT, "".join(held))
        start = 0
        if piece is None:
            text = text.removesuffix(END_OF_TEXT)
        size = size or block_size(min(length, max_length))
        while start < len(text) - (0 if piece is None else 10 * FULL_BLOCK):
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
