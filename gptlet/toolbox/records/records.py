"""Readers for formats made of records: JSON, notebooks, Arrow, and CSV and TSV tables."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from gptlet.errors import Error, brief
from gptlet.tokens.reading import CHUNK, UnusableFile, open_text
from gptlet.toolbox.sources.sources import Source

MAX_RECORD = 100_000_000  # characters
TOO_LARGE = f"a record is over {MAX_RECORD:,} characters. Split it, or save it as plain text"
NUMBER = re.compile(r"[-+]?[\d.,:/ T-]*\d")  # or a date
KNOWN_NAMES = {"text", "prompt", "question", "instruction", "query", "input", "content", "message"}
ASIDE = re.compile(r"\s*$|# |sep=.$|```")  # lines above a table that are no part of it
ONE_COLUMN = "\x1f"  # a delimiter that no text has, since the commas of a lone column belong to its text


class Number(str):
    """A JSON number, kept as it was typed."""


def json_file_records(source: Source, encoding: str, grouped: Callable[[Any], object] | None) -> Iterator[Any]:
    """A list that has a number in it is a row of a table, whose columns have no names."""
    with open_text(source.path, encoding) as file:
        for record in pandas_rows(json_records(file, source.name, grouped)):
            is_row = isinstance(record, list) and any(isinstance(cell, Number) for cell in record)
            yield {str(column): cell for column, cell in enumerate(record)} if is_row else record


def json_records(file: TextIO, name: str, grouped: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """Stream JSON Lines or a JSON list. Both are just values, with a little punctuation between.

    A list comes as one value from its first item that is `grouped` on, as the messages of a chat do.
    """
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
    gap = re.compile(r"[\s,\ufeff\x1a]*")
    text, at = "", 0  # the buffer, and how much of it has been parsed
    lines_before = 0
    in_list = False
    group: list[Any] = []
    more = True  # whether the file may go on past the buffer
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_list else "[", at):
            at, in_list = at + 1, not in_list
            if group:
                yield group
                group = []
            continue
        if at == len(text) and not more and not in_list:
            return
        try:
            record, end = decoder.raw_decode(text, at)
            if end < len(text) or not more:
                at = end
                if in_list and grouped and (group or grouped(record)):
                    group.append(record)
                else:
                    yield record
                continue
            fault = None
        except json.JSONDecodeError as error:
            # A fault with a line end after it is real; any other may only be the buffer's end.
            real = not more or text.find("\n", error.pos) >= 0
            fault = f"broken JSON ({error.msg.removesuffix(' at')}). Correct or remove it" if real else None
            at = error.pos if real and in_list else at
        except RecursionError:
            fault = "JSON is nested too deeply (the limit is over 500 levels). Flatten it"
        if fault or len(text) - at > MAX_RECORD:
            line = lines_before + text.count("\n", 0, at) + 1
            raise Error(f"{name}, line {line}: {fault or TOO_LARGE}.")
        lines_before += text.count("\n", 0, at)
        pending = len(text) - at
        fresh = file.read(max(CHUNK, min(pending, MAX_RECORD + 1 - pending)))
        text, at, more = text[at:] + fresh, 0, bool(fresh)


def pandas_rows(records: Iterator[Any]) -> Iterator[Any]:
    """DataFrame.to_json writes a whole table as one object, in one of several layouts. Other records pass through."""
    first_two = list(islice(records, 2))
    if len(first_two) != 1 or not isinstance(table := first_two[0], dict) or not table:
        return chain(first_two, records)

    def is_by_row(value: Any) -> bool:
        return isinstance(value, dict) and all(key.isdigit() for key in value)

    if is_by_row(table):
        return iter(table.values())
    if all(map(is_by_row, table.values())):
        return ({name: column.get(row) for name, column in table.items()} for row in next(iter(table.values())))
    if isinstance(table.get("data"), list) and isinstance(table.get("columns"), list):
        names = list(map(str, table["columns"]))
        return (dict(zip(names, row, strict=False)) for row in table["data"] if isinstance(row, list))
    if table.keys() == {"schema", "data"} and isinstance(table["data"], list):
        return iter(table["data"])
    return iter([table])


def notebook_text(records: Iterator[Any], name: str) -> str:
    """The source of its cells, without their output."""
    notebook = next(records, None)
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise UnusableFile(f"{name} is not a notebook of format 4. Open it in Jupyter, and save it.", "not a notebook")
    texts = ["".join(map(str, cell.get("source") or "")) for cell in cells]
    return "\n\n".join(filter(None, texts))


def arrow_records(source: Source) -> Iterator[dict[str, Any]]:
    """Parquet, Feather, and the Arrow streams of datasets' save_to_disk."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with open(source.path, "rb") as file:
            if source.kind == "parquet":
                batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(256)
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise Error(f"{source.name} is not readable as {source.kind.title()} ({brief(error)}).") from error


def table_records(source: Source, encoding: str, field: str | None, notes: list[str]) -> Iterator[dict[str, str]]:
    """Stream the rows. Cells stay as typed: 007 and NA are text."""

    def lines_from(start: int) -> Iterator[str]:
        with open_text(source.path, encoding) as file:
            yield from islice(iter(lambda: file.readline(MAX_RECORD + 1), ""), start, None)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    name, wanted, line = source.name, (field or "text").strip().lower(), 1
    try:
        head = list(islice(lines_from(0), 200))
        start, delimiter = _find_header(head, wanted)
        [header] = list(csv.reader(head[start : start + 1], delimiter=delimiter)) or [[]]
        dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
        dialect["skipinitialspace"] = len(header) > 1 and all(cell[:1] == " " for cell in header[1:])
        if _has_bare_quotes(lines_from(start + 1), delimiter, len(header)):
            dialect["quoting"] = csv.QUOTE_NONE
            notes.append(f"In {name} each line is a row, and quotes are text, since some do not enclose a cell.")

        rows = csv.reader(lines_from(start), **dialect)
        header = [cell.strip() for cell in next(rows, [])]
        if not field and not {cell.lower() for cell in header} & KNOWN_NAMES:
            notes.append(_header_note(header, name))
        columns = {name: header.index(name) for name in header}  # of equal names, the first wins
        line = start + rows.line_num + 1
        for row in rows:
            if _filled(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            if _filled(row):
                yield {name: row[column] for name, column in columns.items() if column < len(row)}
            line = start + rows.line_num + 1
    except csv.Error as error:
        way_out = 'Put such cells in "quotes", and double any quote inside them'
        fault = TOO_LARGE if "limit" in str(error) else f"broken row ({error}). {way_out}"
        raise Error(f"{name}, line {line}: {fault}.") from error


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _find_header(lines: list[str], wanted: str) -> tuple[int, str]:
    """The header's line, and its delimiter: the one that it has most of. csv.Sniffer is led astray by prose."""
    first = next((at for at, line in enumerate(lines) if not ASIDE.match(line)), 0)
    for at, line in islice(enumerate(lines), first, first + 20):
        unquoted = re.sub('"[^"]*"', "", line)
        delimiter = max("\t;|,", key=unquoted.count)
        [row] = csv.reader([line], delimiter=delimiter)
        below = [each for each in csv.reader(lines[at + 1 :], delimiter=delimiter) if _filled(each)]
        if _filled(row[1:]):
            if _heads_a_table(row, below, is_under_a_title=at > first):
                return at, delimiter
            break
        # The line has one cell with text in it: a title, or the header of a lone column.
        has_delimiter = len(row) > 1
        if has_delimiter and all(len(each) > 1 and not _filled(each[1:]) for each in below):
            return at, delimiter
        begins_a_block = at == first or not lines[at - 1].strip()
        if begins_a_block and [cell.lower() for cell in _filled(row)] == [wanted]:
            return at, delimiter if has_delimiter else ONE_COLUMN
    return first, ONE_COLUMN


def _heads_a_table(row: list[str], below: list[list[str]], is_under_a_title: bool) -> bool:
    rows = below[:-1] or below  # the last may be cut off
    if is_under_a_title:  # every row must fit, or this could be a lone column whose text has commas
        return bool(rows) and all(len(each) == len(row) for each in rows)
    with_several_cells = sum(len(each) > 1 for each in rows)
    return with_several_cells >= len(rows) / 2


def _has_bare_quotes(lines: Iterator[str], delimiter: str, width: int) -> bool:
    """Spreadsheets quote cells, but most programs that write a TSV never do, and their quotes are text."""
    unclosed = False
    for line in lines:
        if '"' in line:
            try:
                next(csv.reader([line], delimiter=delimiter, strict=True))
            except csv.Error as error:
                if delimiter == "\t" and "expected after" in str(error) and not unclosed:
                    return True
                unclosed = True
        if line.strip() and line.count(delimiter) != width - 1:
            return False
    return unclosed and width > 1


def _header_note(header: list[str], name: str) -> str:
    """On a header of unknown names. One that looks like data is refused."""
    cells, quoted = _filled(header), f"{', '.join(header)!r:.80}"
    way_out = "add a first line that names the columns, with text as the one to learn."
    is_from_pandas = cells == [str(number) for number in range(len(cells))]
    if not is_from_pandas and any(NUMBER.fullmatch(cell) or len(cell.split()) >= 8 for cell in cells):
        raise Error(f"{name} seems to have no header row: it begins {quoted}. Give --field, or {way_out}")
    return f"A line of {name}, {quoted}, was taken for its header. If that is data, {way_out}"
