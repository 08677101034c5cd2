"""Looking inside a model, and scoring it, from Python."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import TEXT, hub_model, metadata_of, train, write, write_records
from toolbox_helpers import random_lm

import gptlet


@pytest.mark.parametrize("name", ["ours", "distilgpt2"])
def test_attention_and_hidden_states_are_those_of_transformers(trained, name):
    folder = trained if name == "ours" else hub_model(name)
    lm, prompt = gptlet.load(folder), "The dog barks at the moon"
    theirs = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        out = theirs(torch.tensor([lm.tokenizer.encode(prompt)]), output_attentions=True, output_hidden_states=True)
    torch.testing.assert_close(lm.attention(prompt), torch.cat(out.attentions), atol=1e-4, rtol=0)
    # A few of OpenAI's activations are in the thousands, where float32 itself is coarser than 1e-4.
    torch.testing.assert_close(lm.hidden_states(prompt), torch.cat(out.hidden_states), atol=1e-4, rtol=1e-6)


@pytest.mark.parametrize("method", ["attention", "hidden_states"])
@pytest.mark.parametrize(("prompt", "message"), [("", "0 tokens"), ("a" * 49, "give 1 to 48"), (["a"], "a string")])
def test_a_prompt_that_cannot_be_looked_at_is_refused(method, prompt, message):
    with pytest.raises(gptlet.Error, match=message):
        getattr(random_lm(), method)(prompt)


def test_evaluate_gives_the_figures_of_the_command(trained, cli):
    texts = [Path(write("a.txt", TEXT[:900])), write("b.txt", TEXT[-900:])]
    lm = gptlet.load(trained)
    assert lm.evaluate(texts) == json.loads(cli("eval", *texts, "--model", trained, "--json")[1])
    assert lm.evaluate("a.txt", limit=2)["token_count"] == 64


@pytest.mark.parametrize("kind", ["text", "pairs", "fine-tune", "prepared"])
def test_with_no_text_a_run_is_scored_on_its_validation_text(cli, trained, kind):
    write_records("qa.jsonl", [{"question": f"{i}?", "answer": f"{2 * i}"} for i in range(200)])
    cli("prepare", "book.txt", "--out=tokens")
    options = {"pairs": {"text": "qa.jsonl"}, "fine-tune": {"init": trained}, "prepared": {"text": "tokens"}}
    run = train(out="run", **options.get(kind, {}))
    figures = json.loads(cli("eval", "--json")[1])
    assert figures["loss"] == pytest.approx(float(metadata_of(run / "model.safetensors")["val_loss"]), abs=1e-5)


def test_a_validation_text_that_cannot_be_had_is_explained(cli):
    run, whole = train(keep_every=6), train(val_fraction=0)
    assert cli("eval", "--model", run / "checkpoints" / "step-6")[0] == 0
    assert "has nothing held out" in cli("eval", "--model", whole)[2]
    assert "is not a run" in cli("eval", "--model", gptlet.load(run).save("saved"))[2]
    write("book.txt", TEXT[100:])
    assert "has been edited" in cli("eval", "--model", run)[2]
    Path("book.txt").unlink()
    assert "Put it back" in cli("eval", "--model", run)[2]
