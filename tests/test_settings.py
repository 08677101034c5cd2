"""Flags, TOML files and keywords."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import POSIX, ROOT, assert_same_weights, config_of, settings_of, train, write

import gptlet
from gptlet.flags import checked
from gptlet.model.gpt import GPT
from gptlet.settings import Settings


def test_flags_are_read_in_every_spelling_with_the_text_anywhere(cli):
    shutil.copy("book.txt", "--d")
    line = "train --lr 3e-4 --dropout 0 --n_layer=1 --seed 7 --seed=8 --steps 1e0 --no-compile"
    status, _, err = cli(*line.split(), "--exact_gelu=True", "--dry-run=False", "--out=run", "--", "--d")
    stored = settings_of("run")
    assert status == 0 and Path(*stored["text"]).name == "--d" and "--seed" in err
    names = ("lr", "dropout", "n_layer", "seed", "compile", "exact_gelu")
    assert [stored[name] for name in names] == [3e-4, 0, 1, 8, False, True]


@pytest.mark.parametrize("prompt", ["- item", "-5", "-hello there", "--x y"])
def test_a_value_or_a_prompt_may_begin_with_a_dash(cli, trained, prompt):
    assert cli("sample", prompt, "--stop", "---", "--model", trained, "--max-new-tokens=0")[1] == prompt + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train book.txt --n-layers 2", "--n-layers"),
        ("train book.txt --epochs=1 --tokens=5", "--epochs or --tokens"),
        ("train book.txt --steps=1 --min-lr=1", "--min-lr"),
        ("train book.txt --wandb=a/b/c", "ENTITY/PROJECT"),
        ("train --dry-run=maybe", "--dry-run"),
        ("train --no-compile=x", "--no-compile"),
        ("train book.txt --n-embd 30 --n-head 4", "--n-head"),
        ("train book.txt --lr fast", "--lr"),
        ("train book.txt --lr --steps 3", "--lr"),
        ("train book.txt --steps 0", "--steps"),
        ("train book.txt --precision int8", "float32"),
        ("train book.txt --config gpt3", "gpt2-124m"),
        ("train book.txt --out book.txt/run", "book.txt"),
        ("train absent.txt", "absent.txt"),
        ("sample hello", "no run"),
        ("sample --temperature -1", "--temperature"),
        ("sample --model absent", "absent"),
        ("fly", "fly"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(cli, line, message):
    status, out, err = cli(*line.split())
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) <= 2
    assert os.listdir() == ["book.txt"]


@POSIX
@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"{command} ~nobody2/r", "~nobody2/r")
            for command in ("train --out", "prepare --out", "sample --model", "train --config")
        ),
        ("train book.txt --out r\udcff", "r\\udcff"),
        (f"train book.txt --out {'x' * 300}", "too long"),
        ("train book.txt --lr 1" + "0" * 400, "must be a number"),
        ("sample --model huge", "huge/config.json"),
    ],
    ids=range(8),
)
def test_an_odd_path_or_number_is_named(cli, trained, line, message):
    shutil.copytree(trained, "huge")
    write("huge/config.json", json.dumps(config_of(trained) | {"n_layer": 10**400}))
    status, _, err = cli(*line.split())
    assert status == 2 and message in err and len(err) < 600


@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "configs").glob("*.toml")))
def test_presets_are_valid_and_sized_as_named(preset):
    settings = Settings(**checked(Settings, tomllib.loads((ROOT / "configs" / f"{preset}.toml").read_text("utf-8"))))
    if preset.startswith("gpt2-"):
        with torch.device("meta"):
            model = GPT(settings.model_config(50257))
        assert f"-{round(sum(weight.numel() for weight in model.parameters()) / 1e6)}m" in preset
    assert settings.steps or settings.minutes


def test_flags_beat_the_file_even_with_another_kind_of_budget():
    write("v.txt", "Some words to hold out. " * 9)
    write("my.toml", "minutes = 5\nn-layer = 3\nlr = 1\nval = 'v.txt'")
    stored = settings_of(train(config="my.toml", steps=2, lr=0.005, n_layer=None))
    assert [stored.get(name) for name in ("minutes", "steps", "n_layer", "lr")] == [None, 2, 3, 0.005]
    assert Path(*stored["val"]).name == "v.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_however_saved(encoding, newline):
    Path("my.toml").write_bytes(f"# für{newline}out = 'café'{newline}".encode(encoding))
    assert train(config="my.toml", tokenizer="bytes", dry_run=True) == Path("café")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n_layers = 2", "n_layers"),
        ("lr = 'fast'", "my.toml: lr"),
        ("n_layer = true", "whole number"),
        ("lr = nan", "must be a number"),
        ("optimizer = 'sgd'", "one of muon, adamw"),
        ("lr = ", "not valid TOML"),
        ("steps = 1\nminutes = 1", "not both"),
    ],
)
def test_a_bad_config_is_named(content, message):
    Path("my.toml").write_text(content)
    with pytest.raises(gptlet.Error, match=message):
        gptlet.train(config="my.toml")


def test_run_toml_as_a_config_repeats_the_run():
    first = train(dropout=0.1)
    assert_same_weights(first, gptlet.train(config=first / "run.toml", out="again"))
