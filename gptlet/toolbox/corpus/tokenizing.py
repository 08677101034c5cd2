"""Write the shards of any texts, as `tokenize` in the trainer's tokens/text.py does for one."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from gptlet.errors import require
from gptlet.files import DRAFT
from gptlet.terminal import note, size, some
from gptlet.tokens.cache import Manifest, Request
from gptlet.tokens.split import BLOCK, VAL_FRACTION, Block, Split, cut_blocks, short_lines
from gptlet.tokens.tokenizer import END_OF_TEXT, Tokenizer, learn_tokenizer
from gptlet.tokens.tokenizing import BYTES_PER_TOKEN, sample_blocks, vocab_sizes, write_split
from gptlet.toolbox.chat.examples import MIN_EXAMPLES, ExampleBlock, as_text, has_enough_examples, write_example_split
from gptlet.toolbox.chat.forms import find_form, read_examples
from gptlet.toolbox.corpus.id_files import only_ids
from gptlet.toolbox.models.tokenizer import FullTokenizer, from_merges
from gptlet.toolbox.records.documents import Reading, RecordText, read_each, read_text
from gptlet.toolbox.settings import TextFlags
from gptlet.toolbox.sources.hub_stream import download_size
from gptlet.toolbox.sources.identity import Texts
from gptlet.toolbox.sources.remote import hub_name
from gptlet.toolbox.sources.sources import Source
from gptlet.toolbox.upgrade.split import write_by_position

HUB_SAMPLE = 32_000_000  # characters from the start of a hub dataset, from which merges are learned
LONG_RECORD = 16 * BLOCK  # characters
VAL_SPLITS = ["validation", "valid", "val", "dev", "test"]


def tokenize_any(
    texts: Texts, flags: TextFlags, request: Request, is_earlier_run: bool, folder: Path
) -> tuple[Tokenizer, Manifest]:
    train = _training_reading(texts, flags, folder)
    val, form = _validation_reading(texts, train, flags), train.flags.form
    may_be_few = form != "text" and not val and flags.val_fraction is None and not is_earlier_run
    fraction, notes = 0.0, []
    if may_be_few and not has_enough_examples(blocks(train)):
        notes.append(f"Of under {MIN_EXAMPLES} different examples none is held out. To have some, give --val-fraction.")
    elif not val:
        fraction = VAL_FRACTION if flags.val_fraction is None else flags.val_fraction
    split = Split(partial(blocks, train), fraction, partial(blocks, val) if val else None, flags.allow_overlap)

    if has_ids := only_ids(train.sources) or (val and only_ids(val.sources)):
        is_openais = request.tokenizer and request.tokenizer.vocab_size > 50_000
        require(is_openais, "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text.")
    tokenizer, manifest = (request.tokenizer, {}) if request.tokenizer else _learn(split, train, request)
    assert isinstance(tokenizer, FullTokenizer)
    if is_earlier_run or has_ids:
        manifest |= write_by_position(train, val, fraction, tokenizer, folder)
    elif form == "text":
        manifest |= write_split(split, tokenizer, folder, flags.max_tokens)
    else:
        manifest |= write_example_split(split, tokenizer, folder, flags.max_tokens)
    require(manifest["train"], f"found no text in {train.sources[0].name}. Give a few pages at least.")
    if train.spool:
        shutil.rmtree(train.spool, ignore_errors=True)

    is_cut_short = sum(shard["token_count"] for shard in manifest["train"]) >= (flags.max_tokens or math.inf)
    notes += train.report.lines(flags.max_tokens if is_cut_short else None)
    if val:
        notes += [f"Validation text: {line}" for line in val.report.lines()]
    used = {source for source in train.sources if source.split in ("", *train.splits)}
    if others := [source.name for source in texts.train.sources if source not in used]:
        notes.append(f"Left out of the training text, as validation text or another split: {some(others, 2)}.")
    manifest |= {"form": form, "text": flags.text, "text_hash": texts.train.hash, "notes": notes + manifest["notes"]}
    manifest["val_fraction"] = None if val and not flags.val else fraction  # None: the folder has a split of its own
    return replace(tokenizer, form=form, system=train.report.system or ""), manifest


def blocks(reading: Reading) -> Iterator[Block]:
    """An example is one block. So is a record, unless it is long: then it is cut as a file is."""
    if reading.flags.form != "text":
        yield from map(ExampleBlock, read_examples(reading))
        return
    for kind, pieces in groupby(read_each(reading, read_text), key=type):
        if kind is not RecordText:
            yield from cut_blocks(pieces)
            continue
        for record in pieces:
            for document in filter(None, record.split(END_OF_TEXT)):
                yield from cut_blocks([document]) if len(document) > LONG_RECORD else [Block(short_lines(document))]


def _training_reading(texts: Texts, flags: TextFlags, draft: Path) -> Reading:
    train = Reading(texts.training_sources(), flags, [flags.split or "train"])
    has_some_left = not texts.train.digests or texts.train.digests.keys() & train.sources
    require(has_some_left, "--val takes in all of the training text. Name other files.")
    for source in train.sources:
        if source.revision and (byte_count := download_size(source, train.splits[0])):
            note(f"{source.name} has {size(byte_count)}.")
    train.flags = replace(flags, form=find_form(train))  # type: ignore[arg-type]
    if train.flags.form == "text":  # beside the draft, since the draft that follows a kill has another name
        train.spool = draft.with_name(f"{draft.name.rsplit('.', 2)[0]}.stream{DRAFT}")
    return train


def _validation_reading(texts: Texts, train: Reading, flags: TextFlags) -> Reading | None:
    """--val, or else a folder's own validation split. Its test split is left alone, for `gptlet eval`."""
    splits = [split for split in VAL_SPLITS if split != flags.split]
    val = texts.val.sources
    if not val and flags.val_fraction is None:
        val = [source for source in train.sources if source.split in splits and source.split != "test"]
    if not any(_same_dataset(one, other) for one in val if one.kind == "hub" or one.split for other in train.sources):
        splits = [*VAL_SPLITS, "train"]  # another dataset's train split is no leak
    return Reading(val, train.flags, splits) if val else None


def _same_dataset(one: Source, other: Source) -> bool:
    if one.kind == other.kind == "hub":
        (name, config), (other_name, other_config) = hub_name(one.name), hub_name(other.name)
        same_config = config == other_config or None in (config, other_config)
        return same_config and Path(name).resolve() == Path(other_name).resolve()
    return one.path.resolve() == other.path.resolve()


def _learn(split: Split, train: Reading, request: Request) -> tuple[Tokenizer, Manifest]:
    """Of a hub dataset only the start is read, and the hub says how long the whole is."""
    max_bytes = BYTES_PER_TOKEN * (train.flags.max_tokens or math.inf)
    is_from_the_hub = len(train.sources) == 1 and train.sources[0].kind == "hub"
    text = split.training_blocks() if train.flags.form == "text" else map(as_text, split.training_blocks())
    sample, length = sample_blocks(text, min(max_bytes, HUB_SAMPLE if is_from_the_hub else math.inf))
    if is_from_the_hub and length >= HUB_SAMPLE:
        whole = download_size(train.sources[0], train.splits[0]) or 10**9
        length = int(min(max(length, whole), max_bytes))
    sizes = vocab_sizes(length, request.settings.vocab_size, request.max_vocab)
    return from_merges(learn_tokenizer(sample, sizes["vocab_size"]).merges), sizes
