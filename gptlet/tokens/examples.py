"""Tokens that are cut into examples, each of which is seen alone and from position 0: pairs, or lines.

Beside a role's shards lie ROLE-examples.bin, four int64 for each example, and ROLE-scored.bin, a byte for each token.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.errors import require
from gptlet.text.template import Exchange
from gptlet.tokens.shards import ID_TYPES, Tokens, id_type, write_shards
from gptlet.tokens.tokenizer import Tokenizer

IGNORE = -100  # a target that is not scored
ROW = np.dtype([(name, "<i8") for name in ("start", "length", "scored", "bytes")])
Encoded = tuple[np.ndarray, np.ndarray]  # ids, and whether each is scored


def encode_example(example: list[Exchange], tokenizer: Tokenizer) -> Encoded:
    """A line has no prompt, so end-of-text stands before it. In a user's words, end-of-text is plain text."""
    ids: list[int] = []
    scored: list[bool] = []
    for prompt, answer, is_scored in example:
        before = tokenizer.encode_array(prompt, special=False).tolist() or [tokenizer.eot]
        after = [*tokenizer.encode_array(answer, continues=bool(prompt), special=False).tolist(), tokenizer.eot]
        ids += before + after
        scored += [False] * len(before) + [is_scored] * len(after)
    return np.array(ids, dtype=np.uint32), np.array(scored)


def write_examples(examples: Iterable[Encoded], tokenizer: Tokenizer, stem: Path) -> list[dict[str, Any]]:
    with open(f"{stem}-examples.bin", "wb") as index, open(f"{stem}-scored.bin", "wb") as mask:

        def blocks() -> Iterator[np.ndarray]:
            start = 0
            for ids, scored in examples:
                if not start:  # shards begin with end-of-text
                    start = mask.write(b"\0")
                    yield np.array([tokenizer.eot])
                row = (start, len(ids), scored.sum(), tokenizer.byte_count(ids))
                index.write(np.array(row, ROW).tobytes())
                start += mask.write(scored.tobytes())
                yield ids

        return write_shards(blocks(), tokenizer, stem)


def each_example(stem: Path, shards: list[dict[str, Any]], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """What `write_examples` was given."""
    tokens = Tokens(stem.parent, shards, ID_TYPES[id_type(tokenizer)], tokenizer)
    with open(f"{stem}-examples.bin", "rb") as index, open(f"{stem}-scored.bin", "rb") as mask:
        mask.read(1)
        while len(rows := np.frombuffer(index.read(256 * ROW.itemsize), ROW)):
            ends = rows["length"].cumsum()
            [ids] = tokens.windows(rows["start"][:1], ends[-1])
            scored = np.frombuffer(mask.read(ends[-1]), bool)
            yield from zip(np.split(ids, ends[:-1]), np.split(scored, ends[:-1]), strict=True)


@dataclass
class Examples:
    tokens: Tokens
    rows: np.ndarray  # of ROW
    scored: np.ndarray

    def __post_init__(self) -> None:
        self.tokenizer = self.tokens.tokenizer
        self.byte_count = int(self.rows["bytes"].sum())
        self.lengths = self.rows["length"] - 1  # the last token is never an input
        self.token_count = int(self.lengths.sum())

    def __len__(self) -> int:
        return self.token_count

    def within(self, context: int) -> "Examples":
        return replace(self, rows=self.rows[self.lengths <= context])

    def padded(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, as wide as the longest. No mask is needed, since no token sees the padding after it."""
        rows = self.rows[numbers]
        places = np.arange(rows["length"].max())
        inside = places < rows["length"][:, None]
        ids = np.where(inside, self.tokens.windows(rows["start"], len(places)), self.tokenizer.eot)
        scored = inside & self.scored[(rows["start"][:, None] + places) % len(self.scored)]
        return ids[:, :-1], np.where(scored, ids, IGNORE)[:, 1:]

    def has_several_turns(self) -> bool:
        """Whether, in a sample of the examples, end-of-text comes anywhere before the end."""
        for row in self.rows[:: max(1, len(self.rows) // 1000)]:
            if self.tokenizer.eot in self.tokens.windows(row["start"][None], row["length"])[0, 1:-1]:
                return True
        return False

    def first_exchange(self, number: int) -> Exchange:
        [inputs], [targets] = self.padded(np.array([number]))
        first = int(np.argmax(targets != IGNORE))
        end = first + int(np.argmax(targets[first:] == self.tokenizer.eot))
        prompt = inputs[: first + 1]
        if prompt[0] == self.tokenizer.eot:  # a line has no other
            prompt = prompt[1:]
        return Exchange(self.tokenizer.decode(prompt), self.tokenizer.decode(targets[first:end]))


def open_examples(tokens: Tokens, stem: Path) -> Examples:
    index, mask = Path(f"{stem}-examples.bin"), Path(f"{stem}-scored.bin")
    damaged = f"{index} or {mask.name} is missing or cut short. Delete {stem.parent} and prepare it again."
    require(index.is_file() and mask.is_file() and mask.stat().st_size == len(tokens), damaged)
    rows = np.fromfile(index, ROW)
    require(rows["length"].sum() == max(0, len(tokens) - 1), damaged)
    return Examples(tokens, rows, np.memmap(mask, bool, "r") if len(rows) else np.zeros(0, bool))
