"""All sources as one stream of text, with end-of-text before each document, and a report of what was read."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

from gptlet.errors import Error, require
from gptlet.terminal import plural, some
from gptlet.tokens.reading import UnusableFile, built_in_text, find_encoding, read_file
from gptlet.tokens.tokenizer import END_OF_TEXT, without_surrogates
from gptlet.toolbox.records.fields import choose_field, field_text, is_named_turn, peek, with_turns_joined
from gptlet.toolbox.records.layouts import layout_of
from gptlet.toolbox.records.records import arrow_records, json_file_records, notebook_text, table_records
from gptlet.toolbox.records.values import unused_in
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.hub_stream import Position, hub_records, spooled_records
from gptlet.toolbox.sources.sources import Source, is_records

T = TypeVar("T")
MAX_NOTES = 6  # on single files
MAX_NAMES = 30  # of fields, since ids are sometimes keys
PRIVATE_KEY = re.compile(r"PRIVATE KEY( BLOCK)?-----(\s|\\+[rn])|PuTTY-User-Key-File-\d")


class ReadReport:
    """What a pass over the sources read, guessed and skipped, to be said in a line each."""

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()  # files, records, conversations, lines and notebooks
        self.opening = ""  # of the first of those that is not a file
        self.system: str | None = None  # the system prompt that all conversations have, or "" if they differ
        self.fields: dict[str, None] = {}  # in the order in which they came
        self.unused: dict[str, None] = {}
        self.notes: list[str] = []  # on single files
        self.damaged = 0  # characters of records
        self.skipped: Counter[tuple[str, str]] = Counter()  # by what they are, and the reason
        self.first_skipped: dict[tuple[str, str], str] = {}
        self.refused: list[tuple[str, Error]] = []  # a line on each file that was named, and yet skipped

    def saw(self, noun: str, text: str) -> None:
        self.read[noun] += 1
        self.damaged += text.count("\ufffd") if noun != "line" else 0  # a file of lines has its own note
        self.opening = self.opening or ("" if PRIVATE_KEY.search(text) else text[:60])

    def saw_unused(self, fields: Iterable[str]) -> None:
        if len(self.unused) < MAX_NAMES:
            self.unused |= dict.fromkeys(fields)

    def skip(self, noun: str, why: str, name: str) -> None:
        self.skipped[noun, why] += 1
        self.first_skipped.setdefault((noun, why), name)

    def lines(self, stopped_at: int | None = None) -> list[str]:
        """If --max-tokens ended the reading, the counts are ahead of what is used, and `stopped_at` is said instead."""
        counts = [plural(number, noun) for noun, number in self.read.items() if (noun, number) != ("file", 1)]
        what = f"the first {stopped_at:,} tokens" if stopped_at else " and ".join(counts)
        fields = f" from field {', '.join(map(repr, self.fields))}" if self.fields else ""
        begins = f" The first begins {self.opening!r}." if self.opening else ""
        apart = " Each record is its own document." if self.read["record"] else ""
        lines = [f"Read {what}{fields}.{begins}{apart}"] if what else []
        lines += self.notes[:MAX_NOTES]
        if len(self.notes) > MAX_NOTES:
            lines.append(f"There are {len(self.notes) - MAX_NOTES:,} more such notes.")
        if self.damaged:
            lines.append(f"Records have {plural(self.damaged, 'character')} that became U+FFFD. Check the --encoding.")
        return lines + self.unused_lines() + self.skipped_lines()

    def unused_lines(self) -> list[str]:
        names = [name[:60] or "(unnamed)" for name in self.unused]
        return [f"Unused fields: {some(names, MAX_NAMES)}."] if names else []

    def skipped_lines(self) -> list[str]:
        return [line for line, _ in self.refused] + [
            f"Skipped {plural(number, noun)} {why}. The first is {self.first_skipped[noun, why]}."
            for (noun, why), number in self.skipped.most_common(20)
        ]


@dataclass
class Reading:
    """The training or the validation sources, which are read from their start as often as they are needed."""

    sources: Sequence[Source]
    flags: ReadFlags
    splits: list[str]  # those to look for in a dataset, best first
    spool: Path | None = None  # where a hub dataset's rows are kept while it is tokenized
    report: ReadReport = field(default_factory=ReadReport)  # of the latest pass


class RecordText(str):
    """A piece of the stream that is one whole record."""


def cleaned(text: str) -> str:
    return without_surrogates(text).replace("\r\n", "\n")


def read_each(reading: Reading, read: Callable[[Source, Reading], Iterator[T]]) -> Iterator[T]:
    """One pass over the sources. Unless a file is the only TEXT, what is unusable or private is skipped."""
    report = reading.report = ReadReport()
    for source in of_split(reading.sources, reading.splits):
        pieces = read(source, reading)
        if not source.alone:
            pieces = _without_private_keys(pieces, source, reading)
        try:
            first = next(pieces, None)
        except Error as error:
            # Folders of source code are full of .json files that are not records, nor even JSON.
            is_stray = not source.named and source.path.suffix in (".json", ".ipynb")
            if source.alone or not (is_stray or isinstance(error, UnusableFile)):
                raise
            why = getattr(error, "why", "broken JSON")
            if source.named:
                report.refused.append((f"Skipped {source.name} ({why}).", error))
            else:
                report.skip("file", f"({why})", source.name)
            continue
        if first is not None:
            report.read["file"] += 1
            yield from chain([first], pieces)
    if report.refused and not report.read["file"]:
        raise report.refused[0][1]
    cause = " ".join(report.skipped_lines()) or "It is empty."
    way_out = "Give a few pages at least. Of records, name the fields with --field."
    require(report.read["file"], f"found no text in {reading.sources[0].name}. {cause}\n{way_out}")


def _without_private_keys(pieces: Iterator[T], source: Source, reading: Reading) -> Iterator[T]:
    """They are looked for in the text as it is read. One costs its record or, in any other text, the whole file."""
    if not is_records(source):
        text = read_text(source, Reading([source], reading.flags, reading.splits))
        if any(PRIVATE_KEY.search(before[-50:] + piece) for before, piece in pairwise(chain([""], text))):
            raise UnusableFile(f"{source.name} has a private key in it. Name it alone to read it.", "private keys")
        yield from pieces
        return
    for piece in pieces:
        if PRIVATE_KEY.search(str(piece)):
            reading.report.skip("record", "with a private key", f"in {source.name}")
        else:
            yield piece


def with_json_recognised(source: Source, flags: ReadFlags) -> Source:
    """Where records are asked for, JSON is recognised under any name."""
    if source.kind == "text" and source.named and (flags.field or flags.form == "pairs"):
        opening = next(read_file(source.path, source.name, flags.encoding, []), "")
        if re.match(r'\s*\[?\s*{\s*"', opening):
            return replace(source, kind="json")
    return source


def read_text(source: Source, reading: Reading) -> Iterator[str]:
    """Yield its text in pieces."""
    flags = reading.flags
    source = with_json_recognised(source, flags)
    wants_other_field = source.named and flags.field not in ((), ("cells.source",))
    if source.kind == "built-in":
        yield END_OF_TEXT + built_in_text()
    elif source.kind == "text":
        pieces = read_file(source.path, source.name, flags.encoding, reading.report.notes)
        if first := next(pieces, ""):
            yield END_OF_TEXT + first
            yield from pieces
    elif source.kind == "notebook" and not wants_other_field:
        if text := cleaned(notebook_text(read_records(source, reading), source.name)):
            reading.report.saw("notebook", text)
            yield END_OF_TEXT + text
    elif source.kind == "ids":
        raise UnusableFile(f"{source.name} holds token ids, which cannot be mixed with text. Give one kind.", "ids")
    else:
        records = read_records(source, reading, None if _stand_alone(source, flags) else is_named_turn)
        for number, (record, names) in enumerate(with_text_fields(records, source, reading), start=1):
            parts = [field_text(record, name) for name in names]
            if text := cleaned("\n".join(filter(None, parts))):
                reading.report.saw("record", text)
                yield RecordText(END_OF_TEXT + text)
            else:
                reading.report.skip("record", "with no text", f"record {number} of {source.name}")


def _stand_alone(source: Source, flags: ReadFlags) -> bool:
    """Whether its records stay apart, even if they look like the turns of a chat."""
    return bool(flags.field) or flags.form == "lines" or source.kind == "hub"


def with_text_fields(records: Iterator[Any], source: Source, reading: Reading) -> Iterator[tuple[Any, list[str]]]:
    """Each record, with the fields that have its text."""
    if not _stand_alone(source, reading.flags):
        records = with_turns_joined(records)
    first_few, records = peek(records)
    if not first_few:
        return
    names = [choose_field(first_few, name, source) for name in reading.flags.field or [None]]
    layout = layout_of(first_few[0]) if isinstance(first_few[0], dict) else []
    if not reading.flags.field and names[0] in layout:
        names = layout  # a question never goes without its answer, though that may have no words in it
    reading.report.fields |= dict.fromkeys(filter(None, names))
    for record in records:
        if isinstance(record, dict):
            reading.report.saw_unused(unused_in(record, names))
        yield record, names


def read_records(source: Source, reading: Reading, grouped: Callable[[Any], object] | None = None) -> Iterator[Any]:
    if source.revision and reading.spool:
        yield from spooled_records(source, reading.splits, reading.spool)
    elif source.kind == "hub":
        yield from hub_records(source, reading.splits, Position())
    elif source.kind in ("parquet", "arrow"):
        yield from arrow_records(source)
    else:
        flags, notes = reading.flags, reading.report.notes
        encoding = find_encoding(source.path, source.name, flags.encoding, notes)
        if source.kind == "table":
            yield from table_records(source, encoding, flags.field[-1] if flags.field else None, notes)
        else:
            yield from json_file_records(source, encoding, grouped)


def of_split(sources: Sequence[Source], splits: list[str]) -> list[Source]:
    """Of each dataset that has splits, keep the first of `splits` that it has."""
    available = defaultdict(set)
    for source in sources:
        if source.split:
            available[source.dataset].add(source.split)
    chosen = {}
    for folder, its_splits in available.items():
        chosen[folder] = next((split for split in splits if split in its_splits), None)
        only = ", ".join(sorted(its_splits))
        require(chosen[folder], f"{folder} has no split {splits[0]}, only {only}. Use --split.")
    used = [source for source in sources if source.kind != "unused"]
    if chosen and "train" not in chosen.values():  # a folder's other files go with its training text
        used = [source for source in used if source.named or source.split]
    return [source for source in used if not source.split or source.split == chosen[source.dataset]]
