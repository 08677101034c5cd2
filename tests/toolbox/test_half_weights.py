"""Sixteen-bit weights in a model that `gptlet.load` has opened."""

import copy

import pytest
import torch
from toolbox_helpers import random_lm

import gptlet
from gptlet.model.gpt import initialize


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Past the 10M parameters from which --precision auto decodes in 16 bits."""
    lm = random_lm(n_layer=1, n_embd=1024, context=16)
    initialize(lm.model, classic=True)
    return lm.save(tmp_path_factory.mktemp("large") / "model")


EDITS = {
    "zeroed": lambda model: model.h[0].mlp.c_proj.weight.data.zero_(),
    "negated": lambda model: model.h[0].mlp.c_proj.weight.data.neg_(),
    "rows reordered": lambda model: model.wte.weight.data.copy_(model.wte.weight.data.roll(1, 0)),
    "columns reordered": lambda model: model.wte.weight.data.copy_(model.wte.weight.data.roll(64, 1)),
    "a bias": lambda model: model.h[0].attn.c_proj.bias.data.copy_(model.wte.weight[9] * 50),
}


@pytest.mark.parametrize("edit", EDITS)
def test_generate_sees_weights_that_were_changed_since_its_last_call(large, edit):
    lm, exact = gptlet.load(large, "cpu"), gptlet.load(large, "cpu", "float32")
    options = {"max_new_tokens": 8, "temperature": 0, "repetition_penalty": 9}
    before = lm.generate("ab", **options)
    for model in (lm.model, exact.model):
        EDITS[edit](model)
    assert lm.generate("ab", **options) == exact.generate("ab", **options) != before


def test_16_bit_weights_leave_the_model_trainable(trained, device):
    exact, low = (gptlet.load(trained, device, each).model for each in ("float32", "float16"))
    low(torch.arange(32, device=device)[None]).sum().backward()
    assert low.state_dict().keys() == exact.state_dict().keys()
    assert all(weight.grad is not None for weight in low.parameters())


@torch.no_grad()
def test_a_deep_copy_converts_its_own_weights(trained):
    model, ids = gptlet.load(trained, "cpu", "float16").model, torch.arange(9)[None]
    before, twin = model(ids), copy.deepcopy(model)
    twin.wte.weight.zero_()
    assert twin(ids).eq(0).all() and model(ids).equal(before)
