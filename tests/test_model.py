"""The model, held to the equations."""

import ast
import math
import random
import sys

import pytest
import torch
from helpers import ROOT, random_model
from torch.testing import assert_close

from gptlet.model.cache import KVCache
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize


def attention_by_hand(module, x):
    """The equations for one sequence, a token and a head at a time."""
    time, n_embd = x.shape
    d = n_embd // module.config.n_head
    (w_q, w_k, w_v), (b_q, b_k, b_v) = module.c_attn.weight.split(n_embd), module.c_attn.bias.split(n_embd)
    weights, outputs = torch.zeros(module.config.n_head, time, time), []
    for i in range(time):
        heads = []
        for head in range(module.config.n_head):
            own = slice(head * d, (head + 1) * d)
            q = w_q[own] @ x[i] + b_q[own]
            scores = [float(q @ (w_k[own] @ x[j] + b_k[own])) / math.sqrt(d) for j in range(i + 1)]
            for j, score in enumerate(scores):
                weights[head, i, j] = math.exp(score) / sum(map(math.exp, scores))
            heads.append(sum(float(weights[head, i, j]) * (w_v[own] @ x[j] + b_v[own]) for j in range(i + 1)))
        outputs.append(module.c_proj.weight @ torch.cat(heads) + module.c_proj.bias)
    return torch.stack(outputs), weights


@torch.no_grad()
def test_attention_follows_the_equations(device):
    model, ids = random_model(device), torch.randint(257, (2, 7), device=device)
    positions = torch.arange(7, device=device)
    x = model.h[0].ln_1(model.wte(ids) + model.wpe(positions))
    q, k, _ = model.h[0].attn.c_attn(x).view(2, 7, 3, 4, 8).permute(2, 0, 3, 1, 4)
    for row in range(2):
        output, weights = attention_by_hand(model.h[0].attn, x[row])
        assert_close(model.h[0].attn(x, positions)[row], output, atol=1e-4, rtol=0)
        assert_close(model.h[0].attn.attention_weights(q, k, positions)[row].cpu(), weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("positions", [[0, 1, 2, 3, 4], [4], [2, 3, 4], [[1], [4]], [[0, 1], [3, 4]]], ids=str)
def test_the_fused_kernel_gives_what_the_equations_beside_it_give(device, positions):
    attention, positions = random_model(device).h[0].attn, torch.tensor(positions, device=device)
    q = torch.randn(2, 4, positions.shape[-1], 8, device=device)
    k, v = torch.randn(2, 2, 4, 5, 8, device=device)
    assert_close(attention.attend(q, k, v, positions), attention.attention_weights(q, k, positions) @ v)


@torch.no_grad()
def test_no_token_sees_the_future(device):
    model, ids = random_model(device), torch.randint(256, (1, 12), device=device)
    for position in range(1, 12):
        changed = ids.clone()
        changed[0, position] += 1
        assert torch.equal(model(ids)[0, :position], model(changed)[0, :position])
        assert not torch.allclose(model(ids)[0, -1], model(changed)[0, -1])


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_tokens_fed_through_the_cache_in_any_pieces_give_the_uncached_logits(device, seed):
    cuts = sorted(random.Random(seed).sample(range(1, 12), 2 * seed)) if seed else [5, 6]  # 5, 1 and 6
    model, ids = random_model(device), torch.randint(257, (3, 12), device=device)
    expected, cache = model(ids), KVCache(3, 12, torch.device(device))
    cached, addresses = [], set()
    for piece in ids.tensor_split(cuts, dim=1):
        cached.append(model(piece, cache=cache))
        addresses |= {tensor.data_ptr() for tensor in (*cache.keys.values(), *cache.values.values())}
    assert_close(torch.cat(cached, dim=1), expected, atol=1e-5, rtol=1e-5)
    assert len(addresses) == 4  # nothing was allocated twice
    with pytest.raises(ValueError, match="overflow"):
        model(ids[:, :1], cache=cache)


def test_given_targets_the_model_returns_their_mean_loss(device):
    model, (ids, targets) = random_model(device), torch.randint(257, (2, 3, 9), device=device)
    assert_close(model(ids, targets), -model(ids).log_softmax(-1).gather(2, targets[..., None]).mean())


def test_a_target_of_minus_100_is_not_scored(device):
    model, (ids, targets) = random_model(device), torch.randint(257, (2, 3, 9), device=device)
    expected = -model(ids).log_softmax(-1).gather(2, targets[..., None])[:, 4:].mean()
    targets[:, :4] = -100
    assert_close(model(ids, targets), expected)


def test_logits_at_some_positions_are_those_of_the_whole_pass(device):
    model, ids = random_model(device), torch.randint(257, (3, 9), device=device)
    mask = ids % 3 == 0
    assert_close(model(ids, logits_at=mask), model(ids)[mask])
    assert_close(model(ids, logits_at=mask.nonzero(as_tuple=True)), model(ids)[mask])


def test_gpt2_has_its_published_number_of_parameters():
    with torch.device("meta"):
        model = GPT(GPTConfig(50257, 1024, 12, 12, 768))
    assert sum(weight.numel() for weight in model.parameters()) == 124_439_808


def test_the_model_imports_only_torch():
    nodes = [node for file in (ROOT / "model").glob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level != 1]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_classic_weights_start_at_0_02_with_scaled_residual_projections():
    model = GPT(GPTConfig(500, 256, 8, 4, 128))
    initialize(model, classic=True)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            assert weight.std().item() == pytest.approx(0.005 if "c_proj" in name else 0.02, rel=0.03)
        else:
            assert weight.eq(name.endswith("weight")).all()
