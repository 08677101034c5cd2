"""Get a corpus for any texts, or for a run. This is to them what the trainer's tokens/text.py is to one file."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from gptlet.edits import code_hash, code_in
from gptlet.errors import Error, require
from gptlet.files import DRAFT, PACKAGE, user_path
from gptlet.handover import is_one_plain_text
from gptlet.hashing import hashed
from gptlet.run.folder import relocated, run_of
from gptlet.terminal import note, size, some
from gptlet.tokens.cache import Manifest, Request, find_or_write, prepared_as_asked
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.split import BLOCK, Block, Split, cut_blocks, short_lines
from gptlet.tokens.text import READING, find_text, load_corpus, tokens_code_hash
from gptlet.tokens.tokenizer import END_OF_TEXT, Tokenizer, learn_tokenizer
from gptlet.tokens.tokenizing import BYTES_PER_TOKEN, MAX_VOCAB, sample_blocks, vocab_sizes, write_split
from gptlet.toolbox.chat.examples import (
    MIN_EXAMPLES,
    ExampleBlock,
    as_text,
    has_enough_examples,
    within,
    write_example_split,
)
from gptlet.toolbox.chat.forms import find_form, read_examples
from gptlet.toolbox.corpus.id_files import only_ids
from gptlet.toolbox.models.tokenizer import FullTokenizer, from_merges, load_any_tokenizer
from gptlet.toolbox.records.documents import Reading, RecordText, read_each, read_text
from gptlet.toolbox.settings import TRAIN_DEFAULTS, TextFlags, TrainFlags
from gptlet.toolbox.sources.hub_stream import download_size
from gptlet.toolbox.sources.identity import Texts, find_texts, open_any_corpus
from gptlet.toolbox.sources.remote import hub_name
from gptlet.toolbox.sources.sources import Source, exists, name_for, stored_name
from gptlet.toolbox.upgrade.formats import is_split_by_position, read_any_run
from gptlet.toolbox.upgrade.resuming import for_todays_reading
from gptlet.toolbox.upgrade.split import write_by_position

RECORD_OPTIONS = ("field", "ignore_other_fields", "form", "split")
MAKE_TOKENS = ("sources", "records", "corpus", "chat", "models", "upgrade")  # the folders of the toolbox that do
HUB_SAMPLE = 32_000_000  # characters from the start of a hub dataset, from which merges are learned
LONG_RECORD = 16 * BLOCK  # characters
VAL_SPLITS = ["validation", "valid", "val", "dev", "test"]


def load_any_corpus(
    texts: Texts,
    flags: TextFlags,
    tokenizer: FullTokenizer | None,
    max_vocab: int = MAX_VOCAB,
    is_earlier_run: bool = False,
) -> Corpus:
    """With no tokenizer a prepared folder has its own, and other texts learn one, of at most `max_vocab` tokens."""
    options = READING + RECORD_OPTIONS
    if texts.train.is_prepared:
        return prepared_as_asked(open_any_corpus(texts.train.sources[0].path), flags, options, tokenizer)
    if _is_for_the_trainer(flags, tokenizer) and not is_earlier_run:  # whose cache may have it already
        plain = Tokenizer(tokenizer.merges) if tokenizer else None
        return open_any_corpus(load_corpus(find_text(flags.text, flags.val), flags, plain, max_vocab).folder)

    contents = [
        [(source.kind, source.split, digest) for source, digest in sources.digests.items()]
        for sources in (texts.train, texts.val)
    ]
    code_hashes = [code_hash(code_in(PACKAGE / "toolbox" / name, name)) for name in MAKE_TOKENS]
    key = f"{hashed(contents, is_earlier_run, tokens_code_hash(), code_hashes):016x}"
    name, versions = name_for(flags.text), texts.train.versions | texts.val.versions
    flags = replace(flags, text=tuple(map(stored_name, flags.text)))
    request = Request(key, name, versions, flags, options, tokenizer, max_vocab)
    return open_any_corpus(find_or_write(request, partial(tokenize_any, texts, flags, request, is_earlier_run)))


def _is_for_the_trainer(flags: TextFlags, tokenizer: FullTokenizer | None) -> bool:
    is_read_plainly = flags.form in ("auto", "text") and not (flags.field or flags.split)
    is_plain = is_read_plainly and is_one_plain_text(flags.text) and is_one_plain_text(flags.val)
    return is_plain and (tokenizer is None or tokenizer.is_plain())


def corpus_of_run(model: str, way_out: str) -> tuple[Corpus, TrainFlags]:
    """What trained a MODEL, which must be a run or one of its checkpoints."""
    folder = run_of(user_path(model))
    if not folder:
        raise Error(f"{model} is not a run, so its text is not known. {way_out}")
    stored, metadata = read_any_run(folder)
    values = {name: value for name, value in stored.items() if name in TRAIN_DEFAULTS}
    for name in ("text", "val"):
        values[name] = tuple(relocated(path, folder, exists) for path in values.get(name, ()))
    try:
        texts = find_texts(values["text"], values["val"], values.get("allow_overlap", False), metadata.get("revisions"))
    except Error as error:
        raise Error(f"{error}\nIt is the text of {folder}. Put it back. {way_out}") from error
    values, metadata = for_todays_reading(values, metadata, texts)
    flags, tokenizer = TrainFlags(**values), load_any_tokenizer(str(folder.absolute()))
    corpus = load_any_corpus(texts, flags, tokenizer, is_earlier_run=is_split_by_position(metadata))
    has_same_files = (texts.train.hash, texts.val.hash) == (metadata.get("text_hash"), metadata.get("val_hash"))
    has_same_tokens = corpus.manifest["tokens_hash"] == metadata.get("tokens_hash")
    require(has_same_files or has_same_tokens, f"the text of {folder} has been edited. Put it back. {way_out}")
    return within(corpus, flags.context), flags


def tokenize_any(
    texts: Texts, flags: TextFlags, request: Request, is_earlier_run: bool, folder: Path
) -> tuple[Tokenizer, Manifest]:
    train = _training_reading(texts, flags, folder)
    val, form = _validation_reading(texts, train, flags), train.flags.form
    split, notes = Split(partial(blocks, train), partial(blocks, val) if val else None, flags), []
    may_be_few = form != "text" and not val and flags.val_fraction is None and not is_earlier_run
    if may_be_few and not has_enough_examples(blocks(train)):
        split.fraction = 0.0
        notes.append(f"Of under {MIN_EXAMPLES} different examples none is held out. To have some, give --val-fraction.")

    if has_ids := only_ids(train.sources) or (val and only_ids(val.sources)):
        is_openais = request.tokenizer and request.tokenizer.vocab_size > 50_000
        require(is_openais, "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text.")
    tokenizer, manifest = (request.tokenizer, {}) if request.tokenizer else _learn(split, train, request)
    assert isinstance(tokenizer, FullTokenizer)
    if is_earlier_run or has_ids:
        manifest |= write_by_position(train, val, split.fraction, tokenizer, folder)
    elif form == "text":
        manifest |= write_split(split, tokenizer, folder, flags.max_tokens)
    else:
        manifest |= write_example_split(split, tokenizer, folder, flags.max_tokens)
    if train.spool:
        shutil.rmtree(train.spool, ignore_errors=True)

    is_cut_short = sum(shard["token_count"] for shard in manifest["train"]) >= (flags.max_tokens or math.inf)
    notes += _notes_on_reading(texts, train, val, is_cut_short)
    manifest |= {"form": form, "text_hash": texts.train.hash, "notes": notes + manifest["notes"]}
    manifest["val_fraction"] = None if val and not flags.val else split.fraction  # None: a folder's own split
    return replace(tokenizer, form=form, system=train.report.system or ""), manifest


def _notes_on_reading(texts: Texts, train: Reading, val: Reading | None, is_cut_short: bool) -> list[str]:
    flags = train.flags
    notes = train.report.lines(flags.max_tokens if is_cut_short else None)
    if val:
        notes += [f"Validation text: {line}" for line in val.report.lines()]
    if flags.field and not (train.report.fields or train.report.read["notebook"] or (val and val.report.fields)):
        notes.append("--field was not used: the text was read as plain text. A table's name must end in .csv.")
    if flags.split and not any(source.kind == "hub" or source.split for source in train.sources):
        notes.append("--split was not used: only a dataset has splits.")
    used = {source for source in train.sources if source.split in ("", *train.splits)}
    if others := [source.name for source in texts.train.sources if source not in used]:
        notes.append(f"Left out of the training text, as validation text or another split: {some(others, 2)}.")
    return notes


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
