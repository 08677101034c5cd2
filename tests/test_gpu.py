"""What goes wrong on a GPU in particular. Tests that take `card` set its memory or count its work, so they simulate."""

import json
import random
import threading
import tomllib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, before_step, flags, logits_of, random_model, rows, script, train
from simulated_gpu import PROFILES, simulated_gpu
from torch.testing import assert_close

import gptlet
from gptlet import runtime
from gptlet.fast import half_weights, kernels
from gptlet.formats.weights import count_parameters
from gptlet.run import memory
from gptlet.run.state import read_state
from gptlet.settings import Settings

CUDA = torch.device("cuda", 0)


@pytest.fixture(params=[pytest.param(name, id=f"simulated {name}", marks=pytest.mark.cuda) for name in PROFILES])
def card(request, workplace):
    with simulated_gpu(request.param) as card:
        yield card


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


def test_from_the_command_line_to_a_sample_with_the_cards_own_precision(gpu, cli):
    status, _, err = cli(
        "train", "book.txt", *flags(steps=12, device="auto", dropout=0.1), "--activation-checkpointing"
    )
    native = "bfloat16" if torch.cuda.get_device_capability(CUDA) >= (8, 0) else "float16"
    assert status == 0 and f"), {native}, about" in err and "edited" not in err
    for precision in ("auto", "float16"):
        status, out, err = cli("sample", "a", "b c", "--max-new-tokens=20", "--top-p=0.9", "--precision", precision)
        assert status == 0 and out.startswith("a") and "edited" not in err
    on_gpu, on_cpu = (json.loads(cli("attention", "a b", "--json", "--device", each)[1]) for each in (gpu, "cpu"))
    assert_close(torch.tensor(on_gpu["weights"]), torch.tensor(on_cpu["weights"]), atol=1e-3, rtol=0)


def test_a_budget_in_minutes_and_a_run_that_moves_between_devices(gpu):
    assert read_state(train(out="timed", minutes=0.01, device=gpu)).finished
    for steps, device in ((3, "cpu"), (6, gpu), (9, "cpu")):
        run = train(steps=steps, device=device)
    assert [row["step"] for row in rows(run)] == list(range(1, 10))


def test_an_optimizer_that_keeps_its_count_on_the_host_resumes(gpu, monkeypatch):
    monkeypatch.setattr(script(), "make_optimizer", lambda model, *_: torch.optim.RAdam(model.parameters()))
    train(steps=2, device=gpu, precision="float32")
    assert read_state(train(steps=4, device=gpu)).step == 4


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_between_logs_a_training_step_never_waits_for_the_card(card, optimizer, monkeypatch):
    monkeypatch.setattr("gptlet.run.log.Log.is_due", lambda self: False)  # which goes by the clock
    waits = []
    before_step(monkeypatch, lambda step: waits.append(card.reads + card.uploads))
    train(device="cuda", steps=6, eval_every=99, optimizer=optimizer, dropout=0.1, micro_batch_size=3)
    # In float16 the scaler must tell Muon whether to skip the step. Fused AdamW finds that out on the card.
    each = int(card.name == "T4" and optimizer == "muon")
    assert [after - before for before, after in zip(waits[1:], waits[2:], strict=False)] == [each] * 4


@pytest.mark.parametrize("prompts", [["a"], ["a", "b c d"]])
def test_decoding_reads_from_the_card_once_for_each_token(card, trained, prompts):
    lm, waits = gptlet.load(trained, "cuda", "float16"), []
    lm.tokenizer.eot = -1
    for count in (5, 15):
        before = card.reads + card.uploads
        lm.generate(prompts, max_new_tokens=count, top_k=9, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
        waits.append(card.reads + card.uploads - before)
    assert waits[1] - waits[0] == 10


def test_the_float16_loss_does_not_overflow_when_many_rows_predict_one_token(device):
    """GPT-2's last hidden states have channels of 100 and more, and short records are a third end-of-text."""
    model = random_model(device)
    x, targets = torch.randn(2, 1024, 32, device=device), torch.full((2, 1024), 256, device=device)
    x[..., 0], model.wte.weight.data[:, 0] = 200, 0
    [exact] = torch.autograd.grad(model.loss(x, targets), model.wte.weight)
    with torch.autocast(device, torch.float16):
        [low] = torch.autograd.grad(kernels.chunked_loss(model, x, targets), model.wte.weight)
    assert (low - exact).norm() < 2e-3 * exact.norm() and (low - exact)[:, 1:].norm() < 0.01 * exact[:, 1:].norm()


def test_a_model_with_large_activations_is_fine_tuned_in_float16_on_very_short_records(gpu, trained):
    lm, base = gptlet.load(trained, "cpu"), Path("base")
    lm.model.ln_f.bias.data[0], lm.model.wte.weight.data[:, 0] = 250, 0
    lm.save(base)
    rng = random.Random(0)
    Path("words.jsonl").write_text("".join(json.dumps(rng.choice("abc")) + "\n" for _ in range(9000)))
    run = gptlet.train("words.jsonl", init=base, batch_size=64, steps=18, lr=1e-4, precision="float16", device=gpu)
    assert rows(run)[-1]["grad_norm"] is not None and read_state(run).finished


def test_a_model_that_fits_only_in_16_bits_is_loaded_so_and_a_larger_one_is_refused(card):
    run = train(n_layer=4, n_embd=256, tokenizer="bytes", steps=1, optimizer="adamw", val_fraction=0)
    exact = gptlet.load(run, "cpu")
    parameters, ids = count_parameters(exact.model), torch.arange(16)[None]
    card.memory = 2.6 * parameters  # gpt2-xl has 5 bytes for each on a card of 8 GB
    lm = gptlet.load(run, "cuda")
    with torch.no_grad():
        assert_close(lm.model(ids.to(CUDA)).cpu(), exact.model(ids), atol=0.05, rtol=0)
    assert len(lm.generate("a", max_new_tokens=5, temperature=0)[0].token_ids) == 5
    card.memory = card.allocated + 3 * parameters
    with pytest.raises(gptlet.Error, match="in float32 need about .* Use --precision float16"):
        gptlet.load(run, "cuda", "float32")
    card.memory = card.allocated + 1.9 * parameters
    with pytest.raises(gptlet.Error, match="in float16 need about .* Use --device cpu"):
        gptlet.load(run, "cuda")


def test_the_micro_batch_that_is_chosen_fits_and_one_that_does_not_ends_resumably(card):
    card.memory = 20e6
    settings = {"device": "cuda", "batch_size": 256, "n_embd": 64, "steps": 2, "tokenizer": "bytes", "eval_tokens": 64}
    run = train(out="chosen", **settings)
    assert 1 < tomllib.loads((run / "run.toml").read_text())["micro_batch_size"] < 256 and card.peak > card.memory / 8
    with pytest.raises(gptlet.Error, match="ran out of memory after step 0.*--micro-batch-size 128"):
        train(out="given", micro_batch_size=256, **settings)
    assert read_state(train(out="given", micro_batch_size=16, **settings)).finished


def test_an_estimate_that_is_too_careful_can_be_overruled(monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000)
    with pytest.raises(gptlet.Error, match="give --micro-batch-size 1"):
        train()
    assert read_state(train(micro_batch_size=1)).finished and "Memory may run out" in capsys.readouterr().err
    with pytest.raises(gptlet.Error, match="activation-checkpointing.$"):
        train(n_layer=500, n_embd=50_000, micro_batch_size=1)


def test_off_the_cpu_weights_are_converted_in_one_thread(gpu, trained, monkeypatch):
    threads, convert = set(), half_weights.HalfLinear.convert
    monkeypatch.setattr(
        half_weights.HalfLinear, "convert", lambda *args: threads.add(threading.get_ident()) or convert(*args)
    )
    gptlet.load(trained, gpu, "float16")
    assert threads == {threading.get_ident()}


def test_under_torchrun_a_mac_uses_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert runtime.choose_device("auto").type == "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert runtime.choose_device("auto").type == "cpu"
    with pytest.raises(gptlet.Error, match="without torchrun"):
        runtime.choose_device("mps")


def test_the_estimate_for_mps_allows_for_unfused_attention():
    model = random_model(n_layer=3, n_head=1, n_embd=64, context=1024).train()  # heads as wide as GPT-2's
    kernels.use_fused_attention(model), kernels.use_chunked_loss(model)
    ids, kept = torch.zeros(1, 1024, dtype=torch.long), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with unfused, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(ids, ids)
    settings, on_cpu = Settings(context=1024, batch_size=1), runtime.Runtime(torch.device("cpu"))
    cpu, mps = (
        memory.memory_needs(model.config, 0, settings, replace(on_cpu, device=torch.device(kind)))[1]
        for kind in ("cpu", "mps")
    )
    assert cpu < sum(kept.values()) < mps < 2 * sum(kept.values())


def torch_state():
    def read(setting):
        try:
            return setting()
        except RuntimeError:  # torch refuses to read its older settings once the newer ones disagree with them
            return "refused"

    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    older = [read(torch.get_float32_matmul_precision), read(lambda: cuda.allow_tf32)]
    modes = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()]
    defaults = [torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()]
    return [*older, cuda.fp32_precision, cpu.fp32_precision, *modes, *defaults, torch.get_rng_state().tolist()]


@contextmanager
def setting(change):
    change()
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            backend.fp32_precision = "none"


CALLERS = {
    "nothing": lambda: setting(lambda: None),
    "medium": lambda: setting(lambda: torch.set_float32_matmul_precision("medium")),
    "allow_tf32": lambda: setting(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True)),
    "tf32": lambda: setting(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")),
    "tf32 everywhere": lambda: setting(lambda: setattr(torch.backends, "fp32_precision", "tf32")),
    "float64": lambda: setting(lambda: torch.set_default_dtype(torch.float64)),
    "a default device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_what_the_caller_has_set_in_torch_changes_no_result_and_stays_as_it_was(caller):
    settings = {"steps": 3, "dropout": 0.1, "tokenizer": "bytes"}
    with CALLERS[caller]():
        before = torch_state()
        lm = gptlet.load(run := train(**settings))
        assert lm.generate(["a", "b c"], max_new_tokens=3, seed=0)[1].token_ids
        assert torch_state() == before
    assert_same_weights(run, train(out="plain", **settings))
    assert torch.equal(lm.model(torch.arange(64).view(4, 16)), logits_of(run))
