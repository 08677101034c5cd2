"""Where and how the arithmetic runs: the device, the precision and the other processes."""

import functools
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gptlet.errors import Error, require
from gptlet.terminal import note, plural

T = TypeVar("T")
CPU = torch.device("cpu")
_note_once = functools.cache(note)


@dataclass
class Runtime:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    world_size: int = 1
    cpu_group: Any = None  # Scalars are reduced over gloo, to avoid a GPU sync.

    def __post_init__(self) -> None:
        kind = self.device.type
        self.autocast = nullcontext() if self.dtype == torch.float32 else torch.autocast(kind, self.dtype)
        self.scaler = torch.amp.GradScaler(kind, enabled=self.dtype == torch.float16)
        # For this device alone: torch.manual_seed visits every kind, and is slow for it.
        self.manual_seed = (torch.default_generator if kind == "cpu" else getattr(torch, kind)).manual_seed

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and broadcast its result, or its failure."""
        if self.world_size == 1:
            return work()
        box: list[Any] = [None]
        if self.rank == 0:
            try:
                box = [work()]
            except (Error, OSError) as error:
                box = [error]
        dist.broadcast_object_list(box, src=0, group=self.cpu_group)
        if isinstance(box[0], Error | OSError):
            raise box[0]
        return box[0]

    def all_reduce(self, values: list[float], op: str = "SUM") -> list[float]:
        """The SUM, MIN or MAX of each value over all processes."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group=self.cpu_group)
        return tensor.tolist()

    def to_device(self, ids: np.ndarray) -> torch.Tensor:
        """From pinned memory the copy is queued, so the CPU prepares batches ahead of the GPU."""
        tensor = torch.from_numpy(np.ascontiguousarray(ids))
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def describe(self) -> str:
        name = str(self.device)
        if self.device.type == "cuda":
            name += f" ({torch.cuda.get_device_name(self.device)})"
        elif self.device.type == "cpu":
            name += f" ({plural(torch.get_num_threads(), 'thread')})"
        processes = f", {self.world_size} processes" if self.world_size > 1 else ""
        return f"{name}, {str(self.dtype).removeprefix('torch.')}{processes}"


def choose_device(name: str) -> torch.device:
    match = re.fullmatch(r"(auto|cpu|mps|cuda)(?:(?<=cuda):(\d+))?", name)
    if not match:
        raise Error(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    kind = match[1]
    index = int(match[2] or os.environ.get("LOCAL_RANK", 0))
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if kind in ("auto", "cuda") and torch.cuda.is_available():
        count = torch.cuda.device_count()
        require(
            index < count,
            f"there is no cuda:{index}: this machine has cuda:0 to cuda:{count - 1}. "
            "Name one of those, and start at most one process for each.",
        )
        lack = _lack_of_kernels(index)
        if not lack:
            return torch.device("cuda", index)
        require(kind == "auto", lack)
        _note_once(f"{lack} Going on with the CPU.")
        return CPU
    require(kind != "mps" or alone, "gloo cannot all-reduce on MPS. Start one process, without torchrun.")
    if kind in ("auto", "mps") and torch.backends.mps.is_available() and alone:
        return torch.device("mps")
    require(kind != "mps", "--device mps needs a Mac with Apple silicon. Use --device cpu.")

    unused_card = ""
    if kind != "cpu" and shutil.which("nvidia-smi"):
        fault = "cannot reach it (check nvidia-smi)" if torch.version.cuda else "is built without CUDA"
        unused_card = (
            f"This machine seems to have an NVIDIA card, but torch {torch.__version__} {fault}. "
            "To use it, install the matching CUDA build from pytorch.org."
        )
    require(kind != "cuda", f"--device {name}: torch finds no CUDA GPU. {unused_card or 'Use --device cpu.'}")
    if unused_card:
        _note_once(unused_card)
    return torch.device("cpu")


def _lack_of_kernels(index: int) -> str:
    """torch calls a card available even if it was built with no kernels for it."""
    built_for = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built_for:  # as for AMD's cards
        return ""
    major, minor = torch.cuda.get_device_capability(index)
    card = 10 * major + minor
    # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on any later card.
    if any(int(arch) <= card and (kind == "compute" or int(arch) // 10 == major) for kind, arch in built_for):
        return ""
    build = "CUDA 12.6" if card < min(int(arch) for _, arch in built_for) else "the newest CUDA"
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} (sm_{card}). "
        f"To use that card, install torch's build for {build} from pytorch.org."
    )


def native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 works too, but more slowly than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_dtype(precision: str, device: torch.device, bfloat16: bool = True) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if bfloat16 and native_bfloat16(device):
        return torch.bfloat16
    # Before Volta there are no tensor cores, and most cards run float16 far more slowly.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        return torch.float16
    return torch.float32


@contextmanager
def own_torch_state(device: torch.device = CPU, tf32: bool = False) -> Iterator[None]:
    """Work with torch's defaults and our own random state, whatever the calling program has set. Then put that back."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # only then, since it slows every call
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))

        # torch has an older and a newer setting for float32 products, and refuses to read them if they disagree.
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(_restore_fp32_precision, backend, backend.fp32_precision)
            backend.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.backends.cuda.matmul.allow_tf32 = tf32

        if device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([]))
        else:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def _restore_fp32_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # which follows torch.backends.fp32_precision
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def can_compile(device: torch.device) -> bool:
    """Whether the tools are installed that torch.compile builds its kernels with."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        c_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or shutil.which("cl")
        return has_triton() and bool(c_compiler)
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return bool(shutil.which(os.environ.get("CXX", usual)))


def note_no_compiler(device: torch.device) -> None:
    tools = "Triton, a C compiler" if device.type == "cuda" else "a C++ compiler"
    note(f"Going on without torch.compile, which needs {tools} and Python's header files.")


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def free_memory(device: torch.device) -> int:
    """The bytes that this process can count on."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    free = psutil.virtual_memory().available
    # A container's or a Slurm job's limit, which psutil does not see.
    with suppress(OSError, IndexError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split("0::")[1].strip())
        for limit in (folder / "memory.max" for folder in (group, *group.parents)):
            if limit.exists() and limit.read_text().strip().isdigit():
                free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def total_memory(device: torch.device) -> int:
    import psutil

    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
