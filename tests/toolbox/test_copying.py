"""sample --copied"""

import json
import random
import sys
import tracemalloc

import pytest
from helpers import TEXT, train, write

from gptlet.toolbox.sampling.copying import find_copies

VERSE = "Twinkle, twinkle, petite étoile, how I wonder what you are! Up above the world so high.\n"


def by_plain_search(sample, text):
    spans = [(a, b) for a in range(len(sample)) for b in range(a + 50, len(sample) + 1) if sample[a:b] in text]
    covered = {place for a, b in spans for place in range(a, b)}
    return len(covered) / max(1, len(sample)), max((sample[a:b] for a, b in spans), key=len, default="")


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_plain_substring_search(seed):
    draw = random.Random(seed)
    words = ["".join(draw.choices("ab é\n🙂", k=draw.choice([1, 3, 30]))) for _ in range(draw.choice([2, 50]))]
    text = "".join(draw.choices(words, k=300))

    def excerpt():
        start = draw.randrange(len(text))
        return text[start : start + draw.choice([5, 25, 49, 50, 51, 74, 110])] + draw.choice(["", "x"])

    samples = ["".join(excerpt() for _ in range(count)) for count in (0, 1, 2, 3, 4)] + [text[:50], text[-50:]]
    size = draw.choice([7, 101, 10_000])
    found = find_copies(samples, (text[at : at + size] for at in range(0, len(text), size)))
    for sample, (places, longest) in zip(samples, found, strict=True):
        assert (len(places) / max(1, len(sample)), longest) == by_plain_search(sample, text)


def test_memory_does_not_grow_with_the_text():
    peaks = []
    for count in (3, 30):
        tracemalloc.start()
        find_copies([TEXT[1000:1400]], (f"{number}{TEXT}" for number in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_model_that_learned_its_text_by_heart_is_found_out(cli, monkeypatch):
    write("verse.txt", VERSE * 30)
    train("verse.txt", steps=120, tokenizer="bytes", val_fraction=0)
    arguments = ["sample", "Twinkle, t", "--temperature=0", "--max-new-tokens=100", "--copied"]
    row = json.loads(cli(*arguments, "--json")[1])
    assert (row["copied"], row["longest_copy"]) == by_plain_search(row["text"], VERSE * 30) and row["copied"] > 0.5
    assert f"spans of up to {len(row['longest_copy'])} characters" in cli(*arguments)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Twinkle, t\x1b[7mwinkle" in cli(*arguments)[1]


def test_only_a_run_knows_its_text(cli, trained):
    cli("export", trained, "--out=exported")
    status, out, err = cli("sample", "A", "--model=exported", "--copied")
    assert (status, out) == (2, "") and "leave --copied out" in err
