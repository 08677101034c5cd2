"""The hardware, and the two limits that it sets: memory bandwidth and matrix FLOP/s."""

import torch

from benchmarks.common import in_turns
from gptlet.fast.measuring import processor
from gptlet.runtime import Runtime, choose_dtype, matmul_flops


def peak_flops(device: torch.device) -> float:
    return max(matmul_flops(Runtime(device, choose_dtype("auto", device))) for _ in range(15))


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
