"""Pairs and added tokens under torchrun."""

import json
from pathlib import Path

import pytest
from several_processes import (
    NOT_ON_WINDOWS,
    TWO,
    assert_same_as_one_process,
    forked_torchrun,
    succeeded,
)

pytestmark = [NOT_ON_WINDOWS, pytest.mark.usefixtures("on_loopback")]


def test_two_processes_weigh_pairs_by_their_scored_tokens_as_one_does():
    pairs = [{"question": f"{n}?", "answer": "ab" * (n % 6) + "c"} for n in range(60)]
    Path("book.txt").write_text("\n".join(map(json.dumps, pairs)))
    settings = {"val_fraction": 0.1, "form": "pairs", "steps": 12, "batch_size": 5, "tokenizer": "bytes", "context": 32}
    succeeded(forked_torchrun(*TWO, micro_batch_size=2, **settings))
    assert_same_as_one_process(**settings)


def test_two_processes_train_adapters_and_new_tokens_as_one_does(trained):
    settings = {"init": trained, "lora": 2, "add_token": "the object", "steps": 8, "keep": "last"}
    assert "find_unused_parameters" not in succeeded(forked_torchrun(*TWO, **settings))
    assert_same_as_one_process(**settings)
