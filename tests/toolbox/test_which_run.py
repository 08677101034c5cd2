"""Which folder the toolbox trains into, and which model it takes when none is named."""

import shutil
from pathlib import Path

import pytest
from helpers import (
    PNG,
    RUN,
    TEXT,
    flags,
    train,
    write,
)

import gptlet


def test_a_toolbox_flag_that_is_spelt_out_at_its_default_makes_no_new_run():
    assert train() == train(form="auto") == RUN


def test_load_takes_the_run_trained_last_wherever_it_is(tmp_path):
    train(steps=1)
    last = train(out=tmp_path / "elsewhere", tokenizer="bytes", steps=1)
    assert gptlet.load().tokenizer.vocab_size == 257
    shutil.rmtree(last)
    assert gptlet.load().tokenizer.vocab_size > 257


def test_a_picture_beside_the_text_makes_no_new_run():
    write("texts/book.txt", TEXT)
    run = train("texts", steps=1)
    write("texts/a.png", PNG)
    assert train("texts", steps=1) == run


@pytest.mark.parametrize("line", ["export --out=out", "eval book.txt", "score a", "attention a"])
def test_with_no_model_a_diverged_run_is_refused(cli, line):
    train(steps=1)
    cli("train", "book.txt", *flags(steps=12, lr=1000))
    status, out, err = cli(*line.split())
    assert (status, out) == (2, "") and "book-2" in err and "diverged" in err and not Path("out").exists()
