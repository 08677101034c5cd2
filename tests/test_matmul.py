"""Other ways to do a matrix product in training give what F.linear gives."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import random_model, skip_without_bfloat16, train
from torch.testing import assert_close

from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.training.accelerate import accelerate

SETTINGS = Settings(context=9, n_embd=32, batch_size=2, micro_batch_size=2, steps=1)
FINE_TUNE = replace(SETTINGS, init="gpt2")


def loss_and_gradients(model, ids, targets):
    torch.manual_seed(1)
    loss = model(ids, targets)
    return loss, *torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def like_openais(device):
    """Its logits sit near -100."""
    model = random_model(device, n_embd=16)
    model.wte.weight.data -= 3
    model.ln_f.bias.data += 2
    return model


def test_activation_checkpointing_changes_no_gradient_even_with_dropout(device):
    plain, saving = (random_model(device, dropout=0.2).train() for _ in range(2))
    accelerate(saving, replace(SETTINGS, activation_checkpointing=True), None, Runtime(torch.device(device)))
    ids, targets = torch.randint(257, (2, 2, 9), device=device)
    assert_close(loss_and_gradients(saving, ids, targets), loss_and_gradients(plain, ids, targets))


@pytest.mark.parametrize("seed", range(6))
def test_onednn_gives_the_plain_gradients(seed):
    plain = random_model(seed=seed, n_embd=8 * (1 + seed), vocab_size=257 + 100 * seed).train()
    plain.wte.weight.requires_grad_(seed % 3 > 0)
    fast = accelerate(
        copy.deepcopy(plain), Settings(context=48, steps=1, cpu_matmul="onednn"), None, Runtime(torch.device("cpu"))
    )
    ids, targets = torch.randint(257, (2, 1 + 4 * seed, int(torch.randint(2, 49, ()))))
    targets[0, 0] = -100
    with torch.profiler.profile() as profile:
        losses = [model(ids, targets) for model in (plain, fast)]
    sum(losses).backward()
    assert_close(*losses)
    assert_close([w.grad for w in fast.parameters()], [w.grad for w in plain.parameters()], atol=1e-5, rtol=1e-4)
    assert any("mkldnn" in event.name for event in profile.events()) == torch.backends.mkldnn.is_available()


def test_a_bfloat16_head_stays_accurate_with_logits_near_minus_100(device):
    skip_without_bfloat16(device)
    model, low = like_openais(device), Runtime(torch.device(device), torch.bfloat16)
    x, targets = torch.randn(1, 64, 16, device=device) + 2, torch.randint(257, (1, 64), device=device)

    def gradient():
        return torch.autograd.grad(model.loss(model.logits(x), targets), model.wte.weight)[0]

    exact = gradient()
    with low.autocast:
        plain = gradient()
    accelerate(model, FINE_TUNE, None, low)
    with low.autocast:
        ours = gradient()
    assert (ours - exact).norm() < 0.01 * exact.norm() < (plain - exact).norm()


def test_a_16_bit_head_gives_the_logits_themselves_and_not_only_their_softmax(device):
    model, low = like_openais(device), Runtime(torch.device(device), torch.float16)
    x = torch.randn(5, 16, device=device) + 2
    exact = model.logits(x)
    accelerate(model, FINE_TUNE, None, low)
    with low.autocast:
        assert_close(model.logits(x), exact, atol=0.01, rtol=0)


def test_a_new_models_16_bit_head_makes_no_float32_copy_of_the_logits(card):
    model, low = random_model("cuda", vocab_size=2001), Runtime(torch.device("cuda", 0), torch.float16)
    x, traffic = torch.randn(1000, 32, device="cuda"), []
    exact = model.logits(x)
    for settings in (SETTINGS, FINE_TUNE):
        accelerate(model, settings, None, low)
        before = card.traffic
        with low.autocast:
            logits = model.logits(x)
        traffic.append((card.traffic - before) / logits.numel())
        assert_close(logits.float(), exact, atol=0.02, rtol=0)
    assert traffic[0] < 3 and traffic[1] > 8  # bytes for each logit


def test_a_frozen_head_in_bfloat16_follows_a_change_to_its_weights():
    model, low, x = random_model(), Runtime(torch.device("cpu"), torch.bfloat16), torch.randn(5, 32)
    model.wte.requires_grad_(False)
    accelerate(model, FINE_TUNE, None, low)
    for _ in range(2):
        with low.autocast:
            logits = model.logits(x)
        assert_close(logits, x @ model.wte.weight.T, atol=0.05, rtol=0)
        model.wte.weight.data.neg_()


@pytest.mark.parametrize(("n_embd", "is_native"), [(128, True), (256, False), (256, True)])
def test_a_cpu_uses_bfloat16_from_width_256_where_it_is_native(n_embd, is_native, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    train(n_embd=n_embd, dry_run=True)
    assert ("bfloat16" in capsys.readouterr().out) == (n_embd == 256 and is_native)
