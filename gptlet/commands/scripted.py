"""The commands that run a script: the shipped one, or else `script`, which may be someone's copy of it."""

from typing import Any

from gptlet.flags import given_settings
from gptlet.scripts import import_script
from gptlet.settings import PrepareFlags, SampleFlags, SampleSettings


def train(given: dict[str, Any], script: str | None) -> None:
    given = given_settings(given)
    from gptlet.run.launch import train_run  # only now, since torch is slow to import

    train_run(given, script, closing_sample=True)


def sample(given: dict[str, Any], script: str | None) -> None:
    if "stop" in given:
        given["stop"] = tuple(stop.replace("\\n", "\n") for stop in given["stop"])
    options = {name: value for name, value in given.items() if hasattr(SampleSettings, name)}
    import_script("sample.py", script).run(SampleFlags(**given), options)


def prepare(given: dict[str, Any], script: str | None) -> None:
    import_script("data/prepare.py", script).run(PrepareFlags(**given))
