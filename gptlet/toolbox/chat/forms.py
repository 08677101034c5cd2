"""Sources as separate examples, and not as one stream: conversations, or the lines of a list."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

from gptlet.errors import Error, require
from gptlet.tokens.reading import UnusableFile
from gptlet.tokens.tokenizer import END_OF_TEXT
from gptlet.toolbox.chat.conversations import are_ratings, conversation, false_ratings, first_label_in, without_end
from gptlet.toolbox.chat.template import Exchange, Turn, exchanges
from gptlet.toolbox.records import documents, layouts
from gptlet.toolbox.records.documents import Reading, RecordText, with_json_recognised
from gptlet.toolbox.records.fields import choose_field, field_text, peek
from gptlet.toolbox.records.records import MAX_RECORD, TOO_LARGE
from gptlet.toolbox.records.values import (
    Record,
    UnusableRecord,
    first_key,
    is_chat,
    role_of,
    unused_in,
    usual,
    value_at,
)
from gptlet.toolbox.sources.sources import Source, is_binary, is_records

Example = list[Exchange]


def find_form(reading: Reading) -> str:
    """--form auto is pairs if every file that is named holds conversations and, in a folder, most of the bytes do."""
    if reading.flags.form != "auto":
        return reading.flags.form
    if reading.flags.field:
        return "text"
    sources, of_pairs = documents.of_split(reading.sources, reading.splits), set()
    for source in filter(is_records, sources):
        with suppress(Error):  # the reading proper skips it, or reports it
            if are_pairs(documents.read_records(source, reading, role_of)):
                of_pairs.add(source)
    others = [source for source in sources if source not in of_pairs]
    if not of_pairs or any(source.named for source in others):
        return "text"
    texts = [each for each in others if each.path.stem.lower() not in ("readme", "license") and each.kind != "json"]
    text_bytes = sum(source.path.stat().st_size for source in texts if is_records(source) or not is_binary(source))
    return "pairs" if sum(source.path.stat().st_size for source in of_pairs) >= text_bytes else "text"


def are_pairs(values: Iterable[Any]) -> bool:
    """Not if they have a text field."""
    first_few, _ = peek(_laid_out(values))
    has_text = any(first_key(record, ("text",)) for record, _ in first_few)
    return not has_text and any(fields for _, fields in first_few)


def _laid_out(values: Iterable[Any], given: Sequence[str] = ()) -> Iterator[tuple[Record, list[str]]]:
    return chain.from_iterable(layouts.laid_out(value, given) for value in values)


def read_examples(reading: Reading) -> Iterator[Example]:
    return documents.read_each(reading, _pairs if reading.flags.form == "pairs" else _lines)


def _lines(source: Source, reading: Reading) -> Iterator[Example]:
    rest = ""
    for piece in chain(documents.read_text(source, reading), ["\n"]):
        if isinstance(piece, RecordText):  # one item, however many lines it has
            items = [without_end(piece.removeprefix(END_OF_TEXT))]
        else:
            *items, rest = (rest + piece).replace(END_OF_TEXT, "\n").split("\n")
            require(len(rest) <= MAX_RECORD, f"{source.name}: {TOO_LARGE}.")
        for item in filter(str.strip, items):
            reading.report.saw("line", item)
            yield [Exchange("", item)]


def _pairs(source: Source, reading: Reading) -> Iterator[Example]:
    source = with_json_recognised(source, reading.flags)
    if not is_records(source):
        raise UnusableFile(f"{source.name} does not hold records. Give pairs as .jsonl or .csv.", "no pairs")

    @cache
    def first_label() -> str:  # by a pass of its own, and only if there are choices
        again = documents.read_records(source, Reading([source], reading.flags, reading.splits), role_of)
        return first_label_in(_laid_out(again, reading.flags.field))

    values = documents.read_records(source, reading, role_of)
    for _, _, turns in read_conversations(values, source, reading, first_label):
        if turns:
            yield exchanges(turns)


def read_conversations(
    values: Iterable[Any], source: Source, reading: Reading, first_label: Callable[[], str] = str
) -> Iterator[tuple[Record, list[str], list[Turn]]]:
    """Each record with its layout and its turns, of which one that is skipped has none."""
    flags, report = reading.flags, reading.report
    first_few, records = peek(_laid_out(values, flags.field))
    if not first_few:
        return
    _require_pairs(first_few, source)
    has_ratings = None  # until a label is false
    never_seen = set(first_few[0][1]) if flags.field else set()
    for number, (record, fields) in enumerate(records, start=1):
        never_seen = {field for field in never_seen if field not in record and not field_text(record, field)}
        if has_ratings is None and false_ratings(record, fields):
            has_ratings = are_ratings([*first_few, (record, fields)])
        try:
            if has_ratings and (marks := false_ratings(record, fields)):
                raise UnusableRecord(f"marked as not to be learned, by a false {marks[0]!r}")
            turns = conversation(record, fields, first_label)
        except UnusableRecord as fault:
            report.skip("record", str(fault), f"record {number} of {source.name}")
            yield record, fields, []
            continue
        labels = [f"{field}.label" for field in fields if usual(field) in layouts.CHOICES]
        unused = unused_in(record, [*fields, *labels, "follow_ups"])
        if not flags.ignore_other_fields and (doubt := _doubt(record, fields, unused, turns, bool(flags.field))):
            raise Error(f"{source.name} {doubt}\nTo leave it unused, add: --ignore-other-fields")
        turns = [turn._replace(text=documents.cleaned(turn.text)) for turn in turns]
        report.saw("conversation", next(turn.text for turn in turns if turn.role == "user"))
        report.saw_unused(unused)
        report.fields |= dict.fromkeys(fields)
        system = turns[0].text if turns[0].role == "system" else ""
        report.system = system if report.system in (None, system) else ""
        yield record, fields, turns
    for field in never_seen:
        choose_field([record for record, _ in first_few], field, source)  # which says what fields there are


def _require_pairs(first_few: list[tuple[Record, list[str]]], source: Source) -> None:
    if not any(len(fields) > 1 or (fields and is_chat(value_at(record, fields[0]))) for record, fields in first_few):
        keys = ", ".join(dict.fromkeys(key for record, _ in first_few for key in record))
        way_out = "Name them with --form pairs --field QUESTION --field ANSWER."
        raise UnusableFile(f"{source.name} has no question and answer among {keys:.200}.\n{way_out}", "no pairs")
    answer = next(fields[-1] for _, fields in first_few if fields)
    choose_field([record for record, _ in first_few], answer, source)  # or it says what fields there are


def _doubt(record: Record, fields: list[str], unused: dict[str, Any], turns: list[Turn], are_given: bool) -> str:
    """What is unused and yet may have been meant, and how to say so. gptlet asks, and does not guess."""

    def add(names: list[str]) -> str:
        return "add: --form pairs " + " ".join(f"--field {shlex.quote(name)}" for name in names)

    if labels := false_ratings(record, fields):
        return f"has a {labels[0]!r} that is false or 0. If that marks a bad answer, rename the field to kto_tag."
    for field in fields:
        inside = [name for name in unused if usual(name).startswith(f"{usual(field)}.")]
        if not inside or usual(field) in ("questions", "answers", *layouts.CHOICES):
            continue
        value = value_at(record, field)
        if not (is_chat(value) or role_of(value)):
            whole = [f"{name}.*" if name == field else name for name in fields]
            return f"has {inside[0]!r:.200} beside the text of {field!r}.\nTo learn all of that field, {add(whole)}"
    others = [name for name in record if name in unused and layouts.has_sentences_of_its_own(name, record[name], turns)]
    if others and not are_given:
        opening = [field for field in fields if usual(field) in (*layouts.SYSTEMS, "history")]
        cause = f"also has sentences in {', '.join(map(repr, others))[:200]}, and gptlet cannot tell what for."
        if usual(others[0]) in layouts.ANSWERS:
            return f"{cause}\nIf they are the answer, {add([*fields[:-1], others[0]])}"
        return f"{cause}\nIf they are part of the question, {add([*opening, *others, *fields[len(opening) :]])}"
    return ""
