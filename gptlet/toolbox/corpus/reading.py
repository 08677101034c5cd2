"""From sources to the trainer's blocks.

A hub dataset's text is also kept in a spool, compressed, so that after a kill the same command goes on where it was.
That file is a row of frames. Each has the text of some records, and says where in the dataset the next one begins.
"""

import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from gptlet.files import DRAFT
from gptlet.hashing import hashed
from gptlet.terminal import note
from gptlet.tokens.split import BLOCK, Block, cut_blocks, short_lines
from gptlet.tokens.tokenizer import END_OF_TEXT
from gptlet.toolbox.chat.examples import ExampleBlock
from gptlet.toolbox.chat.forms import Example, read_examples
from gptlet.toolbox.records.documents import RecordText, read_each, read_fields, read_text, text_fields
from gptlet.toolbox.records.report import ReadReport
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.hub_stream import Position, extent_of, hub_records
from gptlet.toolbox.sources.sources import Source

LONG_RECORD = 16 * BLOCK  # characters. A longer record is cut as a file is


@dataclass
class Reading:
    """One role's sources, which are read from their start as often as they are needed."""

    sources: Sequence[Source]
    flags: ReadFlags  # whose form is settled
    splits: list[str]  # those to look for in a dataset, best first
    spool: Path | None = None  # where a hub dataset's text is kept while it is tokenized
    report: ReadReport = field(default_factory=ReadReport)  # of the latest pass

    def pieces(self) -> Iterator[str]:
        self.report = ReadReport()
        if self.spool:
            return spooled_text(self.sources[0], self.flags, self.report, self.spool)
        return read_text(self.sources, self.flags, self.splits, self.report)

    def examples(self) -> Iterator[Example]:
        self.report = ReadReport()
        return read_examples(self.sources, self.flags, self.splits, self.report)

    def blocks(self) -> Iterator[Block]:
        if self.flags.form != "text":
            yield from map(ExampleBlock, self.examples())
            return
        for are_records, pieces in groupby(self.pieces(), key=lambda piece: isinstance(piece, RecordText)):
            cut = record_blocks if are_records else cut_blocks
            yield from cut(pieces)


def record_blocks(records: Iterable[str]) -> Iterator[Block]:
    """A record is held out whole, or trained on whole."""
    for record in records:
        for document in filter(None, record.split(END_OF_TEXT)):
            yield from cut_blocks([document]) if len(document) > LONG_RECORD else [Block(short_lines(document))]


FRAME = 2_000_000  # characters
FIRST_FEW = 100  # records that are read ahead, to choose the field
SECONDS_BETWEEN_NOTES = 30


def spool_for(draft: Path, source: Source, flags: ReadFlags) -> Path:
    """Beside the draft of a corpus, since the draft that follows a kill has another name."""
    folder = draft.with_name(f"{draft.name.rsplit('.', 2)[0]}.stream{DRAFT}")
    return folder / f"{hashed(source, flags.field, flags.split):016x}"


def spooled_text(source: Source, flags: ReadFlags, report: ReadReport, path: Path) -> Iterator[str]:
    """What `read_text` would give: first what the spool has, and then the rest of the dataset."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    splits = [flags.split or "train"]
    with open(path, "ab+") as file:
        yield from read_each([source], splits, report, lambda _: _records(source, flags, splits, report, file))


def _records(source: Source, flags: ReadFlags, splits: list[str], report: ReadReport, file: BinaryIO) -> Iterator[str]:
    position, fields = Position(), []
    for frame in _whole_frames(file):
        position, fields = Position(**frame["position"]), frame["fields"]
        report.records, report.empty_records, report.opening = frame["report"]
        report.fields.setdefault(", ".join(fields), source.name)
        report.unused |= dict.fromkeys(frame["unused"])
        yield from map(RecordText, frame["texts"])

    records = hub_records(source, splits, position)
    first_few = list(islice(records, FIRST_FEW))
    if first_few and not fields:
        fields = text_fields(first_few, source, flags)
    texts, length, told_at = [], 0, time.monotonic()
    for text in read_fields(chain(first_few, records), source, replace(flags, field=tuple(fields)), report):
        texts.append(text)
        length += len(text)
        if length >= FRAME and len(texts) >= FIRST_FEW:  # by when `position` is just after this record
            frame = {"texts": texts, "position": asdict(position), "fields": fields, "unused": list(report.unused)}
            frame["report"] = [report.records, report.empty_records, report.opening]
            _write_frame(file, frame)
            texts, length = [], 0
        if time.monotonic() > told_at + SECONDS_BETWEEN_NOTES:
            note(extent_of(source, splits[0]).progress(report.records + report.empty_records, position))
            told_at = time.monotonic()
        yield text


def _write_frame(file: BinaryIO, frame: dict[str, Any]) -> None:
    data = zlib.compress(json.dumps(frame, ensure_ascii=False).encode(), level=1)
    file.write(len(data).to_bytes(8, "little") + data)
    file.flush()


def _whole_frames(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """What a kill has left of the last one is cut off."""
    size, end = file.seek(0, os.SEEK_END), file.seek(0)
    while length := int.from_bytes(file.read(8), "little"):
        try:
            frame = json.loads(zlib.decompress(file.read(min(length, size))))
        except zlib.error:
            break
        end = file.tell()
        yield frame
    file.truncate(end)
