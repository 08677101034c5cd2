"""OpenAI's own weights and tokenizer, held to transformers. These download gpt2, or skip."""

import json

import pytest
import torch
from helpers import TEXT, THOROUGH, UNICODE, Writer, corpus_of, hub_model, rows
from in_transformers import PROMPTS, PROSE, from_the_hub
from torch.testing import assert_close

import gptlet
from gptlet.tokens.order import window_starts

transformers = pytest.importorskip("transformers")


def both(name):
    theirs, tokenizer = from_the_hub(name)
    return Writer.of(name, "cpu", "float32"), theirs, tokenizer


@pytest.mark.parametrize("name", ["gpt2", pytest.param("distilgpt2", marks=THOROUGH)])
@torch.no_grad()
def test_ids_logits_and_greedy_text(name):
    lm, theirs, tokenizer = both(name)
    assert [lm.tokenizer.encode(text) for text in [*UNICODE, TEXT]] == tokenizer([*UNICODE, TEXT]).input_ids
    ids = torch.tensor([lm.tokenizer.encode(PROSE)])
    expected = theirs(ids)
    assert_close(lm.model(ids), expected.logits, atol=1e-3, rtol=0)

    batch = lm.generate(PROMPTS, max_new_tokens=30, temperature=0)
    assert lm.generate(PROMPTS[1], max_new_tokens=30, temperature=0) == batch[1:2]
    for sample in batch:  # each token that we drew is the one that transformers would draw there
        text = torch.tensor([lm.tokenizer.encode(sample.prompt) + sample.token_ids])
        assert theirs(text).logits[0, -31:-1].argmax(-1).tolist() == sample.token_ids


@torch.no_grad()
def test_in_float64_even_text_that_magnifies_rounding_agrees():
    """Here float32 is 3e-3 from the true logits, and transformers' two kernels are 2e-3 from each other."""
    ours = Writer.of(repo := hub_model("gpt2"), "cpu", "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(repo).double()
    ids = torch.tensor([ours.tokenizer.encode(TEXT[:500])])
    assert_close(ours.model.double()(ids), theirs(ids).logits, atol=1e-8, rtol=0)


@THOROUGH
def test_adamw_steps_follow_transformers():
    name, steps = "gpt2", 20
    theirs = transformers.AutoModelForCausalLM.from_pretrained(hub_model(name))  # in eval mode: no dropout
    settings = {"context": 16, "batch_size": 1, "lr": 1e-4, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95}
    run = gptlet.train(
        "book.txt", init=name, steps=steps, dropout=0, val_fraction=0, device="cpu", precision="float32", **settings
    )
    tokens = corpus_of("book.txt", tokenizer=name).train
    groups = [
        {"params": [w for w in theirs.parameters() if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    adamw, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), []
    for step, row in enumerate(rows(run)):
        ids = torch.from_numpy(tokens.windows(window_starts(len(tokens), 16, 1, 0, step), 17))
        loss = theirs(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for group in adamw.param_groups:
            group["lr"] = row["lr"]
        adamw.step(), adamw.zero_grad()
        losses.append(loss.item())
    assert len(losses) == steps and [row["train_loss"] for row in rows(run)] == pytest.approx(losses, abs=1e-3)
    assert json.loads((run / "config.json").read_text())["n_positions"] == 1024
