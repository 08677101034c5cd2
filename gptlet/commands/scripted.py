"""The commands that run a script: the one that was started, which gives its function, or else the shipped one."""

from typing import Any

from gptlet.flags import given_settings
from gptlet.scripts import Entry, import_script
from gptlet.settings import PrepareFlags, SampleFlags, SampleSettings


def train(given: dict[str, Any], fit: Entry | None) -> None:
    given = given_settings(given)
    from gptlet.run.launch import train_run  # only now, since torch is slow to import

    train_run(given, fit, closing_sample=True)


def sample(given: dict[str, Any], run: Entry | None) -> None:
    if "stop" in given:
        given["stop"] = tuple(stop.replace("\\n", "\n") for stop in given["stop"])
    options = {name: value for name, value in given.items() if hasattr(SampleSettings, name)}
    run = run or import_script("sample.py").run
    run(SampleFlags(**given), options)


def prepare(given: dict[str, Any], run: Entry | None) -> None:
    run = run or import_script("data/prepare.py").run
    run(PrepareFlags(**given))
