"""Other people's GPT-2s. transformers saves each, tiny, and is the judge of its ids, logits and stops."""

import contextlib
import json
import os
import random
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from clones import Script
from helpers import EOT, TEXT, UNICODE, begins_utf8, bytes_of, config_of, hub_model, ids_of, random_model, rows, write
from toolbox_helpers import corpus_of
from torch.testing import assert_close

import gptlet

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
TEXTS = [*UNICODE, "<s>The class</s> a <EOS>b<|pad|> [x] <|startoftext|>", " The", "<a><b> a<b>c <m>  d cat cats", ""]


def bpe(special=(EOT,), add_prefix_space=False):
    tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=add_prefix_space)
    tokenizer.train_from_iterator([TEXT[:9000]], 330, show_progress=False, special_tokens=list(special))
    return tokenizer


def gpt2_tokenizer(special=(EOT,), **options):
    Path("bpe").mkdir(exist_ok=True)
    bpe(special).save_model("bpe")
    return transformers.GPT2Tokenizer.from_pretrained("bpe", **options)


def save(tokenizer, rows=None, seed=0, folder="theirs", **options):
    torch.manual_seed(seed)
    end = tokenizer.eos_token_id if tokenizer else 0
    shape = {"vocab_size": rows or len(tokenizer), "n_positions": 64, "n_layer": 1, "n_head": 2, "n_embd": 16}
    options = {"bos_token_id": end, "eos_token_id": end, "initializer_range": 0.5} | options
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **options)).eval()
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return model


def edit_json(name, **changes):
    path = Path("theirs", name)
    path.write_text(json.dumps((json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes))


def valid_tokens(lm, prompt_length, row, ids):
    drawn, pieces = bytes_of(lm, ids[prompt_length:]), lm.tokenizer.token_bytes[: lm.model.config.vocab_size]
    return [index for index, piece in enumerate(pieces) if begins_utf8(drawn + piece)]


@torch.no_grad()
def assert_agrees(folder="theirs", **options):
    lm, tokenizer = (
        gptlet.load(folder, "cpu", **options),
        transformers.AutoTokenizer.from_pretrained(options.get("tokenizer", folder)),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert [lm.tokenizer.encode(text) for text in TEXTS] == tokenizer(TEXTS).input_ids
    samples = lm.generate(["The class", "a", "If it"], max_new_tokens=20, temperature=0)
    for sample in samples:
        ids = torch.tensor([tokenizer(sample.prompt).input_ids])
        assert_close(lm.model(ids), model(ids).logits, atol=1e-4, rtol=0)
        only_utf8 = partial(valid_tokens, lm, ids.shape[1])
        greedy = {"max_new_tokens": 20, "do_sample": False, "prefix_allowed_tokens_fn": only_utf8}
        theirs = model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)
        assert sample.token_ids == theirs[0, ids.shape[1] :].tolist()
    return samples


def assert_survives_a_fine_tune():
    run = gptlet.train("book.txt", init="theirs", steps=1, device="cpu", eval_tokens=64)
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in ("theirs", run))
    assert after(TEXTS).input_ids == before(TEXTS).input_ids and set(after.all_special_tokens) >= set(
        before.all_special_tokens
    )
    assert all(
        after.special_tokens_map[role] == text
        for role, text in before.special_tokens_map.items()
        if role != "eos_token"
    )
    assert_agrees(run)
    return run


def as_transformers_4_saved_it(tokenizer, rng):
    """With vocab.json and merges.txt, and the added tokens in the config or, before 4.34, in files of their own."""
    bpe_model = tokenizer.backend_tokenizer.model
    bpe_model.save("theirs")
    config = json.loads(Path("theirs/tokenizer_config.json").read_text("utf-8"))
    if rng.random() < 0.5:
        os.remove("theirs/tokenizer.json")
    config |= {"add_bos_token": rng.random() < 0.5, "additional_special_tokens": config.pop("extra_special_tokens", [])}
    added = tokenizer.added_tokens_decoder
    if rng.random() < 0.5:
        config["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added.items()}
    else:
        edit_json("added_tokens.json", **{token.content: index for index, token in added.items() if index >= 330})
        edit_json("special_tokens_map.json", **{role: config.pop(role) for role in tokenizer.special_tokens_map})
    Path("theirs/tokenizer_config.json").write_text(json.dumps(config))


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def nanogpt_checkpoint(vocab_size, bias):
    """As its train.py saves a compiled model. transformers, with zero biases and the exact GELU, computes the same."""
    model = random_model(vocab_size=vocab_size, n_embd=16, exact_gelu=True)
    weights = {f"_orig_mod.transformer.{key}": w for key, w in model.state_dict().items() if bias or "bias" not in key}
    weights["_orig_mod.lm_head.weight"] = model.wte.weight
    arguments = {"n_layer": 2, "n_head": 4, "n_embd": 16, "block_size": 48, "bias": bias, "vocab_size": vocab_size}
    Path("out").mkdir()
    torch.save(
        {"model": weights, "model_args": arguments, "best_val_loss": torch.ones(()), "config": {}}, "out/ckpt.pt"
    )
    shape = {"vocab_size": vocab_size, "n_positions": 48, "n_layer": 2, "n_head": 4, "n_embd": 16}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, activation_function="gelu")).eval()
    as_theirs = {key: w.T if ".h." in key and w.ndim == 2 else w for key, w in weights.items()}
    theirs.load_state_dict({key.removeprefix("_orig_mod."): w for key, w in as_theirs.items()}, strict=False)
    return theirs


@pytest.mark.parametrize("end", ["</s>", "<EOS>"])
def test_another_end_token_stands_before_each_document(end, cli):
    tokenizer = gpt2_tokenizer(("<s>", "</s>"), eos_token=end, unk_token=None, bos_token=None)
    model = save(tokenizer)
    assert_agrees()
    Path("a.txt").write_text(f"One.{EOT}Two.")
    end_id, one, two = tokenizer.eos_token_id, tokenizer("One.").input_ids, tokenizer("Two.").input_ids
    assert ids_of(corpus_of("a.txt", tokenizer="theirs").train) == [end_id, *one, end_id, *two]
    expected = F.cross_entropy(model(torch.tensor([[end_id, *one]])).logits[0, :-1], torch.tensor(one), reduction="sum")
    assert gptlet.load("theirs").score("One.")[0].logprob == pytest.approx(-expected.item(), rel=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(assert_survives_a_fine_tune()).eos_token == end


@pytest.mark.parametrize("has_config", [True, False])
def test_no_endoftext_and_a_config_that_still_says_50256(has_config):
    tokenizer = gpt2_tokenizer(("<s>", "</s>"), bos_token="<s>", eos_token="</s>")
    save(tokenizer if has_config else None, rows=330, bos_token_id=50256, eos_token_id=50256)
    if not has_config:
        bpe(("<s>", "</s>")).save_model("theirs")
    assert_agrees()
    assert gptlet.load("theirs").tokenizer.end_token == "</s>" and gptlet.load("theirs").generate("", max_new_tokens=2)
    assert config_of(gptlet.train("book.txt", init="theirs", steps=1))["eos_token_id"] == 1


def test_a_pad_token_with_no_row_is_refused_only_in_a_text(cli):
    tokenizer = gpt2_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    save(tokenizer, rows=330)
    assert_agrees()
    Path("a.txt").write_text("Some <|pad|> words")
    for line in (["sample", "<|pad|>"], ["score", "a<|pad|>"], ["eval", "a.txt"], ["attention", "<|pad|>"]):
        assert "holds <|pad|>, a token that the model has no embedding for" in cli(*line, "--model=theirs")[2]
    assert config_of(assert_survives_a_fine_tune())["vocab_size"] == 331


def test_a_trainer_checkpoint_with_no_tokenizer_takes_one_by_flag(cli):
    gpt2_tokenizer().save_pretrained("words")
    save(None, rows=330)
    assert "--tokenizer gpt2" in cli("sample", "a", "--model=theirs")[2]
    assert_agrees(tokenizer="words")
    assert cli("eval", "book.txt", "--model=theirs", "--tokenizer=words", "--limit=1")[0] == 0
    assert_agrees(gptlet.train("book.txt", init="theirs", tokenizer="words", steps=1))


@pytest.mark.parametrize("where", ["config.json", "generation_config.json", "neither"])
def test_it_stops_where_transformers_stops(where):
    save(gpt2_tokenizer())
    drawn = assert_agrees()[0].token_ids
    if where == "neither":
        Path("theirs/generation_config.json").write_text("{}")
    elif where == "config.json":
        os.remove("theirs/generation_config.json")
    edit_json(where.replace("neither", "config.json"), eos_token_id=[0, drawn[4]])
    assert (assert_agrees()[0].finish == "eot") == (where != "neither")


def test_generation_settings_are_honoured_or_refused_by_name(cli):
    save(gpt2_tokenizer())
    plain = assert_agrees()
    edit_json("generation_config.json", repetition_penalty=3.0, min_new_tokens=9, eos_token_id=plain[0].token_ids[0])
    changed = assert_agrees()
    assert (
        changed != plain
        and changed[0].text in cli("sample", "The class", "--model=theirs", "--temperature=0", "--max-new-tokens=20")[1]
    )
    edit_json("generation_config.json", do_sample=True, top_k=1)
    assert gptlet.load("theirs").generate("The class", max_new_tokens=20) == changed[:1]
    edit_json("generation_config.json", no_repeat_ngram_size=2)
    assert "asks for no_repeat_ngram_size" in cli("sample", "a", "--model=theirs")[2]
    assert cli("sample", "a", "--model=theirs", "--raw")[0] == cli("score", "a", "--model=theirs")[0] == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPTLET_TEST_SEEDS", 16))))
def test_a_tokenizer_with_any_options_saved_in_any_way(seed):
    rng = random.Random(seed)

    def sometimes(chance=0.4):
        return rng.random() < chance

    special, roles = rng.choice(
        [((EOT,), {"bos_token": EOT, "eos_token": EOT}), (("<s>", "</s>"), {"bos_token": "<s>", "eos_token": "</s>"})]
    )
    options = {"add_bos_token": sometimes(), "add_eos_token": sometimes(0.15), "split_special_tokens": sometimes(0.15)}
    if is_generic := sometimes():
        backend = bpe(special, add_prefix_space=sometimes())._tokenizer
        if sometimes(0.2) and len(special) == 2:
            backend.post_processor, options = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0)), {}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)
    else:
        tokenizer = gpt2_tokenizer(special, add_prefix_space=sometimes(), **roles, **options)
    for content in rng.sample(["<a>", "<a><b>", "<b>c", "<m>", "cat", "néw"], rng.randrange(5)):
        how = {name: sometimes(0.3) for name in ("lstrip", "rstrip", "single_word", "normalized")}
        tokenizer.add_tokens(transformers.AddedToken(content, **how))
    more = {
        "pad_token": "<|pad|>",
        "bos_token": "<|startoftext|>",
        "eos_token": "<EOS>",
        "extra_special_tokens": ["[x]"],
    }
    tokenizer.add_special_tokens(dict(rng.sample(list(more.items()), rng.randrange(4))))
    save(tokenizer, seed=seed)
    if not is_generic and sometimes(0.6):
        as_transformers_4_saved_it(tokenizer, rng)
    assert_agrees()
    assert_survives_a_fine_tune()


@pytest.mark.parametrize("way", ["whole", "old format", "sharded", "compiled"])
def test_pickled_weights_give_the_same_text(way):
    weights = save(gpt2_tokenizer(), activation_function="gelu").state_dict()
    expected = assert_agrees()
    os.remove("theirs/model.safetensors")
    if way == "sharded":
        files = {key: f"pytorch_model-{index % 2}.bin" for index, key in enumerate(weights)}
        for file in set(files.values()):
            torch.save({key: weights[key] for key in weights if files[key] == file}, f"theirs/{file}")
        edit_json("pytorch_model.bin.index.json", weight_map=files)
    else:
        weights = {"_orig_mod." * (way == "compiled") + key: weight for key, weight in weights.items()}
        torch.save(weights, "theirs/pytorch_model.bin", _use_new_zipfile_serialization=way != "old format")
    assert gptlet.load("theirs").generate([s.prompt for s in expected], max_new_tokens=20, temperature=0) == expected


def test_an_untied_head_is_refused():
    save(gpt2_tokenizer(), tie_word_embeddings=False)
    with pytest.raises(gptlet.Error, match="not tied"):
        gptlet.load("theirs")


def test_a_copy_of_the_head_and_a_head_for_another_task_are_left_out():
    model = save(gpt2_tokenizer(), tie_word_embeddings=False)
    model.lm_head.weight.data.copy_(model.transformer.wte.weight)
    model.score = torch.nn.Linear(16, 2)
    model.save_pretrained("theirs")
    assert_agrees()


def test_transformers_other_names_for_the_shape_win():
    save(gpt2_tokenizer())
    edit_json("config.json", num_attention_heads=4)
    assert_agrees()


def test_a_tokenizers_own_code_never_runs():
    save(gpt2_tokenizer())
    write("theirs/mine.py", "open('it ran', 'w')\nclass Mine: pass")
    edit_json("tokenizer_config.json", tokenizer_class="Mine", auto_map={"AutoTokenizer": ["mine.Mine", "mine.Mine"]})
    with contextlib.suppress(gptlet.Error):
        gptlet.load("theirs")
    assert not Path("it ran").exists()


@pytest.mark.parametrize("file", ["pytorch_model.bin", "ckpt.pt"])
@pytest.mark.parametrize(
    ("content", "message"), [({"model": RunsCode()}, "could run code"), ([1, 2], "weights by name|not a checkpoint")]
)
def test_a_pickle_that_holds_anything_else_never_runs(file, content, message):
    save(gpt2_tokenizer())
    os.remove("theirs/model.safetensors")
    torch.save(content, f"theirs/{file}")
    with pytest.raises(gptlet.Error, match=message):
        gptlet.load("theirs/ckpt.pt" if file == "ckpt.pt" else "theirs")
    assert not Path("it ran").exists()


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpts_checkpoint_is_a_model_like_any_other(bias, cli):
    hub_model("gpt2")
    theirs, ids = nanogpt_checkpoint(50304, bias), torch.arange(0, 50_000, 2000)[None]
    assert_close(gptlet.load("out/ckpt.pt").model(ids), theirs(ids).logits[..., :50257], atol=1e-4, rtol=0)
    if not bias:
        assert cli("sample", "Hello", "--model=out/", "--max-new-tokens=3")[1].startswith("Hello")
        run = gptlet.train("book.txt", init="out/", steps=2, batch_size=2, eval_tokens=64)
        assert config_of(run)["activation_function"] == "gelu" and rows(run)[0]["step"] == 0


def test_the_advice_for_a_checkpoint_of_build_nanogpt_works(monkeypatch):
    hub_model("gpt2")
    theirs, ids = nanogpt_checkpoint(50304, bias=True), torch.arange(0, 50_000, 2000)[None]
    saved, kind = torch.load("out/ckpt.pt"), type("GPTConfig", (SimpleNamespace,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "GPTConfig", kind, raising=False)
    torch.save({"model": saved["model"], "config": kind(**saved["model_args"]), "step": 5}, "it's 00005.pt")
    with pytest.raises(gptlet.Error, match="could run code") as refusal:
        gptlet.load("it's 00005.pt")
    assert Script(Path(write("advice.py", str(refusal.value).partition("\n")[2])).absolute()).finish().status == 0
    for block in theirs.transformer.h:
        block.mlp.act = torch.nn.GELU("tanh")
    assert_close(gptlet.load("plain.pt").model(ids), theirs(ids).logits[..., :50257], atol=1e-4, rtol=0)


def test_a_character_level_checkpoint_is_named_as_such(cli):
    nanogpt_checkpoint(65, bias=False)
    for line in (["sample", "--model=out"], ["train", "book.txt", "--init=out"]):
        status, _, err = cli(*line)
        assert status == 2 and "character-level" in err and "gptlet train input.txt" in err


@pytest.mark.parametrize("rows", [32_000, 100_277])
def test_a_checkpoint_of_another_tokenizer_is_refused_as_that(rows):
    nanogpt_checkpoint(rows, bias=False)
    with pytest.raises(gptlet.Error, match=f"has {rows:,} tokens, so its tokenizer is not GPT-2's"):
        gptlet.load("out")


def test_weights_with_no_values_are_refused():
    model = save(gpt2_tokenizer())
    Path("theirs/model.safetensors").unlink()
    torch.save(model.to("meta").state_dict(), "theirs/pytorch_model.bin")
    with pytest.raises(gptlet.Error, match="pytorch_model.bin has meta tensors"):
        gptlet.load("theirs")


def test_an_adapter_beside_its_base_is_refused():
    save(gpt2_tokenizer())
    edit_json("adapter_config.json", peft_type="LORA")
    with pytest.raises(gptlet.Error, match="is a PEFT adapter"):
        gptlet.load("theirs")


@torch.no_grad()
def test_a_sentence_is_scored_after_the_models_own_start_token():
    tokenizer = gpt2_tokenizer(("<s>", "</s>"), bos_token="<s>", eos_token="</s>", unk_token="</s>", add_bos_token=True)
    model, ids = save(tokenizer), torch.tensor(tokenizer("The class is here").input_ids)
    theirs = -F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
    assert gptlet.load("theirs").score("The class is here")[0].logprob == pytest.approx(float(theirs), abs=1e-3)
