"""Each fast path gives what the plain code gives, and steps aside when that code is another."""

import copy
import math
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import corpus_of, random_model, rows, script, skip_without_bfloat16, train
from torch.testing import assert_close

import gptlet
from gptlet.fast import kernels
from gptlet.fast.accelerate import accelerate
from gptlet.fast.half_weights import place_for_inference
from gptlet.model.attention import CausalSelfAttention
from gptlet.model.gpt import GPT
from gptlet.run.memory import memory_needs
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.training.batches import get_batch

SETTINGS = Settings(context=9, batch_size=2, micro_batch_size=2, steps=1)
LOSS, LOGITS, ATTEND = GPT.loss, GPT.logits, CausalSelfAttention.attend


def loss_and_gradients(model, ids, targets):
    torch.manual_seed(1)
    loss = model(ids, targets)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_fast_paths_change_no_loss_and_no_gradient_even_with_dropout(device, checkpointing, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "chunk_rows", lambda *_: 7)
    plain, fast = (random_model(device, dropout=0.2).train() for _ in range(2))
    accelerate(fast, replace(SETTINGS, activation_checkpointing=checkpointing), Runtime(torch.device(device)))
    ids, targets = torch.randint(257, (2, 2, 9), device=device)
    targets[:, ::4] = -100
    assert_close(loss_and_gradients(fast, ids, targets), loss_and_gradients(plain, ids, targets), atol=1e-5, rtol=1e-4)
    assert "SummedCrossEntropy" in str(fast(ids, targets).grad_fn.next_functions) and capsys.readouterr().err == ""


def test_padding_the_head_changes_nothing(device):
    torch.manual_seed(0)
    x, wte = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (30, 257))
    targets = torch.randint(257, (30,), device=device)
    ours = kernels.SummedCrossEntropy.apply(x, wte, targets, torch.float32, 63, False)
    theirs = F.cross_entropy(x @ wte.T, targets, reduction="sum")
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours / 3, (x, wte)), torch.autograd.grad(theirs / 3, (x, wte)))


def test_a_16_bit_loss_survives_logits_near_minus_100(device):
    skip_without_bfloat16(device)
    model = random_model(device, n_embd=16)
    model.wte.weight.data -= 3
    x, targets = torch.randn(1, 64, 16, device=device) + 2, torch.randint(257, (1, 64), device=device)
    exact = model.loss(x, targets)
    with torch.autocast(device, torch.bfloat16):
        assert_close(kernels.chunked_loss(model, x, targets), exact, rtol=1e-3, atol=0)


def cross_entropy(**options):
    return lambda self, x, targets: F.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten(), **options)


KEPT = []
EDITS = {
    "a cap that is seldom reached": (GPT, "logits", lambda self, x: LOGITS(self, x).clamp(max=1000)),
    "an untied head that starts equal": (GPT, "logits", lambda self, x: F.linear(x, self.twin)),
    "a frozen head": (GPT, "logits", lambda self, x: F.linear(x, self.wte.weight.detach())),
    "a head frozen by way of .data": (GPT, "logits", lambda self, x: F.linear(x, self.wte.weight.data)),
    "slight smoothing": (GPT, "loss", cross_entropy(label_smoothing=1e-3)),
    "a sum": (GPT, "loss", cross_entropy(reduction="sum")),
    "one token ignored": (GPT, "loss", cross_entropy(ignore_index=256)),
    "one token weighed": (GPT, "loss", cross_entropy(weight=torch.ones(257).index_fill(0, torch.tensor(256), 2))),
    "a term in training alone": (
        GPT,
        "loss",
        lambda self, x, t: 2 * LOSS(self, x, t) if self.training else LOSS(self, x, t),
    ),
    "logits that are kept": (GPT, "logits", lambda self, x: KEPT.append(LOGITS(self, x)) or KEPT[-1]),
    "a count": (GPT, "logits", lambda self, x: setattr(self, "n", getattr(self, "n", 0) + 1) or LOGITS(self, x)),
    "a print": (GPT, "loss", lambda self, x, targets: print(end="") or LOSS(self, x, targets)),
    "no scale": (CausalSelfAttention, "attend", lambda self, q, *rest: ATTEND(self, q * math.sqrt(8), *rest)),
    "a scale by layer": (
        CausalSelfAttention,
        "attend",
        lambda self, q, *rest: ATTEND(self, q / (1 + self.layer), *rest),
    ),
    "a long window": (CausalSelfAttention, "attend", lambda self, q, k, v, at: ATTEND(self, q, k, v, at.clamp(max=6))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_fast_path_steps_aside_for_an_edit(edit, monkeypatch, capsys):
    monkeypatch.setattr(*EDITS[edit])
    plain = random_model().train()
    plain.twin = torch.nn.Parameter(plain.wte.weight.detach().clone())
    fast = accelerate(copy.deepcopy(plain), SETTINGS, Runtime(torch.device("cpu")))
    assert capsys.readouterr().err.count("has been edited, so it runs as written") == 1
    ids = torch.randint(250, 257, (2, 9))
    for model in (plain, fast):
        model(ids, ids).backward()
    assert_close([w.grad for w in fast.parameters()], [w.grad for w in plain.parameters()], atol=1e-4, rtol=1e-4)


def test_an_edit_to_forward_is_noted(monkeypatch, capsys):
    monkeypatch.setattr(GPT, "forward", lambda self, ids, targets=None: self.logits(self.hidden_states(ids)).tanh())
    accelerate(random_model(), SETTINGS, Runtime(torch.device("cpu")))
    assert "will not see the edit to GPT.forward" in capsys.readouterr().err


@pytest.mark.parametrize("edit", ["a sum", "no scale"])
def test_the_memory_estimate_allows_for_a_fast_path_that_is_lost(edit, monkeypatch):
    def kept_for_backward():
        model, sizes = accelerate(GPT(config), settings, runtime), {}
        ids = torch.zeros(1, 512, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.update({t.data_ptr(): t.nbytes}) or t, lambda t: t
        ):
            model(ids, ids)
        return sum(sizes.values())

    config, runtime = replace(random_model().config, context=512, vocab_size=4000), Runtime(torch.device("cpu"))
    settings = replace(SETTINGS, context=512)
    before = memory_needs(config, 0, settings, runtime)[1], kept_for_backward()
    monkeypatch.setattr(*EDITS[edit])
    after = memory_needs(config, 0, settings, runtime)[1], kept_for_backward()
    assert after[0] - before[0] > after[1] - before[1] > before[1]


@pytest.mark.parametrize("speed_up", ["compiled", "16-bit"])
def test_a_deep_copy_is_a_true_copy(speed_up, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model, other, ids = random_model().train(), random_model(seed=1), torch.randint(257, (2, 9))
    if speed_up == "compiled":
        accelerate(model, replace(SETTINGS, compile=True, activation_checkpointing=True), Runtime(torch.device("cpu")))
    else:
        place_for_inference(model, torch.device("cpu"), "float16", at_once=True)
    with torch.set_grad_enabled(speed_up == "compiled"):
        before, twin = model(ids, ids), copy.deepcopy(model)
        twin.load_state_dict(other.state_dict())
        assert_close(twin(ids, ids), other(ids, ids), atol=1e-3, rtol=0)
        assert model(ids, ids) == before


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_compiled_code_that_fails_its_trial_is_not_used(fault, trained, monkeypatch, capsys):
    def broken(function, **_):
        return lambda *arguments: 1 / 0 if fault == "raises" else 2 * function(*arguments)

    monkeypatch.setattr(torch, "compile", broken)
    compiled, eager = (rows(train(out=str(on), compile=on)) for on in (True, False))
    assert [row["train_loss"] for row in compiled] == [row["train_loss"] for row in eager]
    compiled, eager = (gptlet.load(trained, "cpu", compile=on).generate(["a", "b c"], seed=0) for on in (True, False))
    assert compiled == eager and capsys.readouterr().err.count("Going on without torch.compile") == 2


def test_a_step_crosses_at_most_five_files():
    runtime, train_step, files = Runtime(torch.device("cpu")), script().train_step, set()
    rates = dict.fromkeys(("lr", "muon_lr", "muon_momentum", "weight_decay", "beta1", "beta2"), 0.5)
    settings = replace(SETTINGS, optimizer="muon", **rates)
    model = accelerate(random_model().train(), settings, runtime)
    optimizer = script().make_optimizer(model, settings, runtime.dtype)
    batch = get_batch(corpus_of("book.txt").train, settings, 0, runtime)
    sys.setprofile(lambda frame, *_: files.add(frame.f_globals.get("__name__", "")))
    try:
        train_step(model, optimizer, batch, 1, 1, runtime)
    finally:
        sys.setprofile(None)
    assert 4 <= len(ours := {name for name in files if name.startswith("gptlet")}) <= 5, ours
