"""Sources as separate examples, and not as one stream: questions with their answers, or the lines of a list."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from gptlet.data.characters import Unfit
from gptlet.data.documents import Summary, as_json_if_so, is_records, of_split, read_each, read_records, read_source
from gptlet.data.fields import choose_field, text_of
from gptlet.data.sources import Source
from gptlet.data.tables import LARGEST_RECORD, TOO_LARGE
from gptlet.data.template import Exchange, exchanges
from gptlet.data.tokenizer import END_OF_TEXT
from gptlet.errors import Error, require
from gptlet.settings import ReadSettings

Example = list[Exchange]
# The last field is the answer, and those before it are the question. Any but the first and the last may be absent.
PAIRS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "input", "output"),
]
ONLY_IF_ASKED = [("messages",), ("conversations",), ("instruction", "context", "response"), ("input", "output")]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def _layout(records: list[Any], layouts: list[tuple[str, ...]]) -> list[str]:
    """The fields of the first layout that the records have, spelt as they spell them."""
    keys = {key.strip().lower(): key for record in records if isinstance(record, dict) for key in record}
    layout = next((layout for layout in layouts if {layout[0], layout[-1]} <= keys.keys()), ())
    return [keys[name] for name in layout if name in keys]


def find_form(sources: Sequence[Source], settings: ReadSettings, chats: bool = False) -> tuple[str, list[str]]:
    """What --form auto means here and, if another form might suit better, a hint."""
    if settings.form != "auto":
        return settings.form, []
    layouts = []
    for source in of_split(sources, [settings.split or "train"]):
        if not source.named and source.path.stem.lower() in ("readme", "license"):
            continue
        try:
            if not is_records(source):
                lines = next(read_source(source, settings, [], Summary()), "").splitlines()[:1000]
                is_list = len(sources) == 1 and len(lines) >= 100 and all(0 < len(line) < 60 for line in lines[1:])
                return "text", [
                    "If this is a list, --form lines gives a model that writes one item at a time."
                ] * is_list
            records = list(islice(read_records(source, settings, [settings.split or "train"], Summary()), 100))
        except Error:  # the reading proper skips it, or reports it
            continue
        is_text = bool(settings.field or _layout(records, [("text",)]))
        layouts.append(_layout(records, PAIRS + ONLY_IF_ASKED if chats else PAIRS))
        if is_text or not layouts[-1]:
            could_be = len(settings.field) > 1 or _layout(records, PAIRS + ONLY_IF_ASKED)
            return "text", ["These records were read as text. To learn to answer, add --form pairs."] * bool(could_be)
    return "pairs" if layouts else "text", []


def read_examples(
    sources: Sequence[Source], settings: ReadSettings, splits: list[str], summary: Summary
) -> Iterator[Example]:
    read = _pairs if settings.form == "pairs" else _lines
    return read_each(sources, splits, summary, lambda source: read(source, settings, splits, summary))


def _lines(source: Source, settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[Example]:
    """A record is one item, however many lines it has."""
    pieces = read_source(source, settings, splits, summary)
    if is_records(as_json_if_so(source, settings)):
        items: Iterator[str] = (piece.removeprefix(END_OF_TEXT) for piece in pieces)
    else:
        items = _split_lines(pieces, source)
    for item in filter(str.strip, items):
        summary.items += 1
        summary.opening = summary.opening or item[:60]
        yield [Exchange("", item)]


def _split_lines(pieces: Iterator[str], source: Source) -> Iterator[str]:
    rest = ""
    for piece in chain(pieces, ["\n"]):
        *lines, rest = (rest + piece).replace(END_OF_TEXT, "\n").split("\n")
        require(len(rest) <= LARGEST_RECORD, f"{source.name}: {TOO_LARGE}.")
        yield from lines


def _pairs(source: Source, settings: ReadSettings, splits: list[str], summary: Summary) -> Iterator[Example]:
    source = as_json_if_so(source, settings)
    if not is_records(source):
        raise Unfit(f"{source.name} does not hold records. Give pairs as .jsonl, .json, .csv or .parquet.", "no pairs")
    records = read_records(source, settings, splits, summary)
    records = (dict(zip(PAIRS[0], each, strict=True)) if _is_two_strings(each) else each for each in records)
    first_few = list(islice(records, 100))
    fields = [choose_field(first_few, name, source) for name in settings.field if first_few]
    fields = fields or _layout(first_few, PAIRS + ONLY_IF_ASKED)
    is_chat = len(fields) == 1 and any(isinstance(each, dict) and _is_turns(each.get(fields[0])) for each in first_few)
    if first_few and len(fields) < 2 and not is_chat:
        keys = dict.fromkeys(key for record in first_few if isinstance(record, dict) for key in record)
        raise Unfit(
            f"{source.name} has no question and answer that gptlet knows. "
            f"Its fields are: {', '.join(keys)[:200] or 'none'}.\n"
            "Name them with --field QUESTION --field ANSWER.",
            "no pairs",
        )
    summary.fields.setdefault(", ".join(fields), source.name)
    for number, record in enumerate(chain(first_few, records), start=1):
        turns = _turns(record if isinstance(record, dict) else {}, fields)
        unknown = [role for role, _ in turns if role not in ROLES]
        turns = [(ROLES.get(role, role), summary.cleaned(content)) for role, content in turns]
        answers = [content for role, content in turns if role == "assistant"]
        if unknown:
            summary.unusable[f"with the unknown role {unknown[0][:40]!r}"].append(f"record {number} of {source.name}")
        elif not answers or not all(map(str.strip, answers)):
            summary.unusable["with no answer"].append(f"record {number} of {source.name}")
        else:
            summary.records += 1
            summary.opening = summary.opening or turns[0][1][:60]
            yield exchanges(turns)


def _is_two_strings(record: Any) -> bool:
    return isinstance(record, list) and len(record) == 2 and all(isinstance(each, str) for each in record)


def _is_turns(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(t, dict) and {"role", "from"} & {*t} for t in value)
    )


def _content(record: dict[str, Any], field: str) -> str:
    """An answer may well be a number, or true or false."""
    with suppress(KeyError):
        if isinstance(value := record[field], bool | int | float):
            return str(value).lower() if value == value else ""  # NaN is pandas' empty cell
    return text_of(record, field)


def _turns(record: dict[str, Any], fields: list[str]) -> list[tuple[str, str]]:
    turns: list[tuple[str, str]] = []
    question: list[str] = []
    for field in fields:
        if _is_turns(record.get(field)):
            for turn in record[field]:
                role = str(turn.get("role") or turn.get("from")).lower()
                turns.append((role, _content(turn, "content") or _content(turn, "value")))
        elif field != fields[-1]:
            question.append(_content(record, field))
        else:
            turns.append(("assistant", _content(record, field)))
    return [("user", "\n".join(filter(None, question)))] * bool(question) + turns
