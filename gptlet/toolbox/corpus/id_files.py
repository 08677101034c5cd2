"""Files that hold GPT-2's token ids already: nanoGPT's .bin files and llm.c's shards."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gptlet.errors import require
from gptlet.toolbox.sources.sources import Source

LLM_C_MAGIC, LLM_C_HEADER = 20240520, 1024  # its header is 256 int32: this number, a version and the count of ids
NOT_IDS = "{} is not a .bin file of GPT-2's uint16 ids: {}. Give the text that it was made from."
FULL_BLOCK = 4096  # characters, roughly


def only_ids(sources: Sequence[Source]) -> bool:
    return bool(sources) and all(source.kind == "ids" for source in sources)


def block_size(length: float) -> int:
    """A short text gets short blocks, so that what is held out still comes from all over it."""
    return int(min(FULL_BLOCK, max(length / 400, min(length / 40, 256), 4)))


def id_blocks(path: Path, vocab_size: int) -> Iterator[np.ndarray]:
    length = path.stat().st_size
    with open(path, "rb") as file:
        start = file.seek(_first_id_at(path, file.read(2**17), length))
        while data := file.read(2 * min(1024, block_size((length - start) / 2))):
            ids = np.frombuffer(data, "<u2")
            require(ids.max() < vocab_size, NOT_IDS.format(path, "it holds ids that are too large"))
            yield ids


def _first_id_at(path: Path, head: bytes, length: int) -> int:
    """Nearly any bytes can be read as uint16, so look for what GPT-2's ids for a real text never are."""
    start = 0
    if head.startswith(LLM_C_MAGIC.to_bytes(4, "little")) and length >= LLM_C_HEADER:
        start = LLM_C_HEADER
        version, count = np.frombuffer(head[4:12], "<i4").tolist()
        fault = f"its llm.c header (version {version}, {count:,} ids) does not fit its {length:,} bytes"
        require((version, 2 * count) == (1, length - start), NOT_IDS.format(path, fault))
    ids = np.frombuffer(head[start : len(head) // 2 * 2], "<u2")
    faults = {
        "meta.pkl marks a tokenizer of its own": path.with_name("meta.pkl").exists(),
        f"it has {length} bytes": length == start or length % 2,
        "every other id is 0, as in int32 or int64": len(ids) > 8 and not (ids[::2].any() and ids[1::2].any()),
        "all its ids are single characters": len(ids) > 200 and ids.max() < 256,
        "it is text": len(ids) > 16 and not re.search(rb"[\x00-\x08\x0e-\x1f]", head),
        "it is a .npy file": head.startswith(b"\x93NUMPY"),
    }
    for fault, found in faults.items():
        require(not found, NOT_IDS.format(path, fault))
    return start
