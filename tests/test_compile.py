"""What can be proved of torch.compile without a GPU, and the rest of it with one."""

import copy
import itertools
import shutil
import time
from dataclasses import replace

import pytest
import torch
from helpers import (
    CANNOT_COMPILE,
    RUN,
    before_step,
    logits_of,
    random_model,
    rows,
    saved_step,
    skip_without_bfloat16,
    stopped,
    train,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import gptlet
from gptlet.model.generate import decode, prefill
from gptlet.model.gpt import Block
from gptlet.runtime import Runtime
from gptlet.sampling.half_weights import place_for_inference
from gptlet.settings import Settings
from gptlet.toolbox.sampling.sampler import CompiledDecode, StaticKVCache
from gptlet.training.accelerate import accelerate
from gptlet.training.sizing import measure_speed


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.fixture
def counting(counter, monkeypatch):
    """torch.compile, without its slow last stage, and raising at any graph break."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda what, dynamic, **_: real(what, backend=counter, fullgraph=True, dynamic=dynamic)
    )
    if not shutil.which("g++"):
        pytest.skip("there is no g++, so gptlet would not compile")
    return counter


@pytest.mark.parametrize(
    "settings", [{}, {"activation_checkpointing": True}, {"precision": "bfloat16", "freeze_embeddings": True}], ids=str
)
def test_training_compiles_one_graph_that_gives_the_eager_result(counting, settings):
    eager, compiled = (train(out=str(on), compile=on, eval_every=4, n_layer=1, **settings) for on in (False, True))
    assert_close(logits_of(compiled), logits_of(eager), atol=0.05 if "precision" in settings else 1e-3, rtol=0)
    assert counting.frame_count == 1


def test_micro_batches_and_evaluations_need_no_second_graph(counting, trained):
    train(compile=True, eval_every=2, steps=4, micro_batch_size=2, init=trained, lora=2, add_token="the object")
    assert counting.frame_count == 1


def test_pairs_are_not_compiled_anew_for_each_length(counting):
    pairs = [{"question": "a" * (n % 7 + 1), "answer": "b" * (n % 5 + 1)} for n in range(40)]
    train((), documents=pairs, compile=True, context=None, tokenizer="bytes", n_layer=1, batch_size=3)
    assert counting.frame_count <= 2  # torch first assumes that two sizes which are equal stay so


def test_compiling_is_not_charged_to_the_budget(counting, monkeypatch):
    now, real = [0.0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + now[0])
    monkeypatch.setattr(time, "process_time", lambda: real() + now[0])
    before_step(monkeypatch, lambda step: now.__setitem__(0, 1000.0))
    assert rows(train(compile=True, steps=2, n_layer=1))[-1]["seconds"] < 1000


def test_with_no_compiler_training_and_sampling_go_on_eagerly(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = train(compile=True)
    assert gptlet.load(run, "cpu", compile=True).generate("a", seed=0) == gptlet.load(run, "cpu").generate("a", seed=0)
    assert capsys.readouterr().err.count("Going on without torch.compile") == 2


def test_a_long_run_on_a_card_with_no_triton_is_eager_with_a_note(card, capsys):
    stopped(0, device="cuda", steps=100_000)
    assert "without torch.compile, which needs Triton" in capsys.readouterr().err and saved_step(RUN) == 1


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
    speed = measure_speed(Settings(minutes=1, precision="float32"), torch.device("cuda", 0), world_size=1)
    assert speed.shortest_step(n_layer=12) == pytest.approx(3.6)


def test_a_deep_copy_of_a_compiled_model_is_a_true_copy(counting):
    settings = Settings(n_embd=32, steps=1, compile=True, activation_checkpointing=True)
    network = accelerate(random_model(n_layer=1).train(), settings, Runtime(torch.device("cpu")))
    other, ids = random_model(seed=1, n_layer=1), torch.randint(257, (2, 9))
    before, twin = network(ids, ids), copy.deepcopy(network)
    with torch.no_grad():
        for weight, new in zip(twin.parameters(), other.parameters(), strict=True):
            weight.copy_(new)
    assert_close(twin(ids, ids), other(ids, ids))
    assert network(ids, ids) == before


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
@torch.no_grad()
def test_the_decode_step_is_one_graph_at_any_position(real_device, counter, weights):
    device = real_device
    skip_without_bfloat16(device if weights == "bfloat16" else "cpu")
    model, ids = random_model(), torch.randint(257, (2, 12), device=device)
    place_for_inference(model, torch.device(device), weights, compile=True)
    step = torch.compile(decode, backend=counter, fullgraph=True, dynamic=False)
    for _ in range(2):
        cache = StaticKVCache(2, 16, torch.device(device))
        prefill(model, cache, {row: (ids[row, 0].item(),) for row in range(2)})
        cache.set_lengths([1, 1])
        logits = torch.stack([step(model, cache, tokens.clone()) for tokens in ids.T[1:].contiguous()], dim=1)
        assert_close(logits, model(ids)[:, 1:], atol=1e-4 if weights == "float32" else 0.05, rtol=0)
    assert counter.frame_count == 1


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


@pytest.mark.cuda
@pytest.mark.compiles
@CANNOT_COMPILE
def test_a_cuda_graph_writes_what_the_eager_step_does(trained, capsys):
    plain, graphed = (gptlet.load(trained, "cuda", "float32", compile=on) for on in (False, True))
    for prompts in (["The", "A longer prompt"], ["and", "again"]):
        assert graphed.generate(prompts, temperature=0) == plain.generate(prompts, temperature=0)
    allocated = torch.cuda.memory_allocated()
    for _ in range(20):
        graphed.generate(prompts, max_new_tokens=200)
    assert torch.cuda.memory_allocated() <= allocated + 2**16 and "without torch.compile" not in capsys.readouterr().err


def plain_and_compiled(run):
    """As a GPU would have them. On a CPU, `load` never compiles."""
    plain = gptlet.load(run, "cpu")
    return plain, replace(plain, _compiled=CompiledDecode())


def test_a_cpu_decodes_without_compiling(trained, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", None)
    assert gptlet.load(trained, "cpu", compile=True).generate("a") and "faster without" in capsys.readouterr().err


@pytest.mark.parametrize("fails_at", [0, 5])
def test_decoding_survives_a_compiled_step_that_fails_half_way(trained, monkeypatch, capsys, fails_at):
    calls = itertools.count()

    def failing(*arguments):
        logits = decode(*arguments)
        if next(calls) == fails_at:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        return logits

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    plain, compiled = plain_and_compiled(trained)
    for _ in range(2):
        assert compiled.generate(["The", "A list"], seed=0) == plain.generate(["The", "A list"], seed=0)
    assert capsys.readouterr().err.count("without torch.compile") == 1


def test_compiled_sampling_compiles_once_for_many_calls(trained, counting):
    plain, compiled = plain_and_compiled(trained)
    for prompt in ("A rather long prompt comes first", "The", "and"):
        assert compiled.generate(prompt, seed=0, max_new_tokens=40) == plain.generate(prompt, seed=0, max_new_tokens=40)
    assert counting.frame_count == 1


def test_compiled_streams_share_no_cache(trained, counting):
    plain, compiled = plain_and_compiled(trained)
    ours, theirs = (zip(lm.stream("a", seed=1), lm.stream("b", seed=2), strict=False) for lm in (compiled, plain))
    assert list(ours) == list(theirs)
