"""Stream sources through a tokenizer into shards, on every core and in flat memory."""

import copy
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gptlet.data.blocks import BLOCK, EvenSample, cut_blocks, held_out_flags
from gptlet.data.documents import Summary, read_text
from gptlet.data.examples import Encoded, encode_example, write_examples
from gptlet.data.forms import read_examples
from gptlet.data.id_files import id_blocks, only_ids
from gptlet.data.shards import write_shards
from gptlet.data.sources import Source, hub_name
from gptlet.data.tokenizer import END_OF_TEXT, Tokenizer, learn
from gptlet.settings import TextSettings
from gptlet.terminal import working

T = TypeVar("T")
LARGEST_VOCAB = 32_768  # that is chosen unasked
MOST_HELD_OUT = 10_000_000  # bytes
MERGE_SAMPLE = 16_000_000  # characters
CHARACTERS_PER_TOKEN = 4  # to judge --max-tokens before there is a tokenizer
VAL_SPLITS = ["validation", "valid", "val", "dev", "test"]


def vocab_size_for(length: int) -> int:
    """A token should be seen often enough to be learned: 1,536 for 1 MB, and 32,768 from 1 GB."""
    return min(LARGEST_VOCAB, 256 * round(2 + math.sqrt(length) / 256))


def _fraction(settings: TextSettings) -> float:
    return 0 if settings.val else settings.val_fraction


def _most_characters(settings: TextSettings) -> float:
    return (settings.max_tokens or math.inf) * CHARACTERS_PER_TOKEN


def _training_blocks(sources: Sequence[Source], settings: TextSettings, summary: Summary) -> Iterator[str]:
    if settings.form != "text":  # for learning merges. The examples themselves are tokenized by `write_tokens`.
        examples = read_examples(sources, settings, [settings.split or "train"], summary)
        return ("".join(prompt + answer + END_OF_TEXT for prompt, answer in example) for example in examples)
    pieces = read_text(sources, settings, [settings.split or "train"], summary)
    return cut_blocks(pieces, None if _fraction(settings) else BLOCK, _most_characters(settings))


def _expected_bytes(sources: Sequence[Source]) -> int | None:
    plain = all(source.kind == "ids" or source.path.suffix in (".txt", ".md") for source in sources)
    return sum(source.path.stat().st_size for source in sources) if plain else None


def learn_tokenizer(sources: Sequence[Source], settings: TextSettings, most: int) -> tuple[Tokenizer, dict[str, int]]:
    """Learn merges from a sample of the training text. Also return its sizes, for the manifest."""
    sample, length = EvenSample(MERGE_SAMPLE), 0
    blocks = zip(_training_blocks(sources, settings, Summary()), held_out_flags(_fraction(settings)), strict=False)
    with working("Learning merges", _expected_bytes(sources)) as bar:
        for index, (block, held_out) in enumerate(blocks):
            if not held_out:
                sample.offer(index, block, len(block))
                length += len(block) - (len(END_OF_TEXT) if settings.form != "text" else 0)
                bar(completed=length)
                if length >= _most_characters(settings):
                    break
        suited = vocab_size_for(length)
        aim = settings.vocab_size or min(suited, most)
        return learn(sample.blocks(), aim), {"vocab_size": aim, "vocab_size_for_text": suited}


def encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Threads are enough, since tiktoken lets go of the interpreter's lock.

    Each call must win that lock back, so many blocks are encoded as one text and then cut apart.
    """
    lengths = np.array([len(piece) for piece in tokenizer.token_bytes])
    lengths[tokenizer.eot] = len(END_OF_TEXT)

    def encode(batch: list[str]) -> list[np.ndarray]:
        ids = tokenizer.encode_documents("".join(batch))
        block_ends = np.cumsum([len(block.encode()) for block in batch[:-1]])
        return np.split(ids, lengths.take(ids).cumsum().searchsorted(block_ends, side="right"))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    stream = iter(blocks)
    pending: deque[Future[list[np.ndarray]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        while batch := list(islice(stream, 64)):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 6 * cores:  # enough to keep them busy while the next megabytes are read
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _same_dataset(one: Source, other: Source) -> bool:
    if one.kind == other.kind == "hub":
        (name, config), (other_name, other_config) = hub_name(one), hub_name(other)
        return Path(name).resolve() == Path(other_name).resolve() and (
            config == other_config or None in (config, other_config)
        )
    return one.path.resolve() == other.path.resolve()


def _val_splits(sources: Sequence[Source], val: Sequence[Source], settings: TextSettings) -> list[str]:
    if any(_same_dataset(one, other) for one in val if one.kind == "hub" or one.split for other in sources):
        return [split for split in VAL_SPLITS if split != settings.split]
    return [*VAL_SPLITS, "train"]


def _hold_out(items: Iterable[T], byte_count: Callable[[T], int], fraction: float, held_out: EvenSample) -> Iterator[T]:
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


def _counted(
    blocks: Iterator[np.ndarray], most: int | None, total: int | None, tokenizer: Tokenizer
) -> Iterator[np.ndarray]:
    token_count = 0
    with working("Tokenizing", most or total) as bar:
        while token_count < (most or math.inf) and (batch := list(islice(blocks, 32))):
            ids = np.concatenate(batch)[: most and most - token_count]
            token_count += len(ids)
            bar(advance=len(ids) if most else 16 * int(tokenizer.byte_counts[ids[::16]].sum()))
            yield ids


def _counted_examples(examples: Iterator[Encoded], most: int | None) -> Iterator[Encoded]:
    token_count = 0
    with working("Tokenizing", most) as bar:
        for number, example in enumerate(examples):
            yield example
            token_count += len(example[0])
            if token_count >= (most or math.inf):
                return
            if number % 1000 == 0:
                bar(completed=token_count)


def write_tokens(
    sources: Sequence[Source], val: Sequence[Source], settings: TextSettings, tokenizer: Tokenizer, folder: Path
) -> dict[str, Any]:
    """Write the shards, and return what the manifest says of them."""
    summary, val_summary, held_out = Summary(), Summary(), EvenSample(MOST_HELD_OUT)
    fraction, val_splits = _fraction(settings), _val_splits(sources, val, settings)

    def byte_count(ids: np.ndarray) -> int:
        return int(tokenizer.byte_counts[ids].sum())

    def examples(sources: Sequence[Source], splits: list[str], summary: Summary) -> Iterator[Encoded]:
        return (encode_example(example, tokenizer) for example in read_examples(sources, settings, splits, summary))

    if settings.form != "text":
        kept = _hold_out(
            examples(sources, [settings.split or "train"], summary),
            lambda each: byte_count(each[0]),
            fraction,
            held_out,
        )
        train_shards = write_examples(_counted_examples(kept, settings.max_tokens), tokenizer, folder / "train")
        val_examples = examples(val, val_splits, val_summary) if val else held_out.blocks()
        val_shards = write_examples(val_examples, tokenizer, folder / "val")
    else:
        if only_ids(sources):
            blocks = id_blocks(sources, tokenizer)
        else:
            blocks = encode_blocks(_training_blocks(sources, settings, summary), tokenizer)
        blocks = _hold_out(blocks, byte_count, fraction, held_out)
        blocks = _counted(blocks, settings.max_tokens, _expected_bytes(sources), tokenizer)
        train_shards = write_shards(blocks, tokenizer, folder / "train")
        val_ids: Iterable[np.ndarray] = held_out.blocks()
        if only_ids(val):
            val_ids = id_blocks(val, tokenizer)
        elif val:
            val_ids = encode_blocks(cut_blocks(read_text(val, settings, val_splits, val_summary), BLOCK), tokenizer)
        val_shards = write_shards(val_ids, tokenizer, folder / "val")

    notes = summary.lines() + val_summary.lines()
    if only_ids(sources):
        opening = tokenizer.decode(next(id_blocks(sources, tokenizer))[:15])
        notes.append(f"Read as the ids of OpenAI's tokenizer, {sources[0].name} begins {opening!r}.")
    if settings.field and not summary.records + summary.notebooks + val_summary.records:
        notes.append("--field was not used: the text was read as plain text. A table's name must end in .csv.")
    if settings.split and not any(source.kind == "hub" or source.split for source in sources):
        notes.append("--split was not used: only a dataset has splits.")
    return {"train": train_shards, "val": val_shards, "notes": notes}
