"""The validation split: cut the text into blocks of about 1 kB, and hash each to a number from 0 to 1.

The blocks below 0.05 are the validation text. A block's content decides where it ends too. So all copies of a passage
are either trained on or held out, and a text that grows keeps its validation text.
"""

import hashlib
import statistics
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from io import StringIO
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from gptlet.errors import require
from gptlet.settings import TextSettings
from gptlet.terminal import size
from gptlet.tokens.tokenizer import END_OF_TEXT

BLOCK = 1024  # characters, on average
LONG_LINE = 4096  # characters. A longer line counts as several, of at most PART characters
PART = 512
WINDOW = 16  # the characters whose checksum decides where such a part ends
VAL_FRACTION = 0.05
SHORT_TEXT = 200_000  # bytes. In less, chance alone may hold out nothing, or far too much
MAX_VAL = 10_000_000  # bytes
SHORT_LINE = 20  # bytes. A shorter line recurs by nature, and is no leak
Reader = Callable[[], Iterator["Block"]]  # each call reads a text from its start


class Block:
    __slots__ = ("document", "lines", "number", "hash", "size")

    def __init__(self, lines: list[str], document: object = None, number: int = 0) -> None:
        self.lines = lines  # each with its newline
        self.document = document or object()  # the blocks of one document share this
        self.number = number  # among those
        content = "".join(lines).strip().encode()
        self.size = len(content)
        # From 0 to 1. The blocks of lowest hash are the ones that are held out.
        self.hash = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) / 2**64

    def continues(self, other: "Block | None") -> bool:
        """Whether it stands later in the same document."""
        return other is not None and self.document is other.document and self.number > other.number


def cut_blocks(pieces: Iterable[str]) -> Iterator[Block]:
    """A block ends with its document or, once it is half full, after a line that its own checksum picks."""
    document, number = object(), 0
    lines: list[str] = []
    length = 0
    for line in cut_lines(pieces):
        if line == END_OF_TEXT:
            if lines:
                yield Block(lines, document, number)
            document, number, lines, length = object(), 0, [], 0
            continue
        lines.append(line)
        length += len(line)
        # A line is picked in proportion to its length, so that blocks are of one size whatever the lines are.
        is_picked = length >= BLOCK // 2 and zlib.crc32(line.encode()) % BLOCK < 2 * len(line)
        if is_picked or length >= 8 * BLOCK:
            yield Block(lines, document, number)
            number, lines, length = number + 1, [], 0


def cut_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its newline, and END_OF_TEXT after each document. It does not matter where the pieces end."""
    rest = ""
    for piece in chain(pieces, [END_OF_TEXT]):
        *documents, unfinished = (rest + piece).split(END_OF_TEXT)
        for document in documents:
            yield from short_lines(document)
            yield END_OF_TEXT
        # The next piece may go on with the last line, and may complete an END_OF_TEXT that has begun.
        *lines, rest = short_lines(unfinished[: -len(END_OF_TEXT)]) or [""]
        while lines and not lines[-1].endswith("\n") and len(rest) <= LONG_LINE:  # a long line must stay long
            rest = lines.pop() + rest
        rest += unfinished[-len(END_OF_TEXT) :]
        yield from lines


def short_lines(text: str) -> list[str]:
    lines = StringIO(text, newline="\n").readlines()
    if max(map(len, lines), default=0) <= LONG_LINE:
        return lines
    return [part for line in lines for part in (cut_long_line(line) if len(line) > LONG_LINE else [line])]


def cut_long_line(line: str) -> Iterator[str]:
    """Each part ends before the space, or else the character, that has the highest checksum in front of it."""
    codes = np.frombuffer(line.encode("utf-32-le"), np.uint32)
    sums = np.cumsum((codes * np.uint32(0x9E3779B1)) ** 2, dtype=np.uint32)  # which wrap around, and so are mixed
    checksums = (sums[WINDOW:-1] - sums[: -WINDOW - 1]) >> 1  # [i] is of the WINDOW characters before i + WINDOW + 1
    checksums[codes[WINDOW + 1 :] == ord(" ")] += 2**31
    start = 0
    while len(line) - start > PART:
        candidates = checksums[start : start + PART - WINDOW - 1]
        end = start + PART - 1 - int(candidates[::-1].argmax())  # of equals, the last
        yield line[start:end]
        start = end
    yield line[start:]


class Split:
    """Read the training blocks first, all or only some. The validation blocks are then those held out on the way."""

    def __init__(self, read: Reader, read_val: Reader | None, settings: TextSettings) -> None:
        self.read, self.read_val, self.allow_overlap = read, read_val, settings.allow_overlap
        asked_for = VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
        self.fraction = 0.0 if read_val else asked_for
        self.candidates: list[Block] = []  # those of low hash, among which the validation text is chosen
        self.text_size = 0  # bytes that have been read
        self.left_out = 0  # bytes that are not trained on, since --val has them too
        self.shared: set[int] = set()  # hashes of the lines that both sides have. Scoring them would flatter the model
        self.unscored = 0  # bytes of those

    def training_blocks(self) -> Iterator[Block]:
        """Each call reads the text again."""
        self.candidates, self.text_size, self.left_out = [], 0, 0
        if self.read_val and not self.allow_overlap:
            return self._without(self.read_val())
        return self._holding_out() if self.fraction else self.read()

    def validation_blocks(self) -> Iterator[Block]:
        return self.read_val() if self.read_val else iter(choose(self.candidates, self.fraction, self.text_size))

    def recorded_training_blocks(self, scratch: BinaryIO) -> Iterator[Block]:
        """`training_blocks`, with a hash of each line written to `scratch`, for `find_shared_lines`."""
        for block in self.training_blocks():
            scratch.write(array("q", map(hash, map(str.strip, block.lines))))
            yield block

    def unshared_validation_blocks(self, scratch: BinaryIO) -> Iterator[Block]:
        """The validation blocks without their shared lines. A block that is mostly such lines is left out whole."""
        self.find_shared_lines(scratch)
        for block in self.validation_blocks():
            unseen = Block([line for line in block.lines if not self.is_shared(line)], block.document, block.number)
            if unseen.size >= block.size / 2:
                self.unscored += block.size - unseen.size
                yield unseen
            else:
                self.unscored += block.size

    def find_shared_lines(self, scratch: BinaryIO) -> None:
        if self.allow_overlap:
            return
        lines = (line.strip() for block in self.validation_blocks() for line in block.lines)
        in_val = np.unique(np.fromiter((hash(line) for line in lines if len(line.encode()) >= SHORT_LINE), "q"))
        scratch.seek(0)
        while len(in_val) and len(trained := np.frombuffer(scratch.read(2**22), "q")):
            nearest = in_val.take(in_val.searchsorted(trained), mode="clip")
            self.shared.update(trained[nearest == trained].tolist())

    def is_shared(self, line: str) -> bool:
        return hash(line.strip()) in self.shared

    def summary(self) -> dict[str, Any]:
        """For the manifest."""
        notes = []
        if self.left_out:
            notes.append(f"Left {size(self.left_out)} out of training, since the validation text has the same.")
        if self.unscored:
            notes.append(f"Left {size(self.unscored)} of validation text unscored, since training has the same lines.")
        return {"unscored_bytes": self.unscored, "notes": notes}

    def _without(self, val: Iterable[Block]) -> Iterator[Block]:
        in_val = {block.hash for block in val if block.size >= SHORT_LINE}
        for block in self.read():
            self.text_size += block.size
            if block.hash in in_val:
                self.left_out += block.size
            else:
                yield block
        has_text_left = self.left_out <= 0.99 * self.text_size
        require(has_text_left, "--val holds all of the training text. Name another, or add --allow-overlap.")

    def _holding_out(self) -> Iterator[Block]:
        limit = 1.0  # a block whose hash is below this is a candidate. While the text is short, every block is
        candidates_size = 0
        for block in self.read():
            self.text_size += block.size
            if block.hash >= limit:
                yield block
                continue
            self.candidates.append(block)
            candidates_size += block.size
            has_too_many = limit == 1 or candidates_size > 3 * MAX_VAL
            if has_too_many and self.text_size >= SHORT_TEXT:  # so some of them go to training
                limit = min(self.fraction, limit / 2)
                released = [each for each in self.candidates if each.hash >= limit]
                self.candidates = [each for each in self.candidates if each.hash < limit]
                candidates_size = sum(each.size for each in self.candidates)
                yield from released

        held_out = {block.hash for block in self.validation_blocks()}
        yield from (block for block in self.candidates if block.hash not in held_out)


def choose(candidates: list[Block], fraction: float, text_size: int) -> list[Block]:
    """The blocks whose hash is below `fraction`, each once. If there is none, the lowest stands in for them."""
    copies = Counter(block.hash for block in candidates)
    distinct = {block.hash: block for block in candidates}
    usual_copies = statistics.median_high(copies.values()) if copies else 1
    most = (fraction + 0.2) * text_size / usual_copies
    chosen: set[float] = set()
    chosen_size = 0
    for _, block in sorted(distinct.items()):
        if (block.hash >= fraction and chosen) or chosen_size + block.size > MAX_VAL:
            break
        # What a text says more often than the rest, such as the commonest name in a list, must be learned.
        if block.size and copies[block.hash] <= usual_copies and chosen_size + block.size <= most:
            chosen.add(block.hash)
            chosen_size += block.size
    return [block for block in distinct.values() if block.hash in chosen]
