"""Which field of a record holds its text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from statistics import median
from typing import Any

from gptlet.terminal import some
from gptlet.tokens.reading import UnusableFile
from gptlet.toolbox.records.records import NUMBER
from gptlet.toolbox.records.values import (
    PLAINLY_SPEAKERS,
    SPEAKERS,
    TEXTS,
    as_lines,
    first_key,
    has_people,
    speaker,
    strings_in,
    text_of,
    value_at,
)
from gptlet.toolbox.sources.sources import Source

MAX_TURNS = 10_000  # of a chat that has a record for each, in one document
# Two words, or some Chinese, Japanese or Korean.
WORDS = re.compile(r"[^\W\d]\S? [^\W\d]|[^\x00-\x7f]{8}|[\u2e80-\ud7af]{2}")


def peek(records: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """The first records, by which a file is judged, and all of them."""
    first_few = list(islice(records, 100))
    return first_few, chain(first_few, records)


def field_text(record: Any, field: str) -> str:
    """A record that is a bare string or list has no fields, and is all text."""
    return text_of(value_at(record, field) if isinstance(record, dict) else record)


def is_named_turn(value: Any) -> bool:
    """With nothing else in it, by which it might be a record of its own."""
    return has_people([value]) and len(value) == 2 and bool(first_key(value, PLAINLY_SPEAKERS))


def with_turns_joined(records: Iterator[Any]) -> Iterator[Any]:
    """If each record is a turn of a chat between named people, records of that chat's text. Others pass through."""
    first_few, records = peek(records)
    if not _are_turns(first_few):
        yield from records
        return
    while turns := list(islice(records, MAX_TURNS)):
        unused = [key for turn in turns for key in _other_fields(turn)]
        yield dict.fromkeys(unused) | {"text": as_lines(turns)}  # so that the unused fields are still named


def _other_fields(turn: Any) -> dict[str, Any]:
    used = first_key(turn, SPEAKERS) + first_key(turn, TEXTS)
    return {key: value for key, value in turn.items() if key not in used} if isinstance(turn, dict) else {}


def _are_turns(records: list[Any]) -> bool:
    """Not if another field has words too, as an email's subject does. Authors must take turns, with short texts."""
    others = list(map(_other_fields, records))
    if not has_people(records) or any(WORDS.search(text[:1000]) for _, text in strings_in(others)):
        return False
    take_turns = 1 < len(set(map(speaker, records))) <= 0.75 * len(records)
    are_short = median(len(text_of(record)) for record in records) < 200
    return (take_turns and are_short) or any(first_key(record, PLAINLY_SPEAKERS) for record in records)


def choose_field(records: list[Any], given: str | None, source: Source) -> str:
    values = defaultdict(list)
    for record in records:
        for path, text in strings_in(record):
            values[path].append(text)
    keys = [*values, *(key for record in records if isinstance(record, dict) for key in record)]
    wanted = given or "text"
    for key in sorted(keys, key=lambda key: key != wanted):
        if key.strip().lower() == wanted.strip().lower():
            return key

    if any(field_text(record, wanted) for record in records):
        return wanted

    strings = [key for key, texts in values.items() if not all(NUMBER.fullmatch(text) for text in texts if text)]
    prose = [key for key in strings if any(WORDS.search(text[:1000]) for text in values[key])]
    may_choose = source.named or len(records) > 1  # a lone object in a folder is more likely a package.json
    if may_choose and not given:
        for candidates in (prose, strings, list(values)):
            if len(candidates) == 1:
                return candidates[0]

    fields = some([key[:60] or "(unnamed)" for key in dict.fromkeys([*prose, *keys])], 12) or "none"
    message = f"{source.name} has no field {wanted!r}. Its fields are: {fields}. Choose one with --field.\n"
    message += "For questions and answers, add --form pairs --field QUESTION --field ANSWER."
    raise UnusableFile(message, f"no field {wanted!r}; --field chooses another")
