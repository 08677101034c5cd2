"""Sources as separate examples, and not as one stream: conversations, or the lines of a list."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from gptlet.errors import Error, require
from gptlet.tokens.reading import UnusableFile
from gptlet.tokens.tokenizer import END_OF_TEXT
from gptlet.toolbox.chat.conversations import UnusableRecord, conversation, first_label_in
from gptlet.toolbox.chat.template import Exchange, Turn, exchanges
from gptlet.toolbox.records import documents, layouts
from gptlet.toolbox.records.documents import Reading, RecordText, with_json_recognised
from gptlet.toolbox.records.fields import choose_field, peek
from gptlet.toolbox.records.layouts import Record, layout_of, role_of, usual, value_of
from gptlet.toolbox.records.records import MAX_RECORD, TOO_LARGE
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
    """Not if they have a text field, nor if their chats are between named people."""
    records, _ = peek(_as_records(values, ()))
    if any(usual(key) == "text" for record in records for key in record):
        return False
    for record in records:
        if fields := layout_of(record):
            last = record[fields[-1]]
            if not layouts.is_chat(last) or any(map(role_of, last)):
                return True
    return False


def read_examples(reading: Reading) -> Iterator[Example]:
    return documents.read_each(reading, _pairs if reading.flags.form == "pairs" else _lines)


def _lines(source: Source, reading: Reading) -> Iterator[Example]:
    rest = ""
    for piece in chain(documents.read_text(source, reading), ["\n"]):
        if isinstance(piece, RecordText):  # one item, however many lines it has
            items = [piece.removeprefix(END_OF_TEXT)]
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
    values = documents.read_records(source, reading, role_of)
    for _, _, turns in read_conversations(values, source, reading):
        if turns:
            yield exchanges(turns)


def _as_records(values: Iterable[Any], fields: tuple[str, ...]) -> Iterator[Record]:
    """A dotted --field finds its own way into what is nested."""
    for value in values:
        if isinstance(value, dict) and any("." in field for field in fields):
            yield value
        else:
            yield from layouts.flattened(value)


def read_conversations(
    values: Iterable[Any], source: Source, reading: Reading
) -> Iterator[tuple[Record, list[str], list[Turn]]]:
    """Each record with its layout and its turns, of which one that is skipped has none."""
    given, report = list(reading.flags.field), reading.report
    first_few, records = peek(_as_records(values, reading.flags.field))
    if not first_few:
        return
    _require_pairs(first_few, given, source)
    first_label, never_seen = first_label_in(first_few), set(given)
    for number, record in enumerate(records, start=1):
        fields = given or layout_of(record)
        never_seen = {field for field in never_seen if field not in record and not value_of(record, field)}
        try:
            turns = conversation(record, fields, first_label)
        except UnusableRecord as fault:
            report.skip("record", str(fault), f"record {number} of {source.name}")
            yield record, fields, []
            continue
        unused = layouts.unused_fields(record, fields)
        if not given and not reading.flags.ignore_other_fields:
            _require_no_other_sentences(record, unused, turns, source)
        turns = [turn._replace(text=documents.cleaned(turn.text)) for turn in turns]
        report.saw("conversation", next(turn.text for turn in turns if turn.role == "user"))
        report.saw_unused(unused)
        report.fields |= dict.fromkeys(fields)
        system = turns[0].text if turns[0].role == "system" else ""
        report.system = system if report.system in (None, system) else ""
        yield record, fields, turns
    for field in never_seen:
        choose_field(first_few, field, source)  # which says what fields there are


def _require_pairs(records: list[Record], given: list[str], source: Source) -> None:
    if given:
        last = choose_field(records, given[-1], source)
        has_pairs = len(given) > 1 or any(layouts.is_chat(record.get(last)) for record in records)
    else:
        has_pairs = any(map(layout_of, records))
    if not has_pairs:
        keys = ", ".join(dict.fromkeys(key for record in records for key in record))
        way_out = "Name them with --form pairs --field QUESTION --field ANSWER."
        raise UnusableFile(f"{source.name} has no question and answer among {keys:.200}.\n{way_out}", "no pairs")


def _require_no_other_sentences(record: Record, unused: list[str], turns: list[Turn], source: Source) -> None:
    others = [name for name in unused if layouts.has_sentences_of_its_own(name, record.get(name), turns)]
    if not others:
        return
    fields = layout_of(record)
    opening = [field for field in fields if usual(field) in (*layouts.SYSTEMS, "history")]
    flags = " ".join(f"--field {shlex.quote(field)}" for field in [*opening, *others, *fields[len(opening) :]])
    raise Error(
        f"{source.name} also has sentences in {', '.join(map(repr, others))[:200]}, and gptlet cannot tell what for.\n"
        f"If they are part of the question, add: --form pairs {flags}\n"
        "To leave them out, add: --ignore-other-fields"
    )
