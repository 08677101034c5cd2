"""--lora"""

import json
import shutil

import pytest
import torch
import transformers
from helpers import (
    RUN,
    TEXT,
    assert_same_weights,
    config_of,
    logits_at_evaluations,
    logits_of,
    script,
    stopped,
    train,
    write,
)
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gptlet
from gptlet.model.config import GPTConfig
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.training.sizing import memory_needs

IDS = torch.arange(64).view(4, 16)


@pytest.mark.parametrize("more", [{}, {"cpu_matmul": "onednn"}])
def test_the_saved_model_is_plain_gpt2_with_the_adapters_logits(tune, monkeypatch, more):
    seen = logits_at_evaluations(monkeypatch, IDS)
    run = train(keep_every=12, **tune | more)
    assert config_of(run)["model_type"] == "gpt2" and (seen[-1] - seen[0]).abs().max() > 0.5
    for ours in (run, run / "checkpoints" / "step-12"):
        assert_close(logits_of(ours), seen[-1], atol=1e-4, rtol=0)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(run)(IDS).logits, seen[-1], atol=1e-4, rtol=0)


def test_each_matrix_changes_by_that_rank_and_the_vectors_are_trained_too(tune, trained):
    before, after = (load_file(run / "model.safetensors") for run in (trained, train(**tune)))
    for name in before:
        change = after[name] - before[name]
        if ".h." in name and change.ndim == 2:
            assert torch.linalg.matrix_rank(change, atol=1e-5) == 2, name
        else:
            assert change.any() == ("wte" not in name), name


def test_a_step_does_fewer_products_than_a_full_one(trained, monkeypatch):
    counts, train_step = [], script().train_step

    def counted(*arguments):
        with FlopCounterMode(display=False) as counter:
            figures = train_step(*arguments)
        counts.append(counter.get_total_flops())
        return figures

    monkeypatch.setattr(script(), "train_step", counted)
    for rank in (0, 1):
        train(init=trained, lora=rank, lr=1e-3, freeze_embeddings=True, steps=1)
    blocks = 2 * (8 * 16) * 2 * 12 * 32**2  # the FLOPs of one pass, of which a full step has three
    assert counts[0] - counts[1] == pytest.approx(blocks, rel=0.15)


@pytest.mark.parametrize("more", [{"dropout": 0.1}, {"precision": "float16"}])
def test_it_resumes_exactly_though_it_is_merged_at_each_save(tune, more, device):
    settings = tune | more | {"device": device, "steps": 8, "eval_every": 2, "eval_tokens": 128}
    stopped(4, **settings)
    assert_same_weights(train(out=RUN, **settings), train(out="unbroken", **settings))
    unmerged = train(out="never merged", **settings | {"eval_every": 100})
    assert_same_weights(RUN, unmerged)


def test_activation_checkpointing_changes_nothing(tune):
    assert_same_weights(train(out="a", **tune), train(out="b", activation_checkpointing=True, **tune))


def test_it_needs_a_model_to_adapt():
    with pytest.raises(gptlet.Error, match="--lora.*--init"):
        train(lora=4)


def outline(name, n_layer, n_embd, trained):
    """A large model for a dry run, which reads no weight."""
    config = config_of(trained) | {"n_layer": n_layer, "n_embd": n_embd, "n_head": n_embd // 64, "n_positions": 1024}
    shutil.copytree(trained, name, ignore=shutil.ignore_patterns("run.toml", "state.safetensors", "*.jsonl", "code"))
    write(f"{name}/config.json", json.dumps(config))
    return name


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [("", True), ("--lr=1e-4", False), ("--optimizer=adamw", False), ("--lora=0", False), ("--steps=9000", False)],
)
def test_it_is_the_default_for_a_short_fine_tune_of_a_large_model(trained, cli, flags, is_on):
    large = outline("large", 6, 768, trained)
    _, out, err = cli("train", "book.txt", "--init", large, "--dry-run", "--steps=50", *flags.split())
    assert "Recipe" in out and ("lora=32" in out) == is_on, err


def test_gpt2_xl_fits_a_t4_by_default(card, trained, cli):
    write("long.txt", TEXT)
    _, out, err = cli("train", "long.txt", "--init", outline("xl", 48, 1600, trained), "--steps=9000", "--dry-run")
    assert "refused" not in err and ("lora=" in out) == (card.name == "T4")
    config = GPTConfig(50257, 1024, 48, 25, 1600)  # with OpenAI's vocabulary too
    settings = Settings(lora=32, freeze_embeddings=True, context=256)
    assert sum(memory_needs(config, 1_557_611_200, settings, Runtime(torch.device("cuda"), torch.float16))) < 13e9


def test_it_trains_and_saves_on_a_card_with_little_more_memory_than_the_estimate(card, cli):
    base = train(out="base", n_embd=256, n_layer=4, steps=1, optimizer="adamw", tokenizer="bytes", val_fraction=0)
    arguments = ["--init", base, "--lora=4", "--steps=2", "--batch-size=2", "--device=cuda", "--eval-tokens=32"]
    plan = cli("train", "book.txt", *arguments, "--dry-run")[1]
    card.memory = 1.05e6 * float(plan.split(" MB for tensors")[0].split()[-1])
    status, _, err = cli("train", "book.txt", *arguments)
    assert status == 0 and card.peak > 0.7 * card.memory, err
    assert "ran out" not in err and "refused" in cli("train", "book.txt", *arguments, "--lora=0", "--dry-run")[2]
