"""The token cache, and the folders that `gptlet prepare` writes. A text is tokenized only if it is in neither."""

import itertools
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlet import files
from gptlet.errors import Error, require
from gptlet.hashing import hashed
from gptlet.settings import PrepareSettings, TextSettings, flag
from gptlet.terminal import some
from gptlet.tokens.corpus import FIRST_SHARD, MANIFEST, PREPARED_FORMAT, Corpus, has_shards, hash_tokens, id_type
from gptlet.tokens.tokenizer import Tokenizer

Manifest = dict[str, Any]
Tokenize = Callable[[Path], tuple[Tokenizer, Manifest]]  # writes shards into a folder, and says what it wrote


@dataclass(frozen=True)
class Request:
    """Everything that decides a text's tokens: the key of the token cache."""

    key: str  # a hash of the text's content, and of the code that makes tokens
    name: str  # of the text
    versions: dict[Path, tuple[int, ...]]  # `file_version` of each file, to notice a change during reading
    settings: TextSettings
    options: tuple[str, ...]  # the names of the settings that affect reading and splitting
    tokenizer: Tokenizer | None  # with None one is learned, of at most `max_vocab` tokens
    max_vocab: int

    def is_met_by(self, manifest: Manifest) -> bool:
        if manifest.get("key") != self.key or not all(has_option(manifest, self.settings, n) for n in self.options):
            return False
        if self.tokenizer:
            return (manifest.get("tokenizer_hash"), manifest.get("eot")) == (self.tokenizer.hash, self.tokenizer.eot)
        suited = min(manifest.get("vocab_size_for_text", 0), self.max_vocab)
        return manifest.get("vocab_size") == (self.settings.vocab_size or suited)


def has_option(manifest: Manifest, settings: TextSettings, name: str) -> bool:
    """Whether stored tokens fit this setting, which may equal the value given then, or the one chosen then."""
    given, value = manifest.get("options", {}).get(name), getattr(settings, name)
    return (list(value) if isinstance(value, tuple) else value) in (given, manifest.get(name, given))


def find_or_write(request: Request, tokenize: Tokenize) -> Path:
    """Return a folder that has the requested tokens. If none has them, call `tokenize` to fill a free one.

    --out may also replace tokens that were prepared from the same paths.
    """
    out = request.settings.out if isinstance(request.settings, PrepareSettings) else None
    paths = [files.absolute(name) for name in request.settings.text]
    for folder in [files.user_path(out)] if out else _usual_folders(request):
        with files.locked_beside(folder):  # before looking, or two commands could both find it free
            manifest = {}
            with suppress(Error, OSError):
                manifest = files.read_json(folder / MANIFEST)
            is_met = request.is_met_by(manifest)
            if is_met and has_shards(folder, manifest):
                return folder
            if is_met or files.is_empty(folder) or (out and manifest.get("text") == paths):
                with files.draft_folder(folder.resolve()) as draft:
                    _write(request, tokenize, paths, draft)
                    _move_in(draft, folder.resolve())
                return folder
    raise Error(f"{out} holds something else. Choose a new --out.")


def _usual_folders(request: Request) -> Iterable[Path]:
    """data/NAME, data/NAME-2, ... for `gptlet prepare`, and otherwise this text's folders in the cache."""
    if isinstance(request.settings, PrepareSettings):
        return files.numbered(Path("data", request.name))
    cache = files.cache_folder() / "tokens"
    return (cache / f"{hashed(request.key, number):016x}" for number in itertools.count())


def _write(request: Request, tokenize: Tokenize, paths: list[str], folder: Path) -> None:
    tokenizer, manifest = tokenize(folder)
    require(manifest["train"], f"found no text: {some(paths)} is empty. Give a few pages at least.")
    for path, version in request.versions.items():  # or these tokens would be stored under another text's hash
        require(files.file_version(path) == version, f"{path} changed while it was read. Give the command again.")
    manifest |= {"format_version": PREPARED_FORMAT, "text": paths, "key": request.key}
    manifest |= {"id_type": id_type(tokenizer), "tokenizer_hash": tokenizer.hash, "eot": tokenizer.eot}
    manifest["options"] = {name: getattr(request.settings, name) for name in request.options}
    manifest["tokens_hash"] = hash_tokens(folder, manifest)
    tokenizer.save(folder)
    files.write_json(folder / MANIFEST, manifest)
    if not isinstance(request.settings, PrepareSettings):  # the text may be private
        for file in folder.iterdir():
            file.chmod(0o600)


def _move_in(draft: Path, folder: Path) -> None:
    """Replace the folder's tokens, and leave its other files. The first shard moves last, and marks it as whole."""
    folder.mkdir(exist_ok=True)
    for role in ("train", "val"):
        for shard in folder.glob(f"{role}-[0-9][0-9][0-9][0-9].bin"):
            shard.unlink()
    others = [file.name for file in draft.iterdir() if file.name not in (MANIFEST, FIRST_SHARD)]
    for name in [MANIFEST, *sorted(others), FIRST_SHARD]:  # the manifest first, so a half-made folder is known as ours
        shutil.move(draft / name, folder / name)


def prepared_as_asked(
    corpus: Corpus, settings: TextSettings, options: tuple[str, ...], tokenizer: Tokenizer | None
) -> Corpus:
    """Return a prepared folder's corpus, unless the settings ask for other tokens than it has."""
    folder, model = corpus.folder, settings.tokenizer
    require(not isinstance(settings, PrepareSettings), f"{folder} is prepared already. Train on it.")
    for name in (*options, "val", "vocab_size"):
        is_met = getattr(settings, name) == getattr(type(settings), name) or has_option(corpus.manifest, settings, name)
        require(is_met, f"{folder} is prepared already, so {flag(name)} comes too late. Give it to gptlet prepare.")
    fits = not tokenizer or (tokenizer.hash, tokenizer.eot) == (corpus.tokenizer.hash, corpus.tokenizer.eot)
    require(fits, f"{folder} has another tokenizer. Give the text itself, or prepare it with --tokenizer {model}.")
    return corpus
