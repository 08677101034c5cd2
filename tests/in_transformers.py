"""The same models in transformers, which the tests of both layers compare with."""

import pytest
import torch
from helpers import TEXT, UNICODE, hub_model
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")
PROMPTS = ["The", "In a small village by the sea,", TEXT[:170]]
PROSE = (
    "The ferry left at six, as it had every morning for thirty years. Nobody on the quay looked up, "
    "except a boy with a bucket, who counted the cars (there were 14) and wrote the number on his hand. "
    "“Why?” asked his aunt.\n\nHe said that somebody had to, and that yesterday there had been only nine."
)


def from_the_hub(name):
    repo = hub_model(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, attn_implementation="eager")
    return model, transformers.AutoTokenizer.from_pretrained(repo)


@torch.no_grad()
def assert_transformers_agrees(load, folder, texts=UNICODE):
    """`load` is the trainer's way to open the folder, or the toolbox's."""
    lm, tokenizer = load(folder, "cpu"), transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert len(tokenizer) == lm.tokenizer.vocab_size and tokenizer.eos_token_id == lm.tokenizer.eot
    for text in [*texts, TEXT[:3000]]:
        assert lm.tokenizer.encode(text) == tokenizer(text).input_ids
    ids = torch.tensor([lm.tokenizer.encode(TEXT[:999])[: model.config.n_positions]])
    assert_close(lm.model(ids), model(ids).logits[..., : len(tokenizer)], atol=1e-4, rtol=0)
    return model
