"""Logging a finished run to wandb, and uploading its model."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from clones import Clone
from helpers import (
    RUN,
    TEXT,
    files_of,
    finish,
    flags,
    model_of,
    start,
    train,
    write,
    write_records,
)
from wandb_service import config_sent, steps_sent, wandb

import gptlet

pytestmark = pytest.mark.usefixtures("service")


def test_a_finished_run_is_logged_with_its_own_code_after_the_edit_is_undone(offline):
    Clone().edit("schedule.py", "DECAY = 0.7", "DECAY = 0.2").run("train.py", "book.txt", *flags(steps=2))
    assert gptlet.train(out=RUN, wandb="demo") == RUN
    assert config_sent(RUN)["code_hash"] != config_sent(train(steps=2, wandb="demo"))["code_hash"]


def test_rows_are_thinned_by_step_alone(offline, trained):
    """As if two seeds had run at different speeds."""
    for name, seconds in (("fast", 0.001), ("slow", 2)):
        run = shutil.copytree(trained, Path(name))
        write_records(
            run / "metrics.jsonl", [{"step": i, "seconds": i * seconds, "train_loss": 1} for i in range(990, 10_301)]
        )
        gptlet.train(out=run, wandb="demo")
    expected = [*range(990, 1000), *range(1000, 10_000, 10), 10_000, 10_100, 10_200, 10_300]
    assert steps_sent("fast") == steps_sent("slow") == expected


def test_a_finished_run_is_logged_once_as_it_was_recorded(offline):
    before = files_of(train())
    for _ in range(2):
        assert train(out=RUN, wandb="demo") == RUN
    assert steps_sent() == list(range(1, 13))
    assert before.items() <= files_of(RUN).items()
    train(out=RUN, steps=14)
    assert steps_sent() == list(range(1, 15))
    assert config_sent()["parameter_count"] == sum(weight.numel() for weight in model_of(RUN).parameters())


def test_a_finished_run_is_logged_though_its_text_is_gone(service):
    train()
    os.remove("book.txt")
    gptlet.train(out=RUN, wandb="demo", wandb_model=True)
    assert service.steps() == list(range(1, 13)) and service.committed("model")


def test_the_model_is_uploaded_only_when_asked_for_and_as_export_writes_it(service, cli):
    train(wandb="demo")
    assert {artifact["type"] for artifact in service.artifacts.values()} == {"run_table"}
    train(out=RUN, wandb_model=True)
    cli("export", RUN, "--out=book")
    assert service.committed("model") == [{file.name: file.read_bytes() for file in Path("book").iterdir()}]
    assert service.steps() == list(range(1, 13))


def test_a_model_that_was_logged_offline_is_uploaded_by_sync(service, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        train(wandb="demo", wandb_model=True)
        wandb.teardown()
    synced = finish(start("-m", "wandb", "sync", RUN / "wandb"))
    assert synced.returncode == 0, synced.stderr
    [files] = service.committed("model")
    assert {"config.json", "model.safetensors", "tokenizer.json"} < files.keys()


def test_a_urls_secrets_never_reach_wandb(site, cli, monkeypatch):
    write("site/a.txt", TEXT)
    url = site.url.replace("//", "//me:SECRET@") + "/a.txt?token=SECRET"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["gptlet", "train", url])
    status, _, _ = cli("train", url, "--wandb=demo", "--out=run", *flags(steps=2))
    wandb.teardown()
    everything = b"".join(file.read_bytes() for file in Path("run/wandb").rglob("*") if file.is_file())
    assert status == 0 and b"/a.txt" in everything and b"SECRET" not in everything


def test_the_model_is_uploaded_beside_the_code(service, monkeypatch):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    train(wandb="demo", wandb_model=True)
    assert service.committed("code") and service.committed("model")
