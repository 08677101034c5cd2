"""Choosing a device, and what goes wrong on a GPU in particular."""

import itertools
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import RUN, Writer, before_step, rows, saved_step, script, settings_of, train

import gptlet
from gptlet import runtime

CUDA = torch.device("cuda", 0)


def test_the_simulation_refuses_what_cuda_refuses_and_counts_reads(card):
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    mistakes = [
        lambda: here + there,
        lambda: torch.zeros(()).add_(there.sum()),
        lambda: here[there.long()],
        lambda: torch.nn.Linear(3, 3)(there),
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda: there.numpy(),
    ]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError), match="same device|numpy"):
            mistake()
    assert (there * torch.tensor(2.0))[here.long()].device == CUDA and card.reads == 0
    there.sum().item(), there.tolist(), there.cpu(), bool(there[0]), there[there > 0]
    assert card.reads == 5


@pytest.mark.parametrize(
    ("name", "message"), [("cuda", "no CUDA GPU"), ("mps", "needs a Mac"), ("gpu", "must be auto")]
)
def test_a_device_that_is_absent_is_refused(name, message, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(gptlet.Error, match=message):
        train(device=name)
    assert not Path("runs").exists()


def test_a_card_that_torch_cannot_use_is_noted(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: "/usr/bin/nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", None)
    train(device="auto", dry_run=True)
    out, err = capsys.readouterr()
    assert "Device   cpu" in out and err.count("CUDA build") == 1


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", lambda size, device: None)


def test_the_second_card_is_the_one_that_is_waited_for(two_cards, monkeypatch):
    waited_for = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited_for.append)
    runtime.Runtime(runtime.choose_device("cuda:1")).synchronize()
    assert waited_for == [torch.device("cuda", 1)]  # or the speed that sizes the model would be timed on an idle card


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(two_cards, monkeypatch, capsys):
    assert runtime.choose_device("auto") == CUDA
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=error))
    assert runtime.choose_device("auto").type == "cpu" and "CUDA 12.6" in capsys.readouterr().err
    with pytest.raises(gptlet.Error, match="has no kernels"):
        runtime.choose_device("cuda")


def test_a_card_that_is_only_busy_is_not_passed_over(two_cards, monkeypatch):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        runtime.choose_device("auto")


def test_a_card_past_the_last_is_refused(two_cards):
    with pytest.raises(gptlet.Error, match="cuda:0 to cuda:1"):
        runtime.choose_device("cuda:2")


@pytest.mark.parametrize(("major", "dtype"), [(8, torch.bfloat16), (7, torch.float16), (6, torch.float32)])
def test_each_generation_of_cards_gets_its_precision(major, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(runtime, "native_bfloat16", lambda device: major >= 8)
    assert runtime.choose_dtype("auto", torch.device("cuda", 0)) == dtype


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA GPU, and only one is simulated")
def test_training_on_the_second_gpu():
    assert settings_of(train(device="cuda:1", dropout=0.1))["run"]["device"].startswith("cuda:1")


def test_under_torchrun_a_mac_uses_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert runtime.choose_device("auto").type == "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert runtime.choose_device("auto").type == "cpu"
    with pytest.raises(gptlet.Error, match="torchrun"):
        runtime.choose_device("mps")


def test_a_run_moves_between_devices(gpu):
    for steps, device in ((3, "cpu"), (6, gpu), (9, "cpu")):
        train(out=RUN, steps=steps, device=device)
    assert [row["step"] for row in rows(RUN)] == list(range(1, 10))


def test_an_optimizer_that_keeps_its_count_on_the_host_resumes(gpu, monkeypatch):
    monkeypatch.setattr(script(), "make_optimizer", lambda model, *_: torch.optim.RAdam(model.parameters()))
    train(steps=2, device=gpu, precision="float32")
    assert saved_step(train(out=RUN, steps=4, device=gpu)) == 4


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_between_logs_a_training_step_never_waits_for_the_card(card, optimizer, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=1e-6).__next__)  # logs go by the clock
    waits = []
    before_step(monkeypatch, lambda step: waits.append(card.reads + card.uploads))
    train(device="cuda", steps=6, eval_every=99, optimizer=optimizer, dropout=0.1, micro_batch_size=3)
    # In float16 the scaler must tell Muon whether to skip the step. Fused AdamW finds that out on the card.
    each = int(card.name == "T4" and optimizer == "muon")
    assert [after - before for before, after in zip(waits[2:], waits[3:], strict=False)] == [each] * 3


@pytest.mark.parametrize("prompts", [["a"], ["a", "b c d"]])
def test_decoding_reads_from_the_card_once_for_each_token(card, trained, prompts):
    lm, waits = Writer.of(trained, "cuda", "float16"), []
    lm.tokenizer.eot = -1
    for count in (5, 15):
        before = card.reads + card.uploads
        lm.generate(prompts, max_new_tokens=count, top_k=9, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
        waits.append(card.reads + card.uploads - before)
    assert waits[1] - waits[0] == 10
