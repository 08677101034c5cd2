"""Tokenize a hub dataset so that, after a kill, the same command goes on where it was.

Each block's ids are also appended to a file. Now and then a bookmark says how much of that file is whole, and where in
the dataset the next block begins. Blocks depend only on the text from their start, so the rest comes out the same.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gptlet.files import read_json, write_json
from gptlet.hashing import hashed
from gptlet.settings import TextSettings
from gptlet.terminal import count, note
from gptlet.text.documents import read_each, read_fields, text_fields
from gptlet.text.hub_stream import Position, extent_of, hub_records
from gptlet.text.report import ReadReport
from gptlet.text.sources import Source
from gptlet.text.template import END_OF_TEXT
from gptlet.tokens.blocks import BLOCK, cut_blocks, encode_blocks
from gptlet.tokens.shards import ID_TYPES, id_type
from gptlet.tokens.tokenizer import Tokenizer

BLOCKS_BETWEEN_BOOKMARKS = 512  # 2 MB. By then the blocks are known to have their full size
RECORDS_BETWEEN_PLACES = 200
SECONDS_BETWEEN_NOTES = 30


@dataclass(frozen=True)
class Place:
    """Between two records, with the counts of what came before it."""

    position: Position = field(default_factory=Position)
    documents: int = 0  # a record that holds end-of-text is several
    records: int = 0
    empty_records: int = 0


@dataclass
class Bookmark:
    key: str  # of the dataset's revision, how it is read, and the tokenizer
    byte_count: int = 0  # of the file of blocks
    documents: int = 0  # in those blocks
    place: Place = field(default_factory=Place)  # at or before the next document
    fields: list[str] = field(default_factory=list)  # which were chosen by the first records
    opening: str = ""


def hub_blocks(
    source: Source, settings: TextSettings, tokenizer: Tokenizer, report: ReadReport, size: int | None, folder: Path
) -> Iterator[np.ndarray]:
    """What `encode_blocks` would give for the blocks of the whole stream."""
    folder.mkdir(mode=0o700, exist_ok=True)
    key = hashed(source, settings.field, settings.split, tokenizer.hash, tokenizer.eot)
    bookmark = _read_bookmark(folder, str(key))
    dtype = np.dtype(ID_TYPES[id_type(tokenizer)])
    with open(folder / "blocks.bin", "ab+") as file:
        file.truncate(bookmark.byte_count)
        if bookmark.byte_count:
            note(f"Going on with {source.name} after {count(bookmark.place.records)} rows, whose tokens were kept.")
            yield from _kept_blocks(file, dtype)
            size = BLOCK

        places = deque([bookmark.place])
        blocks, to_encode = tee(cut_blocks(_documents(source, settings, report, bookmark, places), size))
        documents, unmarked = bookmark.documents, 0
        for block, ids in zip(blocks, encode_blocks(to_encode, tokenizer), strict=True):
            if unmarked >= BLOCKS_BETWEEN_BOOKMARKS and block.startswith(END_OF_TEXT):
                while len(places) > 1 and places[1].documents <= documents:
                    places.popleft()
                file.flush()
                os.fsync(file.fileno())
                now = replace(bookmark, byte_count=file.tell(), documents=documents, place=places[0])
                write_json(folder / "bookmark.json", asdict(now) | {"opening": report.opening})
                unmarked = 0
            file.write(len(ids).to_bytes(4, "little") + ids.astype(dtype).tobytes())
            documents += block.count(END_OF_TEXT)
            unmarked += 1
            yield ids


def _read_bookmark(folder: Path, key: str) -> Bookmark:
    path, blocks = folder / "bookmark.json", folder / "blocks.bin"
    values = read_json(path) if path.exists() else {}
    if values.get("key") != key or not blocks.exists() or blocks.stat().st_size < values["byte_count"]:
        path.unlink(missing_ok=True)
        return Bookmark(key)
    place = values["place"] | {"position": Position(**values["place"]["position"])}
    values["place"] = Place(**place)
    return Bookmark(**values)


def _kept_blocks(file: BinaryIO, dtype: np.dtype) -> Iterator[np.ndarray]:
    file.seek(0)
    while length := file.read(4):
        yield np.frombuffer(file.read(int.from_bytes(length, "little") * dtype.itemsize), dtype).astype(np.uint32)


def _documents(
    source: Source, settings: TextSettings, report: ReadReport, bookmark: Bookmark, places: deque[Place]
) -> Iterator[str]:
    """Those after the bookmark, each with end-of-text before it. Places that are passed are added to `places`."""
    splits, start = [settings.split or "train"], bookmark.place
    report.records, report.empty_records, report.opening = start.records, start.empty_records, bookmark.opening
    position = replace(start.position)
    records = hub_records(source, splits, position)
    first_few = list(islice(records, 100))
    if first_few and not bookmark.fields:
        bookmark.fields = text_fields(first_few, source, settings)
    pieces = read_fields(chain(first_few, records), source, replace(settings, field=tuple(bookmark.fields)), report)

    documents, told_at = start.documents, time.monotonic()
    for number, piece in enumerate(read_each([source], splits, report, lambda _: pieces), start=1):
        for document in filter(None, piece.split(END_OF_TEXT)):
            documents += 1
            if documents > bookmark.documents:
                yield END_OF_TEXT + document
        if number % RECORDS_BETWEEN_PLACES == 0:  # by when the stream is no longer ahead by its first few
            places.append(Place(replace(position), documents, report.records, report.empty_records))
        if time.monotonic() > told_at + SECONDS_BETWEEN_NOTES:
            note(extent_of(source, splits[0]).progress(report.records + report.empty_records, position))
            told_at = time.monotonic()
