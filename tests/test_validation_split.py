"""Which text is held out, by the properties that gptlet/tokens/split.py promises."""

import os
import random
import re

import pytest
from helpers import EOT, TEXT, corpus_of, ids_of, metadata_of, rows, settings_of, train, write

import gptlet


def prose(line_count, seed=0, length=10):
    """Lines that are all different."""
    draw = random.Random(seed)
    words = ["".join(draw.choices("aeioulnrst", k=5)) for _ in range(500)]
    return [" ".join(draw.choices(words, k=length)) + "\n" for _ in range(line_count)]


def lines_of(tokens):
    text = tokens.tokenizer.decode(ids_of(tokens)) if len(tokens) else ""
    return [line for document in text.split(EOT) for line in document.splitlines(keepends=True)]


def sides(lines, **options):
    """The lines that are trained on, and those that are scored."""
    corpus = corpus_of(write("a.txt", "".join(lines)), **{"val_fraction": None} | options)
    return lines_of(corpus.train), lines_of(corpus.val)


def kept_step(run):
    return int(metadata_of(run / "model.safetensors")["step"])


NUMBERS = [f"{n}\n" for n in range(100_000)]


def test_validation_text_comes_from_all_over():
    trained, held_out = sides(NUMBERS)
    assert sorted(trained + held_out, key=int) == NUMBERS
    assert len({int(line) // 25_000 for line in held_out}) == 4


@pytest.mark.parametrize("fraction", [0, None, 0.3, 0.5])
def test_the_share_held_out_is_as_asked(fraction):
    documents = [line + EOT for line in prose(8000)]
    expected = 8000 * (0.05 if fraction is None else fraction)
    assert len(sides(documents, val_fraction=fraction)[1]) == pytest.approx(expected, abs=3 * expected**0.5)


@pytest.mark.parametrize("seed", range(10))
def test_a_text_of_10_kb_has_validation_text_but_not_too_much(seed):
    assert 0 < len(sides(prose(170, seed))[1]) <= 35


def test_past_the_cap_the_rest_is_trained_on_whatever_the_order(monkeypatch):
    monkeypatch.setattr("gptlet.tokens.split.MAX_VAL", 10_000)
    lines = prose(10_000)
    documents = [line + EOT for line in lines]
    trained, held_out = sides(documents, val_fraction=0.5)
    assert sorted(trained + held_out) == sorted(lines) and 9_800 < len("".join(held_out)) < 10_200
    assert {lines.index(line) // 2500 for line in held_out} == {0, 1, 2, 3}
    assert set(held_out) == set(sides(documents[::-1], val_fraction=0.5)[1])


def test_merges_are_learned_from_the_training_text_alone():
    options = {"tokenizer": "auto", "vocab_size": 600}
    corpus = corpus_of(write("a.txt", "".join(prose(1000))), val_fraction=0.2, **options)
    alone = corpus_of(write("trained.txt", "".join(lines_of(corpus.train))), **options)
    assert corpus.tokenizer.vocab == alone.tokenizer.vocab != corpus_of("a.txt", **options).tokenizer.vocab

    assert "zq" not in corpus_of("book.txt", tokenizer="auto", val=write("val.txt", " zqzqzq" * 5000)).tokenizer.vocab


def test_every_fact_that_a_text_repeats_is_trained_on():
    facts = [f"The keeper of gate {n} was born in {line}" for n, line in enumerate(prose(50, seed=1))]
    lines = prose(1500) + facts * 4
    random.Random(0).shuffle(lines)
    trained, held_out = sides(lines)
    assert held_out and set(facts) <= set(trained) and not set(facts) & set(held_out)


def test_every_line_that_is_trained_on_is_a_line_of_the_text():
    opening = "        self.assertEqual(the_result_that_was_found, the_result_that_was_expected, "
    lines = [opening + line for line in prose(3000, length=3)]
    trained, held_out = sides(lines)
    assert held_out and sorted(trained + held_out) == sorted(lines)


def test_a_passage_that_recurs_is_trained_on_and_not_scored():
    lines, passage = prose(2500), prose(30, seed=1)
    for at in range(2500, 0, -100):
        lines[at:at] = passage
    trained, held_out = sides(lines, val_fraction=0.2)
    assert held_out and not set(trained) & set(held_out) and set(passage) <= set(trained) <= set(lines)
    assert set(passage) & set(sides(lines, val_fraction=0.2, allow_overlap=True)[1])


@pytest.mark.parametrize("tokenizer", ["bytes", "auto"])
def test_a_text_three_times_over_still_has_validation_text(tokenizer):
    lines = prose(3000)
    trained, held_out = map(set, sides(lines * 3, tokenizer=tokenizer))
    assert len(held_out) > 30 and not trained & held_out and trained | held_out == set(lines)


def test_copies_in_another_order_are_not_scored():
    lines = random.Random(1).sample(prose(1500) * 2, 3000)
    trained, held_out = map(set, sides(lines))
    assert not trained & held_out and len(trained) > 0.97 * 1500


@pytest.mark.parametrize("seed", range(3))
def test_the_commonest_items_are_trained_on(seed):
    items = prose(1000, seed)
    trained, held_out = sides([item + EOT for item in items + items[:100] * 5])
    assert held_out and all(trained.count(item) == 6 for item in items[:100])


def test_a_text_that_is_all_repeats_is_trained_on_and_not_scored():
    passage = prose(5)
    trained, held_out = sides(passage * 200)
    assert not held_out and set(trained) == set(passage) and len(trained) > 950


def test_short_lines_that_recur_are_no_leak():
    lines = [part for line in prose(1000) for part in ("FIRST CITIZEN:\n", " " * 80 + line)]
    trained, held_out = sides(lines)
    assert held_out and sorted(trained + held_out) == sorted(lines)


@pytest.mark.parametrize("line_count", [700, 1500, 3000, 5000])
def test_no_block_changes_sides_when_the_text_grows(line_count):
    lines = prose(2 * line_count)
    (trained, held_out), (_, later) = (map(set, sides(each)) for each in (lines[:line_count], lines))
    at_the_join = set(lines[line_count - 60 : line_count])
    assert held_out and later and trained & later <= at_the_join
    if line_count >= 3000:  # a shorter text may have held out more than its share, to have enough
        assert held_out - at_the_join <= later


def test_training_further_never_keeps_the_model_that_it_began_with(trained):
    run = gptlet.train(write("a.txt", "".join(prose(300))), init=trained, steps=4, lora=0, optimizer="adamw", lr=1)
    before, *after = (row["val_loss"] for row in rows(run) if "val_loss" in row)
    assert rows(run)[0]["step"] == 0 and before < min(after) and kept_step(run) > 0


def test_a_val_that_was_cut_from_the_text_is_not_trained_on():
    lines = prose(5000)
    val = write("val.txt", "".join(lines[2000:2500]))
    trained, held_out = map(set, sides(lines, val=val))
    assert len(held_out) > 400 and not trained & held_out and trained | held_out == set(lines)
    said = "\n".join(corpus_of("a.txt", val=val).manifest["notes"])
    assert re.search("kB out of training", said) and "unscored" in said
    assert sides(lines, val=val, allow_overlap=True) == (lines, lines[2000:2500])


def test_a_short_item_in_val_is_still_trained_on():
    assert sides([f"anna\n{EOT}"] * 3, val=write("val.txt", "anna\n")) == (["anna\n"] * 3, ["anna\n"])


def test_a_val_that_is_the_whole_text_is_refused():
    with pytest.raises(gptlet.Error, match="--allow-overlap"):
        corpus_of("book.txt", val=write("copy.txt", TEXT))


def test_a_text_of_300_bytes_keeps_its_last_model():
    run = train(write("a.txt", TEXT[:300]), steps=60, eval_every=2)
    assert kept_step(run) == 60 and settings_of(run)["keep"] == "last"


@pytest.mark.parametrize(("length", "kept"), [(90, "last"), (110, "best")])
def test_under_100_validation_tokens_do_not_choose_the_model(length, kept):
    run = train(val=write("val.txt", "\x7f" * length), tokenizer="bytes", steps=20, eval_every=2)  # it only gets worse
    best = min((row for row in rows(run) if "val_loss" in row), key=lambda row: row["val_loss"])["step"]
    assert best < 20 and kept_step(run) == {"last": 20, "best": best}[kept]


@pytest.mark.parametrize("max_tokens", [1000, 300_001])
def test_max_tokens_gives_that_many_and_the_same_validation_text_on_any_number_of_cores(max_tokens, monkeypatch):
    lines, found = prose(30_000), []
    name = write("a.txt", "".join(lines))
    for cores in (1, 2, 16):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: set(range(cores)), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        corpus = corpus_of(name, val_fraction=None, max_tokens=max_tokens)
        found.append((ids_of(corpus.train), lines_of(corpus.val)))
    ids, held_out = found[0]
    assert len(ids) == max_tokens and found[0] == found[1] == found[2]
    assert held_out and set(held_out) <= set(lines[:10_000]) - set(lines_of(corpus.train))
