"""Choose by measuring: which of a few ways is fastest on this CPU. What is measured is kept for the next run."""

import json
import math
import platform
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from gptlet.errors import Error
from gptlet.files import cache_folder, write_json
from gptlet.hashing import hashed

ROUNDS = 7
LONGEST = 0.25  # seconds, after which no further round is begun
MARGIN = 1.1  # a way must be this much faster than the first, so that noise decides nothing


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}"


def _time_in_turns(ways: Mapping[str, Callable[[], object]]) -> tuple[dict[str, float], bool]:
    """Each way's best time, since noise only ever adds. And whether the cores were ours meanwhile."""
    for way in ways.values():  # the first call sets things up
        way()
    best = dict.fromkeys(ways, math.inf)
    started, cpu_started = time.perf_counter(), time.process_time()
    for _ in range(ROUNDS):
        for name, way in ways.items():
            before = time.perf_counter()
            way()
            best[name] = min(best[name], time.perf_counter() - before)
        if time.perf_counter() - started > LONGEST:
            break
    cores_used = (time.process_time() - cpu_started) / (time.perf_counter() - started)
    return best, cores_used > 0.8 * torch.get_num_threads()


def fastest(question: str, ways: Mapping[str, Callable[[], object]]) -> tuple[str, float]:
    """The name of the fastest way, and its seconds. Times that were taken on a busy machine are not kept."""
    machine = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    name = f"{hashed(machine, question, *ways):016x}.json"
    try:
        kept = json.loads((cache_folder() / "timings" / name).read_bytes())
        seconds = {way: float(kept["seconds"][way]) for way in ways}
    except (OSError, Error, ValueError, KeyError, TypeError):  # absent or damaged
        seconds = {}
    if not (seconds and all(0 < each < math.inf for each in seconds.values())):
        seconds, was_quiet = _time_in_turns(ways)
        if was_quiet:
            with suppress(OSError, Error):  # the cache may be read-only
                (folder := cache_folder() / "timings").mkdir(exist_ok=True)
                write_json(folder / name, {"machine": machine, "question": question, "seconds": seconds})
    usual, best = next(iter(ways)), min(ways, key=seconds.__getitem__)
    winner = best if seconds[usual] > MARGIN * seconds[best] else usual
    return winner, seconds[winner]
