"""Tokens that are cut into examples, each of which is seen alone and from position 0: pairs, or lines.

Beside a role's shards lie ROLE-examples.bin, four int64 for each example, and ROLE-scored.bin, a byte for each token.
"""

import copy
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.errors import require
from gptlet.settings import Settings
from gptlet.terminal import plural, working
from gptlet.tokens.cache import Manifest
from gptlet.tokens.corpus import IGNORE, Batch, Corpus, Tokens, evenly_spaced, write_shards
from gptlet.tokens.order import window_starts
from gptlet.tokens.split import Block, Split
from gptlet.toolbox.chat.forms import Example
from gptlet.toolbox.chat.template import Exchange
from gptlet.toolbox.models.tokenizer import FullTokenizer

ROW = np.dtype([(name, "<i8") for name in ("start", "length", "scored", "bytes")])
MIN_EXAMPLES = 100  # of fewer different ones, none is held out unasked


def encode_example(example: Example, tokenizer: FullTokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Its ids, and whether each is scored. A line has no prompt, so end-of-text stands before it."""
    ids: list[int] = []
    scored: list[bool] = []
    for prompt, answer, is_scored in example:  # in whose words end-of-text is plain text
        before = tokenizer.encode_array(prompt, special=False).tolist() or [tokenizer.eot]
        after = [*tokenizer.encode_array(answer, continues=bool(prompt), special=False).tolist(), tokenizer.eot]
        ids += before + after
        scored += [False] * len(before) + [is_scored] * len(after)
    return np.array(ids, dtype=np.uint32), np.array(scored)


def write_examples(
    examples: Iterable[Example], tokenizer: FullTokenizer, stem: Path, max_tokens: int | None = None
) -> list[dict[str, Any]]:
    def chunks() -> Iterator[np.ndarray]:
        start = 0
        for example in examples:
            if not start:  # shards begin with end-of-text
                start = mask.write(b"\0")
                yield np.array([tokenizer.eot])
            ids, scored = encode_example(example, tokenizer)
            index.write(np.array((start, len(ids), scored.sum(), tokenizer.byte_counts[ids].sum()), ROW).tobytes())
            start += mask.write(scored.tobytes())
            yield ids
            if max_tokens and start > max_tokens:
                return

    index_file, mask_file = f"{stem}-examples.bin", f"{stem}-scored.bin"
    with open(index_file, "wb") as index, open(mask_file, "wb") as mask, working("Tokenizing", None):
        return write_shards(chunks(), tokenizer, stem)


class Examples(Tokens):
    """A row of a batch is one example, and is known by its number."""

    def __init__(self, folder: Path, manifest: dict[str, Any], role: str, tokenizer: FullTokenizer) -> None:
        super().__init__(folder, manifest[role], manifest["id_type"], tokenizer)
        index, self.mask = folder / f"{role}-examples.bin", folder.absolute() / f"{role}-scored.bin"
        damaged = f"{index} or {self.mask.name} is missing or cut short. Delete {folder} and prepare it again."
        require(index.is_file() and self.mask.is_file() and self.mask.stat().st_size == len(self), damaged)
        self._use(np.fromfile(index, ROW))
        require(self.rows["length"].sum() == max(0, len(self) - 1), damaged)
        self.has_few_widths = False  # cuDNN and MPS build a plan for every shape that they meet, so a GPU wants this

    def _use(self, rows: np.ndarray) -> None:
        self.rows = rows  # of ROW
        self.lengths = rows["length"] - 1  # the last token is never an input
        self.epoch_tokens, self.byte_count = int(self.lengths.sum()), int(rows["bytes"].sum())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "scored"}

    @cached_property
    def scored(self) -> np.ndarray:
        return np.memmap(self.mask, bool, "r")

    def only(self, chosen: np.ndarray | slice) -> "Examples":
        examples = copy.copy(self)
        examples._use(self.rows[chosen])
        return examples

    def within(self, context: int) -> "Examples":
        return self.only(self.lengths <= context)

    def row_length(self, context: int) -> float:
        return float(self.lengths.mean())

    def training_rows(self, settings: Settings, step: int) -> np.ndarray:
        return window_starts(len(self.rows), 1, settings.batch_size, settings.seed, step)

    def target_counts(self, rows: np.ndarray, context: int) -> np.ndarray:
        return self.rows["scored"][rows]

    def scoring_rows(self, context: int, max_tokens: int) -> np.ndarray:
        return evenly_spaced(len(self.rows), max_tokens * len(self.rows) / max(1, self.epoch_tokens))

    def read(self, rows: np.ndarray, context: int) -> Batch:
        return widened(*self.padded(rows), context) if self.has_few_widths else self.padded(rows)

    def read_to_score(self, rows: np.ndarray, context: int) -> Batch:
        return self.read(rows, context)

    def default_prompt(self, is_fine_tune: bool) -> str:
        """The first example's question. A line has none."""
        return self.first_exchange(0).prompt.rpartition("Q: ")[2].removesuffix("\nA:")

    def padded(self, numbers: np.ndarray) -> Batch:
        """Inputs and targets, as wide as the longest. No mask is needed, since no token sees the padding after it."""
        rows = self.rows[numbers]
        places = np.arange(rows["length"].max())
        inside = places < rows["length"][:, None]
        ids = np.where(inside, self.windows(rows["start"], len(places)), self.tokenizer.eot)
        scored = inside & self.scored[(rows["start"][:, None] + places) % len(self.scored)]
        return ids[:, :-1], np.where(scored, ids, IGNORE)[:, 1:]

    def has_several_turns(self) -> bool:
        """Whether, in a sample of the examples, end-of-text comes anywhere before the end."""
        for row in self.rows[:: max(1, len(self.rows) // 1000)]:
            if self.tokenizer.eot in self.windows(row["start"][None], row["length"])[0, 1:-1]:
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


def widened(inputs: np.ndarray, targets: np.ndarray, context: int) -> Batch:
    """Pad to one of four widths in each doubling."""
    width = inputs.shape[1]
    multiple = max(8, 2 ** (width - 1).bit_length() // 8)
    padding = [(0, 0), (0, max(0, min(context, multiple * math.ceil(width / multiple)) - width))]
    return np.pad(inputs, padding), np.pad(targets, padding, constant_values=IGNORE)


def examples_in(corpus: Corpus) -> list[Examples]:
    """Its training and validation examples or, of a text, nothing."""
    return [part for part in (corpus.train, corpus.val) if isinstance(part, Examples)]


def within(corpus: Corpus, context: int) -> Corpus:
    """Without the examples that are too long."""
    return replace(corpus, train=corpus.train.within(context), val=corpus.val.within(context))


def too_long(corpus: Corpus, context: int) -> str:
    """What `within` leaves out, if anything."""
    parts = [part.only(part.lengths > context) for part in examples_in(corpus) if (part.lengths > context).any()]
    if not parts:
        return ""
    examples = plural(sum(len(part.rows) for part in parts), "example")
    opening = "".join(parts[0].first_exchange(0)[:2])[:60]
    return f"Skipped {examples} too long for the context of {context:,} tokens. The first begins {opening!r}."


class ExampleBlock(Block):
    """An exchange counts as one line. So a shared system prompt or passage is no leak, and a shared answer is one."""

    def __init__(self, example: Example) -> None:
        # An item of a list may be short enough to recur by nature. An exchange never is, in its spelt-out form.
        super().__init__([repr(exchange) if exchange.prompt else exchange.answer for exchange in example])
        self.example = example


def has_enough_examples(blocks: Iterable[Block]) -> bool:
    hashes = set()
    for block in blocks:
        hashes.add(block.hash)
        if len(hashes) == MIN_EXAMPLES:
            return True
    return False


def example_of(block: Block) -> Example:
    assert isinstance(block, ExampleBlock)
    return block.example


def as_text(block: Block) -> Block:
    """To learn merges from."""
    return Block(["\n".join(prompt + answer for prompt, answer, _ in example_of(block))])


def write_example_split(split: Split, tokenizer: FullTokenizer, folder: Path, max_tokens: int | None) -> Manifest:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        examples = map(example_of, split.recorded_training_blocks(scratch))
        train = write_examples(examples, tokenizer, folder / "train", max_tokens)
        split.find_shared_lines(scratch)
    val = write_examples(to_score(split), tokenizer, folder / "val")
    return {"train": train, "val": val, **split.summary()}


def to_score(split: Split) -> Iterator[Example]:
    """In a validation example, an exchange that was trained on is only context."""
    for block in split.validation_blocks():
        example = []
        for exchange, line in zip(example_of(block), block.lines, strict=True):
            if exchange.scored and split.is_shared(line):
                split.unscored += len(exchange.answer.encode())
                exchange = exchange._replace(scored=False)
            example.append(exchange)
        while example and not example[-1].scored:
            example.pop()
        if example:
            yield example
