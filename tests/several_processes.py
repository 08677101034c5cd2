"""Start torchrun on the CPU, over gloo."""

import sys
from pathlib import Path

import pytest
from clones import Script
from helpers import (
    ROOT,
    RUN,
    flags,
    logits_of,
    rows,
    start,
    train,
    write,
)
from torch.testing import assert_close

TWO = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
NOT_ON_WINDOWS = pytest.mark.skipif(sys.platform == "win32", reason="torchrun and its signals are untried on Windows")


def torchrun(*options, program=("-m", "gptlet"), **settings):
    return start("-m", "torch.distributed.run", *options, *program, "train", "book.txt", *flags(**settings))


def forked_torchrun(*options, program=ROOT / "gptlet/__main__.py", **settings):
    """Its agent and workers come from a process that has imported torch already, which saves most of a test's time."""
    options += ("--run-path", f"--start-method={'fork' if sys.platform == 'linux' else 'spawn'}")
    agent = Path(write("torchrun.py", "from torch.distributed.run import main\nif __name__ == '__main__': main()"))
    return Script(agent.absolute(), *options, program, "train", "book.txt", *flags(**settings))


def succeeded(agent):
    """Return what it said."""
    result = agent.finish()
    assert result.status == 0, result.err
    return result.err


def assert_same_as_one_process(**settings):
    alone = train(out="alone", **settings)
    assert_close(logits_of(RUN), logits_of(alone), atol=1e-3, rtol=0)
    assert [row["step"] for row in rows(RUN)] == [row["step"] for row in rows(alone)]
    for key in ("train_loss", "val_loss", "grad_norm"):
        assert rows(RUN)[-1][key] == pytest.approx(rows(alone)[-1][key], rel=1e-3)
