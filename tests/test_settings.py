"""Flags, TOML files and keywords."""

import json
import os
from pathlib import Path

import pytest
from helpers import POSIX, ROOT, RUN, assert_same_weights, settings_of, train, write

import gptlet
from gptlet.settings import Settings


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


@pytest.mark.parametrize("prompt", ["- item", "-5", "-hello there", "--x y"])
def test_a_value_or_a_prompt_may_begin_with_a_dash(cli, trained, prompt):
    assert cli("sample", prompt, "--stop", "---", "--model", trained, "--max-new-tokens=0")[1] == prompt + "\n"


def test_of_a_flag_that_is_given_twice_the_value_used_is_named(cli, trained):
    err = cli("eval", "book.txt", "--model=other", "--model", trained, "--limit=1")[2]
    assert f"so {trained} is used, and not other" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train book.txt --n-layers 2", "no flag --n-layers. Did you mean --n-layer?"),
        ("train book.txt --max_iters=9 --n_layer=2 --block_size 8", "use --steps. For --block-size use --context."),
        ("train book.txt --wandb_run_name=a", "use the variable WANDB_NAME"),
        ("train book.txt --epochs=1 --tokens=5", "--epochs or --tokens, not both"),
        ("train book.txt --steps=1 --min-lr=1", "is above the peak learning rate"),
        ("train book.txt --wandb=a/b/c", "ENTITY/PROJECT"),
        ("train book.txt --wandb-model", "needs a project"),
        ("train --bigram-steps 5", "For --bigram-steps use nothing"),
        ("train --dry-run=maybe", "--dry-run takes no value"),
        ("train --no-compile=x", "--no-compile takes no value"),
        ("cache word", "'word' is not a flag"),
        ("train --learning_rate=1e-3", "use --optimizer adamw --lr"),
        ("sample --start=Once", "as PROMPT"),
        ("train book.txt --no-compil", "Did you mean --no-compile?"),
        ("train book.txt --n-embd 30 --n-head 4", "--n-embd (30) must be divisible by --n-head (4)"),
        ("train book.txt --lr fast", "--lr must be a number, not 'fast'"),
        ("train book.txt --lr --steps 3", "--lr needs a value"),
        ("train book.txt --steps 0", "--steps must be at least 1"),
        ("train book.txt --precision int8", "one of auto, float32"),
        ("train book.txt --config gpt3", "The presets are gpt2-124m"),
        ("train book.txt --out book.txt/run", "book.txt"),
        ("train absent.txt", "no file or folder absent.txt"),
        ("sample hello", "no run under runs/"),
        ("sample --temperature -1", "--temperature must be at least 0"),
        ("sample --model absent", "no model absent"),
        ("eval", "there is no run"),
        ("attention two words", "give one PROMPT"),
        ("fly", "no command 'fly'"),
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
        *((f"{command} ~nobody2/r", "~nobody2/r names the home") for command in ("train --out", "prepare --out")),
        *(
            (f"{command} ~nobody2/r", "~nobody2/r names the home")
            for command in ("sample --model", "train --config", "runs")
        ),
        ("train book.txt --out r\udcff", "r\\udcff is not UTF-8"),
        (f"train book.txt --out {'x' * 300}", "too long"),
        ("train book.txt --lr 1" + "0" * 400, "must be a number"),
        ("sample --model huge", "huge/config.json gives an impossible shape"),
    ],
    ids=range(9),
)
def test_an_odd_path_or_number_is_named(cli, line, message):
    Path("huge").mkdir()
    Path("huge/config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 10**400}))
    status, _, err = cli(*line.split())
    assert status == 2 and message in err and len(err) < 600


@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "configs").glob("*.toml")))
def test_presets_are_valid_and_sized_as_named(preset):
    settings = Settings(**given_settings({"config": preset}))
    if preset.startswith("gpt2-"):
        assert f"-{round(parameters_of(settings.model_config(50257)) / 1e6)}m" in preset
    assert settings.steps or settings.minutes


def test_flags_beat_the_file_even_with_another_kind_of_budget():
    Path("my.toml").write_text("minutes = 5\nn-layer = 3\nlr = 1\nval = 'v.txt'")
    given = given_settings({"config": "my.toml", "steps": 7, "lr": 0.5})
    assert given == {"config": "my.toml", "steps": 7, "n_layer": 3, "lr": 0.5, "val": ("v.txt",)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_however_saved(encoding, newline):
    Path("my.toml").write_bytes(f"# für{newline}field = 'café'{newline}".encode(encoding))
    assert given_settings({"config": "my.toml"})["field"] == ("café",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n_layers = 2", "no setting 'n_layers'. Did you mean n_layer"),
        ("block_size = 64", "For block_size use --context"),
        ("lr = 'fast'", "my.toml: lr must be a number"),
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
