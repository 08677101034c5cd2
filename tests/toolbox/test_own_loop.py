"""A model from a loop of one's own generates, evaluates and saves as any other."""

import re

import pytest
import torch
from clones import Clone
from helpers import ROOT, write_records
from in_transformers import transformers
from model_edits import WINDOW
from torch.testing import assert_close

import gptlet

[LOOP] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-loop.md").read_text("utf-8"), re.DOTALL)
SHAPE = {"context": 32, "n_layer": 1, "n_head": 2, "n_embd": 16}


def validation_loss(model, corpus):
    batches = list(corpus.val_batches(5, model.config.context))
    counts = [int((targets != -100).sum()) for _, targets in batches]
    return sum(model(*batch).item() * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)


def test_the_loop_of_the_docs(capsys):
    exec(LOOP.replace("steps = 200", "steps = 60"), made := {})
    model, corpus, inputs = made["model"], made["corpus"], made["inputs"]
    loss, first = validation_loss(model, corpus), float(capsys.readouterr().out.split()[4])
    assert made["lm"].evaluate(corpus)["loss"] == pytest.approx(loss, rel=1e-5) and loss < first - 1
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("my-model")(inputs).logits, model(inputs))
    assert gptlet.load("my-model").generate("a", seed=0) == made["lm"].generate("a", seed=0) and model.training


def test_after_an_edit_it_samples_rightly_and_opens_again():
    check = """
ids = lm.tokenizer.encode("The class " * 20)[:40]
for each in (lm, gptlet.load("my-model")):
    options = {"prompts": lm.tokenizer.decode(ids).strip(), "seed": 0, "max_new_tokens": 20}
    assert each.generate(**options) == lm.generate(**options, cache=False)
"""
    said = Clone().edit(*WINDOW).python(LOOP.replace("steps = 200", "steps = 5") + check).err
    assert "samples without one" in said


def test_pairs_come_as_padded_examples_that_fit_the_context():
    records = [{"question": "a" * (n % 40 + 1), "answer": str(n)} for n in range(200)]
    corpus = gptlet.prepare(write_records("a.jsonl", records), tokenizer="bytes", val_fraction=0.2)
    inputs, targets = next(corpus.train_batches(50, 32))
    assert inputs.shape[1] <= 32 and (targets[:, 0] == -100).all()
    model = gptlet.GPT(gptlet.GPTConfig(257, **SHAPE))
    figures = gptlet.LanguageModel(model, corpus.tokenizer).evaluate(corpus)
    assert figures["loss"] == pytest.approx(validation_loss(model, corpus), rel=1e-5)


def test_rows_that_only_pad_the_vocabulary_are_never_drawn():
    tokenizer = gptlet.prepare("book.txt", tokenizer="bytes").tokenizer
    lm = gptlet.LanguageModel(gptlet.GPT(gptlet.GPTConfig(1024, **SHAPE)), tokenizer)
    assert max(lm.generate("a", min_new_tokens=50, seed=0)[0].token_ids) < 257
    assert gptlet.load(lm.save("padded")).generate("a", seed=0) == lm.generate("a", seed=0)


def test_other_parts_are_refused_with_what_is_accepted():
    tokenizer, model = gptlet.prepare("book.txt", vocab_size=300).tokenizer, gptlet.GPT(gptlet.GPTConfig(257, **SHAPE))
    for parts, accepted in [
        ((torch.nn.Linear(2, 2), tokenizer), "must be a gptlet.GPT"),
        ((model, "gpt2"), r"corpus's or a model's \.tokenizer"),
        ((model, tokenizer), "vocab_size=300"),
    ]:
        with pytest.raises(gptlet.Error, match=accepted):
            gptlet.LanguageModel(*parts)
