"""gptlet.train(documents=...): the part of them that is used goes into a file, which is then a TEXT like any other."""

import json
import math
import numbers
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptlet.errors import Error, require
from gptlet.files import DRAFT, cache_folder
from gptlet.terminal import note
from gptlet.toolbox.chat.conversations import false_ratings
from gptlet.toolbox.chat.forms import are_pairs, read_conversations
from gptlet.toolbox.records.documents import Reading, with_text_fields
from gptlet.toolbox.records.fields import field_text, peek
from gptlet.toolbox.records.records import Number
from gptlet.toolbox.records.values import is_chat, used_keys, value_at
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.sources import Source

DOCUMENTS = "documents.json"
SOURCE = Source("documents", "json")


def is_from_memory(text: str) -> bool:
    """Such a file is gone when training ends, so a run keeps a copy."""
    return Path(text).name == DOCUMENTS and Path(text).parent.name.startswith(f".{DOCUMENTS}.")


@contextmanager
def as_file(documents: Iterable[Any], settings: ReadFlags) -> Iterator[Path]:
    """In a folder that only its owner can open. They are gone through once, so a generator will do."""
    with tempfile.TemporaryDirectory(DRAFT, f".{DOCUMENTS}.", cache_folder(), ignore_cleanup_errors=True) as folder:
        path = Path(folder, DOCUMENTS)
        enough = 64 * (settings.max_tokens or math.inf) + 10**6  # bytes. A generator may never end
        reading = Reading([SOURCE], settings, [])
        with open(path, "wb") as file:
            for number, record in enumerate(_used_parts(_items(documents), reading), start=1):
                file.write((b"[\n" if number == 1 else b",\n") + json.dumps(record, default=_refuse).encode())
                if file.tell() > enough:
                    break
            require(file.tell(), "documents is empty. A generator can be gone through only once, so make it again.")
            file.write(b"\n]\n")
        for line in reading.report.unused_lines():
            note(line)
        yield path


def _items(documents: Iterable[Any]) -> Iterator[Any]:
    if isinstance(documents, str):
        documents = [documents]
    elif hasattr(documents, "itertuples"):  # going through a DataFrame would give the names of its columns
        documents = documents.to_dict("records")  # type: ignore[attr-defined]
    is_a_list = isinstance(documents, Iterable) and not isinstance(documents, Mapping | bytes)
    require(is_a_list, f"documents cannot be of type {type(documents).__name__}. Give strings or records.")
    for number, item in enumerate(documents, start=1):
        plain = _plain(item)
        is_document = isinstance(plain, str | dict | list | None) and not isinstance(plain, Number)
        require(is_document, f"document {number:,} is of type {type(item).__name__}. Give strings or records.")
        yield "" if plain is None else plain  # which is counted as an empty record


def _plain(value: Any) -> Any:
    """As the JSON reader would give it. What is neither text nor a number, such as bytes or a date, stays as it is."""
    if isinstance(value, str | bool | None):
        return value
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and math.isnan(value)):
        return None  # as pandas spells an empty cell
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value.items() if isinstance(value, Mapping) else value._asdict().items()
        return {str(key): _plain(each) for key, each in items}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist") and type(value).__name__ not in ("datetime64", "timedelta64"):
        return _plain(value.tolist())
    return Number(value) if isinstance(value, numbers.Number) else value


def _used_parts(items: Iterator[Any], reading: Reading) -> Iterator[Any]:
    first_few, items = peek(items)
    is_auto = reading.flags.form == "auto" and not reading.flags.field
    if reading.flags.form == "pairs" or (is_auto and are_pairs(first_few)):
        for record, fields, _ in read_conversations(items, SOURCE, reading):
            marks = {mark: record[mark] for mark in false_ratings(record, fields)}
            used = [*fields, "follow_ups"] if "follow_ups" in record else fields
            yield {field: _without_extras(value_at(record, field)) for field in used} | marks
    else:
        for item, fields in with_text_fields(items, SOURCE, reading):
            yield {field: _text_or_misfit(item, field) for field in fields} if isinstance(item, dict) else item


def _without_extras(value: Any) -> Any:
    return [{key: turn[key] for key in used_keys(turn)} for turn in value] if is_chat(value) else value


def _text_or_misfit(record: dict[str, Any], field: str) -> Any:
    value = record.get(field)
    return field_text(record, field) if isinstance(value, str | list | dict | None) else value


def _refuse(value: object) -> None:
    raise Error(f"a document has a value of type {type(value).__name__} where its text should be. Make that a string.")
