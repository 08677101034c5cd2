import pytest
import torch
from helpers import random_model
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import machine, training
from gptlet.training.recipe import flops_per_token


def test_flops_per_token_is_what_torch_counts():
    model, ids = random_model(), torch.zeros(1, 48, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids).sum().backward()
    assert counter.get_total_flops() == 48 * flops_per_token(model.config)


def test_utilisation_is_a_share_of_what_this_device_was_measured_to_do(monkeypatch):
    monkeypatch.setattr(machine, "matmul_flops", lambda runtime: 2e12)
    peak = machine.report(torch.device("cpu"))
    per_token = 6 * (12 * 12 * 768 + 50257) * 768 + 12 * 12 * 768 * 1024
    assert training.utilisation(1000, 1024, peak) == pytest.approx(1000 * per_token / 2e12)
