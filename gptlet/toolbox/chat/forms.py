"""Sources as separate examples, and not as one stream: conversations, or the lines of a list."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from gptlet.errors import Error, require
from gptlet.tokens.reading import UnusableFile
from gptlet.tokens.tokenizer import END_OF_TEXT
from gptlet.toolbox.chat import conversations
from gptlet.toolbox.chat.conversations import UnusableRecord
from gptlet.toolbox.chat.template import Exchange, Turn, exchanges
from gptlet.toolbox.records import layouts
from gptlet.toolbox.records.documents import (
    cleaned,
    is_records,
    of_split,
    read_each,
    read_records,
    read_source,
    with_json_recognised,
)
from gptlet.toolbox.records.fields import choose_field
from gptlet.toolbox.records.layouts import Record, layout_of, usual
from gptlet.toolbox.records.report import ReadReport
from gptlet.toolbox.records.tables import MAX_RECORD, TOO_LARGE
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.sources import Source, is_binary

Example = list[Exchange]


def find_form(sources: Sequence[Source], settings: ReadFlags) -> str:
    """--form auto is pairs if every file that is named holds conversations and, in a folder, most of the bytes do."""
    if settings.form != "auto":
        return settings.form
    if settings.field:
        return "text"
    splits = [settings.split or "train"]
    sources = of_split(sources, splits)
    of_pairs = {source for source in sources if is_records(source) and _holds_pairs(source, settings, splits)}
    others = [source for source in sources if source not in of_pairs]
    if not of_pairs or any(source.named for source in others):
        return "text"
    texts = [each for each in others if each.path.stem.lower() not in ("readme", "license") and each.kind != "json"]
    text_bytes = sum(source.path.stat().st_size for source in texts if is_records(source) or not is_binary(source))
    return "pairs" if sum(source.path.stat().st_size for source in of_pairs) >= text_bytes else "text"


def _holds_pairs(source: Source, settings: ReadFlags, splits: list[str]) -> bool:
    try:
        return are_pairs(list(islice(_records(source, settings, splits, ReadReport()), 100)))
    except Error:  # the reading proper skips it, or reports it
        return False


def are_pairs(records: list[Record]) -> bool:
    """Not if they have a text field, nor if their chats are between named people."""
    if any(usual(key) == "text" for record in records for key in record):
        return False
    for record in records:
        if fields := layout_of(record):
            last = record[fields[-1]]
            if not layouts.is_chat(last) or any(map(layouts.has_known_role, last)):
                return True
    return False


def read_examples(
    sources: Sequence[Source], settings: ReadFlags, splits: list[str], report: ReadReport
) -> Iterator[Example]:
    read = _pairs if settings.form == "pairs" else _lines
    return read_each(sources, splits, report, lambda source: read(source, settings, splits, report))


def _lines(source: Source, settings: ReadFlags, splits: list[str], report: ReadReport) -> Iterator[Example]:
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


def _records(source: Source, settings: ReadFlags, splits: list[str], report: ReadReport) -> Iterator[Record]:
    values = read_records(source, settings, splits, report, grouped=layouts.has_known_role)
    return as_records(values, settings)


def as_records(values: Iterable[Any], settings: ReadFlags) -> Iterator[Record]:
    """A dotted --field finds its own way into what is nested."""
    for value in values:
        if isinstance(value, dict) and any("." in field for field in settings.field):
            yield value
        else:
            yield from layouts.flattened(value)


def _pairs(source: Source, settings: ReadFlags, splits: list[str], report: ReadReport) -> Iterator[Example]:
    source = with_json_recognised(source, settings)
    if not is_records(source):
        raise UnusableFile(
            f"{source.name} does not hold records. Give pairs as .jsonl, .json, .csv or .parquet.", "no pairs"
        )
    for _, _, turns in read_conversations(_records(source, settings, splits, report), source, settings, report):
        if turns:
            yield exchanges(turns)


def read_conversations(
    records: Iterator[Record], source: Source, settings: ReadFlags, report: ReadReport
) -> Iterator[tuple[Record, list[str], list[Turn]]]:
    """Each record with its layout and its turns, of which one that is skipped has none."""
    first_few = list(islice(records, 100))
    if not first_few:
        return
    _require_pairs(first_few, source, settings)
    first_label = conversations.first_label_in(first_few)
    never_seen = set(settings.field)
    for number, record in enumerate(chain(first_few, records), start=1):
        fields = list(settings.field) or layout_of(record)
        never_seen = {field for field in never_seen if field not in record and not layouts.value_of(record, field)}
        try:
            turns = conversations.conversation(record, fields or _half_a_layout(record), first_label)
        except UnusableRecord as fault:
            report.skipped_pairs[str(fault)].add(f"record {number} of {source.name}")
            yield record, fields, []
            continue
        unused = layouts.unused_fields(record, fields)
        if not settings.field and not settings.ignore_other_fields:
            _require_no_other_sentences(record, unused, turns, source)
        turns = [turn._replace(text=cleaned(turn.text)) for turn in turns]
        report.saw_conversation(turns, fields, unused)
        yield record, fields, turns
    for field in never_seen:
        choose_field(first_few, field, source)  # which says what fields there are


def _half_a_layout(record: Record) -> list[str]:
    """Its answer, so that a record with no layout is counted by what it lacks."""
    return [key for key in record if usual(key) in layouts.ANSWERS][:1]


def _require_pairs(records: list[Record], source: Source, settings: ReadFlags) -> None:
    if settings.field:
        last = choose_field(records, settings.field[-1], source)
        has_pairs = len(settings.field) > 1 or any(layouts.is_chat(record.get(last)) for record in records)
    else:
        has_pairs = any(map(layout_of, records))
    if not has_pairs:
        keys = dict.fromkeys(key for record in records for key in record)
        raise UnusableFile(
            f"{source.name} has no question and answer that gptlet knows. "
            f"Its fields are: {', '.join(keys)[:200] or 'none'}.\n"
            "Name them with --form pairs --field QUESTION --field ANSWER.",
            "no pairs",
        )


def _require_no_other_sentences(record: Record, unused: list[str], turns: list[Turn], source: Source) -> None:
    others = [name for name in unused if layouts.has_sentences_of_its_own(name, record.get(name), turns)]
    if not others:
        return
    fields = layout_of(record)
    opening = [field for field in fields if usual(field) in (*layouts.SYSTEMS, "history")]
    with_others = [*opening, *others, *fields[len(opening) :]]
    raise Error(
        f"{source.name} also has sentences in {', '.join(map(repr, others))[:200]}, and gptlet cannot tell what for.\n"
        f"If they are part of the question, add: --form pairs {shlex.join(_as_flags(with_others))}\n"
        "To leave them out, add: --ignore-other-fields"
    )


def _as_flags(fields: list[str]) -> list[str]:
    return [word for field in fields for word in ("--field", field)]
