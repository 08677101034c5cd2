"""Samples as a run on pairs trains."""

import json

import pytest
from helpers import (
    train,
)

import gptlet


def test_a_model_of_pairs_answers_its_prompt(capsys):
    options = {"documents": [{"question": "Is it?", "answer": "No"}] * 40, "tokenizer": "bytes", "context": 32}
    run = train((), steps=60, sample_every=60, **options)
    assert json.loads((run / "samples.jsonl").read_text()) == {"step": 60, "prompt": "Is it?", "text": "No"}
    assert "  | Q: Is it?\n  | A: No" in capsys.readouterr().err
    with pytest.raises(gptlet.Error, match="no room for an answer"):
        train((), prompt="Why? " * 10, out="other", **options)
