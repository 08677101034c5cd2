"""Which fields of a record have which part of a conversation: those that --field names, or those with usual names.

A layout is a list of fields. The last has the answer, or the whole chat, and those before it have what leads up to it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from gptlet.toolbox.chat.template import Turn
from gptlet.toolbox.records.values import (
    TEXTS,
    Record,
    first_key,
    first_value,
    has_records,
    is_blank,
    is_chat,
    role_of,
    strings_in,
    usual,
    value_at,
)

# The usual names of each part. Where a record has several of one part, the first counts.
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
CHATS = ("messages", "conversations", "conversation", "contents", "chosen_messages")
PASSAGES = ("context", "passage", "article", "story", "paragraph", "document")
QUESTIONS = ("instruction", "prompt", "question", "questions", "query", "problem", "input")
CHOICES = ("choices", "options")
ONE_CHOICE = re.compile(r"(?:(?:option|choice|answer|op)[_ ]?)?([a-h])|(?:option|choice)[_ ]?(\d)")  # a column for each
ANSWERS = ("completion", "response", "answer", "output", "answers", "answerkey", "solution", "chosen")
NESTED = ("data", "paragraphs", "qas", "instances")  # lists of records, which share their parent's other fields
# These are left out, whatever sentences they hold.
NOT_MEANT = ("rejected", "rejected_messages", "plausible_answers", "title", "tools", "license")
# Three words and a full stop, eight words, or a stretch of Chinese or Japanese.
SENTENCE = re.compile(r"(?:\S+ ){2}\S*[.?!](?:\s|$)|(?:\S+ ){7}\S|[\u2e80-\ud7af]{8}")


def laid_out(value: Any, given: Sequence[str] = ()) -> Iterator[tuple[Record, list[str]]]:
    """The records that a value stands for, each with one conversation, and their layouts."""
    if is_chat(value):
        value = {"messages": value}
    elif isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value):
        value = {"prompt": value[0], "completion": value[1]}
    record = value if isinstance(value, dict) else {}
    fields = list(given) or layout_of(record)
    if isinstance(record.get("questions"), list) and "answers" in record:
        yield from ((each, list(given) or layout_of(each)) for each in _one_question_each(record))
    elif nested := _nested_in(record, fields):
        shared = {key: each for key, each in record.items() if key != nested}
        inside = [re.sub(rf"(?i)^{re.escape(nested)}\.", "", field) for field in given]
        for child in record[nested]:
            yield from laid_out(shared | child, inside)
    else:
        yield record, fields


def _nested_in(record: Record, fields: list[str]) -> str | None:
    """The list of records that has the answers: one that --field leads through twice, or else one of a usual name."""
    *leading, last = [usual(field).partition(".")[0] for field in fields] or [""]
    is_led_through = last in (*leading, *NESTED)
    if not is_led_through and first_key(record, (last,)):  # the record has its own answer
        return None
    names = (last,) if is_led_through else NESTED
    return next((key for key in record if usual(key) in names and has_records(record[key])), None)


def _one_question_each(record: Record) -> Iterator[Record]:
    """Of a passage with lists of questions and answers. Without choices, a question may lean on those before it."""
    questions, answers = record["questions"], record["answers"]
    if isinstance(answers, dict) and isinstance(texts := first_value(answers, TEXTS), list):  # a list for each key
        answers = [answers | {first_key(answers, TEXTS)[0]: text} for text in texts]
    if not isinstance(answers, list) or len(answers) != len(questions):
        yield record | {"answers": None}
    elif isinstance(record.get("options"), list):
        for question, answer, options in zip(questions, answers, record["options"], strict=False):
            yield record | {"questions": question, "options": options, "answers": answer}
    elif questions:
        later = [[question, first_of(answer)] for question, answer in zip(questions, answers, strict=True)][1:]
        yield record | {"questions": questions[0], "answers": answers[0], "follow_ups": later}


def first_of(answers: Any) -> Any:
    """Of several right answers, the one that is learned."""
    answers = first_value(answers, TEXTS) if first_key(answers, TEXTS) else answers
    return next((each for each in answers if not is_blank(each)), None) if isinstance(answers, list) else answers


def layout_of(record: Record) -> list[str]:
    """Its fields that have usual names, as it spells them. Without a question and an answer, or a chat, none."""
    system, answer = first_key(record, SYSTEMS), first_key(record, ANSWERS)
    if chat := [key for key in first_key(record, CHATS) if is_chat(record[key])]:
        is_answered = role_of(record[chat[0]][-1]) == "assistant"
        return system + chat if is_answered else system + chat + answer
    if answer and is_chat(whole := record[answer[0]]) and role_of(whole[0]) != "assistant":
        return system + answer  # it has its question in it
    question, passage = first_key(record, QUESTIONS), first_key(record, PASSAGES)
    if not (question and answer):
        return []
    # An instruction goes before its passage, and a question after.
    asked = question + passage if usual(question[0]) == "instruction" else passage + question
    choices = first_key(record, CHOICES) or list(choice_columns(list(record)))
    history, its_input = first_key(record, ("history",)), first_key(record, ("input",))
    return list(dict.fromkeys(system + history + asked + its_input + choices + answer))


def choice_columns(names: list[str]) -> dict[str, str]:
    """With the label of each. It takes two, and a question."""
    labels = {name: (match[1] or match[2]).upper() for name in names if (match := ONE_CHOICE.fullmatch(usual(name)))}
    has_question = any(usual(name) in QUESTIONS for name in names)
    return labels if has_question and len(labels) > 1 else {}


def choices_in(record: Record, fields: list[str]) -> list[tuple[str, Any]]:
    """Each with its own label, if it has one."""
    if columns := choice_columns(fields):
        return [(label, value_at(record, name)) for name, label in columns.items()]
    value = next((value_at(record, field) for field in fields if usual(field) in CHOICES), None)
    if isinstance(value, dict) and isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
        return [(str(label), text) for label, text in zip(value["label"], value["text"], strict=False)]
    if isinstance(value, list):
        return [(str(each.get("label") or "") if isinstance(each, dict) else "", each) for each in value]
    return list(value.items()) if isinstance(value, dict) else []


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
