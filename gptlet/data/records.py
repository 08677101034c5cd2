"""Readers for formats made of records, and the search for the field that holds their text."""

import csv
import io
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from gptlet.data.characters import CHUNK, Unfit
from gptlet.data.sources import Source, hub_name
from gptlet.errors import Error, brief, require

LARGEST_RECORD = 100_000_000  # characters
DEEPEST_FIELD = 20
TOO_LARGE = f"a record is over {LARGEST_RECORD:,} characters. Split it, or save it as plain text"


class Number(str):
    """A JSON number, kept as it was typed."""


def json_records(file: TextIO, name: str) -> Iterator[Any]:
    """Stream JSON Lines or a JSON list. Both are just values, with a little punctuation between."""
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
    gap = re.compile(r"[\s,\ufeff\x1a]*")
    text, at, lines_before, in_list, more = "", 0, 0, False, True
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_list else "[", at):
            at, in_list = at + 1, not in_list
            continue
        if at == len(text) and not more and not in_list:
            return
        try:
            record, end = decoder.raw_decode(text, at)
            if end < len(text) or not more:
                at = end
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
        if fault or len(text) - at > LARGEST_RECORD:
            line = lines_before + text.count("\n", 0, at) + 1
            raise Error(f"{name}, line {line}: {fault or TOO_LARGE}.")
        lines_before += text.count("\n", 0, at)
        pending = len(text) - at
        fresh = file.read(max(CHUNK, min(pending, LARGEST_RECORD + 1 - pending)))
        text, at, more = text[at:] + fresh, 0, bool(fresh)


def table_records(file: TextIO, name: str, field: str | None) -> Iterator[dict[str, str]]:
    """Stream a CSV or TSV file. Cells stay as typed: 007 and NA are text."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    head = file.read(CHUNK) + file.readline(LARGEST_RECORD)
    dialect, header_row = _table_layout(head, (field or "text").lower(), ".tsv" in name.lower())
    lines = chain(io.StringIO(head), iter(lambda: file.readline(LARGEST_RECORD + 1), ""))
    rows = csv.reader(lines, **dialect)
    line = 1
    try:
        header = [cell.strip() for cell in next(islice(rows, header_row, None), [])]
        line = rows.line_num + 1
        require(
            field or all(len(cell.split()) < 8 for cell in header) or "text" in map(str.lower, header),
            f"{name} seems to have no header row. Add a first line that names the columns.",
        )
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            if any(cell.strip() for cell in row):
                yield dict(reversed(list(zip(header, row, strict=False))))
            line = rows.line_num + 1
    except csv.Error as error:
        way_out = 'Put such cells in "quotes", and double any quote inside them'
        fault = TOO_LARGE if "limit" in str(error) else f"broken row ({error}). {way_out}"
        raise Error(f"{name}, line {line}: {fault}.") from error


def _table_layout(head: str, wanted: str, tabs: bool) -> tuple[dict[str, Any], int]:
    """The dialect, and which row is the header. (csv.Sniffer is led astray by prose.)"""
    layouts = []
    for delimiter in "\t,;|" if tabs else ",;\t|":
        rows = list(islice(csv.reader(io.StringIO(head), delimiter=delimiter), 50))
        widths = Counter(len(row) for row in rows if any(row))
        width, votes = widths.most_common(1)[0] if widths else (0, 0)
        named = [i for i, row in enumerate(rows[:10]) if wanted in [c.strip().lower() for c in row]]
        full = [i for i, row in enumerate(rows) if sum(map(bool, row)) >= max(2, width - 1)]
        start = named[0] if named else full[0] if full and width > 1 else 0
        header = rows[start] if rows else []
        score = (bool(named), len(header) > 1, votes * (len(header) == width))
        layouts.append((score, delimiter, start, header))
    _, delimiter, start, header = max(layouts, key=lambda layout: layout[0])

    # With one column there is no delimiter: its commas belong to the text.
    dialect: dict[str, Any] = {"delimiter": delimiter if len(header) > 1 else "\x1f", "strict": True}
    dialect["skipinitialspace"] = len(header) > 1 and all(cell[:1] == " " for cell in header[1:])
    if delimiter == "\t":  # spreadsheets quote the cells of a TSV, but most programs never do
        try:
            list(csv.reader(io.StringIO(head), **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect, start


def parquet_records(source: Source) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with open(source.path, "rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(256):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise Error(f"{source.name} is not readable as Parquet ({brief(error)}). Get a new copy.") from error


def hub_records(source: Source, splits: list[str]) -> Iterator[dict[str, Any]]:
    """Stream the first of `splits` that the dataset has."""
    import datasets
    import huggingface_hub

    name, config = hub_name(source)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        if not Path(name).is_dir():  # with no network this fails at once, and datasets does not
            huggingface_hub.dataset_info(name, timeout=10)
        dataset = datasets.load_dataset(name, config, streaming=True)
        split = next((split for split in splits if split in dataset), None)
        require(split, f"{source.name} has no split {splits[0]}, only {', '.join(dataset)}. Use --split.")
        yield from dataset[split]
    except Error:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and re.match("Config name is missing|BuilderConfig .* not found", str(error)):
            configs = datasets.get_dataset_config_names(name)
            listed = ", ".join(configs[:30]) + (f" and {len(configs) - 30:,} more" if configs[30:] else "")
            raise Error(f"{name} has the configs {listed}.\nName one, as in hf:{name}:{configs[0]}.") from error
        raise Error(
            f"the dataset {name} could not be read ({brief(error)}).\n"
            "Check the network and the name, which is hf:OWNER/NAME or hf:OWNER/NAME:CONFIG."
        ) from error


def _strings(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Every string in a record, under a name like messages.content."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list) and depth < DEEPEST_FIELD:
        for item in value:
            yield from _strings(item, path, depth + 1)
    elif isinstance(value, dict) and depth < DEEPEST_FIELD:
        for key, item in value.items():
            name = "*" if depth and len(key) >= 32 else key  # such a key is an id
            yield from _strings(item, f"{path}.{name}" if path else name, depth + 1)


def _pick(value: Any, keys: list[str], depth: int = 0) -> list[str]:
    if isinstance(value, list) and depth < DEEPEST_FIELD:
        texts = [text for item in value for text in _pick(item, keys, depth + 1)]
        # One message may be a list of parts, such as ["a ", {"type": "bold", "text": "word"}].
        in_parts = not keys and {str, dict} <= set(map(type, value))
        return ["".join(texts)] if in_parts else texts
    if isinstance(value, dict) and depth < DEEPEST_FIELD:
        key, *rest = keys or ["text"]
        chosen = (item for name, item in value.items() if key in ("*", name.lower()))
        return [text for item in chosen for text in _pick(item, rest, depth + 1)]
    return [value] if isinstance(value, str) and value and not keys else []


def text_of(record: Any, field: str) -> str:
    """Several strings under one name, as the turns of a chat are, get a line each."""
    if isinstance(record, dict) and isinstance(record.get(field), str):
        return record[field]
    return "\n".join(_pick(record, field.lower().split(".") if isinstance(record, dict) else []))


def choose_field(records: list[Any], given: str | None, source: Source) -> str:
    values = defaultdict(list)
    for record in records:
        for path, text in _strings(record):
            values[path].append(text)
    keys = [*values, *(key for record in records if isinstance(record, dict) for key in record)]
    wanted = given or "text"
    for key in sorted(keys, key=lambda key: key != wanted):
        if key.strip().lower() == wanted.strip().lower():
            return key

    if any(text_of(record, wanted) for record in records):
        return wanted

    words = re.compile(r"[^\W\d]\S? [^\W\d]|[^\x00-\x7f]{8}")
    strings = [key for key, texts in values.items() if not isinstance(texts[0], Number)]
    prose = [key for key in strings if any(words.search(text[:1000]) for text in values[key])]
    # A lone object in a folder is more likely a package.json than a text.
    for candidates in (prose, strings) if not given and (source.named or len(records) > 1) else ():
        if len(candidates) == 1:
            return candidates[0]
    fields = ", ".join(key[:60] for key in islice(dict.fromkeys([*prose, *keys]), 12)) or "none"
    raise Unfit(
        f"{source.name} has no field {wanted!r}. Its fields are: {fields}. Choose one with --field.",
        f"no field {wanted!r}" + (f"; --field can choose among {', '.join(prose[:4])}" if prose[1:] else ""),
    )
