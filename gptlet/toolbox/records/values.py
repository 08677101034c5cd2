"""What a value in a record says, and which of its keys that leaves unused. Keys count in any case of letters."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeGuard

from gptlet.toolbox.chat.template import ROLES

Record = dict[str, Any]
MAX_DEPTH = 20

# A chat's turn is an object with a speaker and a text.
PLAINLY_SPEAKERS = ("role", "from", "speaker")  # any other may as well have written an article
SPEAKERS = (*PLAINLY_SPEAKERS, "sender", "sender_name", "author", "name", "username", "user")
TEXTS = ("content", "text", "value", "parts", "input_text", "message", "utterance")
TOOL_CALLS = ("tool_calls", "function_call")
TURN_MARKS = ("weight", "loss_weight", "loss", "train")  # 0 or false: it is there as context


class UnusableRecord(Exception):
    """It is skipped, and counted under this message."""


def usual(name: str) -> str:
    return name.strip().lower()


def is_blank(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell


def first_key(value: Any, names: tuple[str, ...]) -> list[str]:
    """The first of `names` that an object has filled in, or else has at all, as it spells it. Or none."""
    spelled = {usual(key): key for key in value} if isinstance(value, dict) else {}
    present = [spelled[name] for name in names if name in spelled]
    return ([key for key in present if not is_blank(value[key])] or present)[:1]


def first_value(value: Any, names: tuple[str, ...]) -> Any:
    return next((value[key] for key in first_key(value, names)), None)


def speaker(turn: Any) -> str:
    """Of anything but a turn, nothing."""
    name = first_value(turn, SPEAKERS) if first_key(turn, TEXTS + TOOL_CALLS) else None
    name = first_value(name, SPEAKERS) if isinstance(name, dict) else name  # as in "author": {"name": "Ann"}
    return name if isinstance(name, str) else ""


def role_of(turn: Any) -> str | None:
    """system, user or assistant. A named person has none."""
    return ROLES.get(usual(speaker(turn)))


def has_records(value: Any) -> TypeGuard[list[Record]]:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def is_chat(value: Any) -> TypeGuard[list[Record]]:
    """A list of turns, of which some are a system's, a user's or an assistant's."""
    return has_records(value) and any(map(role_of, value))


def has_people(value: Any) -> TypeGuard[list[Record]]:
    return has_records(value) and any(speaker(turn) and not role_of(turn) for turn in value)


def as_lines(turns: list[Any]) -> str:
    """Each that says something, as "Name: words"."""
    said = [(speaker(turn), text_of(turn if isinstance(turn, str) else first_value(turn, TEXTS))) for turn in turns]
    return "\n".join(f"{name}: {words}" if name else words for name, words in said if words)


def value_at(record: Record, field: str) -> Any:
    """A dotted name reaches into objects and lists, and * is any key."""
    return record[field] if field in record else _reach(record, usual(field).split("."))


def _reach(value: Any, keys: list[str], depth: int = 0) -> Any:
    if keys and isinstance(value, list) and depth < MAX_DEPTH:
        return [_reach(item, keys, depth + 1) for item in value]
    if keys and isinstance(value, dict) and depth < MAX_DEPTH:
        found = [_reach(item, keys[1:], depth + 1) for key, item in value.items() if keys[0] in ("*", usual(key))]
        return found[0] if len(found) == 1 else found
    return value if keys in ([], ["*"]) else None


def text_of(value: Any, strict: bool = False, depth: int = 0, is_content: bool = False) -> str:
    """A list gives a line for each item. An object gives its text or, with none, a line for each key.

    What is not text, such as a picture in a message's content, is left out. If `strict`, it makes the record unusable.
    """
    if isinstance(value, str) or is_blank(value):
        return value if isinstance(value, str) else ""
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()  # as JSON spells it
    if isinstance(value, list) and depth < MAX_DEPTH:
        if not is_content and has_people(value):
            return as_lines(value)
        has_types = any(first_key(item, TEXTS) and "type" in item for item in value)
        texts = [text_of(item, strict, depth + 1, is_content or has_types) for item in value]
        is_one_line = has_types and str in map(type, value)  # as in ["a ", {"type": "bold", "text": "word"}]
        return ("" if is_one_line else "\n").join(filter(None, texts))
    if isinstance(value, dict) and depth < MAX_DEPTH:
        if first_key(value, TEXTS):
            return text_of(first_value(value, TEXTS), strict, depth + 1, is_content=True)
        if not is_content:
            texts = [text_of(item, strict, depth + 1) for item in value.values()]
            return "\n".join(f"{key}: {text}" for key, text in zip(value, texts, strict=True) if text)
    if strict:
        raise UnusableRecord("with a value that is not text")
    return ""


def unused_in(record: Record, fields: list[str]) -> dict[str, Any]:
    """By dotted name, all that is left of a record once the text of these fields has been taken."""
    paths = [[usual(field)] if field in record else usual(field).split(".") for field in fields]
    return dict(_unused(record, paths, ()))


def _unused(value: Any, paths: list[list[str]], name: tuple[str, ...], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """`paths` lead from this value to what is used. An empty one means the value itself."""
    if isinstance(value, list) and depth < MAX_DEPTH:
        speakers = [[key] for key in SPEAKERS] if [] in paths and has_people(value) else []
        for item in value:
            yield from _unused(item, paths + speakers, name, depth + 1)
    elif isinstance(value, dict) and depth < MAX_DEPTH:
        if [] in paths:
            used = used_keys(value, is_content=usual(name[-1]) in TEXTS)
            paths = [path for path in paths if path] + [[usual(key)] for key in used]
        for key, item in value.items():
            if below := [path[1:] for path in paths if path[0] in ("*", usual(key))]:
                yield from _unused(item, below, (*name, _shown(key, depth)), depth + 1)
            elif not name or not is_blank(item):
                yield ".".join((*name, _shown(key, depth))), item


def used_keys(value: Record, is_content: bool = False) -> list[str]:
    """Those of an object that decide its text, and whether that is learned."""
    if role_of(value):
        others = [key for key in value if usual(key) in TURN_MARKS + TOOL_CALLS]
        return first_key(value, SPEAKERS) + first_key(value, TEXTS) + others
    if text := first_key(value, TEXTS):
        return [*text, "type"] if "text" in str(value.get("type")) else text
    return [] if is_content else list(value)


def _shown(key: str, depth: int) -> str:
    return "*" if depth and len(key) >= 32 else key  # such a key is an id


def strings_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Every string in a record, under a name like messages.content."""
    if isinstance(value, str):
        yield path, value
    elif depth <= 1 and has_people(value):
        yield path, as_lines(value)
    elif isinstance(value, list) and depth < MAX_DEPTH:
        for item in value:
            yield from strings_in(item, path, depth + 1)
    elif isinstance(value, dict) and depth < MAX_DEPTH:
        for key, item in value.items():
            yield from strings_in(item, f"{path}.{_shown(key, depth)}" if path else key, depth + 1)
