import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import busy, kernels, machine, pairs, precision, prepare, quality, sampling, training
from gptlet import Error
from gptlet.runtime import choose_device

NAMES = ("sampling", "training", "busy", "cache", "kernels", "prepare", "quality", "pairs", "precision")
DESCRIPTION = """Time gptlet beside its rivals, which take turns. Run it from the top of a clone, with gptlet[dev]
installed. Most benchmarks download gpt2. llama.cpp takes part if its llama-batched-bench is on the PATH: build that for
your processor, since a packaged one can be several times slower."""
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=DESCRIPTION)
parser.add_argument("which", nargs="*", help=f"any of {', '.join(NAMES)}. Unset: the first two")
parser.add_argument("--device", default="auto")
parser.add_argument("--rounds", type=int, default=3, help="turns for each rival, or seeds for a budget under 10 s")
parser.add_argument("--text", type=Path, help="a text file: quality needs one, and the others have a default")
parser.add_argument("--seconds", type=float, nargs="+", default=[15, 30, 60, 120], help="quality: the budgets")
parser.add_argument("--baseline", action="store_true", help="quality: also train with nanoGPT's CPU quick-start recipe")
parser.add_argument("--plot", type=Path, help="quality: draw the results here")
arguments = parser.parse_args()
which = arguments.which or NAMES[:2]
if set(which) - set(NAMES) or ("quality" in which and not arguments.text):
    parser.error(f"choose among {', '.join(NAMES)}, and give quality a --text")
if arguments.rounds < 1 or min(arguments.seconds) < 0.1:
    parser.error("--rounds must be at least 1, and --seconds at least 0.1")
if arguments.text and not (arguments.text.is_file() and arguments.text.stat().st_size >= 5000):
    parser.error(f"--text must be a file of at least 5 kB, and {arguments.text} is not")
if arguments.plot and not arguments.plot.parent.is_dir():
    parser.error(f"--plot needs the folder {arguments.plot.parent}. Make it first")

try:
    device = choose_device(arguments.device)
except Error as error:
    parser.error(str(error))
flops = machine.report(device)
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    os.environ["GPTLET_CACHE"] = str(scratch / "cache")
    if "sampling" in which:
        sampling.report(device, arguments.rounds, scratch, arguments.text)
    if "training" in which:
        training.report(device, arguments.rounds, scratch, flops)
    if "busy" in which:
        busy.report(arguments.rounds, scratch)
    if "cache" in which:
        sampling.report_cache(device, arguments.rounds, scratch, arguments.text)
    if "kernels" in which:
        kernels.report(device)
    if "prepare" in which:
        prepare.report(arguments.rounds, scratch, arguments.text)
    if "quality" in which:
        quality.report(
            device, arguments.rounds, scratch, arguments.text, arguments.seconds, arguments.baseline, arguments.plot
        )
    if "pairs" in which:
        pairs.report(device, scratch, arguments.text)
    if "precision" in which:
        precision.report(device, arguments.rounds, scratch, arguments.text)
