"""What can be proved of the GPU path without a GPU, and the rest of it with one."""

from functools import partial

import pytest
import torch
from helpers import CANNOT_COMPILE, logits_of, random_model, rows, skip_without_bfloat16, train
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import gptlet
from gptlet.fast import kernels
from gptlet.fast.compiling import StaticKVCache
from gptlet.fast.half_weights import place_for_inference
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, prefill
from gptlet.model.sampling import Sampling, next_tokens
from gptlet.settings import Settings
from gptlet.training.optimizer import make_optimizer


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("autocast", [False, True])
def test_the_model_and_its_loss_compile_as_one_graph(real_device, counter, autocast, monkeypatch):
    device = real_device
    skip_without_bfloat16(device if autocast else "cpu")
    monkeypatch.setattr(kernels, "chunk_rows", lambda *_: 8)
    model = random_model(device).train()
    assert kernels.use_fused_attention(model) and kernels.use_chunked_loss(model)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(3):
        ids = torch.randint(257, (2, 10), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            losses = [network(ids, targets=ids) for network in (compiled, model)]
        ours, eager = (torch.autograd.grad(each, model.wte.weight)[0] for each in losses)
        assert (ours - eager).norm() <= (0.05 if autocast else 1e-5) * eager.norm()
    assert counter.frame_count == 1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_one_block_and_the_loss_and_nothing_else(counter, checkpointing, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    settings = {"n_layer": 3, "eval_every": 4, "activation_checkpointing": checkpointing}
    eager, compiled = (train(out=str(on), compile=on, **settings) for on in (False, True))
    assert_close(logits_of(compiled), logits_of(eager), atol=1e-3, rtol=0)
    assert counter.frame_count == 2 and "without torch.compile" not in capsys.readouterr().err


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
@torch.no_grad()
def test_the_decode_step_is_one_graph_as_the_position_moves_and_for_a_new_cache(real_device, counter, weights):
    device = real_device
    skip_without_bfloat16(device if weights == "bfloat16" else "cpu")
    model, ids = random_model(), torch.randint(257, (2, 12), device=device)
    assert kernels.use_fused_attention(model)
    place_for_inference(model, torch.device(device), weights, at_once=True)
    step = torch.compile(decode, backend=counter, fullgraph=True, dynamic=False)
    for _ in range(2):
        cache = StaticKVCache(2, 16, torch.device(device))
        prefill(model, cache, {row: (ids[row, 0].item(),) for row in range(2)})
        cache.set_lengths([1, 1])
        logits = torch.stack([step(model, cache, tokens.clone()) for tokens in ids.T[1:].contiguous()], dim=1)
        assert_close(logits, model(ids)[:, 1:], atol=1e-4 if weights == "float32" else 0.05, rtol=0)
    assert counter.frame_count == 1


def test_a_training_step_and_a_decode_step_never_read_from_the_device():
    """A tensor on the meta device has no values, so .item() or a branch on one would raise."""
    model, ids = random_model("meta").train(), torch.zeros(2, 8, dtype=torch.long, device="meta")
    kernels.chunked_loss(model, model.hidden_states(ids), ids).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).is_meta
    settings = Settings(
        optimizer="muon", lr=1.0, muon_lr=1.0, muon_momentum=0.9, weight_decay=0.1, beta1=0.9, beta2=0.9
    )
    make_optimizer(model, settings, torch.bfloat16).optimizers[1].step()

    cache = KVCache(2, 16, torch.device("meta"))
    logits = decode(model.eval(), cache, ids[:, 0])
    filters = Sampling(top_k=9, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
    tokens = next_tokens(logits, logits > 0, filters, logits[:, :1])
    assert tokens.is_meta and tokens.shape == (2,)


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


def test_compiled_sampling_keeps_its_caches_and_shares_none_between_streams(trained, counter, monkeypatch):
    addresses = set()

    def compile(function, real=torch.compile, **_):
        compiled = real(function, backend=counter, fullgraph=True, dynamic=False)
        return lambda model, cache, tokens: addresses.add(cache.keys[0]) or compiled(model, cache, tokens)

    monkeypatch.setattr(torch, "compile", compile)
    plain, compiled = (gptlet.load(trained, "cpu", compile=on) for on in (False, True))
    for prompt in ("A rather long prompt comes first", "The", "and"):
        assert compiled.generate(prompt, seed=0, max_new_tokens=40) == plain.generate(prompt, seed=0, max_new_tokens=40)
    ours, theirs = (zip(lm.stream("a", seed=1), lm.stream("b", seed=2), strict=False) for lm in (compiled, plain))
    assert list(ours) == list(theirs) and len(addresses) == counter.frame_count == 1
