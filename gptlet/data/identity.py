"""A text is known by the content that is used: not by its path, nor by the pictures that lie beside it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gptlet.data.characters import is_binary
from gptlet.data.corpus import MANIFEST, open_corpus
from gptlet.data.sources import Source, built_in_text, files_in, find_sources, hub_name
from gptlet.errors import require

KINDS_IN_0_1 = {"notebook": "text", "arrow": "text", "unused": "text"}


@dataclass(frozen=True)
class Text:
    """The sources that some TEXTs stand for."""

    sources: list[Source]
    digests: dict[Source, bytes]  # of those that can hold text
    hash: str
    earlier_hashes: tuple[str, ...] = ()  # by which runs of version 0.1 know it

    @property
    def is_prepared(self) -> bool:
        return any(source.kind == "prepared" for source in self.sources)

    def has_hash(self, stored: object) -> bool:
        return stored in (self.hash, *self.earlier_hashes)

    def without(self, val: "Text") -> list[Source]:
        """Held-out text is never trained on, under any name. A dataset's splits keep its parts apart."""
        held_out = {digest for source, digest in val.digests.items() if source.kind != "hub" and not source.split}
        return [source for source in self.sources if self.digests.get(source) not in held_out]


def find_text(texts: tuple[str, ...]) -> Text:
    sources = find_sources(texts)
    every = {source: _digest(source) for source in sources}
    digests = {source: every[source] for source in sources if source.named or not _is_stray(source)}
    if sources[0].kind == "prepared":
        corpus = open_corpus(sources[0].path)
        return Text(sources, digests, corpus.tokens_hash, (_hash(every.items()), *corpus.manifest.get("replaces", ())))
    return Text(sources, digests, _hash(digests.items()), (_hash(every.items()),))


def find_val(texts: tuple[str, ...]) -> Text:
    val = find_text(texts) if texts else Text([], {}, "")
    require(not val.is_prepared, "--val cannot be a prepared folder. Give --val to gptlet prepare, beside the text.")
    return val


def _is_stray(source: Source) -> bool:
    return source.kind == "unused" or (source.kind == "text" and is_binary(source))


def _digest(source: Source) -> bytes:
    """Equal for equal bytes, whatever the files are called. A dataset on the hub goes by its name."""
    if source.kind == "built-in":
        return built_in_text().encode()
    if source.kind == "hub":
        folder = Path(hub_name(source)[0])
        return source.name.encode() + b"".join(map(file_digest, files_in(folder) if folder.is_dir() else []))
    return file_digest(source.path / MANIFEST if source.kind == "prepared" else source.path)


def file_digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hash(digests: Iterable[tuple[Source, bytes]]) -> str:
    parts = (KINDS_IN_0_1.get(source.kind, source.kind).encode() + digest for source, digest in digests)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
