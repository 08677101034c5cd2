"""From a record of any layout to one form, a conversation.

A layout is a list of fields. The last has the answer, or the whole chat, and those before it have what leads up to it.
"""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeGuard

from gptlet.text.fields import strings_in, text_of
from gptlet.text.template import Turn

Record = dict[str, Any]

# The usual names of each part. Where a record has several of one part, the first counts.
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
CHATS = ("messages", "conversations", "conversation", "contents", "chosen_messages")
PASSAGES = ("context", "passage", "article", "story", "paragraph", "document")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
CHOICES = ("choices", "options")
ONE_CHOICE = re.compile(r"(?:(?:option|choice|answer|op)[_ ]?)?([a-h])|(?:option|choice)[_ ]?(\d)")  # a column for each
ANSWERS = ("completion", "response", "answer", "output", "answers", "answerkey", "solution", "chosen")
NESTED = ("data", "paragraphs", "qas", "instances")  # lists of records, which share their parent's other fields
NOT_MEANT = (
    "rejected",
    "rejected_messages",
    "plausible_answers",
    "title",
    "tools",
    "license",
)  # whatever sentences they hold

# Inside a turn.
SPEAKERS = ("role", "from")
TEXTS = ("content", "value", "text", "parts", "input_text")
TURN_MARKS = ("weight", "loss_weight", "loss", "train")  # 0 or false: it is there as context
RECORD_MARKS = ("label", "kto_tag")  # false: it is an example of a bad answer
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
# Three words and a full stop, eight words, or a stretch of Chinese or Japanese.
SENTENCE = re.compile(r"(?:\S+ ){2}\S*[.?!](?:\s|$)|(?:\S+ ){7}\S|[\u2e80-\ud7af]{8}")


class UnusableRecord(Exception):
    """It is skipped, and counted under this message."""


def usual(name: str) -> str:
    return name.strip().lower()


def is_turn(value: Any) -> TypeGuard[Record]:
    return isinstance(value, dict) and any(key in value for key in SPEAKERS)


def is_chat(value: Any) -> TypeGuard[list[Record]]:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def has_known_role(value: Any) -> bool:
    return is_turn(value) and _speaker(value) in ROLES


def _speaker(turn: Record) -> str:
    name = turn.get("role") or turn.get("from")
    return usual(name) if isinstance(name, str) else ""


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell


def flattened(value: Any) -> Iterator[Record]:
    """The records that a value stands for, each with one conversation."""
    if is_chat(value):
        yield {"messages": value}
    elif isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value):
        yield {"prompt": value[0], "completion": value[1]}
    elif not isinstance(value, dict):
        yield {}
    elif isinstance(value.get("questions"), list) and "answers" in value:
        yield from _one_question_each(value)
    elif (name := next((key for key in NESTED if _has_records(value.get(key))), None)) and not layout_of(value):
        shared = {key: each for key, each in value.items() if key != name}
        for child in value[name]:
            yield from flattened(shared | child)
    else:
        yield value


def _has_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _one_question_each(record: Record) -> Iterator[Record]:
    """Of a passage with lists of questions and answers. Without choices, a question may lean on those before it."""
    answers = record["answers"]
    if isinstance(answers, dict):  # a column for each of an answer's parts
        answers = next((answers[key] for key in TEXTS if key in answers), None)
    if not isinstance(answers, list) or len(answers) != len(record["questions"]):
        yield record
        return
    shared = {key: value for key, value in record.items() if key not in ("questions", "answers", "options")}
    pairs = list(zip(record["questions"], answers, strict=True))
    if isinstance(record.get("options"), list):
        for (question, answer), options in zip(pairs, record["options"], strict=False):
            yield shared | {"question": question, "options": options, "answer": answer}
    elif pairs:
        (question, answer), *later = pairs
        yield shared | {"question": question, "answer": answer, "follow_ups": [list(pair) for pair in later]}


def layout_of(record: Record) -> list[str]:
    """Its fields that have usual names, as it spells them. Without a question and an answer, or a chat, none."""
    spelled = {usual(key): key for key in record}

    def first(names: tuple[str, ...]) -> list[str]:
        present = [spelled[name] for name in names if name in spelled]
        filled = [key for key in present if not _is_empty(record[key])]
        return (filled or present)[:1]

    system, answer, question = first(SYSTEMS), first(ANSWERS), first(QUESTIONS)
    chat = [key for key in first(CHATS) if is_chat(record[key])]
    if chat and (not answer or ROLES.get(_speaker(record[chat[0]][-1])) == "assistant"):
        return [*system, *chat]
    if chat:
        return [*system, *chat, *answer]
    if answer and is_chat(whole := record[answer[0]]) and ROLES.get(_speaker(whole[0])) != "assistant":
        return [*system, *answer]  # it has its question in it
    if not (question and answer):
        return []
    # An instruction goes before its passage, and a question after.
    parts = [*question, *first(PASSAGES)] if usual(question[0]) == "instruction" else [*first(PASSAGES), *question]
    choices = first(CHOICES) or list(_choice_columns(list(record)))
    return list(dict.fromkeys([*system, *first(("history",)), *parts, *first(("input",)), *choices, *answer]))


def _choice_columns(names: list[str]) -> dict[str, str]:
    """With the label of each. It takes two, and a question."""
    labels = {name: (match[1] or match[2]).upper() for name in names if (match := ONE_CHOICE.fullmatch(usual(name)))}
    has_question = any(usual(name) in QUESTIONS for name in names)
    return labels if has_question and len(labels) > 1 else {}


def value_of(record: Record, field: str) -> Any:
    """A field is matched without regard to case, and a dotted one reaches inside."""
    if field in record:
        return record[field]
    key = next((key for key in record if usual(key) == usual(field)), None)
    return text_of(record, field) if key is None else record[key]


def conversation(record: Record, fields: list[str], first_label: str = "A") -> list[Turn]:
    """It ends with a scored turn. `first_label` is how the file's answers name the first of their choices."""
    if any(_is_false(record.get(mark)) for mark in RECORD_MARKS if mark not in fields):
        raise UnusableRecord("marked as not to be learned")
    turns = _leading_turns(record, fields[:-1], first_label)
    last = value_of(record, fields[-1]) if fields else None
    if is_chat(last) or is_turn(last):
        turns += _chat_turns(last if isinstance(last, list) else [last], scored=True)
    else:
        turns.append(_answer(last, scored=True))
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
    labels = _choice_columns(fields)
    for field in fields:
        value = value_of(record, field)
        if usual(field) in SYSTEMS:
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
    asked = [text for field, text in parts.items() if usual(field) in QUESTIONS] or list(parts.values())
    if any(text.strip() for text in asked):  # a passage alone is no question
        turns.append(Turn("user", "\n".join(filter(None, parts.values()))))
    elif parts and not (turns and turns[-1].role == "user"):
        raise UnusableRecord("with no question")
    return turns


def _chat_turns(chat: list[Record], scored: bool) -> list[Turn]:
    turns = []
    for turn in chat:
        role = ROLES.get(_speaker(turn))
        if role is None:
            raise UnusableRecord(f"with the unknown role {_speaker(turn)[:40]!r}")
        if turn.get("tool_calls") or turn.get("function_call"):
            raise UnusableRecord("with a tool call")
        if role == "assistant":
            is_context = any(turn.get(mark) in (0, "0", "0.0") for mark in TURN_MARKS)
            turns.append(Turn(role, _text(turn).removeprefix(" "), scored and not is_context))
        else:
            turns.append(Turn(role, _text(turn)))
    return turns


def _pair_turns(pairs: Any) -> list[Turn]:
    """[[question, answer], ...], whose answers are learned too."""
    if _is_empty(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableRecord("whose history is not a list of pairs")
    return [turn for question, answer in pairs for turn in (Turn("user", _text(question)), _answer(answer, True))]


def _is_false(mark: Any) -> bool:
    return mark is False or mark in ("False", "false")  # as a table spells it


def _answer(value: Any, scored: bool) -> Turn:
    """A list holds several right answers, of which one is learned. The template brings the space before it."""
    if isinstance(value, dict):
        value = _inside(value)
    if isinstance(value, list) and value and not _is_in_parts(value):
        value = value[0]
    return Turn("assistant", _text(value).removeprefix(" "), scored)


def _is_in_parts(values: list[Any]) -> bool:
    return any(isinstance(each, dict) and "type" in each for each in values)


def _inside(value: Record) -> Any:
    present = [value[key] for key in TEXTS if key in value]
    if not present:
        raise UnusableRecord("with a value that is not text")
    return next((each for each in present if not _is_empty(each)), None)


def _text(value: Any) -> str:
    """A number, or true or false, is text as JSON spells it."""
    if _is_empty(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    if isinstance(value, dict):
        return _text(_inside(value))
    if isinstance(value, list):
        return ("" if _is_in_parts(value) and str in map(type, value) else "\n").join(filter(None, map(_text, value)))
    raise UnusableRecord("with a value that is not text")


def _choices(value: Any, first_label: str) -> str:
    """A line for each, with the label by which an answer may name it."""
    if isinstance(value, dict) and isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
        labelled = list(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, dict):
        labelled = [(label, choice) for label, choice in value.items() if not _is_empty(choice)]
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
        fields = layout_of(record)
        choices = next((record[field] for field in fields if usual(field) in CHOICES), None)
        if isinstance(choices, list) and isinstance(answer := record[fields[-1]], str | int):
            numbers.append(str(answer))
            if numbers[-1] == str(len(choices)):
                first = "1"
            are_choices = are_choices and str(answer) in map(str, choices)
    if are_choices or not all(number.isdigit() for number in numbers):
        return "A"
    return first


def unused_fields(record: Record, fields: list[str]) -> list[str]:
    used = {usual(name) for field in fields for name in (field, field.partition(".")[0])} | {"follow_ups"}
    unused = [key for key in record if usual(key) not in used]
    for field in fields:
        if is_chat(chat := record.get(field)):
            unused += [f"{field}.{key}" for turn in chat for key in turn if key not in SPEAKERS + TEXTS + TURN_MARKS]
    return unused


def has_sentences_of_its_own(name: str, value: Any, turns: list[Turn]) -> bool:
    """Not if it repeats a turn, nor if it is the conversation again in some other template."""
    if usual(name) in NOT_MEANT:
        return False
    for _, text in strings_in(value):
        if SENTENCE.search(text[:1000]):
            repeats_a_turn = any(text.strip() in turn.text for turn in turns)
            has_every_turn = all(line in text for turn in turns for line in turn.text.strip().split("\n"))
            if not (repeats_a_turn or has_every_turn):
                return True
    return False
