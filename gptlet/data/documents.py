"""All sources as one stream of text, with end-of-text before each document."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from gptlet.data.characters import CHUNK, Unfit, find_encoding, open_text
from gptlet.data.fields import choose_field, text_of
from gptlet.data.records import Number, arrow_records, hub_records, json_records, notebook_text, pandas_rows
from gptlet.data.sources import Source, built_in_text
from gptlet.data.tables import table_records
from gptlet.data.tokenizer import END_OF_TEXT
from gptlet.errors import Error, require
from gptlet.settings import ReadSettings
from gptlet.terminal import plural

T = TypeVar("T")


@dataclass
class Summary:
    """What a pass over the sources read, guessed and skipped."""

    files: int = 0
    records: int = 0
    record_characters: int = 0
    empty_records: int = 0
    notebooks: int = 0
    items: int = 0  # of a list
    unusable: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # pairs, by what is wrong
    opening: str = ""  # of the first record or notebook
    remarks: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # each with the first file that used it
    guesses: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    damaged: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def cleaned(self, text: str) -> str:
        if not text.isascii():  # JSON can spell half a surrogate pair, which UTF-8 cannot
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text.replace("\r\n", "\n")

    def document(self, text: str) -> str:
        text = self.cleaned(text)
        self.opening = self.opening or text[:60]
        return END_OF_TEXT + text

    def unusable_lines(self) -> list[str]:
        return [f"Skipped {plural(len(its), 'record')} {why}: {_some(its)}." for why, its in self.unusable.items()][:5]

    def lines(self) -> list[str]:
        lines = self.remarks[:3] + [f"There are {len(self.remarks) - 3:,} more such remarks."] * (len(self.remarks) > 3)
        begins = f" The first begins {self.opening!r}."
        if self.notebooks:
            lines.append(f"Read the cells of {plural(self.notebooks, 'notebook')}.{'' if self.records else begins}")
        if self.items and not self.records:
            lines.append(f"Read {plural(self.items, 'line')}.{begins}")
        if self.records:
            where = " in {1}" if len(self.fields) > 1 else ""
            names = ", ".join(("{0!r}" + where).format(*each) for each in self.fields.items() if each[0])
            empty = f", and skipped {self.empty_records:,} with no text" if self.empty_records else ""
            lines.append(f"Read {plural(self.records, 'record')}{names and f' from field {names}'}{empty}.{begins}")
            if 0 < self.record_characters < 100 * self.records and not self.items:
                lines.append(
                    "The records are short, and each is its own document. If they are the lines "
                    "of one text, save them as a plain text file. If they are a list, try --form lines."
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
        return lines + self.unusable_lines()


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def read_text(sources: Sequence[Source], settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[str]:
    """Yield the text in pieces. `splits` are those to look for in a hub dataset, best first."""
    return read_each(sources, splits, summary, lambda source: read_source(source, settings, splits, summary))


def read_each(
    sources: Sequence[Source], splits: list[str], summary: Summary, read: Callable[[Source], Iterator[T]]
) -> Iterator[T]:
    """All that `read` yields. Files that a folder brought in are skipped if they are unfit."""
    unfit: list[Error] = []
    for source in of_split(sources, splits):
        pieces = read(source)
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
                if isinstance(piece, str) and "\ufffd" in piece and source.kind not in ("hub", "parquet", "arrow"):
                    summary.damaged[source.name] += piece.count("\ufffd")
                yield piece
    require(summary.files or not summary.unusable, f"no usable pair is left. {' '.join(summary.unusable_lines())}")
    if not summary.files:
        empty = "has no record with text in it" if summary.empty_records else "is empty"
        cause = unfit[0] if unfit else f"{sources[0].name} {empty}. Give a few pages of text at least."
        raise Error(f"found no text: {cause}")


def is_records(source: Source) -> bool:
    return source.kind in ("json", "table", "parquet", "arrow", "hub")


def as_json_if_so(source: Source, settings: ReadSettings) -> Source:
    """Where records are asked for, JSON is recognised under any name."""
    if source.kind == "text" and source.named and (settings.field or settings.form == "pairs"):
        with open_text(source, find_encoding(source, settings.encoding)[0]) as file:
            if re.match(r'\s*\[?\s*{\s*"', file.read(1000)):
                return replace(source, kind="json")
    return source


def read_source(source: Source, settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[str]:
    source = as_json_if_so(source, settings)
    if source.kind == "built-in":
        yield END_OF_TEXT + built_in_text()
    elif source.kind == "text":
        with open_text(source, _encoding(source, settings, summary)) as file:
            if first := file.read(CHUNK).lstrip("\ufeff"):
                yield END_OF_TEXT + first
                yield from iter(lambda: file.read(CHUNK), "")
    elif source.kind == "notebook" and not (source.named and settings.field not in ((), ("cells.source",))):
        if text := notebook_text(read_records(source, settings, splits, summary), source.name):
            summary.notebooks += 1
            yield summary.document(text)
    elif source.kind == "ids":
        raise Unfit(f"{source.name} holds token ids, which cannot be mixed with text. Give one kind.", "token ids")
    else:
        records = read_records(source, settings, splits, summary)
        first_few = list(islice(records, 100))
        names = [choose_field(first_few, name, source) for name in settings.field or [None] if first_few]
        summary.fields.setdefault(", ".join(names), source.name)
        for record in chain(first_few, records):
            if text := "\n".join(filter(None, (text_of(record, name) for name in names))):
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
        yield from table_records(open_file, source.name, (settings.field or [None])[-1], summary.remarks)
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
