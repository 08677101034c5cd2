"""Folders written by earlier releases must open, whole, for ever. Never regenerate tests/formats/."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, rows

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
