"""gptlet train"""

import os

import gptlet
from gptlet.commands.flags import parse
from gptlet.terminal import command, note, show
from gptlet.training.settings import Settings, given_settings


def run(arguments: list[str]) -> None:
    given = parse(Settings, arguments, "gptlet train", words="text")
    folder = gptlet.train(**given)
    settings = given_settings(given)
    if settings.get("dry_run") or os.environ.get("RANK", "0") != "0":
        return
    note("\nA sample:")
    model = gptlet.load(folder, device="cpu", precision="float32")
    for piece in model.stream(max_new_tokens=120, seed=settings.get("seed", 0)):
        show(piece, end="")
    show("")
    note(f'\nFor more: {command("sample", "--model", folder)} "Your opening words"')
