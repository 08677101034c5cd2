"""Get a corpus for some text: from a prepared folder, from the token cache, or by tokenizing."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlet import receipts
from gptlet.errors import Error, require
from gptlet.files import (
    cache_folder,
    draft_folder,
    locked_beside,
    numbered,
    read_json,
    stream_folder,
    user_path,
    write_json,
)
from gptlet.flags import flag
from gptlet.formats.tokenizer_files import save_tokenizer
from gptlet.formats.upgrade import FORMAT_VERSION
from gptlet.hashing import hashed
from gptlet.settings import TextSettings
from gptlet.terminal import note, plural, some
from gptlet.text.folders import MANIFEST, is_prepared
from gptlet.text.forms import find_form
from gptlet.text.hub_stream import extent_of
from gptlet.text.sources import Source, absolute, short_name
from gptlet.tokens.corpus import Corpus, open_corpus
from gptlet.tokens.id_files import only_ids
from gptlet.tokens.identity import Texts
from gptlet.tokens.shards import hash_tokens, id_type
from gptlet.tokens.splitting import write_split
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.tokens.tokenizing import MAX_VOCAB, VAL_SPLITS, learn_tokenizer

READING = ("val_fraction", "encoding", "field", "split", "max_tokens", "ignore_other_fields", "allow_overlap")
READER_VERSION = 6  # goes up when the same files would give other tokens, to leave old caches behind


def cached_corpus(
    texts: Texts, settings: TextSettings, tokenizer: Tokenizer | None, max_vocab: int = MAX_VOCAB
) -> Corpus:
    """With no tokenizer a prepared folder has its own, and other texts learn one, of at most `max_vocab` tokens."""
    if texts.train.is_prepared:
        return _prepared_corpus(texts.train.sources[0].path, settings, tokenizer)
    key = _key(texts, settings)
    folder = cache_folder() / "tokens"
    with locked_beside(folder / key):
        for path in sorted(folder.glob(f"{key}-*/{MANIFEST}")):
            try:
                if _describes(read_json(path), key, settings, tokenizer, max_vocab):
                    return open_corpus(path.parent)
            except Error:  # it is only a cache
                receipts.remove(path.parent, receipts.CACHE)
        vocabulary = f"{tokenizer.hash}-{tokenizer.eot}" if tokenizer else settings.vocab_size or f"auto{max_vocab}"
        out = folder / f"{key}-{settings.form}-{settings.val_fraction}-{vocabulary}"
        with draft_folder(folder / key) as draft:
            _tokenize_into(draft, texts, settings, tokenizer, max_vocab)
            receipts.move_in(draft, out, receipts.CACHE, private=True)
        return open_corpus(out)


def prepare(texts: Texts, settings: TextSettings, tokenizer: Tokenizer | None, out: str | None) -> Corpus:
    """Tokenize into a folder of the user's. An `out` that was made from the same TEXTs is replaced."""
    require(not texts.train.is_prepared, f"{texts.train.sources[0].name} is prepared already. Train on it.")
    key = _key(texts, settings)
    origin = receipts.origin_of([absolute(each) for each in settings.text])
    for folder in [user_path(out)] if out else numbered(Path("data") / short_name(settings.text)):
        with locked_beside(folder):  # first, or two commands could both find it free
            has_manifest = is_prepared(folder) and (folder / MANIFEST).exists()
            manifest = read_json(folder / MANIFEST) if has_manifest else {}
            if _describes(manifest, key, settings, tokenizer, MAX_VOCAB):
                return open_corpus(folder)
            if receipts.is_ours(folder, origin) and (out or not has_manifest):  # without one it is half made
                with draft_folder(folder.resolve()) as draft:
                    _tokenize_into(draft, texts, settings, tokenizer, MAX_VOCAB)
                    in_the_way = receipts.changed_files(folder, [file.name for file in draft.iterdir()])
                    require(
                        not in_the_way,
                        f"{folder} has your own {some(in_the_way, 3)}. Move that, or choose a new --out.",
                    )
                    receipts.move_in(draft, folder.resolve(), origin)
                return open_corpus(folder)
    raise Error(f"{folder} holds something else. Choose a new --out.")


def _options(settings: TextSettings) -> dict[str, Any]:
    """As a manifest has them."""
    return {name: getattr(settings, name) for name in READING} | {"field": list(settings.field)}


def _key(texts: Texts, settings: TextSettings) -> str:
    """A hash of the content that is used, its role, and how it is read."""
    roles = []
    for text, sources in ((texts.train, texts.training_sources()), (texts.val, texts.val.sources)):
        roles.append([(each.kind, each.split, text.digests[each]) for each in sources if each in text.digests])
    options = _options(replace(settings, val_fraction=0))  # which `_describes` compares, as given and as chosen
    return f"{hashed(READER_VERSION, roles, options):016x}"


def _describes(
    manifest: dict[str, Any], key: str, settings: TextSettings, tokenizer: Tokenizer | None, max_vocab: int
) -> bool:
    """Whether a manifest is that of the tokens which would be made now."""
    if manifest.get("key") != key or settings.form not in (manifest.get("form"), manifest.get("form_given")):
        return False
    if settings.val_fraction not in (manifest.get("options", {}).get("val_fraction"), manifest.get("val_fraction")):
        return False
    if tokenizer:
        return manifest.get("tokenizer_hash") == tokenizer.hash and manifest.get("end_token") == tokenizer.end_token
    vocab_size = settings.vocab_size or min(manifest.get("vocab_size_for_text", 0), max_vocab)
    return manifest.get("vocab_size") == vocab_size


def _prepared_corpus(folder: Path, settings: TextSettings, tokenizer: Tokenizer | None) -> Corpus:
    corpus = open_corpus(folder)
    made_with = corpus.manifest["options"] | {"vocab_size": corpus.manifest.get("vocab_size"), "form": corpus.form}
    asked = _options(settings) | {"vocab_size": settings.vocab_size, "form": settings.form, "val": settings.val}
    for name, value in asked.items():
        is_unset = getattr(settings, name) == getattr(TextSettings, name)
        require(
            is_unset or value in (made_with.get(name), corpus.manifest.get(name)),
            f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.",
        )
    require(
        tokenizer is None or (tokenizer.hash, tokenizer.eot) == (corpus.tokenizer.hash, corpus.tokenizer.eot),
        f"{folder} was prepared with another tokenizer than that of {settings.tokenizer}. "
        f"Give the text itself, or prepare it again with --tokenizer {settings.tokenizer}.",
    )
    return corpus


def _tokenize_into(
    folder: Path, texts: Texts, settings: TextSettings, tokenizer: Tokenizer | None, max_vocab: int
) -> None:
    sources = texts.training_sources()
    if only_ids(sources) or only_ids(texts.val.sources):
        require(
            tokenizer and tokenizer.vocab_size > 50_000,
            "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text itself.",
        )
    if texts.train.digests:
        require(texts.train.digests.keys() & sources, "--val takes in all of the training text. Name other files.")

    for source in sources:
        if source.revision and (extent := extent_of(source, settings.split or "train")).files:
            note(f"{source.name} has {extent}.")
    form = find_form(sources, settings)
    val = texts.val.sources or _validation_split(sources, settings)
    reading = replace(settings, form=form, val=tuple(source.name for source in val))  # type: ignore[arg-type]
    vocab_sizes: dict[str, int] = {}
    if tokenizer is None:
        tokenizer, vocab_sizes = learn_tokenizer(sources, reading, max_vocab)
    written = write_split(sources, val, reading, tokenizer, folder)
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "form": form,
        "form_given": settings.form,
        "id_type": id_type(tokenizer),
        "text": [absolute(each) for each in settings.text],
        "text_hash": texts.train.hash,
        "tokenizer_hash": tokenizer.hash,
        "end_token": tokenizer.end_token,
        **vocab_sizes,
        "options": _options(settings),
        "key": _key(texts, settings),
        "val_fraction": None if val and not settings.val else written.val_fraction,  # None: the folder has a split
        "train": written.train,
        "val": written.val,
        "notes": _split_notes(sources, val, settings) + written.notes,
    }
    require(manifest["train"], f"found no text in {sources[0].name}. Give a few pages at least.")
    manifest["tokens_hash"] = hash_tokens(folder, manifest)
    if left_out := len(texts.train.sources) - len(sources):
        manifest["notes"].append(
            f"Left {plural(left_out, 'file')} out of the training text, since --val holds the same."
        )
    save_tokenizer(replace(tokenizer, form=form, system=written.system), folder)
    write_json(folder / MANIFEST, manifest)
    shutil.rmtree(stream_folder(folder), ignore_errors=True)


def _validation_split(sources: Sequence[Source], settings: TextSettings) -> list[Source]:
    """A test split is left alone, for `gptlet eval`."""
    if settings.val_fraction is not None:
        return []
    return [source for source in sources if source.split in VAL_SPLITS and source.split not in ("test", settings.split)]


def _split_notes(sources: Sequence[Source], val: Sequence[Source], settings: TextSettings) -> list[str]:
    held_out = [source.name for source in val if source.split and source in sources and not settings.val]
    others = [each.name for each in sources if each.split not in ("", settings.split or "train") and each not in val]
    notes = [f"The validation text is {some(held_out)}."] if held_out else []
    return notes + [f"Left out as another split: {some(others, 2)}."] if others else notes
