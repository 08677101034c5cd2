"""Sixteen-bit weights for inference."""

import copy
import threading

import pytest
import torch
from helpers import Writer, random_model, skip_without_bfloat16, train
from torch.testing import assert_close

import gptlet
from gptlet.model.cache import KVCache
from gptlet.model.config import GPTConfig
from gptlet.model.generate import decode
from gptlet.model.gpt import GPT, initialize
from gptlet.sampling import half_weights
from gptlet.sampling.half_weights import place_for_inference

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_16_bit_weights_stay_close(trained, device, precision, tolerance):
    skip_without_bfloat16(device if precision == "bfloat16" else "cpu")
    exact, low = (Writer.of(trained, device, each).model for each in ("float32", precision))
    ids = torch.arange(32, device=device)[None]
    with torch.no_grad():
        assert 0 < (exact(ids) - low(ids)).abs().max() < tolerance


@torch.no_grad()
def test_float16_launches_one_cast_more_than_float32_and_moves_fewer_bytes(card):
    costs = []
    for precision in ("float32", "float16"):
        place_for_inference(model := random_model(n_layer=6), CUDA, precision, is_eager_gpt2=True)
        cache, token = KVCache(1, 2, CUDA), torch.zeros(1, dtype=torch.long, device=CUDA)
        decode(model, cache, token)
        card.kernels = card.traffic = 0
        decode(model, cache, token)
        costs.append((card.kernels, card.traffic))
    (kernels, traffic), (half_kernels, half_traffic) = costs
    assert half_kernels <= kernels + 1 and half_traffic < 0.6 * traffic


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_auto_precision_reads_and_decodes_as_float32_does(batch, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(half_weights, "is_onednn_faster", lambda: False)
    torch.manual_seed(0)
    exact = GPT(GPTConfig(vocab_size=20_011, context=80, n_layer=3, n_head=5, n_embd=330)).eval()  # nothing is round
    initialize(exact, classic=False)
    for name, weight in exact.named_parameters():
        weight += 0.2 * torch.randn_like(weight) * name.endswith("bias")
    place_for_inference(fast := copy.deepcopy(exact), torch.device("cpu"), "auto")
    ids, cache = torch.randint(20_011, (batch, 76)), KVCache(batch, 76, torch.device("cpu"))
    logits = [fast(ids[:, :70], cache=cache), *(decode(fast, cache, ids[:, i])[:, None] for i in range(70, 76))]
    assert_close(torch.cat(logits, dim=1), exact(ids), atol=3e-3, rtol=0)
    assert fast(ids[:, :9]).equal(exact(ids[:, :9]))  # as in scoring, which has no cache


def test_off_the_cpu_weights_are_converted_in_one_thread(gpu, trained, monkeypatch):
    threads, product = set(), half_weights._product
    monkeypatch.setattr(half_weights, "_product", lambda *args: threads.add(threading.get_ident()) or product(*args))
    place_for_inference(random_model(), torch.device(gpu), "float16")
    assert threads == {threading.get_ident()}


def test_a_model_is_loaded_in_as_many_bits_as_the_card_has_room_for(card):
    run = train(n_layer=4, n_embd=256, tokenizer="bytes", steps=1, optimizer="adamw", val_fraction=0)
    exact = Writer.of(run, "cpu")
    parameters, ids = sum(weight.numel() for weight in exact.model.parameters()), torch.arange(16)[None]
    card.memory = 2.6 * parameters  # gpt2-xl has 5 bytes for each on a card of 8 GB
    lm = Writer.of(run, "cuda")
    with torch.no_grad():
        assert_close(lm.model(ids.to(CUDA)).cpu(), exact.model(ids), atol=0.05, rtol=0)
    assert len(lm.generate("a", max_new_tokens=5, temperature=0)[0].token_ids) == 5
    card.memory = card.allocated + 3 * parameters
    with pytest.raises(gptlet.Error, match="--precision float16"):
        Writer.of(run, "cuda", "float32")
    card.memory = card.allocated + 1.9 * parameters
    with pytest.raises(gptlet.Error, match="in float16 .* --device cpu"):
        Writer.of(run, "cuda")
