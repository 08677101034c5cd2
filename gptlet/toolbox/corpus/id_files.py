"""Files that hold GPT-2's token ids already: nanoGPT's .bin files and llm.c's shards.

They have no lines, so they are split by position: one block in every 1/fraction is held out. Runs of formats 1 to 3
were all split so, and must find the same blocks again. So none of these choices may change.
"""

import copy
import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gptlet.errors import Error
from gptlet.hashing import hashed
from gptlet.tokens.cache import Manifest
from gptlet.tokens.corpus import write_shards
from gptlet.tokens.split import MAX_VAL
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.toolbox.sources.sources import Source

T = TypeVar("T")
FULL_BLOCK = 4096  # characters, roughly


def block_size(length: float) -> int:
    """A short text gets short blocks, so that what is held out still comes from all over it."""
    return int(min(FULL_BLOCK, max(length / 400, min(length / 40, 256), 4)))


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


def hold_out_by_position(
    items: Iterable[T], byte_count: Callable[[T], int], fraction: float, held_out: EvenSample
) -> Iterator[T]:
    """Yield what is to be trained on. The first always is."""
    put_back: list[T] = []
    for index, (item, chosen) in enumerate(zip(items, held_out_flags(fraction), strict=False)):
        taken = False
        if chosen and index and (weight := byte_count(item)):
            taken, dropped = held_out.offer(index, copy.copy(item), weight)
            put_back += dropped
        if not taken:
            yield item
    yield from put_back


def write_by_position(
    blocks: Iterator[np.ndarray],
    val_blocks: Iterable[np.ndarray] | None,
    fraction: float,
    max_tokens: int | None,
    tokenizer: Tokenizer,
    folder: Path,
) -> Manifest:
    held_out = EvenSample(MAX_VAL)
    kept = hold_out_by_position(blocks, lambda ids: int(tokenizer.byte_counts[ids].sum()), fraction, held_out)
    train = write_shards(_first_tokens(kept, max_tokens or 2**62), tokenizer, folder / "train")
    val = write_shards(held_out.blocks() if val_blocks is None else val_blocks, tokenizer, folder / "val")
    return {"train": train, "val": val, "notes": []}


def _first_tokens(blocks: Iterator[np.ndarray], wanted: int) -> Iterator[np.ndarray]:
    while wanted > 0 and (batch := list(islice(blocks, 32))):
        ids = np.concatenate(batch)[:wanted]
        wanted -= len(ids)
        yield ids


LLM_C_MAGIC, LLM_C_HEADER = 20240520, 1024  # its header is 256 int32: this number, a version and the count of ids


def only_ids(sources: Sequence[Source]) -> bool:
    return bool(sources) and all(source.kind == "ids" for source in sources)


def _not_ids(source: Source, fault: str) -> Error:
    return Error(
        f"{source.name} is not a .bin file of GPT-2's uint16 ids: {fault}. Give the text that it was made from."
    )


def _first_id_at(source: Source) -> int:
    """Nearly any bytes can be read as uint16, so look for what GPT-2's ids for a real text never are."""
    length = source.path.stat().st_size
    with open(source.path, "rb") as file:
        head = file.read(2**17)
    start = 0
    if head.startswith(LLM_C_MAGIC.to_bytes(4, "little")) and length >= LLM_C_HEADER:
        start = LLM_C_HEADER
        version, count = np.frombuffer(head[4:12], "<i4").tolist()
        if (version, 2 * count) != (1, length - start):
            raise _not_ids(
                source, f"its llm.c header (version {version}, {count:,} ids) does not fit its {length:,} bytes"
            )
    ids = np.frombuffer(head[start : len(head) // 2 * 2], "<u2")
    faults = {
        "meta.pkl marks a tokenizer of its own": source.path.with_name("meta.pkl").exists(),
        f"it has {length} bytes": length == start or length % 2,
        "every other id is 0, as in int32 or int64": len(ids) > 8 and not (ids[::2].any() and ids[1::2].any()),
        "all its ids are single characters": len(ids) > 200 and ids.max() < 256,
        "it is text": len(ids) > 16 and not re.search(rb"[\x00-\x08\x0e-\x1f]", head),
        "it is a .npy file": head.startswith(b"\x93NUMPY"),
    }
    for fault, found in faults.items():
        if found:
            raise _not_ids(source, fault)
    return start


def id_blocks(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for source in sources:
        with open(source.path, "rb") as file:
            start = file.seek(_first_id_at(source))
            length = source.path.stat().st_size - start
            while data := file.read(2 * min(1024, block_size(length / 2))):
                ids = np.frombuffer(data, "<u2")
                if ids.max() >= tokenizer.vocab_size:
                    raise _not_ids(source, f"it holds id {ids.max()}")
                yield ids
