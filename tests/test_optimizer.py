"""Muon and AdamW. test_replay.py holds whole runs to their equations."""

import pytest
import torch
from helpers import random_model, skip_without_bfloat16, train
from safetensors.torch import load_file
from torch.testing import assert_close

from gptlet.settings import Settings
from gptlet.training.optimizer import make_optimizer, orthogonalize


def test_muon_is_torchs_muon_with_q_k_and_v_apart(device):
    skip_without_bfloat16(device)  # which torch's Muon uses
    model = random_model(device)
    settings = Settings(
        optimizer="muon", lr=0.0, muon_lr=0.02, muon_momentum=0.9, weight_decay=0.5, beta1=0.9, beta2=0.9
    )
    adamw, ours = make_optimizer(model, settings, torch.float32).optimizers
    matrices = {name: w for name, w in model.named_parameters() if name.startswith("h.") and w.ndim == 2}
    assert sum(len(group["params"]) for each in (adamw, ours) for group in each.param_groups) == 28

    def parts(tensors):
        return [
            part for name, t in zip(matrices, tensors, strict=True) for part in t.chunk(3 if "c_attn" in name else 1)
        ]

    start = [part.detach().clone() for part in parts(matrices.values())]
    copies = [part.clone().requires_grad_() for part in start]
    theirs = torch.optim.Muon(copies, lr=0.02, momentum=0.9, weight_decay=0.5)
    for _ in range(3):
        for weight in matrices.values():
            weight.grad = torch.randn_like(weight)
        for copy, grad in zip(copies, parts(w.grad for w in matrices.values()), strict=True):
            copy.grad = grad.clone()
        ours.step(), theirs.step()
    for before, mine, copy in zip(start, parts(matrices.values()), copies, strict=True):
        assert (mine - copy).norm() < 0.05 * (copy - before).norm()  # theirs rounds to bfloat16


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_weight_has_one_optimizer_even_one_that_a_reader_adds(optimizer):
    model = random_model()
    model.extra, model.h[0].gate = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    rates = dict.fromkeys(("lr", "muon_lr", "muon_momentum", "weight_decay", "beta1", "beta2"), 0.5)
    groups = make_optimizer(model, Settings(optimizer=optimizer, **rates), torch.float32).param_groups
    trained = [id(weight) for group in groups for weight in group["params"]]
    assert sorted(trained) == sorted(map(id, model.parameters()))


def test_muon_in_float16_follows_float32_even_for_a_tiny_gradient(gpu):
    settings = Settings(optimizer="muon", lr=0.0, muon_lr=1, muon_momentum=0.9, weight_decay=0, beta1=0.9, beta2=0.9)
    changes = []
    for dtype in (torch.float32, torch.float16):
        model = random_model(gpu)
        weight = model.h[0].mlp.c_fc.weight
        before, weight.grad = weight.detach().clone(), 2e-6 * torch.randn(weight.shape).to(gpu)
        make_optimizer(model, settings, dtype).step()
        changes.append(weight.detach() - before)
    assert 0 < (changes[1] - changes[0]).norm() < 0.02 * changes[0].norm()


def test_newton_schulz_brings_singular_values_near_one():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(3, 96, 24) * torch.logspace(0, -1, 24)))
    assert values.min() > 0.6 and values.max() < 1.25
    assert orthogonalize(torch.zeros(1, 4, 4)).eq(0).all()


def test_positions_learn_at_their_own_rate():
    options = {"steps": 1, "lr": 0.01, "warmup": 0, "weight_decay": 0, "val_fraction": 0}
    runs = [train(out=str(rate), position_lr=rate, **options) for rate in (0, None, 0.01)]
    still, *moved = (load_file(run / "model.safetensors")["transformer.wpe.weight"] for run in runs)
    # Adam's first step moves every weight by its rate.
    assert [(each - still).abs().median().item() for each in moved] == pytest.approx([0.002, 0.01], rel=0.01)


def test_embedding_decay_acts_on_the_token_embeddings_alone():
    options = {"steps": 1, "lr": 0.01, "warmup": 0, "val_fraction": 0}
    none, some, more = (load_file(train(embedding_decay=n, **options) / "model.safetensors") for n in (0, 10, 20))
    wte = "transformer.wte.weight"
    assert [name for name in none if not none[name].equal(some[name])] == [wte]
    assert_close(none[wte] - some[wte], some[wte] - more[wte])
