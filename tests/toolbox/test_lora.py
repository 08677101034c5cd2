"""--lora with pairs and with an added token."""

import torch
import transformers
from helpers import RUN, assert_same_weights, config_of, logits_at_evaluations, stopped, train, write_records
from toolbox_helpers import logits_of
from torch.testing import assert_close

import gptlet

IDS = torch.arange(64).view(4, 16)


def test_it_learns_pairs(tune):
    write_records("qa.jsonl", [{"question": f"{n}?", "answer": "the object"} for n in range(30)])
    assert gptlet.load(train("qa.jsonl", steps=40, **tune)).generate("7?", temperature=0)[0].text == "the object"


def test_with_an_added_token_the_saved_model_is_plain_gpt2_with_the_adapters_logits(tune, monkeypatch):
    seen = logits_at_evaluations(monkeypatch, IDS)
    run = train(keep_every=12, **tune | {"add_token": "the object"})
    assert config_of(run)["model_type"] == "gpt2" and (seen[-1] - seen[0]).abs().max() > 0.5
    for ours in (run, run / "checkpoints" / "step-12"):
        assert_close(logits_of(ours), seen[-1], atol=1e-4, rtol=0)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(run)(IDS).logits, seen[-1], atol=1e-4, rtol=0)


def test_with_an_added_token_it_resumes_exactly(tune, device):
    settings = tune | {"add_token": "the object"} | {"device": device, "steps": 8, "eval_every": 2, "eval_tokens": 128}
    stopped(4, **settings)
    assert_same_weights(train(out=RUN, **settings), train(out="unbroken", **settings))
    unmerged = train(out="never merged", **settings | {"eval_every": 100})
    assert_same_weights(RUN, unmerged)
