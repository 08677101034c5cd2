"""A script that does the jobs on the trainer's list, on book.txt, and then lists the modules that they imported."""

import runpy
import sys
from pathlib import Path

import gptlet

TINY = "--n-layer=1 --n-embd=32 --context=16 --batch-size=8 --device=cpu"
COMMANDS = [
    f"train.py book.txt --out=base --steps=6 --dropout=0.1 {TINY}",
    "train.py --out=base --steps=12",
    "train.py book.txt --out=tuned --init=base --lora=2 --steps=3 --device=cpu",
    "data/prepare.py book.txt --tokenizer=base --out=tokens",
    "sample.py The A --model=tuned --seed=0 --max-new-tokens=20 --json",
    "sample.py The --seed=0 --max-new-tokens=20",
]

for command in COMMANDS:
    sys.argv = command.split()
    try:
        runpy.run_path(str(Path(gptlet.__file__).parents[1] / sys.argv[0]), run_name="__main__")
    except SystemExit as end:
        assert not end.code, command
gptlet.train("tokens", out="from-python", steps=3, device="cpu")
Path("modules.txt").write_text("\n".join(sys.modules))
