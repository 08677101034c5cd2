"""Sharing the CPU. How fast that is, `python -m benchmarks busy` measures."""

import os
import platform
import sys
import threading

import pytest
import torch
from helpers import ROOT, assert_same_weights, before_step, finish, start, train, write

from gptlet import threads

ON_LINUX = pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="it needs Linux and two cores")
# Others' load is made up, since other tests run beside this one. OpenMP's threads sleep if they outnumber the cores.
CROWDING = """
import time, psutil, torch
from types import SimpleNamespace
from helpers import train
from gptlet.threads import sharing_the_cpu

def cpu_times(percpu):
    global others, read_at
    others, read_at = others + load * (time.monotonic() - read_at), time.monotonic()
    seconds = others + time.process_time() / len(psutil.Process().cpu_affinity())
    return [SimpleNamespace(user=seconds, nice=0, system=0)] * psutil.cpu_count()

def spare_threads():
    return psutil.Process().num_threads() - at_first

psutil.cpu_times, others, read_at, load = cpu_times, 0, time.monotonic(), 0
torch.ones(2**17)
with sharing_the_cpu():
    at_first, load = psutil.Process().num_threads(), 1
    while spare_threads() < 2 * len(psutil.Process().cpu_affinity()):
        time.sleep(0.01)
    load = 0
    while spare_threads() > 0:
        time.sleep(0.01)
for load in (1, 0):
    train(out=str(load), n_embd=64, batch_size=32, steps=20)
"""


@ON_LINUX
def test_idle_threads_come_and_go_with_the_load_and_change_no_weight():
    env = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    result = finish(start("-c", CROWDING, env=env))
    assert result.returncode == 0, result.stderr
    assert_same_weights("0", "1")


@pytest.fixture
def four_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("variable", "expected"), [("OTHER", 1), ("OMP_NUM_THREADS", 4)])
def test_a_quota_limits_the_threads_unless_the_user_has_set_them(variable, expected, four_threads, monkeypatch):
    monkeypatch.setenv(variable, "4")
    monkeypatch.setattr(threads, "cpu_quota", lambda: 1.2)
    seen, before = [], threading.active_count()
    before_step(monkeypatch, lambda step: seen.append(torch.get_num_threads()))
    with threads.sharing_the_cpu():
        assert torch.get_num_threads() == expected
    assert threading.active_count() <= before
    train(steps=1, n_layer=1, eval_tokens=16)
    assert seen == [expected] and torch.get_num_threads() == 4


@pytest.mark.parametrize(
    ("group", "files", "quota"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 1.5),
        ("3:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": 2000, "cpu,cpuacct/cpu.cfs_period_us": 1000}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, float("inf")),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_those_above_it(group, files, quota, tmp_path):
    write(tmp_path / "proc/self/cgroup", f"{group}\n")
    for name, content in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, f"{content}\n")
    assert threads.cpu_quota(tmp_path) == quota


FAULTS = """
import resource, sys, torch
from gptlet.commands import main
from helpers import train
main(["--version"]) if sys.argv[1] == "command" else train(steps=1)
for _ in range(9):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
def test_a_command_keeps_freed_memory_and_gptlet_train_leaves_the_allocator_alone():
    processes = [start("-c", FAULTS, how, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}) for how in ("command", "")]
    command, function = (int(finish(process).stdout.split()[-1]) for process in processes)
    assert command < 16 < function  # page faults
