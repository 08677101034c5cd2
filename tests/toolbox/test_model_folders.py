"""Our folders in other tools, and what becomes of them when they are changed or damaged."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import UNICODE, config_of
from in_transformers import assert_transformers_agrees
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from toolbox_helpers import logits_of, random_lm
from torch.testing import assert_close

import gptlet

transformers = pytest.importorskip("transformers")


@pytest.fixture
def copy(trained):
    return Path(shutil.copytree(trained, "copy"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_added_tokens_survive_fine_tuning(trained, add_prefix_space):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained, add_prefix_space=add_prefix_space)
    strip = transformers.AddedToken("<strip>", lstrip=True, rstrip=True)
    tokenizer.add_tokens(["<a>", "<a><b>", "néw wörd", strip, transformers.AddedToken("cat", single_word=True)])
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "</s>"})
    model = transformers.AutoModelForCausalLM.from_pretrained(trained)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    model.save_pretrained("theirs", max_shard_size="60kB"), tokenizer.save_pretrained("theirs")
    assert not Path("theirs/vocab.json").exists() and not Path("theirs/model.safetensors").exists()

    texts = [*UNICODE, "x<a><b><a> néw wörd <pad></s>", "a \n<strip>  b", "cat concat cats, cat."]
    assert_transformers_agrees(gptlet.load, "theirs", texts)
    tuned = gptlet.train("book.txt", init="theirs", steps=2, device="cpu")
    assert assert_transformers_agrees(gptlet.load, tuned, texts).config.vocab_size == len(tokenizer)
    assert [gptlet.load(tuned).tokenizer.encode(text) for text in texts] == tokenizer(texts).input_ids


def test_ids_need_not_follow_the_order_of_the_merges(copy):
    vocab = json.loads((copy / "vocab.json").read_text())
    (copy / "vocab.json").write_text(json.dumps({token: 600 - index for token, index in vocab.items()}))
    (copy / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (copy / "tokenizer.json").unlink()
    assert_transformers_agrees(gptlet.load, copy)


def test_padding_rows_are_never_sampled_scored_or_saved(copy, trained, cli):
    key = "transformer.wte.weight"
    edit_weights(copy, lambda weights: weights | {key: torch.cat([weights[key], 100 * weights[key][:39]])})
    edit_json(copy / "config.json", vocab_size=640)
    assert gptlet.load(copy).generate("a", seed=0) == gptlet.load(trained).generate("a", seed=0)
    assert cli("eval", "book.txt", "--model", copy)[1] == cli("eval", "book.txt", "--model", trained)[1]
    assert len(load_file(gptlet.train("book.txt", init=copy, steps=1) / "model.safetensors")[key]) == 601


def test_half_precision_files_with_a_stored_head_and_masks(copy, trained):
    def old_style(weights):
        weights = {name.removeprefix("transformer."): weight.half() for name, weight in weights.items()}
        return weights | {"lm_head.weight": weights["wte.weight"].clone(), "h.0.attn.bias": torch.ones(1, 1, 32, 32)}

    edit_weights(copy, old_style)
    assert_close(logits_of(copy), logits_of(trained), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "config.json", model_type="llama"), r"another architecture \(llama\)"),
        (lambda f: edit_json(f / "config.json", activation_function="relu"), "variant.*activation_function"),
        (lambda f: edit_json(f / "config.json", scale_attn_by_inverse_layer_idx=True), "variant"),
        (lambda f: edit_json(f / "config.json", n_inner=64), "variant.*n_inner"),
        (lambda f: edit_json(f / "config.json", n_head=5), "impossible shape"),
        (lambda f: edit_json(f / "config.json", n_layer=1), "do not fit.*h.1"),
        (lambda f: edit_json(f / "config.json", n_layer=10**9), "most are missing"),
        (lambda f: edit_json(f / "config.json", vocab_size=300), "601 tokens, but its weights only 300"),
        (lambda f: edit_weights(f, lambda w: w | {"lm_head.weight": torch.ones(601, 32)}), "not tied"),
        (lambda f: cut(f / "model.safetensors"), "cut short"),
        (lambda f: cut(f / "config.json"), "damaged"),
        (lambda f: cut(f / "tokenizer.json"), "damaged"),
        (lambda f: ((f / "tokenizer.json").unlink(), cut(f / "vocab.json")), "damaged"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pytorch_model.bin"),
        (lambda f: ((f / "tokenizer.json").unlink(), (f / "merges.txt").unlink()), "has no tokenizer"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(f / "tokenizer.json")), "not GPT-2's kind"),
    ],
)
def test_what_we_cannot_run_rightly_is_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(gptlet.Error, match=message):
        gptlet.load(copy)


def test_ctranslate2_converts_a_run_and_gives_our_greedy_text(trained):
    ctranslate2 = pytest.importorskip("ctranslate2")
    generator = ctranslate2.Generator(ctranslate2.converters.TransformersConverter(str(trained)).convert("ct2"))
    tokenizer, lm = transformers.AutoTokenizer.from_pretrained(trained), gptlet.load(trained, "cpu")
    for prompt in ("The assert", "A class definition", "If the"):
        [result] = generator.generate_batch([tokenizer.tokenize(prompt)], max_length=16, include_prompt_in_result=False)
        assert result.sequences_ids[0] == lm.generate(prompt, max_new_tokens=16, temperature=0)[0].token_ids


@pytest.mark.parametrize("exact_gelu", [False, True])
@torch.no_grad()
def test_what_is_saved_as_gpt2_is_what_transformers_computes(exact_gelu):
    lm = random_lm(exact_gelu=exact_gelu)
    assert config_of(lm.save("saved"))["activation_function"] == ("gelu" if exact_gelu else "gelu_new")
    ids = torch.arange(48)[None]
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained("saved")(ids).logits, lm.model(ids), atol=1e-5, rtol=0
    )
