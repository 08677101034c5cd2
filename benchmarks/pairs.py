"""What a fine-tune learns from 500 made-up pairs: the share of 200 new questions that it answers exactly."""

import calendar
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gptlet
from benchmarks.common import print_table, text_of

Pair = tuple[str, str]
EXAMPLES, QUESTIONS = 500, 200
HARD = ("phone", "reverse", "hyphens")  # which get twice the epochs


def tasks(draw: random.Random, words: list[str]) -> dict[str, Callable[[], Pair]]:
    def date() -> Pair:
        year, month, day = draw.randint(1950, 2029), draw.randint(1, 12), draw.randint(1, 28)
        return f"{calendar.month_name[month]} {day}, {year}", f"{year}-{month:02}-{day:02}"

    def made_up_name() -> str:
        return "".join(draw.choice("bdfklmnrstvz") + draw.choice("aeiou") for _ in range(draw.randint(2, 3))).title()

    def names() -> Pair:
        first, last = made_up_name(), made_up_name()
        return f"{first} {last}", f"{last}, {first}"

    def digits() -> Pair:
        chosen = draw.choices("0123456789", k=draw.randint(4, 6))
        return "Reverse: " + " ".join(chosen), " ".join(reversed(chosen))

    def fields() -> Pair:
        buyer = draw.choice(["Henry", "Mary", "John", "Alice", "Peter", "Susan", "David", "Laura", "James", "Emma"])
        item, count = draw.choice(words), draw.randint(2, 99)
        return f"{buyer} ordered {count} boxes of {item}.", f"item: {item}; count: {count}; buyer: {buyer}"

    def phone() -> Pair:
        area, first, last = draw.randint(100, 999), draw.randint(100, 999), draw.randint(1000, 9999)
        return f"{area} {first} {last}", f"({area}) {first}-{last}"

    def reverse() -> Pair:
        chosen = draw.sample(words, draw.randint(3, 5))
        return " ".join(chosen), " ".join(reversed(chosen))

    def hyphens() -> Pair:
        chosen = draw.sample(words, draw.randint(2, 4))
        return " ".join(chosen), "-".join(chosen)

    return {task.__name__: task for task in (date, names, digits, fields, phone, reverse, hyphens)}


def exact_share(name: str, text: Path | None, out: Path, **settings: Any) -> float:
    words = sorted(set(re.findall(r"\b[a-z]{3,}\b", text_of(text))))
    make = tasks(random.Random(0), words)[name]
    pairs: dict[str, str] = {}
    while len(pairs) < EXAMPLES + QUESTIONS:  # so that no question is among the examples
        pairs.setdefault(*make())
    records = [{"question": question, "answer": answer} for question, answer in pairs.items()]
    run = gptlet.train(documents=records[:EXAMPLES], init="distilgpt2", out=out, **settings)
    lm = gptlet.load(run, settings.get("device", "auto"))
    answers = lm.generate(list(pairs)[EXAMPLES:], temperature=0, max_new_tokens=24)
    return sum(each.finish == "eot" and each.text == pairs[each.prompt] for each in answers) / QUESTIONS


def report(device: torch.device, scratch: Path, text: Path | None) -> None:
    rows = []
    for name, make in tasks(random.Random(1), ["guilt", "wound", "tea", "detain", "excused"]).items():
        epochs = 6 if name in HARD else 3
        share = exact_share(name, text, scratch / name, epochs=epochs, device=str(device))
        rows.append([name, " -> ".join(make()), str(epochs), f"{share:.1%}"])
    print_table("Exact answers", ["Task", "Example", "Epochs", "Right"], rows)
