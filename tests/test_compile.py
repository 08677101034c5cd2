"""What can be proved of torch.compile without a GPU, and the rest of it with one."""

import copy
import shutil
import sysconfig
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    CANNOT_COMPILE,
    ROOT,
    RUN,
    assert_same_weights,
    before_step,
    corpus_of,
    finish,
    flags,
    logits_of,
    random_model,
    rows,
    saved_step,
    script,
    skip_without_bfloat16,
    start,
    stopped,
    train,
)
from torch.testing import assert_close

from gptlet.model.gpt import Block
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.training.accelerate import accelerate
from gptlet.training.sizing import measure_speed


@pytest.mark.parametrize(
    "settings", [{}, {"activation_checkpointing": True}, {"precision": "bfloat16", "freeze_embeddings": True}], ids=str
)
def test_training_compiles_one_graph_that_gives_the_eager_result(counting, settings):
    eager, compiled = (train(out=str(on), compile=on, eval_every=4, n_layer=1, **settings) for on in (False, True))
    assert_close(logits_of(compiled), logits_of(eager), atol=0.05 if "precision" in settings else 1e-3, rtol=0)
    assert counting.frame_count == 1


def test_micro_batches_and_evaluations_need_no_second_graph(counting, trained):
    train(compile=True, eval_every=2, steps=4, micro_batch_size=2, init=trained, lora=2)
    assert counting.frame_count == 1


@pytest.mark.parametrize(("batch_size", "micro_batch_size"), [(8, 3), (5, 2)])
def test_a_batch_that_its_micro_batch_does_not_divide_compiles_once(counting, batch_size, micro_batch_size):
    settings = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "n_layer": 1, "steps": 4}
    eager, compiled = (train(out=str(on), compile=on, **settings) for on in (False, True))
    assert_close(logits_of(compiled), logits_of(eager), atol=1e-3, rtol=0)
    assert counting.frame_count == 1


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_if_compiling_fails_training_goes_on_eagerly(failing, monkeypatch, capsys):
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop

    def broken(graph, inputs):
        if len(graph.graph.nodes) > 9:  # so a trial of one addition works
            raise RuntimeError("out of registers")
        return boxed_nop(graph, inputs)

    torch.compiler.reset()
    backend = aot_autograd(**{"fw_compiler": boxed_nop, "bw_compiler": boxed_nop, failing: broken})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    run = train(compile=True, n_layer=1, dropout=0.1)
    assert capsys.readouterr().err.count("without torch.compile, which failed") == 1
    assert_same_weights(run, train(out="eager", n_layer=1, dropout=0.1))


def test_compiling_is_not_charged_to_the_budget(counting, monkeypatch):
    now, real = [0.0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + now[0])
    monkeypatch.setattr(time, "process_time", lambda: real() + now[0])
    before_step(monkeypatch, lambda step: now.__setitem__(0, 1000.0))
    assert rows(train(compile=True, steps=2, n_layer=1))[-1]["seconds"] < 1000


def test_with_no_compiler_training_goes_on_eagerly():
    result = finish(
        start(ROOT / "train.py", "book.txt", *flags(steps=12), "--compile", env={"CXX": "no-such-compiler"})
    )
    assert result.returncode == 0 and result.stderr.count("without torch.compile") == 1, result.stderr
    assert_same_weights(RUN, train(out="eager"))


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")
@pytest.mark.skipif(not Path(sysconfig.get_path("include"), "Python.h").exists(), reason="there is no Python.h")
def test_a_machine_with_a_compiler_can_compile():
    code = "from gptlet.training.accelerate import can_compile, torch; assert can_compile(torch.device('cpu'))"
    result = finish(start("-c", code))  # apart, since torch's compiler leaves workers behind
    assert result.returncode == 0, result.stderr


def test_a_long_run_on_a_card_with_no_triton_is_eager_with_a_note(card, capsys):
    stopped(0, device="cuda", steps=100_000)
    assert "Triton" in capsys.readouterr().err and saved_step(RUN) == 1


@pytest.mark.parametrize("budget", [{"steps": 2000}, {"minutes": 10, "max_epochs": 1}], ids=str)
def test_a_run_that_will_be_over_in_seconds_does_not_try_to_compile(card, capsys, budget):
    stopped(0, device="cuda", precision="float32", **budget)  # which is quick to simulate
    assert "compile" not in capsys.readouterr().err


def test_a_card_is_timed_on_steps_that_are_all_launching(card, monkeypatch):
    now, forward = [0.0], Block.forward

    def launching(*arguments):
        now[0] += 0.3
        return forward(*arguments)

    monkeypatch.setattr(Block, "forward", launching)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    speed = measure_speed(Settings(minutes=1, precision="float32"), script().train_step, world_size=1)
    assert speed.shortest_step(n_layer=12) == pytest.approx(3.6)


def test_a_deep_copy_of_a_compiled_model_is_a_true_copy(counting):
    settings = Settings(context=9, n_embd=32, steps=1, compile=True, activation_checkpointing=True)
    network = accelerate(
        random_model(n_layer=1).train(), settings, corpus_of("book.txt").train, Runtime(torch.device("cpu"))
    )
    other, ids = random_model(seed=1, n_layer=1), torch.randint(257, (2, 9))
    before, twin = network(ids, ids), copy.deepcopy(network)
    with torch.no_grad():
        for weight, new in zip(twin.parameters(), other.parameters(), strict=True):
            weight.copy_(new)
    assert_close(twin(ids, ids), other(ids, ids))
    assert network(ids, ids) == before


@pytest.mark.cuda
@pytest.mark.compiles
@CANNOT_COMPILE
@pytest.mark.parametrize(("precision", "dropout"), [("float32", 0), ("bfloat16", 0.1), ("float16", 0)])
def test_compiled_training_gives_eager_results(precision, dropout, capsys):
    skip_without_bfloat16("cuda" if precision == "bfloat16" else "cpu")
    settings = {"device": "cuda", "precision": precision, "dropout": dropout, "activation_checkpointing": dropout > 0}
    eager, compiled = (train(out=str(on), compile=on, **settings) for on in (False, True))
    assert "without torch.compile" not in capsys.readouterr().err  # or this would compare eager with eager
    assert rows(compiled)[-1]["val_loss"] == pytest.approx(rows(eager)[-1]["val_loss"], rel=0.01)
    if precision == "float32":
        assert_close(logits_of(compiled), logits_of(eager), atol=0.1, rtol=0)
