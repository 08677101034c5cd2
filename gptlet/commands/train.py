"""gptlet train"""

from gptlet.commands.flags import parse
from gptlet.training.settings import Settings, given_settings


def run(arguments: list[str]) -> None:
    given = given_settings(parse(Settings, arguments, "gptlet train", words="text"))
    from gptlet.training.start import train_run  # only now, since torch is slow to import

    train_run(given, closing_sample=True)
