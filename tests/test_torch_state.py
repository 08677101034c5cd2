"""What the calling program has set in torch."""

import pytest
import torch
from helpers import assert_same_weights, train
from torch_settings import CALLERS, torch_state


@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_torch_settings_are_neither_used_nor_changed(caller):
    settings = {"steps": 3, "dropout": 0.1, "tokenizer": "bytes"}
    with CALLERS[caller]():
        before = torch_state()
        run = train(**settings)
        assert torch_state() == before
    assert_same_weights(run, train(out="plain", **settings))


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    train(dropout=0.1)
    assert torch.equal(before, torch.get_rng_state())
