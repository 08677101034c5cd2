"""Flags and TOML files that the toolbox reads, and its answers to nanoGPT's flags."""

import os
from pathlib import Path

import pytest
from helpers import RUN, settings_of, write

import gptlet


def test_flags_are_read_in_every_spelling_with_texts_anywhere(cli):
    for name in ("b.txt", "c.txt", "--d", "x", "y"):
        write(name, f"Some words of {name}. " * 9)
    line = "train book.txt --lr 3e-4 --dropout 0 b.txt --n_layer=1 --val x --val=y c.txt --steps 1e0 --no-compile"
    assert cli(*line.split(), "--exact_gelu=True", "--dry-run=False", "--", "--d")[0] == 0
    stored = settings_of(RUN)
    assert [Path(path).name for path in stored["text"] + stored["val"]] == [
        "book.txt",
        "b.txt",
        "c.txt",
        "--d",
        "x",
        "y",
    ]
    assert [stored[name] for name in ("lr", "dropout", "n_layer", "compile", "exact_gelu")] == [3e-4, 0, 1, False, True]


def test_of_a_flag_that_is_given_twice_the_value_used_is_named(cli, trained):
    err = cli("eval", "book.txt", "--model=other", "--model", trained, "--limit=1")[2]
    assert str(trained) in err and "other" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train book.txt --n-layers 2", "--n-layers"),
        ("train book.txt --max_iters=9 --n_layer=2 --block_size 8", "use --context"),
        ("train book.txt --wandb_run_name=a", "use the variable WANDB_NAME"),
        ("train book.txt --wandb-model", "--wandb "),
        ("train --bigram-steps 5", "use nothing"),
        ("runs ~nobody2/r", "~nobody2/r"),
        ("cache word", "'word' is not a flag"),
        ("train --learning_rate=1e-3", "use --optimizer adamw --lr"),
        ("sample --start=Once", "as PROMPT"),
        ("eval", "no run"),
        ("attention two words", "give one PROMPT"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(cli, line, message):
    status, out, err = cli(*line.split())
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) <= 2
    assert os.listdir() == ["book.txt"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n_layers = 2", "n_layers"),
        ("block_size = 64", "--context"),
    ],
)
def test_a_bad_config_is_named(content, message):
    Path("my.toml").write_text(content)
    with pytest.raises(gptlet.Error, match=message):
        gptlet.train(config="my.toml")
