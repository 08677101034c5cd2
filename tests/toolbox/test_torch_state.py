"""What the program that calls gptlet.load has set in torch."""

import pytest
import torch
from helpers import logits_of
from torch_settings import CALLERS, torch_state

import gptlet


@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_torch_settings_are_neither_used_nor_changed(caller, trained):
    with CALLERS[caller]():
        before = torch_state()
        lm = gptlet.load(trained)
        assert lm.generate(["a", "b c"], max_new_tokens=3, seed=0)[1].token_ids
        assert torch_state() == before
    assert torch.equal(lm.model(torch.arange(64).view(4, 16)), logits_of(trained))
