"""--add-token, and tokens that another tool has added."""

import random
import shutil

import pytest
import torch
import transformers
from helpers import train, write, write_records
from safetensors.torch import load_file

import gptlet


def marked_text(token):
    """The token follows one word, always, and nothing else."""
    words = random.Random(0).choices(["object", "class", "the", "value", f"function{token}"], k=6000)
    return write("marked.txt", " ".join(words))


def probability(run, token):
    lm = gptlet.load(run)
    [index] = lm.tokenizer.encode(token)
    return lm.model(torch.tensor([lm.tokenizer.encode("the class function")]))[0, -1].softmax(dim=0)[index]


@pytest.mark.parametrize("recipe", [{}, {"lora": 2}, {"lr": 1e-4, "freeze_embeddings": True}])
def test_an_added_token_is_one_token_and_is_learned_whatever_is_frozen(trained, recipe):
    run = train(marked_text("<mark>"), init=trained, add_token=["<mark>", "<unused>"], steps=50, **recipe)
    assert probability(run, "<mark>") > 0.5
    text = "a function<mark> and <unused>"
    assert transformers.AutoTokenizer.from_pretrained(run).encode(text) == gptlet.load(run).tokenizer.encode(text)
    before, after = (load_file(each / "model.safetensors")["transformer.wte.weight"] for each in (trained, run))
    assert len(after) == len(before) + 2 and after[:-2].equal(before) == bool(recipe)


def test_a_new_row_starts_at_the_mean_even_in_place_of_a_padding_row(trained):
    model = transformers.AutoModelForCausalLM.from_pretrained(trained)
    model.resize_token_embeddings(640, mean_resizing=False)
    model.save_pretrained(shutil.copytree(trained, "padded"))
    for base in (trained, "padded"):
        run = train(init=base, add_token="<mark>", steps=1, lr=0, new_token_lr=0, keep="last")
        wte = gptlet.load(run).model.wte.weight
        torch.testing.assert_close(wte[601], wte[:601].mean(dim=0))


@pytest.mark.parametrize("is_resized", [True, False])
@pytest.mark.parametrize("special", [True, False])
def test_a_token_that_transformers_added_is_learned_and_is_one_token_in_pairs(trained, special, is_resized):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained)
    tokenizer.add_tokens(["<mark>"], special_tokens=special)
    model = transformers.AutoModelForCausalLM.from_pretrained(trained)
    if is_resized:
        model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained("theirs"), tokenizer.save_pretrained("theirs")
    frozen = {"init": "theirs", "lr": 1e-4, "freeze_embeddings": True}
    assert probability(train(marked_text("<mark>"), steps=50, **frozen), "<mark>") > 0.5

    write_records("qa.jsonl", [{"question": "<mark>?", "answer": "the<mark>"}] * 20)
    lm = gptlet.load(train("qa.jsonl", init="theirs", steps=30))
    reply = lm.generate("<mark>?", temperature=0)[0]
    assert reply.text == "the<mark>" and 601 in reply.token_ids


@pytest.mark.parametrize(
    ("token", "message"), [("a", "a token already"), ("<|endoftext|>", "a token already"), (" ", "printable")]
)
def test_a_token_that_cannot_be_added_is_refused(trained, token, message):
    with pytest.raises(gptlet.Error, match=message):
        train(init=trained, add_token=token)


def test_a_token_needs_a_model_to_be_added_to():
    with pytest.raises(gptlet.Error, match="--add-token is for fine-tuning"):
        train(add_token="<mark>")
