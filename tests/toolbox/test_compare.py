"""gptlet runs"""

import json
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import POSIX, TEXT, model_of, rows, train


def listed(cli, *arguments):
    status, out, err = cli("runs", *arguments, "--json")
    assert status == 0, err
    return {Path(row["run"]).name: row for row in map(json.loads, out.splitlines())}


def test_runs_show_their_best_figures_with_only_what_differs(cli):
    shutil.copy("book.txt", "same.txt")
    runs = [
        train(),
        train(muon_lr=0.001, eval_every=5),
        train("same.txt", out="runs/book-10", steps=7, exact_gelu=True),
    ]
    (runs[2] / "code" / "train.py").write_text("edited = True")
    with open(runs[1] / "code" / "train.py", "a") as file:
        file.write("# only a comment\n")
    found = listed(cli)
    assert list(found) == ["book", "book-2", "book-10"]
    for run, row in zip(runs, found.values(), strict=True):
        best = min((row for row in rows(run) if "val_loss" in row), key=lambda row: row["val_loss"])
        assert [row[key] for key in ("val_loss", "val_bits_per_byte")] == [best["val_loss"], best["val_bits_per_byte"]]
        assert (row["best_step"], row["steps"], row["status"]) == (best["step"], len(rows(run)), "finished")
    assert found["book"]["settings"] == {"steps": 12, "muon_lr": 0.03, "eval_every": None, "exact_gelu": False}
    assert [(row["code"], row["edited"]) for row in found.values()] == [("A", []), ("A", []), ("B", ["train.py"])]
    table = cli("runs")[1]
    assert f"{found['book-2']['val_loss']:.3f}" in table and "muon_lr=0.001" in table and "B differs from A" in table
    assert listed(cli, runs[0])["book"]["settings"] == {}

    Path("other.txt").write_text(TEXT[:5000], encoding="utf-8")
    assert Path(listed(cli, runs[0], train("other.txt"))["other"]["settings"]["text"][0]).name == "other.txt"


def test_among_very_different_runs_each_line_has_only_what_its_own_command_said(cli):
    train()
    train(optimizer="adamw")
    train(schedule="cosine", precision="bfloat16")
    table = cli("runs")[1]
    said = [{word for word in line.split() if "=" in word} for line in table.splitlines()[1:4]]
    assert said == [set(), {"optimizer=adamw"}, {"schedule=cosine", "precision=bfloat16"}]
    assert "--json" in table


def test_runs_that_differ_only_in_their_seed_get_a_mean_and_a_spread(cli):
    arms = [[train(seed=seed, **arm) for seed in range(3)] for arm in ({}, {"schedule": "cosine"})]
    others = [train(seed=5, steps=7), train(seed=6, precision="bfloat16"), train(seed=7, steps=6)]
    train(out=others[-1], seed=7)
    found, table = listed(cli), cli("runs")[1]
    for arm in arms:
        losses = [min(row.get("val_loss", 99) for row in rows(run)) for run in arm]
        mean, std = statistics.mean(losses), statistics.stdev(losses)
        for run in arm:
            assert found[run.name]["seeds"]["runs"] == list(map(str, arm))
            assert found[run.name]["seeds"]["val_loss"] == {"mean": mean, "std": std}
        assert f"{mean:.3f} ± {std:.3f}" in table
    assert [found[run.name]["seeds"] for run in others] == [None] * 3 and "(extended at step 6)" in table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.toml", None),
        ("run.toml", b"\x00\xff["),
        ("run.toml", b"[run]\nformat_version = 99"),
        ("run.toml", b"steps = 'many'\n[run]\nformat_version = 1"),
        ("state.safetensors", b"cut"),
        ("model.safetensors", b""),
    ],
)
def test_a_damaged_folder_does_not_stop_the_rest(cli, trained, name, content):
    broken = shutil.copytree(trained, Path("runs/a"))
    shutil.copytree(trained, "runs/b")
    (broken / name).unlink() if content is None else (broken / name).write_bytes(content)
    found = listed(cli, "runs", "absent", "--plot=runs.png")
    assert found["a"]["error"] and "is not a run" in found["absent"]["error"] and found["b"]["steps"] == 150
    assert "cannot be read" in cli("runs")[1] and Path("runs.png").read_bytes().startswith(b"\x89PNG")


@POSIX
def test_a_released_run_with_a_hostile_name_is_listed_as_text(cli, formats):
    shutil.copytree(formats / "1" / "unfinished" / "muon", "runs/_$x_{ $\x1b[31m")
    status, out, _ = cli("runs", "--plot=plots/runs.svg")
    assert status == 0 and "5 (unfinished)" in out and "\x1b" not in out
    assert "_$x_{ $" in Path("plots/runs.svg").read_text("utf-8")


@pytest.mark.parametrize(("line", "message"), [("", "no run under runs/"), ("--plot=a.doc", "must end in .png")])
def test_mistakes(cli, line, message):
    status, _, err = cli("runs", *line.split())
    assert status == 2 and message in err


def test_runs_have_their_parameters_and_tokens(cli):
    runs = [train(), train(n_layer=1, steps=5)]
    for run, row in zip(runs, listed(cli).values(), strict=True):
        assert row["parameter_count"] == sum(weight.numel() for weight in model_of(run).parameters())
        assert row["token_count"] == row["steps"] * 8 * 16
    assert "1.54k" in cli("runs")[1].splitlines()[1]


def test_a_note_says_if_validation_texts_differ(cli):
    cli("prepare", "book.txt")
    train(steps=1), train(steps=1, tokenizer="bytes"), train("data/book", steps=1)
    assert "cannot be compared" not in cli("runs")[1]
    train(steps=1, val_fraction=0.3)
    assert "groups:\n  runs/book, runs/book-2, runs/book-3\n  runs/book-4\n" in cli("runs")[1]


def test_any_metric_is_drawn_and_the_legend_has_the_code(cli):
    train(steps=3)
    assert cli("runs", "--plot=a.svg", "--metric=grad_norm")[0] == 0
    assert all(text in Path("a.svg").read_text("utf-8") for text in ("grad_norm", "runs/book (code A)"))
    status, _, err = cli("runs", "--plot=b.svg", "--metric=norm")
    assert status == 2 and "grad_norm" in err and not Path("b.svg").exists()
    assert "--plot" in cli("runs", "--metric=lr")[2]
