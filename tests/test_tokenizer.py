"""Byte-level BPE, and the blocks that text is cut into for it."""

import random
from pathlib import Path

import pytest
from helpers import EOT, TEXT, UNICODE, corpus_of, documents, ids_of, write

import gptlet
from gptlet.tokens.tokenizer import learn_tokenizer

ATOMS = [*"  \n\n\tab'sé.,19中🙂\x1c\u00a0", "the", " the", "'ll", "\r\n", "   ", EOT]


@pytest.fixture(scope="module")
def tokenizer():
    return learn_tokenizer([TEXT, "\n\n\n    " * 50, *UNICODE * 5], 900)


def random_text(rng, length):
    return "".join(rng.choice(ATOMS) if rng.random() < 0.9 else chr(rng.randrange(0xD800)) for _ in range(length))


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_the_round_trip(tokenizer, seed):
    text = random_text(random.Random(seed), 2000)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_counts[ids].sum() == len(text.replace(EOT, "").encode())


def test_a_file_has_the_tokens_of_its_whole_text(tokenizer, tmp_path):
    draw = random.Random(0)
    ends = ["\n", "\n\n", " \n    ", "\n\n\n    "]  # it is tokenized in parts, which must not end inside these
    text = "".join(random_text(draw, 30).replace(EOT, EOT + ".") + draw.choice(ends) for _ in range(8000))
    text = "." + text.replace("\r", "")
    tokenizer.save(tmp_path)
    assert ids_of(corpus_of(write("a.txt", text), tokenizer=tmp_path).train) == tokenizer.encode(EOT + text)


def test_a_line_end_and_the_indent_after_it_stay_one_token():
    text = "".join(f"    return {number}\n" for number in range(20_000))
    corpus = corpus_of(write("a.txt", text), tokenizer="auto")
    assert "ĊĠĠĠ" in corpus.tokenizer.vocab and ids_of(corpus.train) == corpus.tokenizer.encode(EOT + text)


@pytest.mark.parametrize("size", [7, 4097])
def test_tokens_do_not_depend_on_how_much_is_read_at_once(size, monkeypatch):
    write("a.txt", EOT.join([*TEXT[:900].split("\n"), "", TEXT[1000:15_000].replace("\n", " "), TEXT[15_000:25_000]]))
    whole = corpus_of("a.txt", val_fraction=0.3)
    monkeypatch.setattr("gptlet.tokens.reading.CHUNK", size)
    in_pieces = corpus_of("a.txt", val_fraction=0.3)
    assert ids_of(in_pieces.train) == ids_of(whole.train) and ids_of(in_pieces.val) == ids_of(whole.val)


@pytest.mark.parametrize(
    "text", [" " * 2_000_000 + "x", "a" * 2_000_000, "中" * 500_000], ids=["spaces", "letter", "cjk"]
)
def test_endless_words_neither_panic_nor_stall(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text
    Path("endless.txt").write_text(text, encoding="utf-8")
    assert documents("endless.txt", tokenizer="auto") == [text]


def test_odd_input_to_the_tokenizer(tokenizer):
    assert tokenizer.decode(tokenizer.encode("a\ud800b")) == "a\ufffdb"
    assert tokenizer.encode("") == [] and tokenizer.encode(EOT) == [tokenizer.eot] == [899]
    assert corpus_of("book.txt", tokenizer="bytes").tokenizer.vocab_size == 257
    with pytest.raises(gptlet.Error, match="0 to 899"):
        tokenizer.decode([900])


def test_merges_come_from_a_bounded_sample_across_the_text(monkeypatch):
    monkeypatch.setattr("gptlet.tokens.tokenizing.MERGE_SAMPLE", 40_000)
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(2000)]
    name = write("a.txt", "".join(f" {word}" * 10 + "\n" for word in words))  # a word to each 100 bytes
    vocab = corpus_of(name, tokenizer="auto", vocab_size=30_000).tokenizer.vocab
    learned = [number for number, word in enumerate(words) if f"Ġ{word}" in vocab]
    assert 360 < len(learned) <= 400 and {number // 500 for number in learned} == {0, 1, 2, 3}
