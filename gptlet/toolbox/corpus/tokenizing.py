"""Write the shards of any texts, as `tokenize` in the trainer's tokens/text.py does for one."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gptlet.errors import require
from gptlet.terminal import note, plural, some
from gptlet.tokens.cache import Manifest, Request
from gptlet.tokens.split import VAL_FRACTION, Split
from gptlet.tokens.tokenizer import Tokenizer, learn_tokenizer
from gptlet.tokens.tokenizing import (
    BYTES_PER_TOKEN,
    encode_chunks,
    join_blocks,
    sample_blocks,
    vocab_sizes,
    write_split,
)
from gptlet.toolbox.chat.examples import MIN_EXAMPLES, as_text, has_enough_examples, write_example_split
from gptlet.toolbox.chat.forms import find_form
from gptlet.toolbox.corpus.id_files import id_blocks, only_ids, write_by_position
from gptlet.toolbox.corpus.reading import Reading, spool_for
from gptlet.toolbox.models.tokenizer import FullTokenizer, from_merges
from gptlet.toolbox.records.report import ReadReport
from gptlet.toolbox.settings import TextFlags
from gptlet.toolbox.sources.hub_stream import extent_of
from gptlet.toolbox.sources.identity import Texts
from gptlet.toolbox.sources.sources import Source, hub_name
from gptlet.toolbox.upgrade.split import write_earlier_split

HUB_SAMPLE = 32_000_000  # characters from the start of a hub dataset, from which merges are learned
VAL_SPLITS = ["validation", "valid", "val", "dev", "test"]


def tokenize_any(
    texts: Texts, flags: TextFlags, request: Request, is_earlier_run: bool, folder: Path
) -> tuple[Tokenizer, Manifest]:
    train, val = _readings(texts, flags, folder)
    flags = replace(flags, form=train.flags.form)
    fraction, notes = _fraction(train, val, flags, is_earlier_run)
    split = Split(train.blocks, fraction, val.blocks if val else None, flags.allow_overlap)
    has_ids = only_ids(train.sources) or (val and only_ids(val.sources))
    require(
        not has_ids or (request.tokenizer and request.tokenizer.vocab_size > 50_000),
        "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text itself.",
    )
    tokenizer, sizes = (request.tokenizer, {}) if request.tokenizer else _learn(split, train, request)
    assert isinstance(tokenizer, FullTokenizer)

    if is_earlier_run:
        written = write_earlier_split(train, val, fraction, tokenizer, folder)
    elif has_ids:
        val_ids = _ids(val, tokenizer) if val else None
        written = write_by_position(_ids(train, tokenizer), val_ids, fraction, flags.max_tokens, tokenizer, folder)
    elif flags.form == "text":
        written = write_split(split, tokenizer, folder, flags.max_tokens)
    else:
        written = write_example_split(split, tokenizer, folder, flags.max_tokens)
    require(written["train"], f"found no text in {train.sources[0].name}. Give a few pages at least.")
    if train.spool:
        shutil.rmtree(train.spool.parent, ignore_errors=True)

    if flags.max_tokens and sum(shard["token_count"] for shard in written["train"]) >= flags.max_tokens:
        train.report.stopped_at = flags.max_tokens
    return replace(tokenizer, form=flags.form, system=train.report.system or ""), {
        "form": flags.form,
        "text": flags.text,
        "text_hash": texts.train.hash,
        "val_fraction": None if val and not flags.val else fraction,  # None: the folder has a split of its own
        **sizes,
        **written,
        "notes": _notes(texts, train, val, flags, tokenizer) + notes + written["notes"],
    }


def _readings(texts: Texts, flags: TextFlags, folder: Path) -> tuple[Reading, Reading | None]:
    """Of the training text and, unless it is to be held out from that, of the validation text."""
    sources, split = texts.training_sources(), flags.split or "train"
    if texts.train.digests:
        require(texts.train.digests.keys() & sources, "--val takes in all of the training text. Name other files.")
    for source in sources:
        if source.revision and (extent := extent_of(source, split)).files:
            note(f"{source.name} has {extent}.")
    settled = replace(flags, form=find_form(sources, flags))  # type: ignore[arg-type]
    train = Reading(sources, settled, [split])
    if settled.form == "text" and len(sources) == 1 and sources[0].kind == "hub":
        train.spool = spool_for(folder, sources[0], flags)
        if train.spool.exists() and train.spool.stat().st_size:
            note(f"Going on with {sources[0].name}. What was downloaded before has been kept.")
    val = texts.val.sources or _validation_split(sources, flags)
    return train, Reading(val, settled, _val_splits(sources, val, flags)) if val else None


def _validation_split(sources: Sequence[Source], flags: TextFlags) -> list[Source]:
    """A test split is left alone, for `gptlet eval`."""
    if flags.val_fraction is not None:
        return []
    return [source for source in sources if source.split in VAL_SPLITS and source.split not in ("test", flags.split)]


def _val_splits(sources: Sequence[Source], val: Sequence[Source], flags: TextFlags) -> list[str]:
    if any(_same_dataset(one, other) for one in val if one.kind == "hub" or one.split for other in sources):
        return [split for split in VAL_SPLITS if split != flags.split]
    return [*VAL_SPLITS, "train"]


def _same_dataset(one: Source, other: Source) -> bool:
    if one.kind == other.kind == "hub":
        name, config = hub_name(one)
        other_name, other_config = hub_name(other)
        same_config = config == other_config or None in (config, other_config)
        return same_config and Path(name).resolve() == Path(other_name).resolve()
    return one.path.resolve() == other.path.resolve()


def _fraction(train: Reading, val: Reading | None, flags: TextFlags, is_earlier_run: bool) -> tuple[float, list[str]]:
    """The share to hold out, and any note on it."""
    if val:
        return 0, []
    if flags.val_fraction is not None:
        return flags.val_fraction, []
    if flags.form != "text" and not is_earlier_run and not has_enough_examples(train.blocks()):
        return 0, [f"Of under {MIN_EXAMPLES} different examples none is held out. To have some, give --val-fraction."]
    return VAL_FRACTION, []


def _learn(split: Split, train: Reading, request: Request) -> tuple[Tokenizer, Manifest]:
    """Of a hub dataset only the start is read, and the hub says how long the whole is."""
    max_bytes = BYTES_PER_TOKEN * (train.flags.max_tokens or math.inf)
    is_from_the_hub = len(train.sources) == 1 and train.sources[0].kind == "hub"
    blocks = split.training_blocks() if train.flags.form == "text" else map(as_text, split.training_blocks())
    sample, length = sample_blocks(blocks, min(max_bytes, HUB_SAMPLE if is_from_the_hub else math.inf))
    if is_from_the_hub and length >= HUB_SAMPLE:
        whole = extent_of(train.sources[0], train.splits[0]).byte_count or 10**9
        length = int(min(max(length, whole), max_bytes))
    sizes = vocab_sizes(length, request.settings.vocab_size, request.max_vocab)
    return from_merges(learn_tokenizer(sample, sizes["vocab_size"]).merges), sizes


def _ids(reading: Reading, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    if only_ids(reading.sources):
        return id_blocks(reading.sources, tokenizer)
    return encode_chunks(join_blocks(reading.blocks()), tokenizer)


def _notes(texts: Texts, train: Reading, val: Reading | None, flags: TextFlags, tokenizer: Tokenizer) -> list[str]:
    """What was read, and what was not."""
    sources, val_sources, val_report = train.sources, val.sources if val else (), val.report if val else ReadReport()
    notes = []
    if not flags.val and val_sources:
        notes.append(f"The validation text is {some([source.name for source in val_sources])}.")
    if others := [each.name for each in sources if each.split not in ("", *train.splits) and each not in val_sources]:
        notes.append(f"Left out as another split: {some(others, 2)}.")
    notes += train.report.lines() + [f"Validation text: {line}" for line in val_report.lines()]
    if only_ids(sources):
        opening = tokenizer.decode(next(id_blocks(sources, tokenizer))[:15])
        notes.append(f"Read as the ids of OpenAI's tokenizer, {sources[0].name} begins {opening!r}.")
    if flags.field and not (train.report.records or train.report.notebooks or val_report.records):
        notes.append("--field was not used: the text was read as plain text. A table's name must end in .csv.")
    if flags.split and not any(source.kind == "hub" or source.split for source in sources):
        notes.append("--split was not used: only a dataset has splits.")
    if left_out := len(texts.train.sources) - len(sources):
        notes.append(f"Left {plural(left_out, 'file')} out of the training text, since --val holds the same.")
    return notes
