"""Tokenize a text once, into a folder that train.py takes as its text. `gptlet prepare` runs this file too.

python data/prepare.py book.txt                        into data/book, with a tokenizer learned from the text
python data/prepare.py hf:OWNER/NAME --tokenizer gpt2  a hub dataset, with OpenAI's tokenizer
python data/prepare.py --help
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's gptlet, as train.py finds it

from gptlet.commands import main
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.settings import PrepareFlags
from gptlet.terminal import command, note, show
from gptlet.tokens.identity import find_texts
from gptlet.tokens.preparing import prepare


def run(flags: PrepareFlags) -> None:
    tokenizer = None if flags.tokenizer == "auto" else load_tokenizer(flags.tokenizer)  # with None, one is learned
    texts = find_texts(flags.text, flags.val, flags.allow_overlap)
    corpus = prepare(texts, flags, tokenizer, flags.out)
    for line in corpus.manifest["notes"]:
        note(line)
    note(f"{corpus.describe()}. To train: {command('train', corpus.folder)}")
    show(str(corpus.folder))


if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]], run))  # reads the flags, and calls run(flags)
