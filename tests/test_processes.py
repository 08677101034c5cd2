"""Several processes under torchrun, on the CPU over gloo."""

import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    RUN,
    TINY,
    finish,
    is_finished,
    rows,
    saved_step,
    train,
    wait_for_step,
)
from several_processes import (
    NOT_ON_WINDOWS,
    TWO,
    assert_same_as_one_process,
    forked_torchrun,
    succeeded,
    torchrun,
)

pytestmark = [NOT_ON_WINDOWS, pytest.mark.usefixtures("on_loopback")]


def test_two_processes_equal_one_with_one_all_reduce_a_step():
    Path("counting.py").write_text(
        "import sys\n"
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
        "from gptlet.commands import import_script, main\n"
        "script = import_script('train.py')\n"
        "calls, wrap = [], script.accelerate\n"
        "def counted(*arguments):\n"
        "    network = wrap(*arguments)\n"
        "    hook = lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket)\n"
        "    network.register_comm_hook(None, hook)\n"
        "    return network\n"
        "script.accelerate = counted\n"
        "main(sys.argv[1:])\n"
        "assert len(calls) == 20, len(calls)\n"
    )
    said = succeeded(forked_torchrun(*TWO, program="counting.py", steps=20, batch_size=7, micro_batch_size=3))
    assert said.count("Model  ") == said.count("sample:") == 1
    assert_same_as_one_process(steps=20, batch_size=7)


def test_two_processes_train_adapters_as_one_does(trained):
    settings = {"init": trained, "lora": 2, "steps": 8, "keep": "last"}
    assert "find_unused_parameters" not in succeeded(forked_torchrun(*TWO, **settings))
    assert_same_as_one_process(**settings)


def test_two_agents_train_as_two_nodes_even_with_one_sequence_between_them():
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    settings = {"steps": 20, "batch_size": 1, "optimizer": "adamw"}
    for agent in [forked_torchrun(*meeting, f"--node-rank={node}", **settings) for node in (0, 1)]:
        succeeded(agent)
    assert_same_as_one_process(**settings)


def test_a_run_outlives_any_of_its_processes():
    settings = {"steps": 80, "eval_every": 2, "save_every": 4, "optimizer": "adamw", "lr": 0.003}
    agent = torchrun(*TWO, "--max-restarts=1", **settings)
    try:
        wait_for_step(agent, RUN, 10)
        workers = psutil.Process(agent.pid).children()
        workers[-1].kill()
        psutil.wait_procs(workers, 60)
        wait_for_step(agent, RUN, len(rows(RUN)) + 8)
    finally:
        agent.send_signal(signal.SIGTERM)
        result = finish(agent)
    assert "from its checkpoint" in result.stderr and not is_finished(RUN)
    assert f"saved at step {saved_step(RUN)}" in result.stderr
    assert "micro_batch_size = 8\n" in (train(**settings) / "run.toml").read_text()  # not one process's share
    assert_same_as_one_process(**settings)


def test_all_processes_agree_on_a_divergence_by_the_clock():
    result = forked_torchrun(*TWO, minutes=5, lr=1000).finish()
    assert result.status and "diverged" in result.err


def test_a_disk_that_is_not_shared_is_named():
    Path("apart.py").write_text(
        "import os, sys\n"
        "from gptlet.commands import main\n"
        "os.mkdir(os.environ['RANK']), os.link('book.txt', os.environ['RANK'] + '/book.txt')\n"
        "os.chdir(os.environ['RANK'])\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    result = forked_torchrun(*TWO, program="apart.py", steps=2).finish()
    assert result.status and "cannot see" in result.err


@pytest.mark.parametrize("fault", ["torch.OutOfMemoryError('CUDA out of memory')", "KeyError('a bug')"])
def test_when_one_rank_fails_the_job_ends_with_its_error(fault):
    """Under NCCL, leaving a group in any orderly way waits for the other ranks. Here both ways wait for ever."""
    Path("failing.py").write_text(
        "import atexit, os, sys, time, torch\n"
        "from gptlet.commands import import_script, main\n"
        "script = import_script('train.py')\n"
        "def get_batch(tokens, settings, step, runtime, real=script.get_batch):\n"
        f"    if (runtime.rank, step) == (1, 3): raise {fault}\n"
        "    return real(tokens, settings, step, runtime)\n"
        "script.get_batch = get_batch\n"
        "torch.distributed.destroy_process_group = lambda *_: time.sleep(999)\n"
        "atexit.register(time.sleep, 999)\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    result = finish(torchrun(*TWO, program=["failing.py"], steps=9))
    assert result.returncode and ("KeyError: 'a bug'" if "bug" in fault else "--micro-batch-size") in result.stderr


def test_one_job_trains_many_runs():
    Path("again.py").write_text(
        "import gptlet, pytest, torch, torch.distributed as dist\n"
        "from gptlet.model.gpt import GPT\n"
        f"settings = dict({TINY}, text='book.txt', steps=4)\n"
        "gptlet.train(out='a', **settings), gptlet.train(out='b', **settings)\n"
        "with pytest.raises(gptlet.Error, match='diverged'): gptlet.train(out='c', lr=1000, **settings)\n"
        "gptlet.train(out='d', **settings)\n"
        "assert not dist.is_initialized()\n"
        "dist.init_process_group('gloo')\n"
        "def with_a_weight_unused(self, *shape, real=GPT.__init__, **start):\n"
        "    real(self, *shape, **start)\n"
        "    self.unused = torch.nn.Parameter(torch.ones(3))\n"
        "GPT.__init__ = with_a_weight_unused\n"
        "gptlet.train(out='e', **settings)\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "assert total == 2\n"
        "dist.destroy_process_group()\n"
    )
    result = finish(torchrun(*TWO, program=["again.py"]))
    assert result.returncode == 0, result.stderr
    assert len({rows(run)[-1]["val_loss"] for run in "abde"}) == 1


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two real GPUs, and cannot be simulated")
def test_two_gpus_over_nccl():
    result = finish(torchrun(*TWO, steps=20, device="cuda", precision="float32"))
    assert result.returncode == 0, result.stderr
    assert rows(RUN)[-1]["val_loss"] == pytest.approx(rows(train(out="cpu", steps=20))[-1]["val_loss"], rel=0.01)
