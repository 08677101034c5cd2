"""All sources as one stream of text, with end-of-text before each document."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from gptlet.data.characters import CHUNK, Unfit, find_encoding, open_text
from gptlet.data.fields import choose_field, text_of
from gptlet.data.records import Number, arrow_records, hub_records, json_records, notebook_text, pandas_rows
from gptlet.data.sources import Source, built_in_text
from gptlet.data.tables import table_records
from gptlet.data.tokenizer import END_OF_TEXT
from gptlet.errors import Error, require
from gptlet.settings import ReadSettings
from gptlet.terminal import plural


@dataclass
class Summary:
    """What a pass over the sources read, guessed and skipped."""

    files: int = 0
    records: int = 0
    record_characters: int = 0
    empty_records: int = 0
    notebooks: int = 0
    opening: str = ""  # of the first record or notebook
    remarks: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # each with the first file that used it
    guesses: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    damaged: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def document(self, text: str) -> str:
        if not text.isascii():  # JSON can spell half a surrogate pair, which UTF-8 cannot
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        self.opening = self.opening or text[:60]
        return END_OF_TEXT + text.replace("\r\n", "\n")

    def lines(self) -> list[str]:
        lines = self.remarks[:3] + [f"There are {len(self.remarks) - 3:,} more such remarks."] * (len(self.remarks) > 3)
        begins = f" The first begins {self.opening!r}."
        if self.notebooks:
            lines.append(f"Read the cells of {plural(self.notebooks, 'notebook')}.{'' if self.records else begins}")
        if self.records:
            where = " in {1}" if len(self.fields) > 1 else ""
            names = ", ".join(("{0!r}" + where).format(*each) for each in self.fields.items() if each[0])
            empty = f", and skipped {self.empty_records:,} with no text" if self.empty_records else ""
            lines.append(f"Read {plural(self.records, 'record')}{names and f' from field {names}'}{empty}.{begins}")
            if self.record_characters < 100 * self.records:
                lines.append(
                    "The records are short, and each is its own document. If they are the lines "
                    "of one text, save them as a plain text file."
                )
        if self.files > 1:
            lines.append(f"Read {self.files:,} files.")
        for encoding, files in self.guesses.items():
            lines.append(
                f"Guessed the encoding {encoding} for {_some([name for name, _ in files])}, which "
                f"gives {files[0][1]!r}. If that is wrong, use --encoding."
            )
        if self.damaged:
            lines.append(
                f"{plural(self.damaged.total(), 'character')} in {_some(list(self.damaged))} could "
                "not be read, and became U+FFFD. If the file is not damaged, use --encoding."
            )
        for why, skipped in self.skipped.items():
            lines.append(f"Skipped {plural(len(skipped), 'file')} ({why}): {_some(skipped)}.")
        return lines


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def read_text(sources: Sequence[Source], settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[str]:
    """Yield the text in pieces. `splits` are those to look for in a hub dataset, best first."""
    unfit: list[Error] = []
    for source in of_split(sources, splits):
        pieces = _read_source(source, settings, splits, summary)
        try:
            first = next(pieces, None)
        except Error as error:
            # Folders of source code are full of .json files that are not records, nor even JSON.
            if source.named or not (isinstance(error, Unfit) or source.path.suffix in (".json", ".ipynb")):
                raise
            summary.skipped[getattr(error, "why", "broken JSON")].append(source.name)
            unfit.append(error)
            continue
        if first is not None:
            summary.files += 1
            for piece in chain([first], pieces):
                if "\ufffd" in piece and source.kind not in ("hub", "parquet", "arrow"):
                    summary.damaged[source.name] += piece.count("\ufffd")
                yield piece
    if not summary.files:
        empty = "has no record with text in it" if summary.empty_records else "is empty"
        cause = unfit[0] if unfit else f"{sources[0].name} {empty}. Give a few pages of text at least."
        raise Error(f"found no text: {cause}")


def _read_source(source: Source, settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[str]:
    if source.kind == "text" and source.named and settings.field:  # JSON under another name?
        with open_text(source, find_encoding(source, settings.encoding)[0]) as file:
            if re.match(r'\s*\[?\s*{\s*"', file.read(1000)):
                source = replace(source, kind="json")
    if source.kind == "built-in":
        yield END_OF_TEXT + built_in_text()
    elif source.kind == "text":
        with open_text(source, _encoding(source, settings, summary)) as file:
            if first := file.read(CHUNK).lstrip("\ufeff"):
                yield END_OF_TEXT + first
                yield from iter(lambda: file.read(CHUNK), "")
    elif source.kind == "notebook" and not (source.named and settings.field not in (None, "cells.source")):
        if text := notebook_text(read_records(source, settings, splits, summary), source.name):
            summary.notebooks += 1
            yield summary.document(text)
    elif source.kind == "ids":
        raise Unfit(f"{source.name} holds token ids, which cannot be mixed with text. Give one kind.", "token ids")
    else:
        records = read_records(source, settings, splits, summary)
        first_few = list(islice(records, 100))
        name = choose_field(first_few, settings.field, source) if first_few else ""
        summary.fields.setdefault(name, source.name)
        for record in chain(first_few, records):
            if text := text_of(record, name):
                summary.records += 1
                summary.record_characters += len(text)
                yield summary.document(text)
            else:
                summary.empty_records += 1


def read_records(source: Source, settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[Any]:
    if source.kind == "hub":
        yield from hub_records(source, splits)
    elif source.kind in ("parquet", "arrow"):
        yield from arrow_records(source)
    elif source.kind == "table":
        open_file = partial(open_text, source, _encoding(source, settings, summary))
        yield from table_records(open_file, source.name, settings.field, summary.remarks)
    else:
        with open_text(source, _encoding(source, settings, summary)) as file:
            for record in pandas_rows(json_records(file, source.name)):
                is_row = isinstance(record, list) and any(isinstance(cell, Number) for cell in record)
                yield {str(column): cell for column, cell in enumerate(record)} if is_row else record


def of_split(sources: Sequence[Source], splits: list[str]) -> list[Source]:
    """Of each saved dataset that has splits, keep the first of `splits` that it has."""
    available = defaultdict(set)
    for source in (source for source in sources if source.split):
        available[source.path.parents[1]].add(source.split)
    chosen = {folder: next((split for split in splits if split in its), None) for folder, its in available.items()}
    for folder, split in chosen.items():
        require(split, f"{folder} has no split {splits[0]}, only {', '.join(sorted(available[folder]))}. Use --split.")
    return [s for s in sources if s.kind != "unused" and (not s.split or s.split == chosen[s.path.parents[1]])]


def _encoding(source: Source, settings: ReadSettings, summary: Summary) -> str:
    encoding, example = find_encoding(source, settings.encoding)
    if example is not None:
        summary.guesses[encoding].append((source.name, example))
    return encoding
