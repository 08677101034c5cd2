"""Which folder a command trains into, and which model it takes when none is named."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import (
    RUN,
    TEXT,
    assert_same_weights,
    files_of,
    flags,
    is_finished,
    metadata_of,
    rows,
    stopped,
    train,
    write,
)
from safetensors.torch import load_file, save_file

import gptlet
from gptlet.settings import Settings


def test_the_same_command_leaves_its_finished_run_as_it_is():
    assert files_of(train()) == files_of(train())


@pytest.mark.parametrize(
    "change", [{"precision": "bfloat16", "eval_every": 3}, {"seed": 0, "tokenizer": "auto"}], ids=str
)
def test_execution_flags_and_defaults_that_are_spelt_out_make_no_new_run(change):
    assert train() == train(**change) == RUN


def test_a_fine_tune_is_found_again_with_every_default_spelt_out(trained):
    defaults = {name: value for name, value in asdict(Settings()).items() if value is not None}
    command = defaults | {"text": "book.txt", "init": trained, "steps": 2, "device": "cpu"}
    assert gptlet.train(**command) == gptlet.train(**command) == RUN


@pytest.mark.parametrize("trial", [{"max_tokens": 500}, {"lr": 1e-6}, {"steps": 3}, {"exact_gelu": True}], ids=str)
def test_the_real_command_after_a_trial_is_a_new_run(trial):
    assert [train(**trial).name, train().name] == ["book", "book-2"]
    assert_same_weights("runs/book-2", train(out="without a trial"))


def test_an_hour_after_a_trial_of_seconds_gets_a_model_of_its_own(cli):
    gptlet.train("book.txt", minutes=0.001)
    assert "book-2\n" in cli("train", "book.txt", "--minutes=60", "--dry-run")[1]


def test_each_command_finds_its_own_run_again():
    names = [train(**settings).name for settings in ({}, {"lr": 3e-4}, {}, {"lr": 3e-4}, {"seed": 1})]
    assert names == ["book", "book-2", "book", "book-2", "book-3"]


def test_a_run_is_found_past_a_folder_that_was_deleted():
    train(steps=1)
    second = train(steps=2)
    shutil.rmtree(RUN)
    assert train(steps=2) == second and train(steps=3) == RUN


def test_a_run_that_was_extended_is_not_that_of_its_first_command():
    train(steps=2)
    before = files_of(train(out=RUN, steps=4))
    assert len(rows(train(steps=2))) == 2 and len(rows(RUN)) == 4 and files_of(RUN) == before


def test_an_edit_to_the_text_starts_a_new_run():
    train(steps=1)
    assert train(write("book.txt", TEXT + "More."), steps=1).name == "book-2"


def test_a_text_that_is_edited_again_and_again_is_tokenized_once_each_time():
    for edit in range(6):
        train(write("book.txt", TEXT[: 3000 + edit]), steps=1)
    assert len(list(Path(os.environ["GPTLET_CACHE"]).glob("tokens/[!.]*"))) == 6


def test_a_diverged_run_is_not_resumed():
    for _ in range(2):
        with pytest.raises(gptlet.Error, match="diverged"):
            train(lr=1000)
    assert Path("runs/book-2/diverged.txt").exists()


def test_another_model_at_the_same_path_is_another_fine_tune(trained):
    file = shutil.copytree(trained, Path("base")) / "model.safetensors"
    train(init="base", steps=1)
    weights = {name: weight + 0.01 for name, weight in load_file(trained / file.name).items()}
    save_file(weights, file, metadata_of(trained / file.name))
    assert train(init="base", steps=1).name == "book-2"
    with pytest.raises(gptlet.Error, match="--init.*changed"):
        train(init="base", out=RUN, steps=1)


@pytest.mark.parametrize(("encoding", "given"), [("utf-16", None), ("utf-16-le", "utf-16-le")])
def test_with_out_a_text_that_is_saved_in_another_way_resumes(encoding, given):
    stopped(4)
    Path("book.txt").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert_same_weights(train(out=RUN, encoding=given), train(out="unbroken"))


@pytest.mark.parametrize("origin", ["a text", "a local model", "a prepared folder"])
@pytest.mark.parametrize("by_out", [False, True])
def test_a_run_resumes_after_its_project_is_renamed(origin, by_out, trained, monkeypatch, cli):
    shutil.copytree(trained, "project/base")
    write("project/book.txt", TEXT[:9000]), write("project/val.txt", TEXT[-900:])
    monkeypatch.chdir("project")
    settings = {
        "a text": {"val": "val.txt", "tokenizer": "base"},
        "a local model": {"init": "base"},
        "a prepared folder": {"text": "data/book"},
    }[origin]
    cli("prepare", "book.txt")
    stopped(1, steps=4, **settings)
    os.chdir("..")
    os.chdir(Path("project").rename("renamed"))
    shutil.rmtree("data"), cli("prepare", "book.txt")
    before = rows(RUN)
    assert (gptlet.train(out=RUN) if by_out else train(steps=4, **settings)) == RUN
    assert is_finished(RUN) and rows(RUN)[:1] == before[:1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, "--n-layer"),
        ({"tokenizer": "bytes"}, "--tokenizer"),
        ({"max_tokens": 500}, "--max-tokens"),
        ({"steps": 5}, "--steps"),
        ({"text": "other.txt"}, "its text"),
        ({"val": "other.txt"}, "--val"),
    ],
)
def test_an_out_that_holds_another_run_is_refused_naming_the_difference(change, message):
    Path("other.txt").write_text(TEXT[:5000])
    train(out="mine")
    with pytest.raises(gptlet.Error, match=message):
        train(out="mine", **change)


def test_an_out_with_other_files_is_refused():
    with pytest.raises(gptlet.Error, match="other files"):
        train(out=".")


def test_a_dry_run_of_a_finished_run_prints_its_plan(capsys):
    before = files_of(train())
    assert train(dry_run=True) == RUN and before == files_of(RUN)
    out, err = capsys.readouterr()
    assert "12 steps" in out and "finished" in err


def test_with_no_model_a_command_takes_the_run_trained_last_wherever_it_is(tmp_path, cli):
    def sample(*more):
        return cli("sample", "a", "--seed=0", "--max-new-tokens=9", *more)[:2]

    train(steps=1)
    last = train(out=tmp_path / "elsewhere", tokenizer="bytes", steps=1)
    assert sample() == sample("--model", last) != sample("--model", RUN)
    shutil.rmtree(last)
    assert sample() == sample("--model", RUN)


def test_with_no_model_a_diverged_run_is_refused(cli):
    train(steps=1)
    cli("train", "book.txt", *flags(steps=12, lr=1000))
    status, out, err = cli("sample", "a")
    assert (status, out) == (2, "") and "book-2" in err and "diverged" in err


@pytest.mark.parametrize("out", [{}, {"out": "mine"}])
def test_a_finished_runs_command_makes_it_the_one_to_sample(out, cli):
    first = train(**out)
    train(seed=1)
    assert train(**out) == first and f"Using {first}," in cli("sample", "--max-new-tokens=1")[2]


@pytest.mark.parametrize("longer", [{"steps": 20}, {"epochs": 0.2}])
def test_after_a_run_is_extended_its_first_command_gets_its_own_budget(longer):
    extended = gptlet.train(out=train(), **longer)
    assert rows(train())[-1]["step"] == 12 < rows(extended)[-1]["step"]
