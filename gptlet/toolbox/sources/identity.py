"""A text is known by the content that is used: not by its path, nor by the pictures that lie beside it."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gptlet.errors import Error, require
from gptlet.files import file_digest, file_version, read_json
from gptlet.tokens.corpus import MANIFEST, PREPARED_FORMAT, Corpus, open_corpus
from gptlet.tokens.reading import built_in_text
from gptlet.toolbox.chat.examples import Examples
from gptlet.toolbox.models.tokenizer import FullTokenizer, load_any_tokenizer
from gptlet.toolbox.sources.folders import files_in, ignore_file_in
from gptlet.toolbox.sources.remote import hub_name
from gptlet.toolbox.sources.sources import Source, find_sources, is_binary
from gptlet.toolbox.upgrade.formats import upgraded_manifest


def open_any_corpus(folder: Path) -> Corpus:
    manifest = read_json(folder / MANIFEST)
    try:
        require(manifest["format_version"] <= PREPARED_FORMAT, f"{folder} was prepared by a newer gptlet. Upgrade.")
        manifest = upgraded_manifest(manifest, folder)
        is_text = manifest["form"] == "text"
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{folder / MANIFEST} is damaged. Delete {folder} and prepare it again.") from error
    tokenizer = load_any_tokenizer(str(folder.absolute()))
    corpus = open_corpus(folder, tokenizer, manifest)
    if is_text:
        return corpus
    train, val = (Examples(folder, manifest, role, tokenizer) for role in ("train", "val"))
    return replace(corpus, train=train, val=val)


def tokenizer_of(corpus: Corpus) -> FullTokenizer:
    assert isinstance(corpus.tokenizer, FullTokenizer)
    return corpus.tokenizer


@dataclass(frozen=True)
class Sources:
    """The sources that some TEXTs stand for."""

    sources: list[Source]
    digests: dict[Source, bytes]  # of those that can hold text
    hash: str
    versions: dict[Path, tuple[int, ...]]  # of the files, from before they were hashed

    @property
    def is_prepared(self) -> bool:
        return any(source.kind == "prepared" for source in self.sources)


@dataclass(frozen=True)
class Texts:
    train: Sources
    val: Sources  # which has no sources unless --val is given

    def training_sources(self) -> list[Source]:
        """Validation text is never trained on, under any name. A dataset's splits keep its parts apart."""
        held_out = {digest for source, digest in self.val.digests.items() if source.kind != "hub" and not source.split}
        return [source for source in self.train.sources if self.train.digests.get(source) not in held_out]

    def revisions(self) -> dict[str, str]:
        """Of the hub datasets."""
        return {source.name: source.revision for source in self.train.sources + self.val.sources if source.revision}


def find_texts(
    text: tuple[str, ...],
    val: tuple[str, ...] = (),
    allow_overlap: bool = False,
    revisions: Mapping[str, str] | None = None,
) -> Texts:
    train = _identified(find_sources(text, not allow_overlap, revisions))
    held_out = _identified(find_sources(val, not allow_overlap, revisions)) if val else Sources([], {}, "", {})
    require(not held_out.is_prepared, "--val cannot be a prepared folder. Give --val to gptlet prepare.")
    return Texts(train, held_out)


def _identified(sources: list[Source]) -> Sources:
    used = [source for source in sources if source.alone or not _is_stray(source)]
    versions = {source.path: file_version(source.path) for source in used if source.path.is_file()}
    digests = {source: digest_of(source) for source in used}
    if sources[0].kind == "prepared":
        return Sources(sources, digests, open_any_corpus(sources[0].path).manifest["tokens_hash"], {})
    parts = [source.kind.encode() + digest for source, digest in digests.items()]
    return Sources(sources, digests, hashlib.sha256(b"".join(parts)).hexdigest()[:16], versions)


def _is_stray(source: Source) -> bool:
    return source.kind == "unused" or (source.kind == "text" and is_binary(source))


def digest_of(source: Source) -> bytes:
    """Equal for equal bytes, whatever the files are called. A dataset on the hub goes by its name and revision."""
    if source.kind == "built-in":
        return built_in_text().encode()
    if source.kind == "hub":
        folder = Path(hub_name(source.name)[0])
        files = files_in(folder, ignore_file_in(folder), Counter()) if folder.is_dir() else []
        return (source.name + source.revision).encode() + b"".join(map(file_digest, files))
    return file_digest(source.path / MANIFEST if source.kind == "prepared" else source.path)
