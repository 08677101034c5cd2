"""CPU threads: keep training fast while other programs are busy too. This works on Linux only.

Between two operations torch's OpenMP threads spin (busy-wait), since waking a sleeping thread takes time. When
another program takes a core, they spin while they wait for the thread that lost it, and a step can take three times
as long. So while the CPU is crowded, the threads are made to sleep. Their number stays, so no result changes.
"""

import functools
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch

INTERVAL = 0.1  # seconds between two looks at the load


@contextmanager
def sharing_the_cpu() -> Iterator[None]:
    """Inside a `with` block, use no more threads than a container's quota, and let them sleep under load."""
    with ExitStack() as cleanup:
        is_users_choice = os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
        if not is_users_choice and (quota := cpu_quota()) < torch.get_num_threads():
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, round(quota)))
        has_own_policy = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
        if torch.get_num_threads() > 1 and sys.platform == "linux" and not has_own_policy:  # this needs GNU OpenMP
            is_over = threading.Event()
            watcher = threading.Thread(target=_follow_load, args=(torch.get_num_threads(), is_over), daemon=True)
            watcher.start()
            cleanup.callback(watcher.join, timeout=1)
            cleanup.callback(is_over.set)
        yield


def _follow_load(thread_count: int, is_over: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    while not is_over.is_set():
        if _free_cores(cores, is_over) < thread_count - 0.4:
            with _threads_asleep(math.ceil(len(cores) / (thread_count - 1))):
                while _free_cores(cores, is_over) < thread_count - 0.25:
                    pass


def _free_cores(cores: set[int], is_over: threading.Event) -> float:
    """How many of these cores other programs leave to this one, over the next interval."""

    def seconds_of_others() -> float:
        times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
        return sum(each.user + each.nice + each.system for each in times) - time.process_time()

    before, started = seconds_of_others(), time.monotonic()
    if is_over.wait(INTERVAL):
        return math.inf
    return len(cores) - (seconds_of_others() - before) / (time.monotonic() - started)


@contextmanager
def _threads_asleep(team_count: int) -> Iterator[None]:
    """Make OpenMP's threads sleep between operations, by holding more threads than there are cores.

    OpenMP stops spinning in that case, whereas it reads OMP_WAIT_POLICY only at start-up. Each Python thread that runs
    an operation gets its own team of OpenMP threads, which stay, idle, until it ends.
    """
    release = threading.Event()

    def hold_a_team() -> None:
        torch.ones(2**17)  # large enough to be filled in parallel
        release.wait()

    holders = [threading.Thread(target=hold_a_team, daemon=True) for _ in range(team_count)]
    for holder in holders:
        holder.start()
    yield
    release.set()
    for holder in holders:
        holder.join()


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """A container's CPU limit in cores, which torch does not see."""
    limits = [text.split() for text in cgroup_limits("cpu.max", root)]
    quotas, periods = (cgroup_limits(f"cpu.cfs_{name}_us", root) for name in ("quota", "period"))  # as cgroup v1 has it
    limits += map(list, zip(quotas, periods, strict=True))
    return min((int(quota) / int(period) for quota, period in limits if quota.isdigit()), default=math.inf)


def cgroup_limits(name: str, root: Path = Path("/")) -> list[str]:
    """The content of each file called `name` in this process's control groups (cgroups) and their parents."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = root / f"sys/fs/cgroup/{controllers}{path}"
            limits += [(each / name).read_text().strip() for each in (group, *group.parents) if (each / name).exists()]
    return limits
