"""Files that hold token ids already: nanoGPT's and llm.c's."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TEXT, ids_of, write
from toolbox_helpers import corpus_of

import gptlet
from gptlet.tokens.tokenizer import BYTE_OF, Tokenizer


@pytest.fixture(scope="module")
def large_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    Tokenizer([(a, b) for a in BYTE_OF for b in BYTE_OF][:50_000]).save(folder)
    return str(folder)


IDS = np.random.default_rng(0).integers(50256, size=3000)


def llm_c(version=1, count=3000):
    return np.array([20240520, version, count, *[0] * 253], "<i4").tobytes() + IDS.astype("<u2").tobytes()


def test_nanogpts_bin_files_keep_their_ids(large_tokenizer):
    IDS.astype("<u2").tofile("train.bin"), IDS[:100].astype("<u2")[::-1].tofile("val.bin")
    corpus = corpus_of("train.bin", val="val.bin", tokenizer=large_tokenizer)
    assert ids_of(corpus.train) == [50256, *IDS] and len(corpus.val) == 101


@pytest.mark.parametrize("fraction", [0.05, 0.5])
def test_of_ids_the_share_held_out_is_as_asked(large_tokenizer, fraction):
    np.resize(IDS, 1_000_000).astype("<u2").tofile("train.bin")
    corpus = corpus_of("train.bin", tokenizer=large_tokenizer, val_fraction=fraction)
    assert len(corpus.val) == pytest.approx(1_000_000 * fraction, rel=0.05)
    assert len(corpus.train) + len(corpus.val) == 1_000_002  # each begins with end-of-text


def test_ids_need_openais_tokenizer():
    with pytest.raises(gptlet.Error, match="--tokenizer gpt2"):
        corpus_of(write("train.bin", IDS.astype("<u2").tobytes()), tokenizer="auto")


def test_ids_beside_a_meta_pkl_are_refused(large_tokenizer):
    write("meta.pkl", "never opened")
    with pytest.raises(gptlet.Error, match="meta.pkl"):
        corpus_of(write("train.bin", IDS.astype("<u2").tobytes()), tokenizer=large_tokenizer)


def test_llm_c_shards_keep_their_ids(large_tokenizer):
    Path("a.bin").write_bytes(llm_c())
    corpus = corpus_of("a.bin", tokenizer=large_tokenizer)
    assert ids_of(corpus.train) == [50256, *IDS]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        *(pytest.param(IDS.astype(kind).tobytes(), "int32 or int64", id=kind) for kind in ("<i4", "<i8", ">i4")),
        pytest.param((IDS % 65).astype("<u2").tobytes(), "single characters", id="characters"),
        pytest.param(TEXT[:4000].encode("ascii", "replace"), "it is text", id="text"),
        pytest.param(llm_c(count=4000), "does not fit", id="cut"),
        pytest.param(llm_c(version=7), "version 7", id="llama"),
    ],
)
def test_ids_that_cannot_be_gpt2s_are_refused(large_tokenizer, content, fault):
    Path("a.bin").write_bytes(content)
    with pytest.raises(gptlet.Error, match=fault):
        corpus_of("a.bin", tokenizer=large_tokenizer)
