"""The train/validation split: cut the text into blocks of about 1 kB, and hash each to a number from 0 to 1.

1. A block is whole lines of one document. Its content decides its hash and where it ends. So copies of a passage are
   all trained on or all held out, and appending to a text changes no block except near the old end.
2. Blocks whose hash is below 0.05 are held out, up to 10 MB. Duplicates are held out once, but a block with more
   copies than usual is trained on. If no hash is that low, as can happen under 40 kB, the lowest one is held out.
3. No line is ever removed from a training block. With --val, a block that both texts have is left out of training.
4. A validation line of 20 bytes or more that is also in the training text is not scored. Nor is a block that consists
   mostly of such lines.

1 kB is a compromise. Smaller blocks give a model less context, and larger ones leave short texts no validation text.
On a first read, `Block`, `cut_blocks` and `choose` are enough. The rest handles very long lines and huge texts.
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
SHORT_TEXT = 200_000  # bytes. In a shorter text, the hashes alone may hold out nothing, or far too much
MAX_VAL = 10_000_000  # bytes
SHORT_LINE = 20  # bytes. Shorter lines, such as a speaker's name, repeat in any text and are not a leak
Reader = Callable[[], Iterator["Block"]]  # each call reads a text from its start


class Block:
    """Consecutive lines of one document, which are trained on or held out together."""

    __slots__ = ("document", "lines", "number", "hash", "size")

    def __init__(self, lines: list[str], document: object = None, number: int = 0) -> None:
        self.lines = lines  # each with its newline
        self.document = document or object()  # the blocks of one document share this object
        self.number = number  # this block's place in that document
        content = "".join(lines).strip().encode()
        self.size = len(content)
        # From 0 to 1. The blocks of lowest hash are the ones that are held out.
        self.hash = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) / 2**64

    def continues(self, other: "Block | None") -> bool:
        """Whether this block comes after `other` in the same document."""
        return other is not None and self.document is other.document and self.number > other.number


def cut_blocks(pieces: Iterable[str]) -> Iterator[Block]:
    """Cut text into blocks. Once a block has BLOCK / 2 characters, each line's checksum decides if it ends there."""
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
        # A longer line is likelier to end the block, so blocks have about the same size for long and short lines.
        is_picked = length >= BLOCK // 2 and zlib.crc32(line.encode()) % BLOCK < 2 * len(line)
        if is_picked or length >= 8 * BLOCK:
            yield Block(lines, document, number)
            number, lines, length = number + 1, [], 0


def cut_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yield each line with its newline, and END_OF_TEXT after each document, wherever the pieces were cut."""
    rest = ""
    for piece in chain(pieces, [END_OF_TEXT]):
        *documents, unfinished = (rest + piece).split(END_OF_TEXT)
        for document in documents:
            yield from short_lines(document)
            yield END_OF_TEXT
        # The next piece may go on with the last line, and may complete an END_OF_TEXT that has begun.
        *lines, rest = short_lines(unfinished[: -len(END_OF_TEXT)]) or [""]
        while lines and not lines[-1].endswith("\n") and len(rest) <= LONG_LINE:  # rejoin a long line's parts
            rest = lines.pop() + rest
        rest += unfinished[-len(END_OF_TEXT) :]
        yield from lines


def short_lines(text: str) -> list[str]:
    """Split text into lines, and any line longer than LONG_LINE into parts."""
    lines = StringIO(text, newline="\n").readlines()
    if max(map(len, lines), default=0) <= LONG_LINE:
        return lines
    return [part for line in lines for part in (cut_long_line(line) if len(line) > LONG_LINE else [line])]


def cut_long_line(line: str) -> Iterator[str]:
    """Cut a long line into parts by content: where the preceding characters' checksum is highest, at a space if any."""
    codes = np.frombuffer(line.encode("utf-32-le"), np.uint32)
    sums = np.cumsum((codes * np.uint32(0x9E3779B1)) ** 2, dtype=np.uint32)  # a rolling hash, modulo 2**32
    checksums = (sums[WINDOW:-1] - sums[: -WINDOW - 1]) >> 1  # [i] is of the WINDOW characters before i + WINDOW + 1
    checksums[codes[WINDOW + 1 :] == ord(" ")] += 2**31
    start = 0
    while len(line) - start > PART:
        candidates = checksums[start : start + PART - WINDOW - 1]
        end = start + PART - 1 - int(candidates[::-1].argmax())  # in a tie, take the last position
        yield line[start:end]
        start = end
    yield line[start:]


class Split:
    """Divides a text's blocks. Read `training_blocks` first: that pass sets the validation blocks aside."""

    def __init__(self, read: Reader, read_val: Reader | None, settings: TextSettings) -> None:
        self.read, self.read_val, self.allow_overlap = read, read_val, settings.allow_overlap
        asked_for = VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
        self.fraction = 0.0 if read_val else asked_for
        self.candidates: list[Block] = []  # blocks of low hash, among which the validation text is chosen
        self.text_size = 0  # bytes that have been read
        self.left_out = 0  # bytes that are not trained on, since --val has them too
        self.shared: set[int] = set()  # hashes of the lines that are in both training and validation text
        self.unscored = 0  # bytes of validation text that are left out for that reason

    def training_blocks(self) -> Iterator[Block]:
        """Yield the blocks to train on. Each call reads the text again."""
        self.candidates, self.text_size, self.left_out = [], 0, 0
        if self.read_val and not self.allow_overlap:
            return self._without(self.read_val())
        return self._holding_out() if self.fraction else self.read()

    def validation_blocks(self) -> Iterator[Block]:
        return self.read_val() if self.read_val else iter(choose(self.candidates, self.fraction, self.text_size))

    def recorded_training_blocks(self, scratch: BinaryIO) -> Iterator[Block]:
        """Yield `training_blocks`, and write a hash of each line to `scratch` for `find_shared_lines`."""
        for block in self.training_blocks():
            scratch.write(array("q", map(hash, map(str.strip, block.lines))))
            yield block

    def unshared_validation_blocks(self, scratch: BinaryIO) -> Iterator[Block]:
        """Yield the validation blocks, minus any lines that are also in the training text (rule 4)."""
        self.find_shared_lines(scratch)
        for block in self.validation_blocks():
            unseen = Block([line for line in block.lines if not self.is_shared(line)], block.document, block.number)
            if unseen.size >= block.size / 2:
                self.unscored += block.size - unseen.size
                yield unseen
            else:
                self.unscored += block.size

    def find_shared_lines(self, scratch: BinaryIO) -> None:
        """Fill `self.shared`, by looking up each training line's hash among those of the validation lines."""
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
        """What the manifest should record of the text that was left out."""
        notes = []
        if self.left_out:
            notes.append(f"Left {size(self.left_out)} out of training, since the validation text has the same.")
        if self.unscored:
            notes.append(f"Left {size(self.unscored)} of validation text unscored, since training has the same lines.")
        return {"unscored_bytes": self.unscored, "notes": notes}

    def _without(self, val: Iterable[Block]) -> Iterator[Block]:
        """Yield the text's blocks, except those that the --val text has too."""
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
        """Yield the training blocks in one pass, and collect the blocks of low hash in `self.candidates`."""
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
    """Choose the validation blocks: those whose hash is below `fraction`, each once, or else the lowest one."""
    copies = Counter(block.hash for block in candidates)
    distinct = {block.hash: block for block in candidates}
    usual_copies = statistics.median_high(copies.values()) if copies else 1
    most = (fraction + 0.2) * text_size / usual_copies
    chosen: set[float] = set()
    chosen_size = 0
    for _, block in sorted(distinct.items()):
        if (block.hash >= fraction and chosen) or chosen_size + block.size > MAX_VAL:
            break
        # A block that recurs more than most, such as the commonest name in a list, stays in the training text.
        if block.size and copies[block.hash] <= usual_copies and chosen_size + block.size <= most:
            chosen.add(block.hash)
            chosen_size += block.size
    return [block for block in distinct.values() if block.hash in chosen]
