"""A run's folder in transformers, and what becomes of it when it is damaged."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import Writer, config_of, train, write
from in_transformers import assert_transformers_agrees

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    "settings", [None, {"tokenizer": "bytes", "dropout": 0.1}, {"vocab_size": 8192}, {"exact_gelu": True}]
)
def test_transformers_opens_a_run(trained, settings):
    run = train(**settings) if settings else trained
    config = assert_transformers_agrees(Writer.of, run).config
    assert config.vocab_size == config.eos_token_id + 1 == Writer.of(run).tokenizer.vocab_size


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"n_head": 5}, "config.json"),
        ({"n_layer": 1}, "h.1"),
        ({"n_layer": 10**9}, "missing"),
        ("model.safetensors", "model.safetensors"),
        ("config.json", "config.json"),
    ],
    ids=str,
)
def test_a_run_that_is_changed_or_cut_short_is_not_sampled(trained, cli, damage, message):
    copy = shutil.copytree(trained, Path("copy"))
    if isinstance(damage, dict):
        write(copy / "config.json", json.dumps(config_of(copy) | damage))
    else:
        write(copy / damage, (copy / damage).read_bytes()[:-20])
    status, out, err = cli("sample", "a", "--model", copy)
    assert (status, out) == (2, "") and message in err
