"""The device (CPU, CUDA or MPS), mixed precision, and the process group for distributed training."""

import atexit
import functools
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from gptlet.errors import Error, require
from gptlet.terminal import note_once, plural
from gptlet.threads import cgroup_limits, sharing_the_cpu

T = TypeVar("T")
CPU = torch.device("cpu")
PATIENCE = timedelta(days=7)  # the other processes wait while rank 0 tokenizes, which can take hours
_calls = itertools.count()
_left_open: list[Any] = []  # the default process group that we made, if a run raised before closing it


@dataclass
class Runtime:
    """This process's device, dtype and rank, with the autocast and the loss scaler that go with them."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0  # this process's number
    world_size: int = 1  # how many processes train together
    cpu_group: Any = None  # a gloo process group, to all-reduce plain numbers without a GPU sync

    def __post_init__(self) -> None:
        kind = self.device.type
        self.autocast = nullcontext() if self.dtype == torch.float32 else torch.autocast(kind, self.dtype)
        self.scaler = torch.amp.GradScaler(kind, enabled=self.dtype == torch.float16)
        # Seeds this device alone. torch.manual_seed seeds every kind of device, which is slow.
        self.manual_seed = (torch.default_generator if kind == "cpu" else getattr(torch, kind)).manual_seed

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and broadcast its result, or its failure."""
        if self.world_size == 1:
            return work()
        try:
            box: list[Any] = [work() if self.rank == 0 else None]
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
        """Copy ids to the device. From pinned memory the copy is queued, so the CPU can run ahead of a GPU."""
        tensor = torch.from_numpy(np.ascontiguousarray(ids))
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def describe(self) -> str:
        is_cuda = self.device.type == "cuda"
        detail = torch.cuda.get_device_name(self.device) if is_cuda else plural(torch.get_num_threads(), "thread")
        processes = f", {self.world_size} processes" if self.world_size > 1 else ""
        return f"{self.device} ({detail}), {str(self.dtype).removeprefix('torch.')}{processes}"


@contextmanager
def start_processes() -> Iterator[Runtime]:
    """Yield a Runtime on the CPU. Under torchrun, first join the process group (gloo) and learn this rank."""
    with own_torch_state(), sharing_the_cpu():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield Runtime(CPU)
            return
        if _left_open and _left_open.pop() is dist.group.WORLD:  # every rank has come back, so this is safe now
            dist.destroy_process_group()
        is_ours = not dist.is_initialized()  # the calling program may have made the default group already
        if is_ours:
            store, rank, world_size = _rendezvous()
            # A new prefix, since the store still holds the addresses of earlier calls' groups and of dead workers.
            store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}", store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=PATIENCE)
            _left_open.append(dist.group.WORLD)
        group = dist.group.WORLD if is_ours else dist.new_group(backend="gloo", timeout=PATIENCE)
        yield Runtime(CPU, rank=dist.get_rank(), world_size=dist.get_world_size(), cpu_group=group)
        # Not in a `finally`: this waits for the other ranks, and a failure here would then never be printed.
        dist.destroy_process_group(None if is_ours else group)
        _left_open.clear()


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    # After an exception that Python has printed (sys.last_value), a clean exit would wait for NCCL for ever.
    atexit.register(lambda: _left_open and hasattr(sys, "last_value") and os._exit(1))
    return next(dist.rendezvous("env://"))


def choose_device(name: str) -> torch.device:
    if not (match := re.fullmatch(r"(auto|cpu|mps|cuda)(?:(?<=cuda):(\d+))?", name)):
        raise Error(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    kind, index = match[1], int(match[2] or os.environ.get("LOCAL_RANK", 0))
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if kind in ("auto", "mps") and torch.backends.mps.is_available() and is_alone:
        return torch.device("mps")
    require(kind != "mps", "--device mps needs a Mac with Apple silicon, and no torchrun. Use --device cpu.")
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available() and not shutil.which("nvidia-smi")):
        return CPU
    if obstacle := _why_no_cuda(index):
        require(kind == "auto", f"{obstacle} Or use --device cpu.")
        note_once(f"{obstacle} Going on with the CPU.")
        return CPU
    return torch.device("cuda", index)


def _why_no_cuda(index: int) -> str:
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU. For an NVIDIA card, check nvidia-smi and install a CUDA build (pytorch.org)."
    last = torch.cuda.device_count() - 1
    require(index <= last, f"there is no cuda:{index}: this machine has cuda:0 to cuda:{last}. Name one of those.")
    try:
        torch.ones(1, device=f"cuda:{index}")  # torch calls a card available even if it has no kernels for it
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return "torch has no kernels for this GPU. Install it for CUDA 12.6 (old cards) or the newest (new ones)."
    return ""


def native_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated bfloat16 works too, but is slower than float32."""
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
    """Inside a `with` block, reset torch's global settings and fork its RNG. Then restore the caller's."""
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

        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def _restore_fp32_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # which follows torch.backends.fp32_precision
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def free_memory(device: torch.device) -> int:
    """The bytes of memory on `device` that this process can count on."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = psutil.virtual_memory().available
    for limit in cgroup_limits("memory.max"):  # a container's or a Slurm job's, which psutil does not see
        if limit.isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
