"""Joining and leaving the processes that torchrun started."""

import atexit
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

PATIENCE = timedelta(days=7)  # the others wait while rank 0 tokenizes, which can take hours
_calls = itertools.count()
_left_open: list[Any] = []  # our default group, after a run that raised


def several_processes() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def exit_at_once(status: int) -> NoReturn:
    """A clean exit waits for NCCL's queued all-reduces, and after a failure on one rank those never end."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    import torch.distributed as dist

    # sys.last_value is the exception that Python has just printed, and is ending for.
    atexit.register(lambda: _left_open and hasattr(sys, "last_value") and exit_at_once(1))
    return next(dist.rendezvous("env://"))


@contextmanager
def process_group() -> Iterator[tuple[int, int, Any]]:
    """Yield this process's rank, the world size, and a gloo group of all of them."""
    if not several_processes():
        yield 0, 1, None
        return
    import torch.distributed as dist

    if _left_open and _left_open.pop() is dist.group.WORLD:  # every rank has come back, so this is safe now
        dist.destroy_process_group()
    ours = not dist.is_initialized()  # the calling program may have a default group, which stays its own
    if ours:
        store, rank, world_size = _rendezvous()
        # The store still holds the addresses of earlier groups: those of earlier calls, and of dead workers.
        store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=PATIENCE)
        _left_open.append(dist.group.WORLD)
    group = dist.group.WORLD if ours else dist.new_group(backend="gloo", timeout=PATIENCE)
    yield dist.get_rank(), dist.get_world_size(), group
    # Not in a `finally`: this waits for the other ranks, and a failure here would then never be printed.
    dist.destroy_process_group(None if ours else group)
    _left_open.clear()
