import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model
from torch.testing import assert_close

from gptlet.model import loss
from gptlet.model.cache import KVCache
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize


def attention_by_hand(module, x):
    """The equations for one sequence, a token and a head at a time."""
    time, n_embd = x.shape
    d = n_embd // module.n_head
    (w_q, w_k, w_v), (b_q, b_k, b_v) = module.c_attn.weight.split(n_embd), module.c_attn.bias.split(n_embd)
    weights, outputs = torch.zeros(module.n_head, time, time), []
    for i in range(time):
        heads = []
        for head in range(module.n_head):
            own = slice(head * d, (head + 1) * d)
            q = w_q[own] @ x[i] + b_q[own]
            scores = [float(q @ (w_k[own] @ x[j] + b_k[own])) / math.sqrt(d) for j in range(i + 1)]
            for j, score in enumerate(scores):
                weights[head, i, j] = math.exp(score) / sum(map(math.exp, scores))
            heads.append(sum(float(weights[head, i, j]) * (w_v[own] @ x[j] + b_v[own]) for j in range(i + 1)))
        outputs.append(module.c_proj.weight @ torch.cat(heads) + module.c_proj.bias)
    return torch.stack(outputs), weights


@torch.no_grad()
def test_fused_and_explicit_attention_both_follow_the_equations(device):
    module = random_model(device).h[0].attn
    x = torch.randn(2, 7, 32, device=device)
    fused, no_weights = module(x)
    explicit, weights = module(x, explicit=True)
    assert no_weights is None
    for row in range(2):
        output, by_hand = attention_by_hand(module, x[row])
        assert_close(fused[row], output, atol=1e-4, rtol=0)
        assert_close(explicit[row], output, atol=1e-4, rtol=0)
        assert_close(weights[row].cpu(), by_hand, atol=1e-5, rtol=0)


@torch.no_grad()
def test_no_token_sees_the_future(device):
    model, ids = random_model(device), torch.randint(256, (1, 12), device=device)
    for position in range(1, 12):
        changed = ids.clone()
        changed[0, position] += 1
        assert torch.equal(model(ids)[0, :position], model(changed)[0, :position])
        assert not torch.allclose(model(ids)[0, -1], model(changed)[0, -1])
    assert model.attention_weights(ids).triu(1).eq(0).all()


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_tokens_fed_through_the_cache_in_any_pieces_give_the_uncached_logits(device, seed):
    cuts = sorted(random.Random(seed).sample(range(1, 12), seed)) if seed else [5, 6]  # 5, 1 and 6
    model, ids = random_model(device), torch.randint(257, (3, 12), device=device)
    cache = KVCache(model.config, 3, 12, torch.device(device), torch.float32)
    addresses = [tensor.data_ptr() for tensor in cache.keys + cache.values]
    cached = torch.cat([model(piece, cache) for piece in ids.tensor_split(cuts, dim=1)], dim=1)
    assert_close(cached, model(ids), atol=1e-5, rtol=1e-5)
    assert addresses == [tensor.data_ptr() for tensor in cache.keys + cache.values]
    with pytest.raises(ValueError, match="overflow"):
        model(ids[:, :1], cache)


@pytest.mark.parametrize("padding", [0, 63])
def test_the_chunked_loss_and_its_gradients_are_torchs_whatever_the_padding(device, padding, monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    x, wte = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (30, 257))
    targets = torch.randint(257, (30,), device=device)
    targets[::4] = loss.IGNORE
    ours = loss.ChunkedCrossEntropy.apply(x, wte, targets, torch.float32, padding, True)
    theirs = F.cross_entropy(x @ wte.T, targets, ignore_index=loss.IGNORE, reduction="sum")
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours / 3, (x, wte)), torch.autograd.grad(theirs / 3, (x, wte)))
    assert_close(loss.ChunkedCrossEntropy.apply(x, wte, targets, torch.float32, padding, False), theirs)


def test_a_16_bit_loss_survives_logits_near_minus_100(device):
    torch.manual_seed(0)
    x, wte = torch.randn(64, 16, device=device) + 2, torch.randn(300, 16, device=device) / 4 - 3
    targets = torch.randint(300, (64,), device=device)
    exact = F.cross_entropy(x @ wte.T, targets, reduction="sum")
    with torch.autocast(device, torch.bfloat16):
        assert_close(loss.summed_cross_entropy(x, wte, targets), exact, rtol=1e-3, atol=0)


def test_checkpointing_changes_no_gradient_even_with_dropout(device):
    model, gradients = random_model(device, dropout=0.2).train(), []
    ids = torch.randint(257, (2, 9), device=device)
    for model.checkpointing in (False, True):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(ids, targets=ids), list(model.parameters())))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_parameter_count_is_right():
    model = random_model()
    assert model.config.parameter_count == sum(weight.numel() for weight in model.parameters())
    assert GPTConfig(50257, 1024, 12, 12, 768).parameter_count == 124_439_808


def test_classic_weights_start_at_0_02_with_scaled_residual_projections():
    model = GPT(GPTConfig(500, 256, 8, 4, 128))
    initialize(model, classic=True)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            assert weight.std().item() == pytest.approx(0.005 if "c_proj" in name else 0.02, rel=0.03)
        else:
            assert weight.eq(name.endswith("weight")).all()
