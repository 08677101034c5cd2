"""Stream sources through a tokenizer into shards, on every core and in flat memory."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gptlet.files import stream_folder
from gptlet.settings import TextSettings
from gptlet.terminal import working
from gptlet.text.documents import read_text
from gptlet.text.forms import read_examples
from gptlet.text.hub_stream import extent_of
from gptlet.text.report import ReadReport
from gptlet.text.sources import Source, hub_name
from gptlet.text.template import END_OF_TEXT
from gptlet.tokens.blocks import BLOCK, EvenSample, cut_blocks, encode_blocks, held_out_flags
from gptlet.tokens.examples import Encoded, encode_example, write_examples
from gptlet.tokens.hub_blocks import hub_blocks
from gptlet.tokens.id_files import id_blocks, only_ids
from gptlet.tokens.shards import write_shards
from gptlet.tokens.tokenizer import Tokenizer, learn

T = TypeVar("T")
MAX_VOCAB = 32_768  # that is chosen unasked
VAL_FRACTION = 0.05  # likewise
MAX_HELD_OUT = 10_000_000  # bytes
MERGE_SAMPLE = 16_000_000  # characters
HUB_SAMPLE = 32_000_000  # characters from the start of a hub dataset, so that the rest is downloaded only once
CHARACTERS_PER_TOKEN = 4  # to judge --max-tokens before there is a tokenizer
VAL_SPLITS = ["validation", "valid", "val", "dev", "test"]


@dataclass(frozen=True)
class Written:
    train: list[dict[str, Any]]  # shards, as the manifest lists them
    val: list[dict[str, Any]]
    notes: list[str]
    val_fraction: float
    example_count: int  # in both
    system: str  # the prompt that all the training conversations begin with


def vocab_size_for(length: int) -> int:
    """A token should be seen often enough to be learned: 1,536 for 1 MB, and 32,768 from 1 GB."""
    return min(MAX_VOCAB, 256 * round(2 + math.sqrt(length) / 256))


def _fraction(settings: TextSettings) -> float:
    if settings.val:
        return 0
    return VAL_FRACTION if settings.val_fraction is None else settings.val_fraction


def _max_characters(settings: TextSettings) -> float:
    return (settings.max_tokens or math.inf) * CHARACTERS_PER_TOKEN


def _is_one_hub_dataset(sources: Sequence[Source]) -> bool:
    return len(sources) == 1 and sources[0].kind == "hub"


def _training_blocks(sources: Sequence[Source], settings: TextSettings, report: ReadReport) -> Iterator[str]:
    if settings.form != "text":  # for learning merges. The examples themselves are tokenized by `write_tokens`.
        examples = read_examples(sources, settings, [settings.split or "train"], report)
        return ("".join(prompt + answer + END_OF_TEXT for prompt, answer, _ in example) for example in examples)
    pieces = read_text(sources, settings, [settings.split or "train"], report)
    return cut_blocks(pieces, None if _fraction(settings) else BLOCK, _max_characters(settings))


def _expected_bytes(sources: Sequence[Source]) -> int | None:
    plain = all(source.kind == "ids" or source.path.suffix in (".txt", ".md") for source in sources)
    return sum(source.path.stat().st_size for source in sources) if plain else None


def learn_tokenizer(
    sources: Sequence[Source], settings: TextSettings, max_vocab: int
) -> tuple[Tokenizer, dict[str, int]]:
    """Learn merges from a sample of the training text. Also return its sizes, for the manifest."""
    sample, length = EvenSample(MERGE_SAMPLE), 0
    blocks = zip(_training_blocks(sources, settings, ReadReport()), held_out_flags(_fraction(settings)), strict=False)
    with working("Learning merges", _expected_bytes(sources)) as bar:
        for index, (block, held_out) in enumerate(blocks):
            if not held_out:
                sample.offer(index, block, len(block))
                length += len(block) - (len(END_OF_TEXT) if settings.form != "text" else 0)
                bar(completed=length)
                if length >= _max_characters(settings):
                    break
                if length >= HUB_SAMPLE and _is_one_hub_dataset(sources):
                    whole = extent_of(sources[0], settings.split or "train").byte_count or 10**9
                    length = int(min(max(length, whole), _max_characters(settings)))
                    break
        suited = vocab_size_for(length)
        aim = settings.vocab_size or min(suited, max_vocab)
        return learn(sample.blocks(), aim), {"vocab_size": aim, "vocab_size_for_text": suited}


def _same_dataset(one: Source, other: Source) -> bool:
    if one.kind == other.kind == "hub":
        name, config = hub_name(one)
        other_name, other_config = hub_name(other)
        same_config = config == other_config or None in (config, other_config)
        return same_config and Path(name).resolve() == Path(other_name).resolve()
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
    blocks: Iterator[np.ndarray], max_tokens: int | None, total_bytes: int | None, tokenizer: Tokenizer
) -> Iterator[np.ndarray]:
    """Stop at `max_tokens`, and show the progress."""
    token_count = 0
    with working("Tokenizing", max_tokens or total_bytes) as bar:
        while token_count < (max_tokens or math.inf) and (batch := list(islice(blocks, 32))):
            ids = np.concatenate(batch)
            if max_tokens:
                ids = ids[: max_tokens - token_count]
                bar(advance=len(ids))
            else:
                bar(advance=16 * int(tokenizer.byte_counts[ids[::16]].sum()))  # an estimate is enough
            token_count += len(ids)
            yield ids


def _counted_examples(examples: Iterator[Encoded], max_tokens: int | None) -> Iterator[Encoded]:
    token_count = 0
    with working("Tokenizing", max_tokens) as bar:
        for number, (ids, scored) in enumerate(examples):
            yield ids, scored
            token_count += len(ids)
            if token_count >= (max_tokens or math.inf):
                return
            if number % 1000 == 0:
                bar(completed=token_count)


def write_tokens(
    sources: Sequence[Source], val: Sequence[Source], settings: TextSettings, tokenizer: Tokenizer, train_stem: Path
) -> Written:
    """The validation shards go beside those for training."""
    folder = train_stem.parent
    report, val_report = ReadReport(), ReadReport()
    held_out = EvenSample(MAX_HELD_OUT)
    val_splits = _val_splits(sources, val, settings)

    if settings.form == "text":
        blocks = _training_ids(sources, settings, tokenizer, report, held_out, folder)
        train_shards = write_shards(blocks, tokenizer, train_stem)
        val_ids: Iterable[np.ndarray] = held_out.blocks()
        if only_ids(val):
            val_ids = id_blocks(val, tokenizer)
        elif val:
            val_ids = encode_blocks(cut_blocks(read_text(val, settings, val_splits, val_report), BLOCK), tokenizer)
        val_shards = write_shards(val_ids, tokenizer, folder / "val")
    else:
        examples = _training_examples(sources, settings, tokenizer, report, held_out)
        train_shards = write_examples(examples, tokenizer, train_stem)
        val_examples: Iterable[Encoded] = held_out.blocks()
        if val:
            val_examples = (
                encode_example(each, tokenizer) for each in read_examples(val, settings, val_splits, val_report)
            )
        val_shards = write_examples(val_examples, tokenizer, folder / "val")

    if settings.max_tokens and sum(shard["token_count"] for shard in train_shards) >= settings.max_tokens:
        report.stopped_at = settings.max_tokens
    notes = report.lines() + [f"Validation text: {line}" for line in val_report.lines()]
    if only_ids(sources):
        opening = tokenizer.decode(next(id_blocks(sources, tokenizer))[:15])
        notes.append(f"Read as the ids of OpenAI's tokenizer, {sources[0].name} begins {opening!r}.")
    if settings.field and not (report.records or report.notebooks or val_report.records):
        notes.append("--field was not used: the text was read as plain text. A table's name must end in .csv.")
    if settings.split and not any(source.kind == "hub" or source.split for source in sources):
        notes.append("--split was not used: only a dataset has splits.")
    return Written(train_shards, val_shards, notes, _fraction(settings), report.examples, report.system or "")


def _training_ids(
    sources: Sequence[Source],
    settings: TextSettings,
    tokenizer: Tokenizer,
    report: ReadReport,
    held_out: EvenSample,
    folder: Path,
) -> Iterator[np.ndarray]:
    """The blocks that are not yielded go to `held_out`."""
    if only_ids(sources):
        blocks = id_blocks(sources, tokenizer)
    elif _is_one_hub_dataset(sources) and _max_characters(settings) >= 400 * BLOCK:  # less is not worth keeping
        size = None if _fraction(settings) else BLOCK
        blocks = hub_blocks(sources[0], settings, tokenizer, report, size, stream_folder(folder))
    else:
        blocks = encode_blocks(_training_blocks(sources, settings, report), tokenizer)
    kept = _hold_out(blocks, tokenizer.byte_count, _fraction(settings), held_out)
    return _counted(kept, settings.max_tokens, _expected_bytes(sources), tokenizer)


def _training_examples(
    sources: Sequence[Source], settings: TextSettings, tokenizer: Tokenizer, report: ReadReport, held_out: EvenSample
) -> Iterator[Encoded]:
    examples = read_examples(sources, settings, [settings.split or "train"], report)
    encoded = (encode_example(example, tokenizer) for example in examples)
    kept = _hold_out(encoded, lambda each: tokenizer.byte_count(each[0]), _fraction(settings), held_out)
    return _counted_examples(kept, settings.max_tokens)
