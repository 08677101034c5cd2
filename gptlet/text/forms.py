"""Sources as separate examples, and not as one stream: questions with their answers, or the lines of a list."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from gptlet.errors import Error, require
from gptlet.settings import ReadSettings
from gptlet.text.characters import UnusableFile
from gptlet.text.documents import (
    cleaned,
    is_records,
    of_split,
    read_each,
    read_records,
    read_source,
    with_json_recognised,
)
from gptlet.text.fields import choose_field, text_of
from gptlet.text.report import ReadReport
from gptlet.text.sources import Source
from gptlet.text.tables import MAX_RECORD, TOO_LARGE
from gptlet.text.template import END_OF_TEXT, Exchange, exchanges

Example = list[Exchange]
# The last field is the answer, and those before it are the question. Any but the first and the last may be absent.
PAIRS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "input", "output"),
]
# With --form pairs these are known too. --form auto leaves them to be read as text.
ALL_LAYOUTS = [*PAIRS, ("messages",), ("conversations",), ("instruction", "context", "response"), ("input", "output")]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def _layout(records: list[Any], layouts: list[tuple[str, ...]]) -> list[str]:
    """The fields of the first layout that the records have, spelt as they spell them."""
    keys = {key.strip().lower(): key for record in records if isinstance(record, dict) for key in record}
    layout = next((layout for layout in layouts if {layout[0], layout[-1]} <= keys.keys()), ())
    return [keys[name] for name in layout if name in keys]


def find_form(sources: Sequence[Source], settings: ReadSettings, layouts: list[tuple[str, ...]] = PAIRS) -> str:
    """--form auto is pairs if every source has records in one of `layouts`, and else text."""
    if settings.form != "auto":
        return settings.form
    if settings.field:
        return "text"
    form, splits = "text", [settings.split or "train"]
    for source in of_split(sources, splits):
        if not source.named and source.path.stem.lower() in ("readme", "license"):
            continue
        try:
            if not is_records(source):
                next(read_source(source, settings, splits, ReadReport()), None)  # which raises for a picture
                return "text"
            records = list(islice(read_records(source, settings, splits, ReadReport()), 100))
        except Error:  # the reading proper skips it, or reports it
            continue
        if _layout(records, [("text",)]) or not _layout(records, layouts):
            return "text"
        form = "pairs"
    return form


def read_examples(
    sources: Sequence[Source], settings: ReadSettings, splits: list[str], report: ReadReport
) -> Iterator[Example]:
    read = _pairs if settings.form == "pairs" else _lines
    return read_each(sources, splits, report, lambda source: read(source, settings, splits, report))


def _lines(source: Source, settings: ReadSettings, splits: list[str], report: ReadReport) -> Iterator[Example]:
    """A record is one item, however many lines it has."""
    pieces = read_source(source, settings, splits, report)
    if is_records(with_json_recognised(source, settings)):
        items: Iterator[str] = (piece.removeprefix(END_OF_TEXT) for piece in pieces)
    else:
        items = _split_lines(pieces, source)
    for item in filter(str.strip, items):
        report.examples += 1
        report.saw(item)
        yield [Exchange("", item)]


def _split_lines(pieces: Iterator[str], source: Source) -> Iterator[str]:
    rest = ""
    for piece in chain(pieces, ["\n"]):
        *lines, rest = (rest + piece).replace(END_OF_TEXT, "\n").split("\n")
        require(len(rest) <= MAX_RECORD, f"{source.name}: {TOO_LARGE}.")
        yield from lines


def _pairs(source: Source, settings: ReadSettings, splits: list[str], report: ReadReport) -> Iterator[Example]:
    source = with_json_recognised(source, settings)
    if not is_records(source):
        raise UnusableFile(
            f"{source.name} does not hold records. Give pairs as .jsonl, .json, .csv or .parquet.", "no pairs"
        )
    records = map(_as_dict, read_records(source, settings, splits, report))
    first_few = list(islice(records, 100))
    if not first_few:
        return
    fields = _pair_fields(first_few, source, settings)
    report.fields.setdefault(", ".join(fields), source.name)
    for number, record in enumerate(chain(first_few, records), start=1):
        turns = _turns(record, fields)
        if fault := _fault(turns):
            report.skipped_pairs[fault].append(f"record {number} of {source.name}")
            continue
        turns = [(ROLES[role], cleaned(content)) for role, content in turns]
        report.records += 1
        report.examples += 1
        report.saw(turns[0][1])
        yield exchanges(turns)


def _as_dict(record: Any) -> dict[str, Any]:
    if isinstance(record, list) and len(record) == 2 and all(isinstance(each, str) for each in record):
        return {"prompt": record[0], "completion": record[1]}
    return record if isinstance(record, dict) else {}


def _pair_fields(records: list[dict[str, Any]], source: Source, settings: ReadSettings) -> list[str]:
    fields = [choose_field(records, name, source) for name in settings.field] or _layout(records, ALL_LAYOUTS)
    is_chat = len(fields) == 1 and any(_is_turns(record.get(fields[0])) for record in records)
    if len(fields) > 1 or is_chat:
        return fields
    keys = dict.fromkeys(key for record in records for key in record)
    raise UnusableFile(
        f"{source.name} has no question and answer that gptlet knows. "
        f"Its fields are: {', '.join(keys)[:200] or 'none'}.\n"
        "Name them with --field QUESTION --field ANSWER.",
        "no pairs",
    )


def _fault(turns: list[tuple[str, str]]) -> str:
    """Why these turns cannot be learned from, if they cannot."""
    for role, _ in turns:
        if role not in ROLES:
            return f"with the unknown role {role[:40]!r}"
    answers = [content for role, content in turns if ROLES[role] == "assistant"]
    return "" if answers and all(map(str.strip, answers)) else "with no answer"


def _is_turns(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def _content(record: dict[str, Any], field: str) -> str:
    """An answer may well be a number, or true or false."""
    value = record.get(field)
    if isinstance(value, bool | int | float):
        return "" if math.isnan(value) else str(value).lower()  # NaN is pandas' empty cell
    return text_of(record, field)


def _turns(record: dict[str, Any], fields: list[str]) -> list[tuple[str, str]]:
    turns: list[tuple[str, str]] = []
    question: list[str] = []
    for field in fields:
        if _is_turns(record.get(field)):
            for turn in record[field]:
                role = str(turn.get("role") or turn.get("from")).lower()
                turns.append((role, _content(turn, "content") or _content(turn, "value")))
        elif field != fields[-1]:
            question.append(_content(record, field))
        else:
            turns.append(("assistant", _content(record, field)))
    if question:
        turns.insert(0, ("user", "\n".join(filter(None, question))))
    return turns
