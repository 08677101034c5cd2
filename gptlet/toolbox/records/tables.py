"""CSV and TSV. docs/data.md states the rule. (csv.Sniffer is led astray by prose.)"""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TextIO

from gptlet.errors import Error

MAX_RECORD = 100_000_000  # characters
TOO_LARGE = f"a record is over {MAX_RECORD:,} characters. Split it, or save it as plain text"
NUMBER = re.compile(r"[-+]?[\d.,:/ T-]*\d")  # or a date
KNOWN_NAMES = {"text", "prompt", "question", "instruction", "query", "input"}
ASIDE = re.compile(r"\s*$|# |sep=.$|```")  # lines above a table that are no part of it
ONE_COLUMN = "\x1f"  # a delimiter that no text has, since the commas of a lone column belong to its text


def _lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_RECORD + 1), "")


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _find_header(lines: list[str], wanted: str) -> tuple[int, str]:
    """The header's line, and the delimiter."""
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


def _require_names(header: list[str], name: str) -> None:
    cells = _filled(header)
    is_from_pandas = cells == [str(number) for number in range(len(cells))]
    if not is_from_pandas and any(NUMBER.fullmatch(cell) or len(cell.split()) >= 8 for cell in cells):
        raise Error(
            f"{name} seems to have no header row: it begins {', '.join(header)!r:.80}.\n"
            "Add a first line that names the columns or, if that is the header, name the text's column with --field."
        )


def table_records(
    open_file: Callable[[], AbstractContextManager[TextIO]], name: str, field: str | None, notes: list[str]
) -> Iterator[dict[str, str]]:
    """Stream the rows. Cells stay as typed: 007 and NA are text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    wanted, line = (field or "text").strip().lower(), 1
    try:
        with open_file() as file:
            head = list(islice(_lines(file), 200))
        start, delimiter = _find_header(head, wanted)
        [header] = list(csv.reader(head[start : start + 1], delimiter=delimiter)) or [[]]
        dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
        dialect["skipinitialspace"] = len(header) > 1 and all(cell[:1] == " " for cell in header[1:])
        with open_file() as file:
            if _has_bare_quotes(islice(_lines(file), start + 1, None), delimiter, len(header)):
                dialect["quoting"] = csv.QUOTE_NONE
                notes.append(f"In {name} each line is a row, and quotes are text, since some do not enclose a cell.")

        with open_file() as file:
            rows = csv.reader(islice(_lines(file), start, None), **dialect)
            header = [cell.strip() for cell in next(rows, [])]
            if not field and not {cell.lower() for cell in header} & KNOWN_NAMES:
                _require_names(header, name)
                notes.append(
                    f"Line {start + 1} of {name}, {', '.join(header)!r:.80}, was taken for its header. "
                    "If that is data, add a first line that names the columns, with text as the one to learn."
                )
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
