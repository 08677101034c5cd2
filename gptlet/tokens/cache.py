"""Where tokens are kept: in the cache, or in a folder of the user's own. A text is tokenized only if neither has it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlet import files
from gptlet.errors import Error, require
from gptlet.hashing import hashed
from gptlet.settings import PrepareSettings, TextSettings, flag
from gptlet.tokens.corpus import MANIFEST, PREPARED_FORMAT, Corpus, hash_tokens, id_type, is_prepared
from gptlet.tokens.tokenizer import Tokenizer

NEXT_MANIFEST = ".manifest.next"  # while files are being moved in, it shows whose the folder is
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
        manifest = files.read_json(folder / MANIFEST)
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
    cache = files.cache_folder() / "tokens"
    with files.locked_beside(cache / request.key):
        for folder in sorted(path.parent for path in cache.glob(f"{request.key}-*/{MANIFEST}")):
            with suppress(Error):  # a damaged one is written again
                if request.is_met_by(folder):
                    return open_folder(folder)
        with files.draft_folder(cache / request.key) as draft:
            manifest = _write(request, tokenize, draft)
            for file in draft.iterdir():
                file.chmod(0o600)  # the text may be private
            folder = cache / f"{request.key}-{hashed(manifest):016x}"
            _move_in(draft, folder)
        return open_folder(folder)


def _own_folder(request: Request, tokenize: Tokenize, out: str | None) -> Path:
    """`out`, or the first free one of data/NAME, data/NAME-2, ... An `out` of the same paths is replaced."""
    paths = [files.absolute(name) for name in request.settings.text]
    for folder in [files.user_path(out)] if out else files.numbered(Path("data", request.name)):
        with files.locked_beside(folder):  # first, or two commands could both find it free
            is_whole = is_prepared(folder) and (folder / MANIFEST).exists()
            if is_whole and request.is_met_by(folder):
                return folder
            manifest = folder / (MANIFEST if is_whole else NEXT_MANIFEST)
            is_ours = manifest.exists() and files.read_json(manifest).get("text") == paths
            if files.is_empty(folder) or (is_ours and (out or not is_whole)):
                with files.draft_folder(folder.resolve()) as draft:
                    _write(request, tokenize, draft)
                    _move_in(draft, folder.resolve())
                return folder
    raise Error(f"{folder} holds something else. Choose a new --out.")


def _write(request: Request, tokenize: Tokenize, folder: Path) -> Manifest:
    tokenizer, written = tokenize(folder)
    for path, version in request.versions.items():  # or these tokens would be stored under another text's hash
        require(files.file_version(path) == version, f"{path} changed while it was read. Give the command again.")
    manifest = {"format_version": PREPARED_FORMAT, "form": "text", "id_type": id_type(tokenizer), "key": request.key}
    manifest["options"] = {name: getattr(request.settings, name) for name in request.options}
    manifest |= {"tokenizer_hash": tokenizer.hash, "eot": tokenizer.eot} | written
    manifest["tokens_hash"] = hash_tokens(folder, manifest)
    tokenizer.save(folder)
    files.write_json(folder / MANIFEST, manifest)
    return manifest


def _move_in(draft: Path, folder: Path) -> None:
    """Replace the folder's tokens, and leave its other files. The manifest goes out first, and comes in last."""
    folder.mkdir(exist_ok=True)
    shutil.move(draft / MANIFEST, folder / NEXT_MANIFEST)
    (folder / MANIFEST).unlink(missing_ok=True)
    for role in ("train", "val"):
        for shard in folder.glob(f"{role}-[0-9][0-9][0-9][0-9].bin"):
            shard.unlink()
    for file in draft.iterdir():
        shutil.move(file, folder / file.name)
    (folder / NEXT_MANIFEST).replace(folder / MANIFEST)


def prepared_as_asked(
    corpus: Corpus, settings: TextSettings, options: tuple[str, ...], tokenizer: Tokenizer | None
) -> Corpus:
    """Refuse settings that a folder which is prepared already can no longer follow."""
    folder, model = corpus.folder, settings.tokenizer
    require(not isinstance(settings, PrepareSettings), f"{folder} is prepared already. Train on it.")
    for name in (*options, "val", "vocab_size"):
        is_met = getattr(settings, name) == getattr(type(settings), name) or has_option(corpus.manifest, settings, name)
        require(is_met, f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.")
    fits = not tokenizer or (tokenizer.hash, tokenizer.eot) == (corpus.tokenizer.hash, corpus.tokenizer.eot)
    require(fits, f"{folder} has another tokenizer. Give the text itself, or prepare it with --tokenizer {model}.")
    return corpus
