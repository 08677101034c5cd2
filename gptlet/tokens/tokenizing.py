"""Tokenize a split's blocks into shards of ids, on every core, in memory that does not grow with the text."""

import heapq
import math
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.terminal import count, working
from gptlet.tokens.corpus import write_shards
from gptlet.tokens.split import Block, Split
from gptlet.tokens.tokenizer import END_OF_TEXT, Tokenizer

MAX_VOCAB = 32_768  # the largest vocabulary that is chosen without --vocab-size
MERGE_SAMPLE = 16_000_000  # bytes of text from which merges are learned
BYTES_PER_TOKEN = 4  # to judge --max-tokens before there is a tokenizer
AT_ONCE = 2**16  # bytes that a thread encodes at once


def sample_blocks(blocks: Iterable[Block], max_bytes: float) -> tuple[list[str], int]:
    """Return a sample of the first `max_bytes` of text, to learn merges from, and how much text was read."""
    heap: list[tuple[float, str]] = []  # the blocks of highest hash, which are as good as a random choice
    heap_size = length = 0
    with working("Reading", None):
        for block in blocks:
            text = "".join(block.lines)
            heapq.heappush(heap, (block.hash, text))
            heap_size += len(text)
            while heap_size > MERGE_SAMPLE and len(heap) > 1:
                heap_size -= len(heapq.heappop(heap)[1])
            length += len(text)
            if length >= max_bytes:
                break
    return [text for _, text in heap], length


def vocab_sizes(length: float, given: int | None, max_vocab: int) -> dict[str, int]:
    """Choose the vocabulary size, so that each token is seen often: 1,536 for 1 MB of text, 32,768 from 1 GB."""
    suited = min(MAX_VOCAB, 256 * round(2 + math.sqrt(length) / 256))
    return {"vocab_size": given or min(suited, max_vocab), "vocab_size_for_text": suited}


def write_split(split: Split, tokenizer: Tokenizer, folder: Path, max_tokens: int | None) -> dict[str, Any]:
    """Write the training and validation shards, and return what the manifest says of them."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        train_ids = encode_chunks(join_blocks(split.recorded_training_blocks(scratch)), tokenizer, max_tokens)
        train = write_shards(train_ids, tokenizer, folder / "train")
        val_ids = encode_chunks(join_blocks(split.unshared_validation_blocks(scratch)), tokenizer)
        val = write_shards(val_ids, tokenizer, folder / "val")
    return {"train": train, "val": val, **split.summary()}


def join_blocks(blocks: Iterable[Block]) -> Iterator[str]:
    """Join blocks into larger chunks of text, with END_OF_TEXT before each document.

    White space at a chunk's end moves to the next chunk, so the tokens are the same as for the text as a whole.
    """
    parts: list[str] = []
    length, previous = 0, None
    for block in blocks:
        if not block.continues(previous):
            parts.append(END_OF_TEXT)
        parts += block.lines
        length += block.size + 1
        previous = block
        if length >= AT_ONCE:
            text = "".join(parts)
            chunk = text.rstrip(" \t\n") or text
            yield chunk
            parts, length = [text[len(chunk) :]], 0
    yield "".join(parts)


def encode_chunks(chunks: Iterator[str], tokenizer: Tokenizer, max_tokens: int | None = None) -> Iterator[np.ndarray]:
    """Yield each chunk's ids, up to `max_tokens` in all. Threads run in parallel, since tiktoken releases the GIL.

    A chunk is read only if those before it may have too few tokens. So what is read does not depend on the threads.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted, done = max_tokens or sys.maxsize, 0
    pending: deque[tuple[Future[np.ndarray], int]] = deque()  # each with the most tokens that it can turn out to have
    with ThreadPoolExecutor(cores) as pool, working("Tokenizing", max_tokens) as bar:
        while done < wanted:
            needs_more = len(pending) < 16 * cores and done + sum(at_most for _, at_most in pending) < wanted
            if needs_more and (chunk := next(chunks, None)) is not None:
                pending.append((pool.submit(tokenizer.encode_documents, chunk), 4 * len(chunk)))
            elif pending:
                ids = pending.popleft()[0].result()[: wanted - done]
                done += len(ids)
                bar(advance=len(ids), description=f"Tokenizing: {count(done)} tokens")
                yield ids
            else:
                return
