"""The real wandb package: offline, and online against a stand-in for its service on loopback."""

import json
import signal
import sys
import time
import tomllib
from pathlib import Path

import pytest
from clones import Clone, Script
from helpers import (
    ROOT,
    RUN,
    TEXT,
    before_step,
    fake_clock,
    finish,
    flags,
    is_finished,
    model_of,
    rows,
    script,
    start,
    stopped,
    train,
    write,
)
from wandb_service import config_sent, offline_records, table_sent, time_outs, wandb

pytestmark = pytest.mark.usefixtures("service")


def test_a_resumed_run_goes_on_in_the_same_wandb_run(service, capsys):
    train(wandb="demo", steps=5)
    wandb.teardown()
    train(out=RUN, steps=9)
    assert set(service.run_ids) == {tomllib.loads((RUN / "run.toml").read_text())["run"]["wandb_id"]}
    assert service.steps() == list(range(1, 10))
    assert "wandb failed" not in capsys.readouterr().err


def test_with_no_key_every_row_is_logged_offline(monkeypatch, capsys, service):
    monkeypatch.delenv("WANDB_API_KEY")
    Path("book.txt").write_text("<script>alert(1)</script>\n" * 400)
    train_step = script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *arguments: train_step(*arguments) | {"mine": 2})
    train(wandb="demo", steps=30, eval_every=10, allow_overlap=True)
    assert "wandb sync " in capsys.readouterr().err and not service.run_ids
    records = offline_records()
    [started] = [record["run"] for record in records if "run" in record]
    config = started["config"]["update"]
    assert started["project"] == "demo" and (config["n_embd"], config["steps"]) == (32, 30)
    history = [record["history"]["item"] for record in records if "history" in record]
    logged = [{key: row[key] for key in row if key[0] != "_"} for row in history if "train_loss" in row]
    assert logged == rows(RUN) and {"mine", "lr", "grad_norm", "tokens_per_second", "val_loss"} <= logged[-1].keys()
    assert table_sent()["data"][-1][0] == 30 and not list(RUN.glob("wandb/*/files/media/html"))


def test_samples_are_one_table_across_a_resume(offline):
    stopped(4, wandb="demo", prompt=["A", "<b>"], sample_every=4)
    train(out=RUN)
    samples = [list(json.loads(line).values()) for line in (RUN / "samples.jsonl").read_text().splitlines()]
    assert table_sent() == {"columns": ["step", "prompt", "text"], "data": samples} and len(samples) == 6


@pytest.mark.plots
def test_a_long_run_has_its_plot_and_sends_its_samples_before_it_ends(service, monkeypatch):
    def take_two_minutes(step):
        seconds.append(120)
        if step == 11:
            deadline = time.monotonic() + 60
            while not service.committed("run_table") and time.monotonic() < deadline:
                time.sleep(0.05)
            seen.extend([(RUN / "loss.png").exists(), bool(service.committed("run_table"))])

    seconds, seen = fake_clock(monkeypatch), []
    before_step(monkeypatch, take_two_minutes)
    train(wandb="demo", sample_every=2, save_every=1)
    assert seen == [True, True]


def test_the_config_tells_an_edited_schedule_from_its_baseline(offline):
    baseline = config_sent(train(steps=2, wandb="demo"))
    clone = Clone().edit("schedule.py", "DECAY = 0.7", "DECAY = 0.2")
    clone.run("train.py", "book.txt", *flags(steps=2, wandb="demo", out="edited"))
    edited = config_sent("edited")
    assert {name for name in baseline if baseline[name] != edited[name]} == {"code_hash"}
    assert baseline["parameter_count"] == sum(weight.numel() for weight in model_of(RUN).parameters())
    assert baseline["text"] == ["book.txt"]
    write("book.txt", TEXT[1:])
    assert config_sent(train(steps=2, wandb="demo"))["text_hash"] != baseline["text_hash"]


def test_the_summary_has_the_kept_models_figures(offline, monkeypatch):
    losses = iter([3.5, 3.13, 3.85])
    monkeypatch.setattr(script(), "evaluate", lambda *_: dict.fromkeys(["val_loss", "val_bits_per_byte"], next(losses)))
    train(wandb="demo", eval_every=4)
    summary = {}
    for record in offline_records():
        summary |= record.get("history", {}).get("item", {}) | record.get("summary", {}).get("update", {})
    assert (summary["val_loss"], summary["val_bits_per_byte"], summary["best_step"]) == (3.13, 3.13, 8)


def test_an_offline_run_that_was_resumed_syncs_as_one_history(service, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        stopped(4, wandb="demo")
        train(out=RUN)
        wandb.teardown()
    command = capsys.readouterr().err.rpartition("To upload: ")[2].splitlines()[0]
    synced = finish(start("-m", *command.split()))
    assert synced.returncode == 0 and "ERROR" not in synced.stderr, synced.stderr
    assert service.steps() == list(range(1, 13))
    row_numbers = [row["_step"] for row in service.history]
    assert row_numbers == sorted(set(row_numbers))
    assert service.committed("run_table")


def test_a_run_that_is_logged_from_its_middle_is_sent_its_beginning(service):
    stopped(4)
    train(wandb="team/demo")
    assert service.steps() == list(range(1, 13))
    assert "team" in service.entities


def test_the_code_is_uploaded_if_wandb_is_set_to_save_it(service, monkeypatch):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    train(wandb="demo")
    [files] = service.committed("code")
    assert files["model/gpt.py"] == (ROOT / "model/gpt.py").read_bytes()
    assert "train.py" in files


def test_the_service_is_sent_the_table_of_samples(service):
    train(wandb="demo", prompt=["A", "<b>"], sample_every=4)
    tables = [json.loads(files["samples.table.json"]) for files in service.committed("run_table")]
    samples = [list(json.loads(line).values()) for line in (RUN / "samples.jsonl").read_text().splitlines()]
    assert samples in [table["data"] for table in tables]


def test_wandbs_variables_name_and_group_a_run(offline, monkeypatch):
    for name, value in {"WANDB_NAME": "mine", "WANDB_RUN_GROUP": "arm", "WANDB_TAGS": "a,b"}.items():
        monkeypatch.setenv(name, value)
    run = offline_records(train(wandb="demo"), "run")[0]
    assert (run["display_name"], run["run_group"], run["tags"]) == ("mine", "arm", ["a", "b"])


@pytest.mark.parametrize("calls_init", [True, False])
def test_a_sweep_from_python_logs_to_its_trial(service, calls_init):
    still_open = []

    def trial():
        if calls_init:
            wandb.init()
        train(**dict(wandb.config) if calls_init else {"lr": 0.01})
        still_open.append(wandb.run is not None)
        if calls_init:
            wandb.log({"mine": 1})

    wandb.agent("me/demo/sweep", trial, count=1)
    assert still_open == [calls_init] and set(service.run_ids) == {"trial"}
    assert service.steps() == list(range(1, 13))
    assert any("mine" in row for row in service.history) == calls_init


@pytest.mark.parametrize("when", ["before", "while starting", "in the middle", "at the end"])
def test_a_run_ends_though_the_service_is_away(service, monkeypatch, when):
    time_outs(monkeypatch, 2)
    step = [0]
    before_step(monkeypatch, step.append)
    service.away = {
        "before": lambda operation: True,
        "while starting": lambda operation: operation == "UpsertBucket",
        "in the middle": lambda operation: step[-1] > 3,
        "at the end": lambda operation: step[-1] == 11,
    }[when]
    assert is_finished(train(wandb="demo", sample_every=5))
    assert list(RUN.glob("wandb/*run-*/*.wandb")) and len(rows(RUN)) == 12
    if when in ("before", "while starting"):
        assert any("history" in record for record in offline_records())


@pytest.mark.parametrize("faulty", ["wandb.Run.log", "wandb.Table"])
def test_a_fault_inside_wandb_or_in_its_sample_does_not_stop_training(monkeypatch, capsys, faulty):
    monkeypatch.setattr(faulty, lambda *_: 1 / 0)
    assert is_finished(train(wandb="demo")) and "wandb failed" in capsys.readouterr().err


def test_each_trial_of_a_sweep_logs_from_its_own_folder(service, monkeypatch):
    for trial in ("one", "two"):
        env = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_PROJECT": "demo"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        assert Script("train.py", "book.txt", *flags(steps=2, lr=0.01)).finish().status == 0
    assert sorted(path.name for path in Path("runs").glob("[!.]*")) == ["book", "book-2"]
    assert set(service.run_ids) == {"one", "two"}


@pytest.mark.parametrize("starts", [True, False])
def test_the_callers_own_wandb_run_goes_on_beside_ours(service, monkeypatch, capsys, starts):
    time_outs(monkeypatch, 60 if starts else 2)
    with wandb.init(project="theirs", id="theirs", settings=wandb.Settings(finish_timeout=60)) as theirs:
        service.away = lambda operation: not starts and operation == "UpsertBucket"
        train(wandb="demo")
        service.away = lambda operation: False
        theirs.log({"mine": 1})
    assert ("logs offline" in capsys.readouterr().err) == bool(list(RUN.glob("wandb/offline-run-*"))) == (not starts)
    assert len(service.steps()) == 12 * starts
    assert any("mine" in row for row in service.history)


def test_training_goes_on_though_wandb_exits(service, monkeypatch):
    time_outs(monkeypatch, 2)
    service.away = lambda operation: operation == "UpsertBucket"
    with monkeypatch.context() as patch:
        patch.setattr(wandb, "teardown", lambda real=wandb.teardown: (real(), sys.exit(1)))
        patch.setattr(wandb.Run, "log", lambda *_: sys.exit(1))
        assert is_finished(train(wandb="demo"))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_wandb_is_told_the_exit_code_of_a_stopped_run(number, raised, offline, monkeypatch):
    before_step(monkeypatch, lambda step: step == 3 and signal.raise_signal(number))
    with pytest.raises(raised):
        train(wandb="demo")
    assert [record["exit"]["exit_code"] for record in offline_records() if "exit" in record] == [128 + number]
