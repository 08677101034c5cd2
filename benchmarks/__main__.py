import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import machine, prepare, quality, sampling, training
from gptlet.runtime import choose_device

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time gptlet beside its rivals.")
parser.add_argument("which", nargs="*", help="any of sampling, training (the default pair), prepare and quality")
parser.add_argument("--device", default="auto")
parser.add_argument("--rounds", type=int, default=3, help="turns that each rival takes; the median is shown")
parser.add_argument("--text", type=Path, help="a text file: quality needs one, and the others have a default")
parser.add_argument("--seconds", type=float, nargs="+", help="quality: these budgets, and no baseline")
parser.add_argument("--plot", type=Path, help="quality: draw the results here")
arguments = parser.parse_args()
which = arguments.which or ["sampling", "training"]
if set(which) - {"sampling", "training", "prepare", "quality"} or ("quality" in which and not arguments.text):
    parser.error("choose among sampling, training, prepare and quality, and give quality a --text")

device = choose_device(arguments.device)
flops = machine.report(device)
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    os.environ["GPTLET_CACHE"] = str(scratch / "cache")
    if "sampling" in which:
        sampling.report(device, arguments.rounds, scratch, arguments.text)
    if "training" in which:
        training.report(device, arguments.rounds, scratch, flops)
    if "prepare" in which:
        prepare.report(arguments.rounds, scratch, arguments.text)
    if "quality" in which:
        quality.report(device, arguments.rounds, scratch, arguments.text, arguments.seconds, arguments.plot)
