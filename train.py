"""Train a GPT-2. This is `gptlet train`; the loop that it runs is in gptlet/training/loop.py.

python train.py                             two minutes on the built-in corpus
python train.py book.txt --minutes 10       your own text, for longer
python train.py book.txt --init gpt2        fine-tune OpenAI's GPT-2
python train.py --help
"""

import sys

from gptlet.commands import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
