"""From prompts to text."""

import random

import pytest
import torch
from helpers import Writer, begins_utf8, bytes_of, set_free_memory

import gptlet
from gptlet.model.sampling import Sampling, filter_logits, next_tokens, penalize


@torch.no_grad()
def uncached_greedy(lm, prompt, count):
    """The documented rules: valid UTF-8 and, past the context, start again from the later half of the text."""
    context, drawn = lm.model.config.context, []
    text = lm.tokenizer.encode(prompt)[-context:] or [lm.tokenizer.eot]
    while len(drawn) < count and lm.tokenizer.eot not in drawn:
        ranked = lm.model(torch.tensor([text], device=lm.model.wte.weight.device))[0, -1].argsort(descending=True)
        drawn.append(next(token for token in ranked.tolist() if begins_utf8(bytes_of(lm, [*drawn, token]))))
        text = [*(text[-(context // 2) :] if len(text) == context else text), drawn[-1]]
    return drawn


def lively_lm(device="cpu"):
    """Random weights whose greedy text depends on the context, where most soon repeat one token."""
    lm = Writer.random(device, seed=1)
    with torch.no_grad():
        for name, weight in lm.model.named_parameters():
            if "ln_" in name or "bias" in name:
                weight.mul_(0.1).add_(name.endswith("weight"))
    return lm


def scripted(monkeypatch, text):
    """A model that writes these bytes, a token each."""
    tokens = list(text.encode()) if isinstance(text, str) else text
    lm = Writer.random()
    ids = [lm.tokenizer.eot if byte is None else lm.tokenizer.token_bytes.index(bytes([byte])) for byte in tokens]
    monkeypatch.setattr(lm, "draw", lambda *_, **__: ([index] for index in ids))
    return lm


def test_a_ragged_batch_equals_each_prompt_alone_without_a_cache(device):
    lm, prompts = lively_lm(device), ["a", "7 bytes", "x" * 20 + "y" * 20, "", "long " * 30 + "!"]
    batch = lm.generate(prompts, max_new_tokens=110, temperature=0)
    assert len(set(batch[0].token_ids)) > 10
    for prompt, sample in zip(prompts, batch, strict=True):
        assert sample.token_ids == uncached_greedy(lm, prompt, 110)
        assert sample == lm.generate(prompt, max_new_tokens=110, temperature=0)[0]


def test_text_past_the_context_costs_a_constant_per_token():
    lm, shapes = Writer.random(), []
    lm.model.h[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    lm.generate("a prompt", max_new_tokens=500, min_new_tokens=500, seed=0)
    assert 500 < sum(batch * time for batch, time in shapes) < 2.1 * 500


def test_a_shared_prompt_is_read_once():
    lm, shapes = Writer.random(), []
    lm.model.h[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    samples = lm.generate("a prompt", num_samples=5, max_new_tokens=9, min_new_tokens=9, seed=0)
    assert shapes == [(1, 8)] + [(5, 1)] * 8 and len({sample.text for sample in samples}) == 5


def test_a_sample_depends_on_its_own_seed_alone(device):
    lm = Writer.random(device)
    state = torch.get_rng_state()
    first, again, other, high = (lm.generate("a", seed=seed, max_new_tokens=30) for seed in (1, 1, 2, 2**32 + 1))
    assert first == again and first != other and first != high
    assert lm.generate("a", max_new_tokens=30) != lm.generate("a", max_new_tokens=30)
    assert "".join(lm.pieces("a", seed=1, max_new_tokens=30)) == first[0].text
    assert torch.equal(state, torch.get_rng_state())


def test_sampling_is_free_of_dropout_and_gives_it_back():
    lm = Writer.random(dropout=0.5)
    lm.model.train()
    assert lm.generate("a", seed=0) == lm.generate("a", seed=0) and lm.model.training


def test_samples_do_not_depend_on_how_they_are_cut_into_batches(monkeypatch):
    lm, prompts, sizes = Writer.random(), ["a", "b" * 30, "", "c d"] * 3, []
    whole = lm.generate(prompts, num_samples=3, max_new_tokens=60, seed=1)
    lm.model.h[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    set_free_memory(monkeypatch, 1_500_000)
    assert lm.generate(prompts, num_samples=3, max_new_tokens=60, seed=1) == whole and 1 < max(sizes) < 10


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-9}, {"temperature": 2e-5}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(device, options):
    lm = lively_lm(device)
    assert lm.generate("a", max_new_tokens=20, **options) == lm.generate("a", max_new_tokens=20, temperature=0)


def test_top_k_above_the_vocabulary_changes_nothing():
    lm = Writer.random()
    assert lm.generate("a", top_k=10**6, seed=0) == lm.generate("a", seed=0)


@pytest.mark.parametrize(
    "option",
    [
        *("--temperature=-1", "--temperature=nan", "--top-p=1.5", "--top-k=-1", "--stop="),
        *("--repetition-penalty=0", "--max-new-tokens=1.5", "--num-samples=0", "--temprature=1"),
    ],
)
def test_bad_options_are_refused_by_name(option, trained, cli):
    status, out, err = cli("sample", "a", "--model", trained, option)
    assert (status, out) == (2, "") and option.partition("=")[0] in err


@pytest.mark.parametrize("seed", range(20))
def test_the_filters_equal_transformers_in_its_order(seed):
    transformers = pytest.importorskip("transformers")
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    penalty, temperature, top_k = rng.uniform(0.5, 2), rng.uniform(0.3, 2), rng.randint(1, 120)
    settings = Sampling(temperature=temperature, top_k=top_k, top_p=rng.random(), min_p=rng.random() / 4)
    logits, ids = (2 * torch.randn(4, 100, generator=generator), torch.randint(100, (4, 30), generator=generator))
    theirs = logits
    for process in (
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ):
        theirs = process(ids, theirs)
    seen = torch.zeros(4, 100, dtype=torch.bool).scatter(1, ids, True)
    ours = filter_logits(penalize(logits, seen, penalty), settings)
    torch.testing.assert_close(ours.softmax(-1), theirs.softmax(-1))


def test_draws_follow_the_probabilities(device):
    chances = torch.tensor([0.0, 0.5, 0.0, 0.3, 0.2, 0.0], device=device)
    logits = chances.log().expand(40_000, -1)
    uniform = torch.rand(40_000, 1, device=device, generator=torch.Generator(device).manual_seed(0))
    drawn = next_tokens(logits, None, Sampling(temperature=1), uniform)
    shares = drawn.bincount(minlength=6) / len(drawn)
    torch.testing.assert_close(shares, chances, atol=0.01, rtol=0)
    assert shares[chances == 0].sum() == 0


def test_the_repetition_penalty_makes_a_negative_logit_less_likely():
    logits, seen = torch.tensor([[-2.0, -2.0, 2.0]]), torch.tensor([[True, False, True]])
    assert penalize(logits, seen, 2.0).tolist() == [[-4.0, -2.0, 1.0]]


@pytest.mark.parametrize(
    ("written", "stop", "text", "drawn", "finish"),
    [
        ("aabzz", "ab", "a", 3, "stop"),
        ("x END y", [" END", "y"], "x", 5, "stop"),
        ("xaaab", "aab", "xa", 5, "stop"),
        ("abcd", ["bcd", "c"], "ab", 3, "stop"),
        ("a🙂b", "🙂", "a", 5, "stop"),
        ("xyzab", "abc", "xyzab", 5, "length"),
        ([120, 97, None, 98], "ab", "xa", 3, "eot"),
    ],
)
def test_no_part_of_a_stop_string_is_shown(monkeypatch, written, stop, text, drawn, finish):
    lm = scripted(monkeypatch, written)
    [sample] = lm.generate("p", stop=stop, max_new_tokens=5)
    assert (sample.text, len(sample.token_ids), sample.finish) == (text, drawn, finish)
    assert "".join(lm.pieces("p", stop=stop, max_new_tokens=5)) == text


def test_a_stream_yields_whole_characters(monkeypatch):
    lm = scripted(monkeypatch, "a🙂é")
    assert list(lm.pieces("p", max_new_tokens=7)) == ["a", "🙂", "é"]
    assert list(lm.pieces("p", max_new_tokens=3)) == ["a"]


def test_no_sample_ends_within_min_new_tokens(device):
    lm = Writer.random(device)
    lm.model.ln_f.weight.data.zero_()
    lm.model.wte.weight.data[lm.tokenizer.eot] = 100 * lm.model.ln_f.bias.data  # so it would always end at once
    lm.model.wte.weight.data[lm.tokenizer.encode("x")] = 50 * lm.model.ln_f.bias.data
    for least in (0, 1, 60):
        assert [len(s.token_ids) for s in lm.generate(["a", "bc "], min_new_tokens=least)] == [least + 1] * 2
    [sample] = lm.generate("a", min_new_tokens=3, temperature=0)
    assert lm.generate("a", min_new_tokens=3, temperature=0, stop=sample.text[0]) == [sample]
    with pytest.raises(gptlet.Error, match="--min-new-tokens"):
        lm.generate("a", min_new_tokens=3, max_new_tokens=2)


def test_a_prompt_that_is_cut_is_noted_once(trained, capsys):
    lm = Writer.of(trained)
    lm.generate(["the", "the "], max_new_tokens=1)
    assert capsys.readouterr().err == ""
    lm.generate(["word " * 100] * 2, max_new_tokens=1)
    assert capsys.readouterr().err.count("last 32") == 1


def test_an_empty_prompt_gives_text_like_the_one_document_that_was_learned(trained):
    samples = Writer.of(trained).generate("", num_samples=20, max_new_tokens=30, seed=0)
    assert all(sample.finish == "length" for sample in samples)
    assert sum(" the " in sample.text for sample in samples) >= 5


def test_text_is_the_same_without_the_cache_even_past_the_context(trained, cli):
    arguments = ["sample", "The", "A list of", "--model", trained, "--temperature=0", "--max-new-tokens=80"]
    assert cli(*arguments)[1] == cli(*arguments, "--no-cache")[1]


def test_without_the_cache_each_token_reads_the_whole_window(device):
    lm, widths = Writer.random(device), []
    lm.model.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    for cache in (True, False):
        lm.generate("abc", max_new_tokens=3, min_new_tokens=3, cache=cache)
    assert widths == [3, 1, 1, 3, 4, 5]
