"""Where tokens are kept: in the cache, or in a folder of the user's own. A text is tokenized only if neither has it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlet.errors import Error, require
from gptlet.files import (
    absolute,
    cache_folder,
    draft_folder,
    file_version,
    locked_beside,
    numbered,
    read_json,
    user_path,
    write_json,
)
from gptlet.hashing import hashed
from gptlet.settings import PrepareSettings, TextSettings, flag
from gptlet.terminal import some
from gptlet.tokens import receipts
from gptlet.tokens.corpus import MANIFEST, PREPARED_FORMAT, Corpus, hash_tokens, id_type, is_prepared
from gptlet.tokens.tokenizer import Tokenizer

Manifest = dict[str, Any]
Tokenize = Callable[[Path], tuple[Tokenizer, Manifest]]  # writes shards into a folder, and says what it wrote


@dataclass(frozen=True)
class Request:
    """All that decides a text's tokens."""

    key: str  # a hash of the text's content, and of the code that makes tokens
    name: str  # of the text
    versions: dict[Path, tuple[int, ...]]  # of the text's files, from before that hash was taken
    settings: TextSettings
    options: tuple[str, ...]  # those of the settings that say how the text is read and split
    tokenizer: Tokenizer | None  # with None one is learned, of at most `max_vocab` tokens
    max_vocab: int

    def is_met_by(self, folder: Path) -> bool:
        manifest = read_json(folder / MANIFEST)
        if manifest.get("key") != self.key or not all(has_option(manifest, self.settings, n) for n in self.options):
            return False
        if self.tokenizer:
            return (manifest.get("tokenizer_hash"), manifest.get("eot")) == (self.tokenizer.hash, self.tokenizer.eot)
        suited = min(manifest.get("vocab_size_for_text", 0), self.max_vocab)
        return manifest.get("vocab_size") == (self.settings.vocab_size or suited)


def has_option(manifest: Manifest, settings: TextSettings, name: str) -> bool:
    """An option matches the value that was given for it, and also the one that was then chosen."""
    given, value = manifest.get("options", {}).get(name), getattr(settings, name)
    return (list(value) if isinstance(value, tuple) else value) in (given, manifest.get(name, given))


def find_or_write(request: Request, tokenize: Tokenize, open_folder: Callable[[Path], Corpus]) -> Corpus:
    """In the cache or, for `gptlet prepare`, in a folder of the user's own."""
    if isinstance(request.settings, PrepareSettings):
        return open_folder(_own_folder(request, tokenize, request.settings.out))
    cache = cache_folder() / "tokens"
    with locked_beside(cache / request.key):
        for folder in sorted(path.parent for path in cache.glob(f"{request.key}-*/{MANIFEST}")):
            try:
                if request.is_met_by(folder):
                    return open_folder(folder)
            except Error:  # it is damaged, but it is only a cache
                receipts.remove(folder, receipts.CACHE)
        with draft_folder(cache / request.key) as draft:
            folder = cache / f"{request.key}-{hashed(_write(request, tokenize, draft)):016x}"
            receipts.move_in(draft, folder, receipts.CACHE, private=True)
        return open_folder(folder)


def _own_folder(request: Request, tokenize: Tokenize, out: str | None) -> Path:
    """`out`, or the first free one of data/NAME, data/NAME-2, ... An `out` of the same paths is replaced."""
    origin = receipts.origin_of([absolute(name) for name in request.settings.text])
    for folder in [user_path(out)] if out else numbered(Path("data", request.name)):
        with locked_beside(folder):  # first, or two commands could both find it free
            is_whole = is_prepared(folder) and (folder / MANIFEST).exists()
            if is_whole and request.is_met_by(folder):
                return folder
            if receipts.is_ours(folder, origin) and (out or not is_whole):
                with draft_folder(folder.resolve()) as draft:
                    _write(request, tokenize, draft)
                    theirs = receipts.changed_files(folder, os.listdir(draft))
                    require(not theirs, f"{folder} has your own {some(theirs, 3)}. Move that, or choose a new --out.")
                    receipts.move_in(draft, folder.resolve(), origin)
                return folder
    raise Error(f"{folder} holds something else. Choose a new --out.")


def _write(request: Request, tokenize: Tokenize, folder: Path) -> Manifest:
    tokenizer, written = tokenize(folder)
    for path, version in request.versions.items():  # or these tokens would be stored under another text's hash
        require(file_version(path) == version, f"{path} changed while it was being read. Give the command again.")
    manifest = {"format_version": PREPARED_FORMAT, "form": "text", "id_type": id_type(tokenizer), "key": request.key}
    manifest["options"] = {name: getattr(request.settings, name) for name in request.options}
    manifest |= {"tokenizer_hash": tokenizer.hash, "eot": tokenizer.eot} | written
    manifest["tokens_hash"] = hash_tokens(folder, manifest)
    tokenizer.save(folder)
    write_json(folder / MANIFEST, manifest)
    return manifest


def prepared_as_asked(
    corpus: Corpus, settings: TextSettings, options: tuple[str, ...], tokenizer: Tokenizer | None
) -> Corpus:
    """Refuse settings that a folder which is prepared already can no longer follow."""
    folder, model = corpus.folder, settings.tokenizer
    require(not isinstance(settings, PrepareSettings), f"{folder} is prepared already. Train on it.")
    for name in (*options, "val", "vocab_size"):
        is_met = getattr(settings, name) == getattr(type(settings), name) or has_option(corpus.manifest, settings, name)
        require(is_met, f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.")
    if tokenizer and (tokenizer.hash, tokenizer.eot) != (corpus.tokenizer.hash, corpus.tokenizer.eot):
        way_out = f"Give the text itself, or prepare it again with --tokenizer {model}."
        raise Error(f"{folder} was prepared with another tokenizer than that of {model}. {way_out}")
    return corpus
