"""Tokenize a text once, into a folder that train.py takes as its text. `gptlet prepare` runs this file too.

python data/prepare.py book.txt                   into data/book, with a tokenizer learned from the text
python data/prepare.py book.txt --tokenizer gpt2  with OpenAI's tokenizer
python data/prepare.py --help
"""

import shlex
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's gptlet, as train.py finds it

from gptlet import commands, errors, flags, handover
from gptlet.terminal import note, show
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.text import find_text, load_corpus
from gptlet.tokens.tokenizer import load_tokenizer


def prepare(arguments: flags.Arguments) -> Corpus:
    """Tokenize the text that the flags name, and return its corpus. `gptlet.prepare` calls this too."""
    try:
        settings = handover.parse_preparing_flags(arguments)
    except errors.NeedsToolbox as reason:  # such as a table, or a hub dataset
        corpus = handover.toolbox_module("commands.others", reason).prepare(arguments)
    else:
        text = find_text(settings.text, settings.val)
        tokenizer = None if settings.tokenizer == "auto" else load_tokenizer(settings.tokenizer)  # None means learn one
        corpus = load_corpus(text, settings, tokenizer)
    for line in corpus.manifest["notes"]:  # such as a guessed encoding
        note(line)
    return corpus


def main(arguments: list[str]) -> None:
    corpus = prepare(arguments)
    note(f"{corpus.describe()}. To train: gptlet train {shlex.quote(str(corpus.folder))}")
    show(str(corpus.folder))


if __name__ == "__main__":
    sys.exit(commands.exit_status(main, sys.argv[1:]))
