"""The tokenizer, the blocks that text is cut into, shards, the cache and the order of batches."""

import json
import random
import tomllib
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import EOT, TEXT, UNICODE, assert_same_weights, corpus_of, documents, ids_of, train

import gptlet
from gptlet.data import preparing, shards, tokenizing
from gptlet.data.blocks import cut_blocks, held_out_flags
from gptlet.data.order import window_starts
from gptlet.data.sources import built_in_text
from gptlet.data.tokenizer import learn
from gptlet.data.tokenizer_files import load_tokenizer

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
    assert load_tokenizer("bytes").vocab_size == 257
    with pytest.raises(gptlet.Error, match="0 to 899"):
        tokenizer.decode([900])


def test_held_out_text_comes_from_all_over_and_is_never_trained_on():
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus = corpus_of("numbers.txt", val_fraction=0.05)
    train_text, val_text = (corpus.tokenizer.decode(ids_of(part)[1:]) for part in (corpus.train, corpus.val))
    trained, held_out = ([int(word) for word in text.split()] for text in (train_text, val_text))
    assert sorted(trained + held_out) == list(range(100_000))
    assert len(held_out) == pytest.approx(5000, rel=0.15)
    assert {number // 10_000 for number in held_out} == set(range(10))


def test_past_the_cap_held_out_text_is_still_spread_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(tokenizing, "MOST_HELD_OUT", 30_000)
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus = corpus_of("numbers.txt", val_fraction=0.5)
    assert 25_000 < corpus.val.byte_count <= 30_000
    assert corpus.train.byte_count + corpus.val.byte_count == Path("numbers.txt").stat().st_size
    assert len({int(n) // 25_000 for n in corpus.tokenizer.decode(ids_of(corpus.val)[1:]).split()}) == 4


@pytest.mark.parametrize("fraction", [0, 0.01, 0.05, 0.3, 0.5])
def test_the_share_held_out_is_as_asked(fraction):
    assert sum(islice(held_out_flags(fraction), 10_000)) == pytest.approx(10_000 * fraction, rel=0.02)


def test_merges_are_learned_from_the_training_text_alone(monkeypatch):
    shown = []
    monkeypatch.setattr(tokenizing, "learn", lambda blocks, size: shown.extend(blocks) or learn(blocks, size))
    corpus = corpus_of("book.txt", tokenizer="auto", val_fraction=0.2)
    assert "".join(shown) == corpus.tokenizer.decode(ids_of(corpus.train))

    Path("val.txt").write_text(" zqzqzq" * 5000)
    assert "zq" not in corpus_of("book.txt", tokenizer="auto", val=("val.txt",)).tokenizer.vocab


def test_merges_come_from_a_bounded_sample_across_the_text(monkeypatch):
    shown = []
    monkeypatch.setattr(tokenizing, "MERGE_SAMPLE", 100_000)
    monkeypatch.setattr(tokenizing, "learn", lambda blocks, size: shown.extend(blocks) or learn([], size))
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(100_000)))
    corpus_of("numbers.txt", tokenizer="auto")
    assert 90_000 < sum(map(len, shown)) <= 100_000
    assert len({int(block.split()[1]) // 25_000 for block in shown}) == 4


def test_shards_read_as_one_array_and_max_tokens_is_exact(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 5000)
    corpus = corpus_of("book.txt", max_tokens=30_001)
    whole = corpus.tokenizer.encode(EOT + TEXT)[:30_001]
    assert len(corpus.manifest["train"]) > 3 and ids_of(corpus.train) == whole
    assert corpus.train.windows(np.array([29_999]), 4).tolist() == [whole[-2:] + whole[:2]]


def test_tokens_are_cached_by_content(monkeypatch):
    first = corpus_of("book.txt", tokenizer="auto")
    Path("book.txt").rename("renamed.txt")
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "write_tokens", None)
        assert corpus_of("renamed.txt", tokenizer="auto").folder == first.folder
        assert corpus_of("renamed.txt", tokenizer=str(first.folder)).folder == first.folder
    Path("renamed.txt").write_text(TEXT.replace("the", "teh"), encoding="utf-8")
    assert "teh" in documents("renamed.txt", tokenizer="auto")[0]


def test_a_damaged_cache_is_rebuilt():
    (corpus_of("book.txt").folder / "train-0000.bin").write_bytes(b"")
    assert documents("book.txt") == [TEXT]


def test_a_half_made_folder_is_never_taken_for_whole(cli, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(preparing, "save_tokenizer", die)
        patch.setattr(preparing.shutil, "rmtree", lambda *_, **__: None)  # as after kill -9
        assert cli("prepare", "book.txt")[0] == 130
    assert not Path("data/book").exists()
    assert cli("prepare", "book.txt")[:2] == (0, "data/book\n")
    Path("data/book/manifest.json").unlink()
    with pytest.raises(gptlet.Error, match="half prepared"):
        train("data/book")


def test_a_prepared_folder_trains_like_its_text_and_only_with_its_own_tokenizer(cli, trained):
    cli("prepare", "book.txt", "--vocab-size", 400)
    manifest = json.loads(Path("data/book/manifest.json").read_text())
    assert (manifest["format_version"], manifest["id_type"]) == (1, "uint16")
    assert_same_weights(train("data/book"), train(vocab_size=400))
    for other in ({"tokenizer": "bytes"}, {"init": trained}):
        with pytest.raises(gptlet.Error, match="another tokenizer"):
            train("data/book", **other)
    with pytest.raises(gptlet.Error, match="--max-tokens comes too late"):
        train("data/book", max_tokens=100)
    Path("data/book/manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(gptlet.Error, match="newer gptlet"):
        train("data/book")


def test_prepare_refreshes_its_own_folder_and_spares_any_other(cli):
    cli("prepare", "book.txt", "--out", "tokens")
    Path("book.txt").write_text("edited " * 500)
    assert cli("prepare", "book.txt", "--out", "tokens")[0] == 0
    assert "edited" in documents("tokens", tokenizer="auto", val_fraction=0.05)[0]
    Path("data/book").mkdir(parents=True)
    Path("data/book/mine.txt").write_text("mine")
    assert cli("prepare", "book.txt", "--out", "data/book")[0] == 2
    assert cli("prepare", "book.txt")[1] == "data/book-2\n"


def test_the_cache_can_be_found_and_cleared(cli):
    tokens = corpus_of("book.txt").folder
    cache = Path(cli("cache")[1].strip())
    (cache / "tokens" / "mine").mkdir()
    assert cache in tokens.parents and tokens.exists()
    assert cli("cache", "--clear")[0] == 0
    assert not tokens.exists() and (cache / "tokens" / "mine").exists()


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_visits_each_window_once(seed):
    rng = random.Random(seed)
    token_count, context, batch = rng.choice([9, 300, 50_000]) + seed, rng.randint(2, 9), rng.randint(1, 70)
    count = -(-token_count // context)
    steps = range(3 * count // batch + 1)
    starts = np.concatenate([window_starts(token_count, context, batch, seed, step) for step in steps])
    epochs = starts[: 3 * count].reshape(3, count)
    for epoch in epochs:
        assert sorted(epoch - epoch.min()) == list(range(0, count * context, context))
    if count > 1000:
        assert np.abs(np.corrcoef([np.arange(count), *epochs]) - np.eye(4)).max() < 0.06


def test_the_built_in_corpus_repeats_no_paragraph():
    paragraphs = built_in_text().strip().split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_the_vocabulary_grows_with_the_text_as_far_as_a_budget_in_minutes_affords(monkeypatch):
    assert [tokenizing.vocab_size_for(length) for length in (300, 10**6, 10**10)] == [512, 1536, 32768]
    monkeypatch.setattr(tokenizing, "vocab_size_for", lambda length: 3072)
    monkeypatch.setattr("gptlet.run.speed.matmul_flops", lambda runtime: 1e9)
    runs = [train(out="timed", minutes=0.001), train(out="counted", steps=1)]
    assert [tomllib.loads((run / "run.toml").read_text())["vocab_size"] for run in runs] == [2560, 3072]
