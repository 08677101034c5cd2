"""The benchmarks' own arithmetic, and the report of `make gpu`."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import THOROUGH

from benchmarks import gpu, training


def test_utilisation_is_a_share_of_what_this_device_was_measured_to_do():
    per_token = 6 * (12 * 12 * 768 + 50257) * 768 + 12 * 12 * 768 * 1024
    assert training.utilisation(1000, 1024, 2e12) == pytest.approx(1000 * per_token / 2e12)


def test_a_part_of_the_gpu_report_that_fails_or_overruns_loses_nothing():
    parts = [
        gpu.Part("Fails", ["-c", "import os; print(os.getcwd()); 1 / 0"], 60),
        gpu.Part("Overruns", ["-c", "import time; print('so far'); time.sleep(600)"], 3),
        gpu.Part("Works", ["-c", "print('a figure')"], 60),
        gpu.Part("Late", ["-c", ""], 0),
    ]
    assert not gpu.write_report(parts, Path("report.md"), 200)
    report = Path("report.md").read_text("utf-8")
    assert re.findall(r"## \w+ \(simulated\): (\w+)", report) == ["FAILED", "STOPPED", "done", "not"]
    assert all(text in report for text in ("ZeroDivisionError", "so far", "a figure", torch.__version__))
    assert str(gpu.ROOT) not in report and gpu.SECONDS < 600


def test_each_way_that_transformers_is_timed_has_gptlet_beside_it():
    ways = {
        who: [part.arguments[4:] for part in gpu.PARTS if who in part.arguments] for who in ("gptlet", "transformers")
    }
    assert len(ways["transformers"]) == 2 and all(way in ways["gptlet"] for way in ways["transformers"])


def test_timed_training_writes_no_model(trained, monkeypatch):
    monkeypatch.setattr("gptlet.run.checkpoint.save_file", None)
    seconds, _ = training.ours(trained, torch.device("cpu"), (2, 16, 3), compile=False, optimizer="adamw")
    assert seconds > 0 and os.listdir() == ["book.txt"]


@THOROUGH
def test_the_gpu_reports_measurements_are_rehearsed_with_no_timings(monkeypatch):
    """The compiled parts differ from these only in a flag, and `make gpu` rehearses them all."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    parts = [part for part in gpu.PARTS if {"commands", "eager"} & set(part.arguments)]
    done = gpu.write_report([replace(part, seconds=250) for part in parts], Path("report.md"), 750)
    report = Path("report.md").read_text("utf-8")
    assert done and "gptlet estimates" in report and "Batch 16, gptlet, eager" in report, report
    assert re.findall(r"(?i)tokens/s:? ?(.*)", report).count("not timed (simulated)") == report.lower().count(
        "tokens/s"
    )
