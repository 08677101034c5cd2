"""Which fields of a record have which part of a conversation.

A layout is a list of fields. The last has the answer, or the whole chat, and those before it have what leads up to it.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from gptlet.toolbox.chat.template import ROLES, Turn
from gptlet.toolbox.records.fields import strings_in, text_of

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
# These are left out, whatever sentences they hold.
NOT_MEANT = ("rejected", "rejected_messages", "plausible_answers", "title", "tools", "license")

# Inside a turn.
SPEAKERS = ("role", "from")
TEXTS = ("content", "value", "text", "parts", "input_text")
TURN_MARKS = ("weight", "loss_weight", "loss", "train")  # 0 or false: it is there as context
TURN_KEYS = (*SPEAKERS, *TEXTS, *TURN_MARKS)
RECORD_MARKS = ("label", "kto_tag")  # false: it is an example of a bad answer
# Three words and a full stop, eight words, or a stretch of Chinese or Japanese.
SENTENCE = re.compile(r"(?:\S+ ){2}\S*[.?!](?:\s|$)|(?:\S+ ){7}\S|[\u2e80-\ud7af]{8}")


def usual(name: str) -> str:
    return name.strip().lower()


def is_turn(value: Any) -> TypeGuard[Record]:
    return isinstance(value, dict) and any(key in value for key in SPEAKERS)


def is_chat(value: Any) -> TypeGuard[list[Record]]:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def role_of(value: Any) -> str | None:
    """system, user or assistant. A named person's turn has none, and nor has what is no turn."""
    return ROLES.get(speaker(value)) if is_turn(value) else None


def speaker(turn: Record) -> str:
    name = turn.get("role") or turn.get("from")
    return usual(name) if isinstance(name, str) else ""


def is_blank(value: Any) -> bool:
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
        filled = [key for key in present if not is_blank(record[key])]
        return (filled or present)[:1]

    system, answer = first(SYSTEMS), first(ANSWERS)
    if chat := [key for key in first(CHATS) if is_chat(record[key])]:
        is_answered = role_of(record[chat[0]][-1]) == "assistant"
        return system + chat if is_answered else system + chat + answer
    if answer and is_chat(whole := record[answer[0]]) and role_of(whole[0]) != "assistant":
        return system + answer  # it has its question in it
    question, passage = first(QUESTIONS), first(PASSAGES)
    if not (question and answer):
        return []
    # An instruction goes before its passage, and a question after.
    asked = question + passage if usual(question[0]) == "instruction" else passage + question
    choices = first(CHOICES) or list(choice_columns(list(record)))
    return list(dict.fromkeys(system + first(("history",)) + asked + first(("input",)) + choices + answer))


def choice_columns(names: list[str]) -> dict[str, str]:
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


def unused_fields(record: Record, fields: list[str]) -> list[str]:
    used = {usual(name) for field in fields for name in (field, field.partition(".")[0])} | {"follow_ups"}
    unused = [key for key in record if usual(key) not in used]
    for field in fields:
        if is_chat(chat := record.get(field)):
            unused += [f"{field}.{key}" for turn in chat for key in turn if key not in TURN_KEYS]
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
