"""Scores of OpenAI's own models, held to transformers. These download gpt2 and distilgpt2, or skip."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import THOROUGH, hub_model, public_data
from in_transformers import PROMPTS, PROSE, from_the_hub
from torch.testing import assert_close

import gptlet
from gptlet.toolbox.scoring.sentences import score_endings

transformers = pytest.importorskip("transformers")


def both(name):
    theirs, tokenizer = from_the_hub(name)
    return gptlet.load(name, "cpu", "float32"), theirs, tokenizer


@torch.no_grad()
def ending_losses(theirs, tokenizer, context, ending):
    ids = torch.tensor([tokenizer(context).input_ids + tokenizer(ending).input_ids])
    count = len(tokenizer(ending).input_ids)
    logits = theirs(ids, logits_to_keep=count + 1).logits[0, :-1]
    return F.cross_entropy(logits, ids[0, -count:], reduction="none"), logits.argmax(-1).equal(ids[0, -count:])


@torch.no_grad()
def test_logits_and_attention():
    lm, theirs, _ = both("gpt2")
    ids = torch.tensor([lm.tokenizer.encode(PROSE)])
    expected = theirs(ids, output_attentions=True)
    assert_close(lm.model(ids), expected.logits, atol=1e-3, rtol=0)
    assert_close(lm.attention(PROSE), torch.cat(expected.attentions), atol=1e-4, rtol=0)


def test_a_slice_of_lambada(cli):
    path = public_data("lambada_test.jsonl")
    _, theirs, tokenizer = both("distilgpt2")
    passages = [json.loads(line)["text"].rpartition(" ") for line in path.read_text("utf-8").splitlines()[:16]]
    losses, right = zip(*(ending_losses(theirs, tokenizer, a, b + c) for a, b, c in passages), strict=True)
    expected = {"accuracy": sum(right) / 16, "perplexity": math.exp(torch.cat(losses).sum() / 16), "examples": 16}
    out = cli("eval", path, "--task=lambada", "--model=distilgpt2", "--limit=16", "--json", "--device=cpu")[1]
    assert json.loads(out) == pytest.approx(expected, rel=1e-3) and 0 < sum(right) < 16


@pytest.mark.parametrize(("name", "count"), [("distilgpt2", 3), pytest.param("gpt2", 101, marks=THOROUGH)])
def test_hellaswag(cli, name, count):
    path = public_data("hellaswag_sample.jsonl")
    lm, theirs, tokenizer = both(name)
    examples = [json.loads(line) for line in path.read_text("utf-8").splitlines()[:count]]
    pairs = [(example["ctx"], " " + ending) for example in examples for ending in example["endings"]]
    means = torch.stack([ending_losses(theirs, tokenizer, *pair)[0].mean() for pair in pairs])
    ours = score_endings(lm.model, lm.tokenizer, [tuple(map(lm.tokenizer.encode, pair)) for pair in pairs[:32]])
    our_means = [-sum(logprob for logprob, _ in scored) / len(scored) for scored in ours]
    assert our_means == pytest.approx(means[:32].tolist(), rel=1e-3)
    right = sum(int(row.argmin()) == example["label"] for row, example in zip(means.view(-1, 4), examples, strict=True))
    out = cli("eval", path, "--task=hellaswag", "--model", name, "--limit", count, "--json", "--device=cpu")[1]
    assert json.loads(out) == {"accuracy": right / len(examples), "examples": len(examples)}


@torch.no_grad()
def test_a_slice_of_wikitext(cli):
    text = public_data("wikitext2_test.txt").read_text("utf-8")[:5000]
    Path("slice.txt").write_text(text, encoding="utf-8")
    _, theirs, tokenizer = both("distilgpt2")
    ids = torch.tensor([50256, *tokenizer(text).input_ids])
    windows = list(zip(ids[:-1].split(1024), ids[1:].split(1024), strict=True))
    nats = sum(F.cross_entropy(theirs(x[None]).logits[0], y, reduction="sum").item() for x, y in windows)
    counts = {"token_count": len(ids) - 1, "byte_count": len(text.encode())}
    loss, bits = nats / counts["token_count"], nats / math.log(2) / counts["byte_count"]
    figures = json.loads(cli("eval", "slice.txt", "--model=distilgpt2", "--json", "--device=cpu")[1])
    assert len(windows) == 2 and figures | counts == figures
    assert figures == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits, **counts}, rel=1e-3
    )


def test_precision_auto_barely_moves_the_probabilities():
    from benchmarks.sampling import divergence

    exact, fast = (gptlet.load(hub_model("distilgpt2"), "cpu", precision) for precision in ("float32", "auto"))
    assert fast.generate(PROMPTS, max_new_tokens=9, seed=0) == fast.generate(PROMPTS, max_new_tokens=9, seed=0)
    assert divergence(exact, fast, torch.tensor(exact.tokenizer.encode(PROSE))) < 1e-4
