"""Folders written by earlier releases must open, whole, for ever. Never regenerate tests/formats/."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, rows
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet


@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests" / "formats").iterdir()))
def test_an_old_run_samples_scores_and_resumes_on_its_old_prepared_folder(version, cli):
    shutil.copytree(ROOT / "tests" / "formats" / version, "old")
    expected, before = json.loads(Path("old/expected.json").read_text()), rows("old/run")
    [sample] = gptlet.load("old/run", "cpu").generate(expected["prompt"], max_new_tokens=8, temperature=0)
    assert sample.text == expected["text"]
    figures = json.loads(cli("eval", "old/tokens", "--model=old/run", "--json")[1])
    assert figures["loss"] == pytest.approx(before[-1]["val_loss"], rel=1e-4)

    after = rows(gptlet.train("old/tokens", out="old/run", steps=len(before) + 3))
    assert after[: len(before)] == before
    assert [row["train_loss"] for row in after[-3:]] == pytest.approx(expected["next_losses"], rel=1e-3)


@pytest.fixture
def unfinished(monkeypatch):
    """Runs that 0.1.0 was stopped in (adamw in an evaluation), and where it ended them when unbroken."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / "1" / "unfinished", "old"))


@pytest.mark.parametrize("name", ["muon", "adamw", "fine-tune"])
def test_an_unfinished_old_run_resumes_to_the_end_that_it_would_have_had(unfinished, name):
    assert 0 < rows(name)[-1]["step"] < 12
    Path("runs").mkdir()
    run = Path(name).rename(f"runs/{name}")
    assert gptlet.train("text.txt") == run

    with safe_open(f"{name}-end.safetensors", "pt") as end:
        for row, expected in zip(rows(run), json.loads(end.metadata()["losses"]), strict=True):
            ours = [row.get(key, 0) for key in ("step", "train_loss", "val_loss")]
            assert ours == pytest.approx([value or 0 for value in expected], rel=1e-4)
        weights = load_file(run / "state.safetensors")
        for key in end.keys():
            if not key.endswith("c_attn.bias"):  # the keys' bias follows rounding errors, and changes no result
                assert_close(weights[key], end.get_tensor(key), atol=2e-4, rtol=0)


def test_an_unfinished_old_run_with_a_budget_in_minutes_resumes_and_finishes(unfinished, capsys):
    before = rows("minutes")
    after = rows(gptlet.train(out="minutes"))
    assert after[: len(before)] == before and len(after) > len(before) and "val_loss" in after[-1]
    gptlet.train(out="minutes")
    assert "is finished" in capsys.readouterr().err
