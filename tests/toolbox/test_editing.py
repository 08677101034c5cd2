"""An edit to the model acts in the toolbox too. Each test edits a copy of the repository."""

import json
import re
from pathlib import Path

import pytest
from clones import Clone
from helpers import (
    RUN,
    train,
    write,
)
from model_edits import ON_LOGITS, RELU_SQUARED, VAL, fit, losses_by_hand, with_experiment

import gptlet


@pytest.fixture
def clone():
    return Clone()


SCORED_IN_16_BITS = """
import gptlet, torch
lm, half = gptlet.load(device="cpu"), gptlet.load(device="cpu", precision="float16")
[score] = half.score("a")
logits = lm.model(torch.tensor([[lm.tokenizer.eot]]))[0, 0]
assert abs(score.logprob - logits.log_softmax(-1)[score.token_ids[0]]) < 0.02
"""


@ON_LOGITS
def test_an_edit_acts_in_eval_and_in_scoring(clone, edit, by_hand):
    fit(clone.edit(*edit), val=write("val.txt", VAL))
    expected = losses_by_hand(RUN, by_hand)
    assert json.loads(clone.gptlet("eval", "val.txt", "--json").out)["loss"] == pytest.approx(expected, rel=1e-4)
    clone.python(SCORED_IN_16_BITS)
    with pytest.raises(gptlet.Error, match="edited"):
        gptlet.load(RUN)


def test_load_does_without_a_cache_that_an_edit_has_broken(clone):
    shift = "x = x + F.pad(x, (0, 0, 1, 0))[:, :-1]\n        x = self.drop(x)"
    fit(clone.edit("gpt.py", "x = self.drop(x)", shift), tokenizer="bytes")
    code = "import gptlet; print(list(gptlet.load().generate('The', temperature=0, max_new_tokens=24)[0].token_ids))"
    uncached = clone.run("sample.py", "The", "--temperature=0", "--max-new-tokens=24", "--no-cache", "--json")
    result = clone.python(code)
    assert "KV cache" in result.err and json.loads(result.out) == json.loads(uncached.out)["token_ids"]


def test_runs_shows_a_field_that_an_edit_added(clone, cli):
    clone.edit("config.py", "    exact_gelu:", "    cap: float | None = None\n    exact_gelu:")
    fit(clone, "--cap=3"), fit(clone)
    assert "cap=3.0" in cli("runs")[1]
    assert clone.python("import gptlet; print(gptlet.load('runs/book').model.config.cap)").out == "3.0\n"
    with pytest.raises(gptlet.Error, match="--cap"):
        train(out=RUN)


@pytest.mark.parametrize("number", range(3))
def test_the_experiments_of_the_guide_are_compared_with_their_baseline(clone, number):
    train(tokenizer="bytes")
    for program, arguments in with_experiment(clone, number):
        result = clone.run(*arguments) if program == "python" else clone.gptlet(*arguments)
    assert re.search(r"book +A +\S+ +12 .*\n.*book-2 +B +\S+ +12 ", result.out)
    if number == 1:
        clone.gptlet("attention", "A word")


def test_attention_maps_never_show_weights_that_the_model_does_not_use(clone):
    fit(clone.edit("model/attention.py", "is_causal=True)", "is_causal=True, scale=3.0)"), steps=1)
    assert "attention_weights differ" in clone.gptlet("attention", "a few words", status=2).err


def test_an_edited_model_is_exported_as_what_it_is_in_any_precision(clone):
    fit(clone.edit("gpt.py", "nn.LayerNorm", "nn.RMSNorm"), steps=1)
    assert "but not its code" in clone.gptlet("export", "--out=out", "--precision=float16").err
    assert "An edited GPT-2" in Path("out/README.md").read_text("utf-8")
    clone.run("sample.py", "a", "--model=out", "--max-new-tokens=1")
    for model, way_out in (("out", "Restore the edit"), (RUN, f"Its own code is in {RUN / 'code'}")):
        with pytest.raises(gptlet.Error, match=re.escape(way_out)):  # here model/ is unedited
            gptlet.load(model)


def test_an_edited_model_has_no_gguf(clone):
    fit(clone.edit(*RELU_SQUARED), steps=1)
    assert "edited model" in clone.gptlet("export", "--out=a.gguf", status=2).err and not Path("a.gguf").exists()
