"""Which field of a record holds its text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from gptlet.terminal import some
from gptlet.tokens.reading import UnusableFile
from gptlet.toolbox.chat.template import ROLES
from gptlet.toolbox.records.records import NUMBER
from gptlet.toolbox.sources.sources import Source

MAX_DEPTH = 20
MAX_TURNS = 10_000  # of a chat that has a record for each, in one document
# The keys of a turn in a chat between named people.
PLAINLY_NAMES = ("role", "from", "speaker")  # an author or a name may as well be an article's
NAMES = (*PLAINLY_NAMES, "sender", "sender_name", "author", "name")
SPOKEN = ("content", "text", "value", "message", "utterance")
# Two words, or some Chinese, Japanese or Korean.
WORDS = re.compile(r"[^\W\d]\S? [^\W\d]|[^\x00-\x7f]{8}|[\u2e80-\ud7af]{2}")


def peek(records: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """The first records, by which a file is judged, and all of them."""
    first_few = list(islice(records, 100))
    return first_few, chain(first_few, records)


def strings_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Every string in a record, under a name like messages.content."""
    if isinstance(value, str):
        yield path, value
    elif depth <= 1 and (chat := named_chat(value)):
        yield path, chat
    elif isinstance(value, list) and depth < MAX_DEPTH:
        for item in value:
            yield from strings_in(item, path, depth + 1)
    elif isinstance(value, dict) and depth < MAX_DEPTH:
        for key, item in value.items():
            name = "*" if depth and len(key) >= 32 else key  # such a key is an id
            yield from strings_in(item, f"{path}.{name}" if path else name, depth + 1)


def _pick(value: Any, keys: list[str], depth: int = 0) -> list[str]:
    if isinstance(value, list) and depth < MAX_DEPTH:
        texts = [text for item in value for text in _pick(item, keys, depth + 1)]
        # One message may be a list of parts, such as ["a ", {"type": "bold", "text": "word"}].
        in_parts = not keys and {str, dict} <= set(map(type, value))
        return ["".join(texts)] if in_parts else texts
    if isinstance(value, dict) and depth < MAX_DEPTH:
        key, *rest = keys or ["text"]
        chosen = (item for name, item in value.items() if key in ("*", name.lower()))
        return [text for item in chosen for text in _pick(item, rest, depth + 1)]
    return [value] if isinstance(value, str) and value and not keys else []


def _first_of(turn: dict[str, Any], keys: tuple[str, ...]) -> str:
    return next((text for key in keys if (text := "\n".join(_pick(turn, [key])))), "")


def named_chat(value: Any) -> str:
    """A list of turns between named people, as "Name: words" on a line each. Of any other value, nothing."""
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return ""
    turns = _names_and_words(value)
    has_people = any(name and name.strip().lower() not in ROLES for name, _ in turns)
    return _as_lines(turns) if has_people else ""


def _names_and_words(turns: list[Any]) -> list[tuple[str, str]]:
    """Of the turns that say something. A bare string is words with no name."""
    pairs = [(_first_of(turn, NAMES), turn if isinstance(turn, str) else _first_of(turn, SPOKEN)) for turn in turns]
    return [(name, words) for name, words in pairs if words]


def _as_lines(turns: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name}: {words}" if name else words for name, words in turns)


def is_named_turn(value: Any) -> bool:
    """With nothing else in it, by which it might be a record of its own."""
    is_pair = isinstance(value, dict) and len(value) == 2
    return is_pair and any(key in value for key in PLAINLY_NAMES) and bool(named_chat([value]))


def with_turns_joined(records: Iterator[Any]) -> Iterator[Any]:
    """If each record is a turn of a chat between named people, records of that chat's text. Others pass through."""
    first_few, records = peek(records)
    used = _fields_of_a_turn(first_few)
    if not used:
        yield from records
        return
    while turns := list(islice(records, MAX_TURNS)):
        unused = [key for turn in turns if isinstance(turn, dict) for key in turn if key.lower() not in used]
        text = _as_lines(_names_and_words(turns))
        yield dict.fromkeys(unused) | {"text": text}  # so that the unused fields are still named


def _fields_of_a_turn(records: list[Any]) -> list[str]:
    """Those of the speaker and the words, unless another field has words too, as an email's subject does."""
    if not named_chat(records):
        return []
    keys = {key.lower() for record in records for key in record}
    speakers = [key for key in PLAINLY_NAMES if key in keys]
    spoken = [key for key in SPOKEN if key in keys]
    if not speakers:
        return []
    used = [speakers[0], spoken[0]]
    others = [value for record in records for key, value in record.items() if key.lower() not in used]
    has_other_words = any(WORDS.search(text[:1000]) for _, text in strings_in(others))
    return [] if has_other_words else used


def text_of(record: Any, field: str) -> str:
    """Several strings under one name, as the turns of a chat are, get a line each."""
    value = record.get(field) if isinstance(record, dict) else None
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | Decimal) and not math.isnan(value):  # NaN is pandas' empty cell
        return str(value).lower()
    if chat := named_chat(record.get(field) if isinstance(record, dict) else record):
        return chat
    return "\n".join(_pick(record, field.lower().split(".") if isinstance(record, dict) else []))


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

    if any(text_of(record, wanted) for record in records):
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
