"""Get a corpus for some text: from a prepared folder, from the token cache, or by tokenizing."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gptlet.data.corpus import FORMAT_VERSION, MANIFEST, Corpus, hash_tokens, is_prepared, open_corpus
from gptlet.data.examples import Examples
from gptlet.data.forms import find_form
from gptlet.data.id_files import only_ids
from gptlet.data.identity import Text, find_text, find_val
from gptlet.data.shards import id_type
from gptlet.data.sources import absolute, short_name
from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer, save_tokenizer
from gptlet.data.tokenizing import LARGEST_VOCAB, learn_tokenizer, write_tokens
from gptlet.errors import Error, require
from gptlet.files import cache_folder, draft_folder, locked_beside, naming, numbered, read_json, user_path, write_json
from gptlet.hashing import hashed
from gptlet.parsing import flag
from gptlet.settings import TextSettings
from gptlet.terminal import count, plural, size

READING = ("val_fraction", "encoding", "field", "split", "max_tokens")
READER_VERSION = 2  # goes up when the same files would give other tokens, to leave old caches behind


def option_of(settings: TextSettings, name: str) -> Any:
    """As a manifest has it. Format 1 has one field or none."""
    value = getattr(settings, name)
    if name == "field":
        return list(value) if value[1:] else next(iter(value), None)
    return value


@dataclass(frozen=True)
class Request:
    """All that decides which tokens a text becomes."""

    text: Text
    val: Text
    settings: TextSettings
    tokenizer: Tokenizer | None  # with None one is learned, or a prepared folder's own is used
    most_vocab: int = LARGEST_VOCAB  # to learn, unless the settings give a size

    @cached_property
    def key(self) -> str:
        """A hash of all but the tokenizer: the content that is used, its role, and how it is read."""
        used = [(self.text, self.text.without(self.val)), (self.val, self.val.sources)]
        roles = [[(s.kind, s.split, text.digests[s]) for s in sources if s in text.digests] for text, sources in used]
        return f"{hashed(READER_VERSION, roles, self.options):016x}"

    @property
    def key_in_0_1(self) -> str:
        text, val = (each.earlier_hashes[0] if each.sources else "" for each in (self.text, self.val))
        return f"{hashed(1, 1, text, val, self.options):016x}"

    @property
    def options(self) -> list[Any]:
        return [option_of(self.settings, name) for name in READING]

    def is_met_by(self, manifest: dict[str, Any]) -> bool:
        forms = (manifest.get("form", "text"), manifest.get("form_given", "auto"))
        if manifest.get("key") != self.key or self.settings.form not in forms:
            return False
        if self.tokenizer:
            theirs = (manifest.get("tokenizer_hash"), manifest.get("end_token", self.tokenizer.end_token))
            return theirs == (self.tokenizer.hash, self.tokenizer.end_token)
        aim = self.settings.vocab_size or min(manifest.get("vocab_size_for_text", 0), self.most_vocab)
        return manifest.get("vocab_size") == aim


def cached_corpus(request: Request) -> Corpus:
    if request.text.is_prepared:
        return _prepared_corpus(request.text.sources[0].path, request.settings, request.tokenizer)
    folder = cache_folder() / "tokens"
    with locked_beside(folder / request.key):
        for manifest in sorted(folder.glob(f"{request.key}-*/{MANIFEST}")):
            try:
                if request.is_met_by(read_json(manifest)):
                    return open_corpus(manifest.parent)
            except Error:  # it is only a cache
                shutil.rmtree(manifest.parent)
        learned = request.settings.vocab_size or f"auto{request.most_vocab}"
        tokenizer = f"{request.tokenizer.hash}-{request.tokenizer.eot}" if request.tokenizer else learned
        return _build(request, folder / f"{request.key}-{request.settings.form}-{tokenizer}")


def prepare(settings: TextSettings, out: str | None) -> Corpus:
    """Tokenize into a folder of the user's. An older one made from the same TEXTs is replaced."""
    tokenizer = None if settings.tokenizer == "auto" else load_tokenizer(settings.tokenizer)
    request = Request(find_text(settings.text), find_val(settings.val), settings, tokenizer)
    require(not request.text.is_prepared, f"{request.text.sources[0].name} is prepared already. Train on it.")

    def manifest_of(folder: Path) -> dict[str, Any]:
        return read_json(folder / MANIFEST) if is_prepared(folder) and (folder / MANIFEST).exists() else {}

    def available(folder: Path) -> bool:
        manifest = manifest_of(folder)
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())) or request.is_met_by(manifest):
            return True
        if out is None:
            return request.is_met_by(manifest | {"key": request.key}) and manifest["key"] == request.key_in_0_1
        return manifest.get("text") == [absolute(each) for each in settings.text]

    for folder in [user_path(out)] if out else numbered(Path("data") / short_name(settings.text)):
        with locked_beside(folder):  # first, or two commands could both find it free
            if available(folder):
                if request.is_met_by(manifest := manifest_of(folder)):
                    return open_corpus(folder)
                # A run of version 0.1 knows its prepared folder by the manifest, which is about to change.
                same = manifest.get("key") == request.key_in_0_1
                return _build(request, folder, find_text((str(folder),)).earlier_hashes if same else ())
    raise Error(f"{folder} holds something else. Choose a new --out.")


def describe(corpus: Corpus) -> str:
    train, val = corpus.train, corpus.val
    held_out = f"{size(val.byte_count)} held out" if len(val) else "none held out"
    items = ""
    if isinstance(train, Examples) and isinstance(val, Examples):
        items = f"{plural(len(train.rows), corpus.form[:-1])}, "
        held_out = f"{plural(len(val.rows), corpus.form[:-1])} held out" if len(val) else held_out
    return (
        f"{items}{size(train.byte_count)} as {count(len(train))} tokens, {held_out}, "
        f"vocabulary of {corpus.tokenizer.vocab_size:,}"
    )


def _prepared_corpus(folder: Path, settings: TextSettings, tokenizer: Tokenizer | None) -> Corpus:
    corpus = open_corpus(folder)
    made_with = {
        **corpus.manifest.get("options", {}),
        "vocab_size": corpus.manifest.get("vocab_size"),
        "form": corpus.form,
    }
    for name in ("val", "vocab_size", "form", *READING):
        require(
            getattr(settings, name) == getattr(TextSettings, name) or option_of(settings, name) == made_with.get(name),
            f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.",
        )
    require(
        tokenizer is None or (tokenizer.hash, tokenizer.eot) == (corpus.tokenizer.hash, corpus.tokenizer.eot),
        f"{folder} was prepared with another tokenizer than that of {settings.tokenizer}. "
        f"Give the text itself, or prepare it again with --tokenizer {settings.tokenizer}.",
    )
    return corpus


def _build(request: Request, out: Path, replaces: tuple[str, ...] = ()) -> Corpus:
    """Work beside `out` and rename at the end, so that a half-made folder is never taken for whole."""
    text, val, settings, tokenizer = request.text, request.val, request.settings, request.tokenizer
    if only_ids(text.sources) or only_ids(val.sources):
        require(
            tokenizer and tokenizer.vocab_size > 50_000,
            "a .bin file holds the ids of OpenAI's tokenizer. Add --tokenizer gpt2, or give the text itself.",
        )
    sources = text.without(val)
    require(
        text.digests.keys() & sources or not text.digests, "--val takes in all of the training text. Name other files."
    )

    form, hints = find_form(sources, settings)
    settings = replace(settings, form=form)  # type: ignore[arg-type]
    sizes: dict[str, int] = {}
    if tokenizer is None:
        tokenizer, sizes = learn_tokenizer(sources, settings, request.most_vocab)
    target = out.resolve()
    with naming(out), draft_folder(target.parent) as draft:
        manifest: dict[str, Any] = {
            "format_version": 1 if form == "text" else FORMAT_VERSION,
            "form": form,
            "form_given": request.settings.form,
            "id_type": id_type(tokenizer),
            "text": [absolute(each) for each in settings.text],
            "text_hash": text.hash,
            "tokenizer_hash": tokenizer.hash,
            "end_token": tokenizer.end_token,
            **sizes,
            "options": {name: option_of(settings, name) for name in READING},
            "key": request.key,
            **write_tokens(sources, val.sources, settings, tokenizer, draft),
        }
        require(manifest["train"], f"found no text in {sources[0].name}. Give a few pages at least.")
        manifest |= {"tokens_hash": hash_tokens(draft, manifest), "replaces": replaces if form == "text" else ()}
        if left_out := len(text.sources) - len(sources):
            manifest["notes"].append(
                f"Left {plural(left_out, 'file')} out of the training text, since --val holds the same."
            )
        manifest["notes"] += hints
        save_tokenizer(replace(tokenizer, form=form), draft)
        write_json(draft / MANIFEST, manifest)
        target.mkdir(exist_ok=True)
        for old in [target / MANIFEST, *target.glob("train-*.bin"), *target.glob("val-*.bin")]:
            old.unlink(missing_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
            shutil.move(file, target / file.name)
    return open_corpus(out)
