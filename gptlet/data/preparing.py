"""Get a corpus for some text: from a prepared folder, from the token cache, or by tokenizing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gptlet.data.blocks import hashed
from gptlet.data.cache import cache_folder
from gptlet.data.settings import TextSettings
from gptlet.data.shards import FORMAT_VERSION, MANIFEST, Corpus, id_type, is_prepared, open_corpus
from gptlet.data.sources import Source, absolute, content_hash, find_sources, short_name
from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer, save_tokenizer
from gptlet.data.tokenizing import LARGEST_VOCAB, learn_tokenizer, only_ids, write_tokens
from gptlet.errors import Error, require
from gptlet.files import numbered, read_json, write_json
from gptlet.options import flag
from gptlet.terminal import count, note, size

READING = ("val_fraction", "encoding", "field", "split", "max_tokens")
READER_VERSION = 1  # goes up when the same files would give other tokens, to leave old caches behind


@dataclass(frozen=True)
class Text:
    """The sources that some TEXTs stand for, and the hash of their content."""

    sources: list[Source]
    hash: str


def find_text(texts: tuple[str, ...]) -> Text:
    sources = find_sources(texts)
    return Text(sources, content_hash(sources))


def find_val(texts: tuple[str, ...]) -> Text:
    val = find_text(texts) if texts else Text([], "")
    require(
        all(source.kind != "prepared" for source in val.sources),
        "--val cannot be a prepared folder. Give --val to gptlet prepare, beside the training text.",
    )
    return val


def cached_corpus(
    text: Text, val: Text, settings: TextSettings, tokenizer: Tokenizer | None, most_vocab: int = LARGEST_VOCAB
) -> Corpus:
    """With no `tokenizer` one is learned, or a prepared folder's own is used."""
    if text.sources[0].kind == "prepared":
        return _prepared_corpus(text.sources[0].path, settings, tokenizer)
    folder = cache_folder() / "tokens"
    key = _key(text, val, settings)
    with _locked(folder / key):
        for manifest in sorted(folder.glob(f"{key}-*/{MANIFEST}")):
            try:
                if _matches(read_json(manifest), key, settings, tokenizer, most_vocab):
                    return open_corpus(manifest.parent)
            except Error:  # it is only a cache
                shutil.rmtree(manifest.parent)
        out = folder / f"{key}-{tokenizer.hash if tokenizer else settings.vocab_size or f'auto{most_vocab}'}"
        return _build(text, val, settings, tokenizer, out, most_vocab)


def prepare(settings: TextSettings, out: str | None) -> Corpus:
    """Tokenize into a folder of the user's. An older one made from the same TEXTs is replaced."""
    tokenizer = None if settings.tokenizer == "auto" else load_tokenizer(settings.tokenizer)
    text, val = find_text(settings.text), find_val(settings.val)
    require(text.sources[0].kind != "prepared", f"{text.sources[0].name} is prepared already. Train on it.")
    key = _key(text, val, settings)

    def manifest_of(folder: Path) -> dict[str, Any]:
        return read_json(folder / MANIFEST) if is_prepared(folder) and (folder / MANIFEST).exists() else {}

    def available(folder: Path) -> bool:
        empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        return empty or _matches(manifest_of(folder), key, settings, tokenizer)

    if out is None:
        folder = next(filter(available, numbered(Path("data") / short_name(settings.text))))
    else:
        folder = Path(out).expanduser()
        stale = manifest_of(folder).get("text") == [absolute(each) for each in settings.text]
        require(available(folder) or stale, f"{folder} holds something else. Choose a new --out.")
    with _locked(folder.resolve()):
        if _matches(manifest_of(folder), key, settings, tokenizer):
            return open_corpus(folder)
        return _build(text, val, settings, tokenizer, folder)


def describe(corpus: Corpus) -> str:
    train, val = corpus.train, corpus.val
    held_out = f"{size(val.byte_count)} held out" if len(val) else "none held out"
    return (
        f"{size(train.byte_count)} as {count(len(train))} tokens, {held_out}, "
        f"vocabulary of {corpus.tokenizer.vocab_size:,}"
    )


def _prepared_corpus(folder: Path, settings: TextSettings, tokenizer: Tokenizer | None) -> Corpus:
    corpus = open_corpus(folder)
    made_with = {**corpus.manifest.get("options", {}), "vocab_size": corpus.manifest.get("vocab_size")}
    for name in ("val", "vocab_size", *READING):
        require(
            getattr(settings, name) in (getattr(TextSettings, name), made_with.get(name)),
            f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.",
        )
    require(
        tokenizer is None or tokenizer.hash == corpus.tokenizer.hash,
        f"{folder} was prepared with another tokenizer than that of {settings.tokenizer}. "
        f"Give the text itself, or prepare it again with --tokenizer {settings.tokenizer}.",
    )
    return corpus


def _key(text: Text, val: Text, settings: TextSettings) -> str:
    options = [getattr(settings, name) for name in READING]
    return f"{hashed(FORMAT_VERSION, READER_VERSION, text.hash, val.hash, options):016x}"


def _matches(
    manifest: dict[str, Any],
    key: str,
    settings: TextSettings,
    tokenizer: Tokenizer | None,
    most_vocab: int = LARGEST_VOCAB,
) -> bool:
    if manifest.get("key") != key:
        return False
    if tokenizer:
        return manifest.get("tokenizer_hash") == tokenizer.hash
    aim = settings.vocab_size or min(manifest.get("vocab_size_for_text", 0), most_vocab)
    return manifest.get("vocab_size") == aim


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note("Waiting for another process, which is tokenizing the same text.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(
    text: Text,
    val: Text,
    settings: TextSettings,
    tokenizer: Tokenizer | None,
    out: Path,
    most_vocab: int = LARGEST_VOCAB,
) -> Corpus:
    """Work beside `out` and rename at the end, so that a half-made folder is never taken for whole."""
    if only_ids(text.sources) or only_ids(val.sources):
        require(
            tokenizer and tokenizer.vocab_size > 50_000,
            "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text itself.",
        )
    # Held-out files may lie inside the folder that is trained on.
    held_out = {source.path.resolve() for source in val.sources}
    sources = [s for s in text.sources if s.named or s.path.resolve() not in held_out]
    require(sources, "--val takes in all of the training text. Name other files.")

    sizes: dict[str, int] = {}
    if tokenizer is None:
        tokenizer, sizes = learn_tokenizer(sources, settings, most_vocab)
    target = out.resolve()
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        manifest = {
            "format_version": FORMAT_VERSION,
            "id_type": id_type(tokenizer),
            "text": [absolute(each) for each in settings.text],
            "text_hash": text.hash,
            "tokenizer_hash": tokenizer.hash,
            **sizes,
            "options": {name: getattr(settings, name) for name in READING},
            "key": _key(text, val, settings),
            **write_tokens(sources, val.sources, settings, tokenizer, draft),
        }
        require(manifest["train"], f"found no text in {sources[0].name}. Give a few pages at least.")
        save_tokenizer(tokenizer, draft)
        write_json(draft / MANIFEST, manifest)
        target.mkdir(exist_ok=True)
        for old in [target / MANIFEST, *target.glob("train-*.bin"), *target.glob("val-*.bin")]:
            old.unlink(missing_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
            shutil.move(file, target / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return open_corpus(out)
