"""From a record and its layout to one form, a conversation: turns with a role, a text, and whether it is scored."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gptlet.tokens.tokenizer import END_OF_TEXT
from gptlet.toolbox.chat.template import Turn
from gptlet.toolbox.records import layouts, values
from gptlet.toolbox.records.values import Record, UnusableRecord, first_value, is_blank, is_chat, usual, value_at

RATINGS = ("kto_tag", "label")  # false: it is an example of a bad answer
NO = re.compile(r"(?i)\b(no|not|false|non|nein|nee|nej|nie|não|нет)\b|^(0$|n$|否|不|いいえ|아니)")
ZEROS = (0, "0", "0.0")
_text = partial(values.text_of, strict=True)


def conversation(record: Record, fields: list[str], first_label: Callable[[], str]) -> list[Turn]:
    """It ends with a scored turn. `first_label` gives `first_label_in` of its file."""
    turns, last = _leading_turns(record, fields[:-1], first_label), answer_in(record, fields)
    if is_chat(last) or values.role_of(last):
        chat = _chat_turns(last if isinstance(last, list) else [last], scored=True)
        said = [turn[:2] for turn in chat]
        turns = [turn for turn in turns if turn[:2] not in said] + chat  # a chat may repeat its prompt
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


def answer_in(record: Record, fields: list[str]) -> Any:
    """A record with no layout may still have one, and is then counted as having no question."""
    field = (fields or values.first_key(record, layouts.ANSWERS) or [""])[-1]
    value = value_at(record, field)
    return layouts.first_of(value) if "answers" in usual(field).split(".") else value


def _leading_turns(record: Record, fields: list[str], first_label: Callable[[], str]) -> list[Turn]:
    turns: list[Turn] = []
    parts: dict[str, str] = {}  # of the question
    columns = list(layouts.choice_columns(fields))
    for field in fields:
        value = value_at(record, field)
        if usual(field) in layouts.SYSTEMS:
            if text := _text(value):
                turns.append(Turn("system", text))
        elif is_chat(value):
            turns += _chat_turns(value, scored=False)
        elif usual(field) == "history" and not isinstance(value, str):
            turns += _pair_turns(value)
        elif field in columns or (usual(field) in layouts.CHOICES and isinstance(value, list | dict)):
            parts["choices"] = _choices(layouts.choices_in(record, fields), first_label())
        else:
            parts[field] = _text(value)
    asked = [text for field, text in parts.items() if usual(field) in layouts.QUESTIONS] or list(parts.values())
    if any(text.strip() for text in asked):  # a passage alone is no question
        turns.append(Turn("user", "\n".join(filter(None, parts.values()))))
    elif parts and not (turns and turns[-1].role == "user"):
        raise UnusableRecord("with no question")
    return turns


def _chat_turns(chat: list[Record], scored: bool) -> list[Turn]:
    turns = []
    for turn in chat:
        role = values.role_of(turn)
        if role is None:
            raise UnusableRecord(f"with the unknown role {values.speaker(turn)[:40]!r}")
        if first_value(turn, values.TOOL_CALLS):
            raise UnusableRecord("with a tool call")
        if role == "assistant":
            marks = [first_value(turn, (name,)) for name in values.TURN_MARKS]
            is_context = any(mark in ZEROS or is_false(mark) for mark in marks)
            turns.append(_answer(turn, scored and not is_context))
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


def _answer(value: Any, scored: bool = True) -> Turn:
    """The template brings the space before it, and the end-of-text after it."""
    return Turn("assistant", without_end(_text(value).removeprefix(" ")), scored)


def without_end(text: str) -> str:
    while text.rstrip().endswith(END_OF_TEXT):
        text = text.rstrip().removesuffix(END_OF_TEXT).rstrip()
    return text


def is_false(mark: Any) -> bool:
    return mark is False or (isinstance(mark, str) and usual(mark) == "false")  # as a table spells it


def false_ratings(record: Record, fields: list[str]) -> list[str]:
    """Beside anything but a completion, a label of 0 is more likely the number of a class."""
    used = set(map(usual, fields))
    zero_is_false = RATINGS if "completion" in used else ("kto_tag",)
    marks = {key: value for key, value in record.items() if usual(key) in RATINGS and usual(key) not in used}
    return [key for key, mark in marks.items() if is_false(mark) or (mark in ZEROS and usual(key) in zero_is_false)]


def are_ratings(records: list[tuple[Record, list[str]]]) -> bool:
    """Whether their false labels surely mark bad answers. Beside a no, a label may only be the answer again."""
    marked = [(record, fields) for record, fields in records if false_ratings(record, fields)]
    if any(values.first_key(record, ("kto_tag",)) for record, _ in marked):
        return True
    answers = [answer_in(record, fields) for record, fields in marked]
    texts = [values.text_of(answer[-1] if is_chat(answer) else answer)[:100] for answer in answers]
    record, fields = marked[-1]
    is_one_answer = len(texts) > 2 and len(set(texts)) == 1 and "answer" in map(usual, fields)
    mostly_no = sum(bool(NO.search(text)) for text in texts) >= len(texts) / 2
    return is_false(first_value(record, RATINGS)) and not (is_one_answer or mostly_no)


def _choices(choices: list[tuple[str, Any]], first_label: str) -> str:
    """A line for each, with the label by which an answer may name it."""
    lines = []
    for number, (own_label, choice) in enumerate(choices):
        counted = str(int(first_label) + number) if first_label.isdigit() else chr(ord("A") + number)
        label = own_label if own_label and not first_label else counted
        if not is_blank(choice):
            lines.append(f"{label}. {_text(choice)}")
    return "\n".join(lines)


def first_label_in(records: Iterable[tuple[Record, list[str]]]) -> str:
    """What a file's answers call the first choice: A, 0 or 1. Nothing if they use the choices' own labels or words.

    They count from 1 if one is too large for counting from 0. In a sorted file that may be the very last.
    """
    found = ""
    for number, (record, fields) in enumerate(records):
        choices = layouts.choices_in(record, fields)
        answer = values.text_of(answer_in(record, fields)).strip() if choices else ""
        if answer and not any(answer in (label, values.text_of(choice)) for label, choice in choices):
            if not answer.isdecimal():
                return "A" if re.fullmatch("[A-Z]", answer) else ""
            if answer in ("0", str(len(choices))):
                return "0" if answer == "0" else "1"
            found = "0"
        elif number >= 1000 and not found:
            break
    return found
