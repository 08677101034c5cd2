"""The rules for what the user leaves unset, and the weights that training starts from."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import corpus_of, random_model, rows, settings_of
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gptlet
from gptlet.settings import Settings
from gptlet.tokens.tokenizing import vocab_sizes
from gptlet.training import recipe
from gptlet.training.embeddings import embeddings_from_text, sinusoids
from gptlet.training.recipe import flops_per_token


def sized(text_tokens, flops, launch_seconds=0, **given):
    train, val = (SimpleNamespace(epoch_tokens=count) for count in (text_tokens, 9))
    corpus = SimpleNamespace(train=train, val=val, tokenizer=SimpleNamespace(vocab_size=2048))
    return recipe.resolve(Settings(**given), corpus, None, recipe.Speed(flops, launch_seconds))


def test_the_default_recipe_learns_at_its_usual_pace():
    """This run gives 2.3 bits per byte, and 2.8 with the recipe's learning rates cut to a fifth."""
    run = gptlet.train("book.txt", steps=60, device="cpu")
    assert rows(run)[-1]["val_bits_per_byte"] < 2.55


def test_the_model_grows_with_the_budget():
    widths = [sized(10**10, 10.0**power, minutes=2).n_embd for power in range(8, 18)]
    assert widths == sorted(widths) and widths[0] <= 64 and widths[-1] == 768


@pytest.mark.parametrize("text_tokens", [200_000, 370_000])
def test_a_noisy_timing_does_not_take_a_large_shape_for_a_text_that_is_read_many_times(text_tokens):
    flops = 1.3e11 * text_tokens / 370_000  # about 25 passes of the small shape in ten minutes
    shapes = [sized(text_tokens, noise * flops, minutes=10) for noise in (0.75, 1, 1.2)]
    assert {(each.n_layer, each.n_embd, each.context) for each in shapes} == {(2, 160, 128)}
    assert sized(text_tokens, flops, minutes=10, context=64).context == 64


@pytest.mark.parametrize("budget", [{"steps": 9}, {"minutes": 2}], ids=str)
@pytest.mark.parametrize("text_tokens", [180_000, 470_000])
@pytest.mark.parametrize("given", [{"n_layer": 2, "n_embd": 128}, {"n_layer": 2}, {"n_embd": 64}], ids=str)
def test_a_depth_or_a_width_changes_nothing_else_of_the_shape(given, text_tokens, budget):
    usual, shaped = (vars(sized(text_tokens, 1.3e11, **budget, **each)) for each in ({}, given))
    assert all(shaped[name] == (usual | given)[name] for name in ("n_layer", "n_embd", "context"))


@pytest.mark.parametrize("factor", [0.25, 3])
def test_from_scratch_lr_moves_every_rate_that_is_not_given(factor):
    usual = sized(10**5, 0, steps=500)
    moved, held = (sized(10**5, 0, steps=500, lr=factor * usual.lr, **each) for each in ({}, {"muon_lr": 0.007}))
    assert moved.muon_lr == pytest.approx(factor * usual.muon_lr, rel=1e-3) and held.muon_lr == 0.007
    assert moved.position_lr == pytest.approx(factor * usual.position_lr, rel=0.06)


def test_with_init_lr_leaves_muons_rate_alone(trained):
    runs = [gptlet.train("book.txt", init=trained, steps=1, optimizer="muon", lr=lr) for lr in (0.001, 0.01)]
    assert settings_of(runs[0])["muon_lr"] == settings_of(runs[1])["muon_lr"]


def test_a_short_text_keeps_the_model_small_whatever_the_budget():
    assert sized(10**5, 1e15, minutes=60).n_embd <= 192


@pytest.mark.parametrize("text_tokens", [300_000, 3 * 10**6, 10**9])
@pytest.mark.parametrize("minutes", [0.1, 0.25, 2])
def test_a_fast_cards_batch_is_large_enough_for_the_host_to_launch_every_step(text_tokens, minutes):
    at_once, slowly = (sized(text_tokens, 1e14, seconds, minutes=minutes) for seconds in (0, 0.009))
    tokens = recipe.affordable_tokens(at_once, text_tokens, 2048, recipe.Speed(1e14))
    assert 0.009 * tokens / (slowly.batch_size * slowly.context) <= 60 * minutes


def test_a_given_batch_is_regularised_for_the_epochs_that_the_host_has_time_for():
    given = {"minutes": 0.15, "batch_size": 16, "context": 64}  # so 1,000 steps of 9 ms, which are 4 epochs
    assert sized(256_000, 1e14, 0.009, **given).weight_decay == 0.025 * 4 < sized(256_000, 1e14, **given).weight_decay


def test_with_steps_the_text_alone_decides_the_shape():
    assert sized(10**6, 1e9, steps=9000) == sized(10**6, 1e15, steps=9000)
    assert sized(10**5, 0, steps=50).n_embd == sized(10**5, 0, steps=5000).n_embd


@pytest.mark.parametrize("given", [{"n_head": 5}, {"n_embd": 70}, {"n_embd": 7}], ids=str)
def test_the_heads_divide_any_width(given):
    settings = sized(10**6, 1e11, minutes=1, **given)
    assert settings.n_embd % settings.n_head == 0


@pytest.mark.parametrize(("epochs", "dropout"), [(4, 0), (10, 0), (15, 0.05), (30, 0.1), (40, 0.13)])
def test_dropout_grows_with_the_epochs(epochs, dropout):
    assert sized(51_200, 0, steps=50 * epochs, context=64, batch_size=16).dropout == dropout


def test_weight_decay_grows_with_the_epochs():
    assert sized(10**5, 0, steps=50).weight_decay < sized(10**5, 0, steps=5000).weight_decay


def test_the_embeddings_decay_faster_on_a_text_that_repeats_unless_a_decay_is_given():
    chosen, given = sized(10**5, 0, steps=5000), sized(10**5, 0, steps=5000, weight_decay=0)
    assert chosen.embedding_decay > chosen.weight_decay and given.embedding_decay is None


def test_the_vocabulary_grows_with_the_text():
    assert [vocab_sizes(length, None, 10**6)["vocab_size"] for length in (300, 10**6, 10**10)] == [512, 1536, 32768]


def test_only_a_budget_in_minutes_bounds_the_vocabulary():
    assert [recipe.max_vocab(Settings(minutes=1), recipe.Speed(flops)) for flops in (1e9, 1e15)] == [2560, 32768]
    assert recipe.max_vocab(Settings(steps=1), recipe.Speed()) == 32768


def test_tokens_that_keep_the_same_company_start_close_together():
    rng = random.Random(0)
    Path("pairs.txt").write_text("".join(rng.choice(["<a>", "<b>", "[x]", "[y]"]) for _ in range(3000)))
    corpus = corpus_of("pairs.txt")
    a, b, x = embeddings_from_text(corpus.train, 257, 16)[corpus.tokenizer.encode("abx")]
    assert a @ b > 0.9 and a @ x < 0.5 and a.norm() == pytest.approx(1, abs=1e-5)


def test_positions_start_so_that_one_linear_map_gives_the_position_before():
    table = sinusoids(200, 32).double()
    assert_close(table.norm(dim=1), torch.ones(200, dtype=torch.float64), atol=1e-6, rtol=0)
    step_back = torch.linalg.lstsq(table[1:], table[:-1]).solution
    assert_close(table[1:] @ step_back, table[:-1], atol=1e-4, rtol=0)


def test_flops_per_token_is_what_torch_counts():
    model, ids = random_model(), torch.zeros(1, 48, dtype=torch.long)
    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # the counter knows no CPU kernel
    with unfused, FlopCounterMode(display=False) as counter:
        model(ids).sum().backward()
    assert counter.get_total_flops() == 48 * flops_per_token(model.config)
