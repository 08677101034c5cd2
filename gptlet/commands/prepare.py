"""gptlet prepare"""

from dataclasses import dataclass

from gptlet.commands.flags import parse
from gptlet.data.settings import TextSettings
from gptlet.options import option
from gptlet.terminal import command, note, show


@dataclass(frozen=True)
class Flags(TextSettings):
    """Tokenize TEXT once, into a folder that is then a TEXT itself."""

    out: str = option()
    """Where to write. Unset: data/NAME."""


def run(arguments: list[str]) -> None:
    flags = Flags(**parse(Flags, arguments, "gptlet prepare", words="text"))
    from gptlet.data.preparing import describe, prepare

    corpus = prepare(flags, flags.out)
    for line in [*corpus.manifest["notes"], f"{describe(corpus)}. To train: {command('train', corpus.folder)}"]:
        note(line)
    show(str(corpus.folder))
