"""From a record and its layout to one form, a conversation: turns with a role, a text, and whether it is scored."""

from decimal import Decimal
from typing import Any

from gptlet.toolbox.chat.template import Turn
from gptlet.toolbox.records import layouts
from gptlet.toolbox.records.fields import MAX_DEPTH
from gptlet.toolbox.records.layouts import CHOICES, Record, is_blank, is_chat, speaker, usual, value_of


class UnusableRecord(Exception):
    """It is skipped, and counted under this message."""


def conversation(record: Record, fields: list[str], first_label: str) -> list[Turn]:
    """It ends with a scored turn. `first_label` is how the file's answers name the first of their choices."""
    if any(is_false(record.get(mark)) for mark in layouts.RECORD_MARKS if mark not in fields):
        raise UnusableRecord("marked as not to be learned")
    fields = fields or [key for key in record if usual(key) in layouts.ANSWERS][:1]  # to be counted by what it lacks
    turns = _leading_turns(record, fields[:-1], first_label)
    last = value_of(record, fields[-1]) if fields else None
    if is_chat(last) or layouts.is_turn(last):
        turns += _chat_turns(last if isinstance(last, list) else [last], scored=True)
    else:
        turns.append(_answer(last))
    turns += _pair_turns(record.get("follow_ups"))

    answers = [turn for turn in turns if turn.role == "assistant"]
    if not answers or not all(turn.text.strip() for turn in answers if turn.scored):
        raise UnusableRecord("with no answer")
    while turns and not turns[-1].scored:
        turns.pop()
    if not turns:
        raise UnusableRecord("marked as not to be learned")
    questions = [turn.text.strip() for turn in turns if turn.role == "user"]
    if not questions or not all(questions):
        raise UnusableRecord("with no question")
    return turns


def _leading_turns(record: Record, fields: list[str], first_label: str) -> list[Turn]:
    turns: list[Turn] = []
    parts: dict[str, str] = {}  # of the question
    labels = layouts.choice_columns(fields)
    for field in fields:
        value = value_of(record, field)
        if usual(field) in layouts.SYSTEMS:
            if text := _text(value):
                turns.append(Turn("system", text))
        elif is_chat(value):
            turns += _chat_turns(value, scored=False)
        elif usual(field) == "history" and not isinstance(value, str):
            turns += _pair_turns(value)
        elif field in labels:
            parts[field] = _choices({labels[field]: value}, first_label)
        else:
            parts[field] = _choices(value, first_label) if usual(field) in CHOICES else _text(value)
    asked = [text for field, text in parts.items() if usual(field) in layouts.QUESTIONS] or list(parts.values())
    if any(text.strip() for text in asked):  # a passage alone is no question
        turns.append(Turn("user", "\n".join(filter(None, parts.values()))))
    elif parts and not (turns and turns[-1].role == "user"):
        raise UnusableRecord("with no question")
    return turns


def _chat_turns(chat: list[Record], scored: bool) -> list[Turn]:
    turns = []
    for turn in chat:
        role = layouts.role_of(turn)
        if role is None:
            raise UnusableRecord(f"with the unknown role {speaker(turn)[:40]!r}")
        if turn.get("tool_calls") or turn.get("function_call"):
            raise UnusableRecord("with a tool call")
        if role == "assistant":
            is_context = any(turn.get(mark) in (0, "0", "0.0") for mark in layouts.TURN_MARKS)
            turns.append(Turn(role, _text(turn).removeprefix(" "), scored and not is_context))
        else:
            turns.append(Turn(role, _text(turn)))
    return turns


def _pair_turns(pairs: Any) -> list[Turn]:
    """[[question, answer], ...], whose answers are learned too."""
    if is_blank(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableRecord("whose history is not a list of pairs")
    return [turn for question, answer in pairs for turn in (Turn("user", _text(question)), _answer(answer))]


def is_false(mark: Any) -> bool:
    return mark is False or mark in ("False", "false")  # as a table spells it


def _answer(value: Any) -> Turn:
    """A list holds several right answers, of which one is learned. The template brings the space before it."""
    if isinstance(value, dict):
        value = _inside(value)
    if isinstance(value, list) and value and not _is_in_parts(value):
        value = value[0]
    return Turn("assistant", _text(value).removeprefix(" "), scored=True)


def _is_in_parts(values: list[Any]) -> bool:
    return any(isinstance(each, dict) and "type" in each for each in values)


def _inside(value: Record) -> Any:
    present = [value[key] for key in layouts.TEXTS if key in value]
    if not present:
        raise UnusableRecord("with a value that is not text")
    return next((each for each in present if not is_blank(each)), None)


def _text(value: Any, depth: int = 0) -> str:
    """A number, or true or false, is text as JSON spells it."""
    if is_blank(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    if isinstance(value, dict) and depth < MAX_DEPTH:
        return _text(_inside(value), depth + 1)
    if isinstance(value, list) and depth < MAX_DEPTH:
        separator = "" if _is_in_parts(value) and str in map(type, value) else "\n"
        return separator.join(filter(None, (_text(item, depth + 1) for item in value)))
    raise UnusableRecord("with a value that is not text")


def _choices(value: Any, first_label: str) -> str:
    """A line for each, with the label by which an answer may name it."""
    if isinstance(value, dict) and isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
        labelled = list(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, dict):
        labelled = [(label, choice) for label, choice in value.items() if not is_blank(choice)]
    elif isinstance(value, list):
        labelled = [(_label(first_label, number, choice), choice) for number, choice in enumerate(value)]
    else:
        return _text(value)
    return "\n".join(f"{label}. {_text(choice)}" for label, choice in labelled)


def _label(first_label: str, number: int, choice: Any) -> str:
    if isinstance(choice, dict) and isinstance(choice.get("label"), str):
        return choice["label"]
    return str(int(first_label) + number) if first_label.isdigit() else chr(ord(first_label) + number)


def first_label_in(records: list[Record]) -> str:
    """Choices are lettered, unless the answers are their numbers: from 0 or, if one is too large for that, from 1."""
    numbers, first = [], "0"
    are_choices = True  # as the answer 4 is among the choices 3, 4 and 5
    for record in records:
        fields = layouts.layout_of(record)
        choices = next((record[field] for field in fields if usual(field) in CHOICES), None)
        if isinstance(choices, list) and isinstance(answer := record[fields[-1]], str | int):
            numbers.append(str(answer))
            if numbers[-1] == str(len(choices)):
                first = "1"
            are_choices = are_choices and str(answer) in map(str, choices)
    are_numbered = not are_choices and all(number.isdigit() for number in numbers)
    return first if are_numbered else "A"
