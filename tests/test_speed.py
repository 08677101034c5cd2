"""What is chosen by measuring, and what a short budget changes in the recipe."""

import copy
import math
import time
import tomllib
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, before_step, corpus_of, ids_of, random_model, rows, train
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet
from gptlet.fast.accelerate import accelerate
from gptlet.fast.half_weights import place_for_inference
from gptlet.fast.kernels import use_chunked_loss
from gptlet.fast.measuring import fastest
from gptlet.files import cache_folder
from gptlet.model.cache import KVCache
from gptlet.model.config import GPTConfig
from gptlet.model.generate import decode
from gptlet.model.gpt import GPT, initialize
from gptlet.run.speed import ANY_RECIPE
from gptlet.run.state import read_state
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.training.bigrams import fit_bigrams

CPU = torch.device("cpu")


class Machine:
    """Clocks that move only when a way is called, so that no test depends on real time."""

    def __init__(self, monkeypatch, share_of_core=1.0):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(time, "process_time", lambda: self.now * share_of_core)

    def ways(self, **seconds):
        return {name: lambda each=each: setattr(self, "now", self.now + each) for name, each in seconds.items()}


def stored(run):
    return tomllib.loads((run / "run.toml").read_text())


def test_the_fastest_way_wins_unless_it_is_close_and_the_answer_is_kept(monkeypatch):
    machine = Machine(monkeypatch)
    assert fastest("close", machine.ways(usual=0.010, other=0.0095))[0] == "usual"
    assert fastest("clear", machine.ways(usual=0.010, other=0.005)) == ("other", pytest.approx(0.005))
    before = machine.now
    assert fastest("clear", machine.ways(usual=0.001, other=0.5))[0] == "other" and machine.now == before


def test_slow_ways_are_tried_only_twice(monkeypatch):
    machine = Machine(monkeypatch)
    fastest("slow", machine.ways(usual=0.3, other=0.2))
    assert machine.now == pytest.approx(1.0)


def test_times_from_a_busy_machine_are_not_kept(monkeypatch):
    assert fastest("a", Machine(monkeypatch, share_of_core=0.5).ways(usual=0.01, other=0.005))[0] == "other"
    assert fastest("a", Machine(monkeypatch).ways(usual=0.005, other=0.01))[0] == "usual"


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"seconds": {"usual": null}}', '{"seconds": {"usual": 0, "other": NaN}}']
)
def test_damaged_times_are_measured_again(damage, monkeypatch):
    machine = Machine(monkeypatch)
    fastest("a", machine.ways(usual=0.005, other=0.01))
    [file] = (cache_folder() / "timings").iterdir()
    file.write_text(damage)
    assert fastest("a", machine.ways(usual=0.01, other=0.005)) == ("other", pytest.approx(0.005))


def test_clearing_the_cache_makes_it_measure_again(cli, monkeypatch):
    machine = Machine(monkeypatch)
    fastest("a", machine.ways(usual=0.005, other=0.01))
    (mine := cache_folder() / "timings" / "mine.json").write_text("{}")
    assert cli("cache", "--clear")[0] == 0
    assert fastest("a", machine.ways(usual=0.01, other=0.005))[0] == "other" and mine.exists()


def test_only_a_run_in_minutes_is_timed_and_it_keeps_what_was_chosen():
    assert "cpu_matmul" not in stored(train(out="counted")) and not (cache_folder() / "timings").exists()
    assert stored(train(out="timed", minutes=0.002))["cpu_matmul"] in ("blas", "onednn", "bfloat16")
    assert stored(train(out="exact", minutes=0.002, precision="float32"))["cpu_matmul"] in ("blas", "onednn")


def test_a_frozen_head_in_bfloat16_follows_a_change_to_its_weights():
    plain = random_model(seed=0)
    plain.wte.requires_grad_(False)
    fast = copy.deepcopy(plain)
    assert use_chunked_loss(fast)
    ids = torch.randint(plain.config.vocab_size, (2, 8), generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = fast(ids, ids)
        assert loss.item() == pytest.approx(plain(ids, ids).item(), rel=0.02)
        for model in (plain, fast):
            model.wte.weight.mul_(3)


@pytest.mark.parametrize("seed", range(6))
def test_onednn_gives_the_plain_gradients(seed):
    plain = random_model(seed=seed, n_embd=8 * (1 + seed), vocab_size=257 + 100 * seed).train()
    plain.wte.weight.requires_grad_(seed % 3 > 0)
    fast = accelerate(copy.deepcopy(plain), Settings(context=48, steps=1, cpu_matmul="onednn"), Runtime(CPU))
    ids, targets = torch.randint(257, (2, 1 + 4 * seed, int(torch.randint(2, 49, ()))))
    targets[0, 0] = -100
    with torch.profiler.profile() as profile:
        losses = [model(ids, targets) for model in (plain, fast)]
    sum(losses).backward()
    assert_close(*losses)
    assert_close([w.grad for w in fast.parameters()], [w.grad for w in plain.parameters()], atol=1e-5, rtol=1e-4)
    assert any("mkldnn" in event.name for event in profile.events()) == torch.backends.mkldnn.is_available()


@pytest.mark.parametrize(
    "choice", [{"cpu_matmul": "onednn"}, {"freeze_embeddings": True}, {"bigram_steps": 5}], ids=str
)
def test_each_choice_resumes_bit_for_bit(choice, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(patch, lambda step: 1 / (step - 7))
        train(out="broken", save_every=2, **choice)
    unbroken = train(out="unbroken", **choice)
    assert_same_weights(gptlet.train(out="broken"), unbroken)
    assert rows(unbroken)[-1]["train_loss"] != rows(train(out="plain"))[-1]["train_loss"] or "cpu_matmul" in choice


def test_a_short_fine_tune_leaves_the_embeddings_unless_told_otherwise(trained):
    def moved(**settings):
        run = gptlet.train("book.txt", init=trained, steps=5, val_fraction=0, **settings)
        name = "transformer.wte.weight"
        return not load_file(run / "model.safetensors")[name].equal(load_file(trained / "model.safetensors")[name])

    assert not moved() and moved(freeze_embeddings=False) and moved(lr=1e-4)


def test_bigram_steps_come_near_the_entropy_of_the_counted_bigrams():
    tokens = corpus_of("book.txt").train
    ids = ids_of(tokens)
    firsts = Counter(ids[:-1])
    entropy = -sum(n * math.log(n / firsts[a]) for (a, _), n in Counter(pairwise(ids)).items()) / len(ids)
    torch.manual_seed(0)
    initialize(model := GPT(GPTConfig(257, context=16, n_layer=1, n_head=2, n_embd=64)))
    positions = model.wpe.weight.clone()
    fit_bigrams(model, tokens, replace(ANY_RECIPE, optimizer="muon", context=16, bigram_steps=150))
    windows = torch.tensor(ids).unfold(0, 17, 16)
    assert entropy < model(windows[:, :-1], windows[:, 1:]).item() < entropy + 0.15
    assert model.wpe.weight.equal(positions) and all(weight.requires_grad for weight in model.parameters())


def test_bigram_steps_are_refused_where_they_cannot_apply(trained):
    Path("names.txt").write_text("".join(f"name {i}\n" for i in range(200)))
    for settings in ({"init": trained}, {"text": "names.txt", "form": "lines"}):
        with pytest.raises(gptlet.Error, match="--bigram-steps is for a new model"):
            gptlet.train(**{"text": "book.txt", "steps": 2, "bigram_steps": 3} | settings)


@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_auto_precision_reads_and_decodes_as_float32_does(batch):
    torch.manual_seed(0)
    exact = GPT(GPTConfig(vocab_size=20_011, context=80, n_layer=3, n_head=5, n_embd=330)).eval()  # nothing is round
    initialize(exact)
    for name, weight in exact.named_parameters():
        weight += 0.2 * torch.randn_like(weight) * name.endswith("bias")
    place_for_inference(fast := copy.deepcopy(exact), CPU, "auto", at_once=False)
    ids, cache = torch.randint(20_011, (batch, 76)), KVCache(batch, 76, CPU)
    logits = [fast(ids[:, :70], cache=cache), *(decode(fast, cache, ids[:, i])[:, None] for i in range(70, 76))]
    assert_close(torch.cat(logits, dim=1), exact(ids), atol=3e-3, rtol=0)


def test_the_time_of_a_head_start_is_not_taken_for_a_step():
    state = read_state(train(minutes=0.002, bigram_steps=20))
    assert 0 < state.stretch_seconds < rows(Path("runs/book"))[0]["seconds"]
