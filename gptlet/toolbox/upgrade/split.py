"""The blocks that formats 1 to 3 held out, which were chosen by position. Nothing is cut from the training text."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path

import numpy as np

from gptlet.tokens.cache import Manifest
from gptlet.tokens.split import MAX_VAL
from gptlet.tokens.tokenizer import END_OF_TEXT, WORD_END, Tokenizer
from gptlet.tokens.tokenizing import BYTES_PER_TOKEN, encode_chunks
from gptlet.toolbox.chat.examples import encode_example, first_examples, write_examples
from gptlet.toolbox.corpus.id_files import (
    FULL_BLOCK,
    EvenSample,
    block_size,
    hold_out_by_position,
    id_blocks,
    only_ids,
    write_by_position,
)
from gptlet.toolbox.corpus.reading import Reading
from gptlet.toolbox.models.tokenizer import FullTokenizer

LINE_END = re.compile(r"\n(?<=\S\n)")  # with the literal first, the search is fast
ANY_WORD_END = re.compile(WORD_END)
EMPTY_DOCUMENTS = re.compile(f"{re.escape(END_OF_TEXT)}(?:{re.escape(END_OF_TEXT)})+")


def write_earlier_split(
    train: Reading, val: Reading | None, fraction: float, tokenizer: FullTokenizer, folder: Path
) -> Manifest:
    max_tokens = train.flags.max_tokens
    if train.flags.form != "text":
        return _write_examples(train, val, fraction, tokenizer, folder)
    blocks = _ids(train, tokenizer, None if fraction else FULL_BLOCK, BYTES_PER_TOKEN * (max_tokens or math.inf))
    val_blocks = _ids(val, tokenizer, FULL_BLOCK, math.inf) if val else None
    return write_by_position(blocks, val_blocks, fraction, max_tokens, tokenizer, folder)


def _write_examples(
    train: Reading, val: Reading | None, fraction: float, tokenizer: FullTokenizer, folder: Path
) -> Manifest:
    held_out = EvenSample(MAX_VAL)
    encoded = (encode_example(example, tokenizer) for example in train.examples())
    kept = hold_out_by_position(encoded, lambda each: int(tokenizer.byte_counts[each[0]].sum()), fraction, held_out)
    train_shards = write_examples(first_examples(kept, train.flags.max_tokens), tokenizer, folder / "train")
    enough = min(0.5, 2 / max(1, train.report.examples))
    allows_overlap = getattr(train.flags, "allow_overlap", False)
    if 0 < fraction < enough and not held_out.heap and not allows_overlap:  # 0.3 then held out a larger share
        return _write_examples(train, val, enough, tokenizer, folder)
    val_examples = (encode_example(example, tokenizer) for example in val.examples()) if val else held_out.blocks()
    return {"train": train_shards, "val": write_examples(val_examples, tokenizer, folder / "val"), "notes": []}


def _ids(reading: Reading, tokenizer: Tokenizer, size: int | None, max_length: float) -> Iterator[np.ndarray]:
    """Those of each block. Many blocks are encoded as one text, which is then cut apart."""
    if only_ids(reading.sources):
        yield from id_blocks(reading.sources, tokenizer)
        return
    lengths = np.array([len(piece) for piece in tokenizer.token_bytes])
    lengths[tokenizer.eot] = len(END_OF_TEXT)
    blocks = _cut_by_length(reading.pieces(), size, max_length)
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
