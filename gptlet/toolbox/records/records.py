"""Readers for formats made of records: JSON, notebooks and Arrow."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from gptlet.errors import Error, brief
from gptlet.tokens.reading import CHUNK, UnusableFile
from gptlet.toolbox.records.tables import MAX_RECORD, TOO_LARGE
from gptlet.toolbox.sources.sources import Source


class Number(str):
    """A JSON number, kept as it was typed."""


def json_records(file: TextIO, name: str, grouped: Callable[[Any], bool] | None = None) -> Iterator[Any]:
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
        return (
            dict(zip(map(str, table["columns"]), row, strict=False)) for row in table["data"] if isinstance(row, list)
        )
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
        raise Error(
            f"{source.name} is not readable as {source.kind.title()} ({brief(error)}). Get a new copy."
        ) from error
