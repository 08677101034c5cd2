"""A text is known by the content that is used: not by its path, nor by the pictures that lie beside it."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gptlet.errors import require
from gptlet.files import file_digest
from gptlet.text.characters import is_binary
from gptlet.text.folders import MANIFEST, files_in
from gptlet.text.sources import Source, built_in_text, find_sources, hub_name
from gptlet.tokens.corpus import open_corpus


@dataclass(frozen=True)
class Text:
    """The sources that some TEXTs stand for."""

    sources: list[Source]
    digests: dict[Source, bytes]  # of those that can hold text
    hash: str

    @property
    def is_prepared(self) -> bool:
        return any(source.kind == "prepared" for source in self.sources)


@dataclass(frozen=True)
class Texts:
    train: Text
    val: Text  # which has no sources unless --val is given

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
    texts = Texts(train, _identified(find_sources(val, not allow_overlap, revisions)) if val else Text([], {}, ""))
    require(
        not texts.val.is_prepared, "--val cannot be a prepared folder. Give --val to gptlet prepare, beside the text."
    )
    return texts


def _identified(sources: list[Source]) -> Text:
    digests = {source: digest_of(source) for source in sources if source.named or not _is_stray(source)}
    if sources[0].kind == "prepared":
        return Text(sources, digests, open_corpus(sources[0].path).tokens_hash)
    parts = [source.kind.encode() + digest for source, digest in digests.items()]
    return Text(sources, digests, hashlib.sha256(b"".join(parts)).hexdigest()[:16])


def _is_stray(source: Source) -> bool:
    return source.kind == "unused" or (source.kind == "text" and is_binary(source))


def digest_of(source: Source) -> bytes:
    """Equal for equal bytes, whatever the files are called. A dataset on the hub goes by its name and revision."""
    if source.kind == "built-in":
        return built_in_text().encode()
    if source.kind == "hub":
        folder = Path(hub_name(source)[0])
        files = files_in(folder, Counter()) if folder.is_dir() else []
        return (source.name + source.revision).encode() + b"".join(map(file_digest, files))
    return file_digest(source.path / MANIFEST if source.kind == "prepared" else source.path)
