"""The hardware, and the two limits that it sets: memory bandwidth and matrix FLOP/s."""

import platform
import re
import time
from pathlib import Path

import torch

from benchmarks.common import in_turns
from gptlet.runtime import Runtime, choose_dtype


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}"


def peak_flops(device: torch.device) -> float:
    """The best of many large matrix products."""
    runtime = Runtime(device, choose_dtype("auto", device))
    n = 1024 if device.type == "cpu" else 4096
    x = torch.ones(n, n, device=device, dtype=runtime.dtype)
    seconds = []
    for _ in range(30):
        started = time.perf_counter()
        torch.mm(x, x)
        runtime.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * n**3 / min(seconds)


def report(device: torch.device) -> float:
    """Print them, and return the FLOP/s, which is what utilisation is measured against."""
    runtime = Runtime(device, choose_dtype("auto", device))
    flops = peak_flops(device)
    matrix, vector = torch.ones(2**17, 1024, device=device), torch.ones(1024, device=device)  # past any cache
    reads = {"sum": lambda: matrix.sum().item(), "product": lambda: (matrix @ vector)[0].item()}
    bandwidth = matrix.nbytes / min(in_turns(reads, 9).values())
    print(processor())
    print(f"torch {torch.__version__} on {runtime.describe()}")
    print(f"Measured limits: {bandwidth / 1e9:,.1f} GB/s from memory, {flops / 1e9:,.0f} GFLOP/s")
    return flops
