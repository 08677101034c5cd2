"""Files that hold GPT-2's token ids already: nanoGPT's .bin files and llm.c's shards."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from gptlet.errors import Error
from gptlet.text.sources import Source
from gptlet.tokens.blocks import block_size
from gptlet.tokens.tokenizer import Tokenizer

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
