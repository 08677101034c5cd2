"""All sources as one stream of text, with end-of-text before each document."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from gptlet.errors import Error, require
from gptlet.tokens.reading import UnusableFile, built_in_text, find_encoding, open_text, read_pieces
from gptlet.tokens.tokenizer import END_OF_TEXT, without_surrogates
from gptlet.toolbox.records.fields import choose_field, is_named_turn, text_of, with_turns_joined
from gptlet.toolbox.records.layouts import layout_of
from gptlet.toolbox.records.records import Number, arrow_records, json_records, notebook_text, pandas_rows
from gptlet.toolbox.records.report import ReadReport
from gptlet.toolbox.records.tables import table_records
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.hub_stream import hub_records
from gptlet.toolbox.sources.sources import Source

T = TypeVar("T")


class RecordText(str):
    """A piece of the stream that is one whole record."""


def cleaned(text: str) -> str:
    return without_surrogates(text).replace("\r\n", "\n")


def read_text(sources: Sequence[Source], settings: ReadFlags, splits: list[str], report: ReadReport) -> Iterator[str]:
    """Yield the text in pieces. `splits` are those to look for in a hub dataset, best first."""
    return read_each(sources, splits, report, lambda source: read_source(source, settings, splits, report))


def read_each(
    sources: Sequence[Source], splits: list[str], report: ReadReport, read: Callable[[Source], Iterator[T]]
) -> Iterator[T]:
    """All that `read` yields. Files that a folder brought in are skipped if they are unusable."""
    first_skipped = None
    for source in of_split(sources, splits):
        pieces = read(source)
        try:
            first = next(pieces, None)
        except Error as error:
            # Folders of source code are full of .json files that are not records, nor even JSON.
            may_skip = isinstance(error, UnusableFile) or source.path.suffix in (".json", ".ipynb")
            if source.named or not may_skip:
                raise
            report.skipped_files[getattr(error, "why", "broken JSON")].add(source.name)
            first_skipped = first_skipped or error
            continue
        if first is not None:
            report.files += 1
            yield from _counting_damage(chain([first], pieces), source, report)

    if report.files:
        return
    require(
        not report.skipped_pairs,
        f"no usable pair is left. {' '.join(report.skipped_pair_lines())}\n"
        "Name the fields with --form pairs --field QUESTION --field ANSWER, or read one with --form text --field NAME.",
    )
    require(not first_skipped, f"found no text: {first_skipped}")
    empty = "has no record with text in it" if report.empty_records else "is empty"
    raise Error(f"found no text: {sources[0].name} {empty}. Give a few pages of text at least.")


def _counting_damage(pieces: Iterator[T], source: Source, report: ReadReport) -> Iterator[T]:
    was_decoded = source.kind not in ("hub", "parquet", "arrow")
    for piece in pieces:
        if was_decoded and isinstance(piece, str) and "\ufffd" in piece:
            report.damaged[source.name] += piece.count("\ufffd")
        yield piece


def is_records(source: Source) -> bool:
    return source.kind in ("json", "table", "parquet", "arrow", "hub")


def with_json_recognised(source: Source, settings: ReadFlags) -> Source:
    """Where records are asked for, JSON is recognised under any name."""
    if source.kind == "text" and source.named and (settings.field or settings.form == "pairs"):
        encoding, _ = find_encoding(source.path, source.name, settings.encoding)
        with open_text(source.path, encoding) as file:
            if re.match(r'\s*\[?\s*{\s*"', file.read(1000)):
                return replace(source, kind="json")
    return source


def read_source(source: Source, settings: ReadFlags, splits: list[str], report: ReadReport) -> Iterator[str]:
    source = with_json_recognised(source, settings)
    wants_other_field = source.named and settings.field not in ((), ("cells.source",))
    if source.kind == "built-in":
        yield END_OF_TEXT + built_in_text()
    elif source.kind == "text":
        yield from _read_plain(source, settings, report)
    elif source.kind == "notebook" and not wants_other_field:
        if text := cleaned(notebook_text(read_records(source, settings, splits, report), source.name)):
            report.notebooks += 1
            report.saw(text)
            yield END_OF_TEXT + text
    elif source.kind == "ids":
        message = f"{source.name} holds token ids, which cannot be mixed with text. Give one kind."
        raise UnusableFile(message, "token ids")
    elif settings.field or settings.form == "lines" or source.kind == "hub":  # each record stands alone
        yield from read_fields(read_records(source, settings, splits, report), source, settings, report)
    else:
        records = read_records(source, settings, splits, report, grouped=is_named_turn)
        yield from read_fields(with_turns_joined(records), source, settings, report)


def _read_plain(source: Source, settings: ReadFlags, report: ReadReport) -> Iterator[str]:
    pieces = read_pieces(source.path, _encoding(source, settings, report))
    if first := next(pieces, ""):
        yield END_OF_TEXT + first
        yield from pieces


def read_fields(records: Iterator[Any], source: Source, settings: ReadFlags, report: ReadReport) -> Iterator[str]:
    first_few = list(islice(records, 100))
    if not first_few:
        return
    names = text_fields(first_few, source, settings)
    report.fields.setdefault(", ".join(names), source.name)
    for record in chain(first_few, records):
        parts = [text_of(record, name) for name in names]
        if text := cleaned("\n".join(filter(None, parts))):
            report.records += 1
            report.saw(text)
            report.saw_unused(record, names)
            yield RecordText(END_OF_TEXT + text)
        else:
            report.empty_records += 1


def text_fields(records: list[Any], source: Source, settings: ReadFlags) -> list[str]:
    """A question never goes without its answer, though that may have no words in it."""
    if settings.field:
        return [choose_field(records, name, source) for name in settings.field]
    chosen = choose_field(records, None, source)
    layout = layout_of(records[0]) if isinstance(records[0], dict) else []
    return layout if chosen in layout else [chosen]


def read_records(
    source: Source,
    settings: ReadFlags,
    splits: list[str],
    report: ReadReport,
    grouped: Callable[[Any], bool] | None = None,
) -> Iterator[Any]:
    if source.kind == "hub":
        yield from hub_records(source, splits)
    elif source.kind in ("parquet", "arrow"):
        yield from arrow_records(source)
    elif source.kind == "table":
        open_file = partial(open_text, source.path, _encoding(source, settings, report))
        field = settings.field[-1] if settings.field else None
        yield from table_records(open_file, source.name, field, report.remarks)
    else:
        with open_text(source.path, _encoding(source, settings, report)) as file:
            for record in pandas_rows(json_records(file, source.name, grouped)):
                is_row = isinstance(record, list) and any(isinstance(cell, Number) for cell in record)
                yield {str(column): cell for column, cell in enumerate(record)} if is_row else record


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


def _encoding(source: Source, settings: ReadFlags, report: ReadReport) -> str:
    encoding, word = find_encoding(source.path, source.name, settings.encoding)
    if word is not None:
        report.guesses[encoding][source.name] = word
    return encoding
