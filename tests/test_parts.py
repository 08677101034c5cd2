"""The model and the tokens, as parts for a loop of one's own."""

import math
import os
from pathlib import Path

import pytest
import torch
from helpers import TEXT, script, train

import gptlet

SHAPE = {"vocab_size": 300, "context": 16, "n_layer": 1, "n_head": 2, "n_embd": 32}


@pytest.mark.parametrize("shape", [{}, {"vocab_size": 5000, "n_head": 12, "n_embd": 768}], ids=["tiny", "wide"])
def test_a_new_model_starts_at_the_loss_of_guessing(shape):
    torch.manual_seed(0)
    config = gptlet.GPTConfig(**SHAPE | shape)
    loss = gptlet.GPT(config)(*torch.randint(config.vocab_size, (2, 8, 16)))
    assert loss.item() == pytest.approx(math.log(config.vocab_size), abs=0.3)


@pytest.mark.parametrize("wrong", [{"n_head": 5}, {"n_layer": 0}, {"context": None}, {"n_embd": 3.5}, {"dropout": 1}])
def test_a_config_that_cannot_work_is_refused_by_name(wrong):
    with pytest.raises(gptlet.Error, match=next(iter(wrong))):
        gptlet.GPTConfig(**SHAPE | wrong)


def test_its_batches_are_those_of_train(monkeypatch):
    seen, train_step = [], script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *given: seen.append(given[2][0]) or train_step(*given))
    train(steps=3, seed=4, vocab_size=300)
    corpus = gptlet.prepare("book.txt", vocab_size=300)
    for micro, (inputs, targets) in zip(seen, corpus.train_batches(8, 16, seed=4), strict=False):
        assert inputs.equal(micro.inputs) and targets.view(-1).equal(micro.targets.view(-1))
    inputs, targets = next(corpus.train_batches(8, 16, seed=4, start_step=2, rank=1, world_size=3))
    assert inputs.equal(seen[2].inputs[1::3]) and inputs[:, 1:].equal(targets[:, :-1])


def test_validation_batches_are_one_pass_over_the_validation_text():
    Path("val.txt").write_text(TEXT[:1000].upper(), encoding="utf-8")
    corpus = gptlet.prepare("book.txt", val="val.txt", tokenizer="bytes", allow_overlap=True)
    targets = torch.cat([targets.flatten() for _, targets in corpus.val_batches(5, 7)])
    assert corpus.tokenizer.decode(targets[targets != -100]) == TEXT[:1000].upper()
    assert corpus.token_count == 1 + len(TEXT.encode())
    assert list(gptlet.prepare("book.txt", val_fraction=0).val_batches()) == []


def test_tokens_go_to_the_cache_unless_a_folder_is_named():
    corpus = gptlet.prepare("book.txt", tokenizer="bytes")
    assert os.listdir() == ["book.txt"] and Path(corpus).is_relative_to(os.environ["GPTLET_CACHE"])
    assert Path(gptlet.prepare(Path("book.txt"), tokenizer="bytes", out="mine")) == Path("mine").absolute()
    assert gptlet.prepare("mine").token_count == corpus.token_count and train(corpus, steps=1)


@pytest.mark.parametrize("wrong", [{"batch_size": 0}, {"context": "64"}, {"rank": 1}, {"start_step": -1}], ids=str)
def test_batches_that_cannot_be_are_refused_at_once(wrong):
    with pytest.raises(gptlet.Error, match=next(iter(wrong))):
        gptlet.prepare("book.txt", tokenizer="bytes").train_batches(**wrong)
