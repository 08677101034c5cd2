"""Compiled decoding, and compiled training on what the toolbox reads."""

import itertools
from dataclasses import replace

import pytest
import torch
from helpers import CANNOT_COMPILE, random_model, skip_without_bfloat16, train
from torch.testing import assert_close

import gptlet
from gptlet.model.generate import decode, prefill
from gptlet.sampling.half_weights import place_for_inference
from gptlet.toolbox.sampling.sampler import CompiledDecode, StaticKVCache


def test_pairs_are_not_compiled_anew_for_each_length(counting):
    pairs = [{"question": "a" * (n % 7 + 1), "answer": "b" * (n % 5 + 1)} for n in range(40)]
    train((), documents=pairs, compile=True, context=None, tokenizer="bytes", n_layer=1, batch_size=3)
    assert counting.frame_count <= 2  # torch first assumes that two sizes which are equal stay so


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
@torch.no_grad()
def test_the_decode_step_is_one_graph_at_any_position(real_device, counter, weights):
    device = real_device
    skip_without_bfloat16(device if weights == "bfloat16" else "cpu")
    model, ids = random_model(), torch.randint(257, (2, 12), device=device)
    place_for_inference(model, torch.device(device), weights)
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
def test_a_cuda_graph_writes_what_the_eager_step_does(trained, capsys):
    plain, graphed = (gptlet.load(trained, "cuda", "float32", compile=on) for on in (False, True))
    for prompts in (["The", "A longer prompt"], ["and ", "again\n"]):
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
    for prompt in ("A rather long prompt comes first", "The ", "and\n  "):
        assert compiled.generate(prompt, seed=0, max_new_tokens=40) == plain.generate(prompt, seed=0, max_new_tokens=40)
    assert counting.frame_count == 1


def test_compiled_streams_share_no_cache(trained, counting):
    plain, compiled = plain_and_compiled(trained)
    ours, theirs = (zip(lm.stream("a", seed=1), lm.stream("b", seed=2), strict=False) for lm in (compiled, plain))
    assert list(ours) == list(theirs)


def test_an_added_token_needs_no_second_graph(counting, trained):
    train(compile=True, eval_every=2, steps=4, micro_batch_size=2, init=trained, lora=2, add_token="the object")
    assert counting.frame_count == 1


def test_with_no_compiler_a_card_samples_eagerly(card, trained, capsys):
    compiled, plain = (gptlet.load(trained, "cuda", compile=on) for on in (True, False))
    assert compiled.generate("a", seed=0, max_new_tokens=9) == plain.generate("a", seed=0, max_new_tokens=9)
    assert capsys.readouterr().err.count("without torch.compile") == 1
