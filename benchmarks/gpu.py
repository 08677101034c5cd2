"""`make gpu`: test and measure gptlet on a CUDA card, in under 10 minutes and with no network, and write one report.

Each part has a process and a time limit of its own, so one that fails or overruns does not lose the others.
With no card it is rehearsed on the tests' simulated one, at tiny sizes and with no timings.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

import gptlet
from gptlet.runtime import choose_device

ROOT = Path(__file__).parents[1]
SECONDS = 560  # for all parts together
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "-m"]


@dataclass
class Part:
    title: str
    arguments: list[str]  # to Python
    seconds: float


def measuring(*arguments: str) -> list[str]:
    return ["-m", "benchmarks.gpu_parts", *arguments]


if torch.cuda.is_available():  # a real card's time is not for the tests that always simulate one
    TESTS = Part("Tests", [*PYTEST, "cuda and not compiles", "-k", "not simulated"], 150)
else:  # two cards are simulated, and slowly
    TESTS = Part("Tests", [*PYTEST, "cuda and not compiles"], 330)

# What a first user needs most comes first, in case the time runs out.
PARTS = [
    Part("Training and sampling from the command line", measuring("commands"), 60),
    TESTS,
    Part("GPT-2 124M: training, eager", measuring("train", "gptlet", "eager", "adamw"), 50),
    Part("GPT-2 124M: training in transformers, eager", measuring("train", "transformers", "eager", "adamw"), 50),
    Part("GPT-2 124M: decoding, eager and in transformers", measuring("decode", "eager"), 70),
    Part("GPT-2 124M: a LoRA fine-tune", measuring("lora"), 50),
    Part("GPT-2 124M: training, compiled", measuring("train", "gptlet", "compiled", "adamw"), 130),
    Part("GPT-2 124M: training, compiled, with Muon", measuring("train", "gptlet", "compiled", "muon"), 60),
    Part("GPT-2 124M: decoding, compiled", measuring("decode", "compiled"), 130),
    Part("GPT-2 124M: training in transformers, compiled", measuring("train", "transformers", "compiled", "adamw"), 99),
    Part("Tests that compile", [*PYTEST, "cuda and compiles"], 200),
]


def run_part(part: Part, seconds: float, scratch: Path) -> tuple[str, str]:
    """How it ended, and what it printed."""
    if seconds < 1:
        return "not run, for want of time", ""
    environment = {"HF_HUB_OFFLINE": "1", "GPTLET_CACHE": str(scratch / "cache"), "GPTLET_SCRATCH": str(scratch)}
    environment |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with open(scratch / "out", "wb") as out, open(scratch / "err", "wb") as err:
        process = psutil.Popen(
            [sys.executable, *part.arguments], stdout=out, stderr=err, cwd=ROOT, env=os.environ | environment
        )
    try:
        ending = f"FAILED with status {status}" if (status := process.wait(seconds)) else "done"
    except psutil.TimeoutExpired:
        ending = f"STOPPED after {seconds:.0f} s"
    finally:
        with suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
    printed, errors = ((scratch / name).read_text("utf-8", "replace").strip() for name in ("out", "err"))
    shown = printed[-8000:] + ("" if ending == "done" else "\n" + errors[-3000:])
    for path, name in ((scratch, "SCRATCH"), (ROOT, "."), (Path.home(), "~")):  # people send the report to others
        shown = shown.replace(str(path), name)
    return ending, shown.strip()


def heading() -> str:
    versions = [f"gptlet {gptlet.__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    card = "none. This is a rehearsal on a simulated card, at tiny sizes and with no timings"
    if choose_device("auto").type == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        card = f"{torch.cuda.device_count()} x {gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    memory = psutil.virtual_memory().total / 1e9
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB"
    return f"# gptlet on a GPU\n\n- GPU: {card}\n- Machine: {machine}\n- Versions: {', '.join(versions)}\n"


def write_report(parts: list[Part], path: Path, seconds: float) -> bool:
    """The report grows as the parts end. Return whether all went well."""
    deadline, report, endings = time.monotonic() + seconds, heading(), []
    simulated = "" if torch.cuda.is_available() else " (simulated)"
    print(report, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for part in parts:
            ending, printed = run_part(part, min(part.seconds, deadline - time.monotonic()), Path(scratch))
            report += f"\n## {part.title}{simulated}: {ending}\n" + (
                f"\n````text\n{printed}\n````\n" if printed else ""
            )
            path.write_text(report, encoding="utf-8")
            print(f"{part.title}{simulated}: {ending}", flush=True)
            endings.append(ending)
    print(f"\nThe report is {path}.")
    return set(endings) == {"done"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="where to write the report")
    out = parser.parse_args().out
    if not out.parent.is_dir():
        parser.error(f"--out needs the folder {out.parent}. Make it first")
    sys.exit(not write_report(PARTS, out, SECONDS))
