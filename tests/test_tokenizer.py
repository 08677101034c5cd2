"""Byte-level BPE, and the blocks that text is cut into for it."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import EOT, TEXT, UNICODE, corpus_of, documents

import gptlet
from gptlet.tokens import tokenizing
from gptlet.tokens.split import cut_blocks
from gptlet.toolbox.models.tokenizer import load_any_tokenizer

ATOMS = [*"  \n\n\tab'sé.,19中🙂\x1c\u00a0", "the", " the", "'ll", "\r\n", "   ", EOT]


@pytest.fixture(scope="module")
def tokenizer():
    return learn([TEXT, "\n\n\n    " * 50, *UNICODE * 5], 900)


def random_text(rng, length):
    return "".join(rng.choice(ATOMS) if rng.random() < 0.9 else chr(rng.randrange(0xD800)) for _ in range(length))


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_the_round_trip(tokenizer, seed):
    text = random_text(random.Random(seed), 2000)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_counts[ids].sum() == len(text.replace(EOT, "").encode())


@pytest.mark.parametrize("seed", range(10))
def test_blocks_give_the_tokens_of_the_whole_text(tokenizer, seed):
    text = random_text(random.Random(seed), 5000).replace(EOT, EOT + ".")
    blocks = list(cut_blocks([text], size=30))
    assert len(blocks) > 100
    assert np.concatenate(list(tokenizing.encode_blocks(blocks, tokenizer))).tolist() == tokenizer.encode(text)


def test_blocks_do_not_depend_on_how_the_text_arrives():
    text = (TEXT[:9001] + EOT + EOT) * 500
    in_pieces = (text[i : i + 7001] for i in range(0, len(text), 7001))
    assert list(cut_blocks(in_pieces)) == list(cut_blocks([text]))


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
    assert load_any_tokenizer("bytes").vocab_size == 257
    with pytest.raises(gptlet.Error, match="0 to 899"):
        tokenizer.decode([900])


def test_merges_come_from_a_bounded_sample_across_the_text(monkeypatch):
    shown = []
    monkeypatch.setattr(tokenizing, "MERGE_SAMPLE", 100_000)
    monkeypatch.setattr(tokenizing, "learn", lambda blocks, size: shown.extend(blocks) or learn([], size))
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus_of("numbers.txt", tokenizer="auto")
    assert 90_000 < sum(map(len, shown)) <= 100_000
    assert len({int(block.split()[1]) // 25_000 for block in shown}) == 4
