"""gptlet prepare"""

from dataclasses import dataclass

from gptlet.parsing import parse_flags
from gptlet.settings import TextSettings, option
from gptlet.terminal import command, note, show


@dataclass(frozen=True)
class Flags(TextSettings):
    """Tokenize TEXT once, into a folder that is then a TEXT itself."""

    out: str = option()
    """Where to write. Unset: data/NAME."""


def run(arguments: list[str]) -> None:
    flags = Flags(**parse_flags(Flags, arguments, "gptlet prepare", words="text"))
    from gptlet.data.preparing import describe, prepare

    corpus = prepare(flags, flags.out)
    for line in [*corpus.manifest["notes"], f"{describe(corpus)}. To train: {command('train', corpus.folder)}"]:
        note(line)
    show(str(corpus.folder))
