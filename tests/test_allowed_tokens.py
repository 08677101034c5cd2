"""A sample is what the text would have been: after a prompt's white space, and in whole characters."""

import json
import random

import pytest
from helpers import UNICODE, Writer, begins_utf8, bytes_of, hub_model, random_model, train, write

from gptlet.tokens.tokenizer import learn_tokenizer

SPACES = [" ", "\n", "\t", "\r\n", "    ", "\u3000", "\u00a0", "\u2028"]


@pytest.mark.parametrize("seed", range(8))
def test_for_any_prompt_and_tokenizer_the_text_is_valid_and_the_prompt_is_kept(seed):
    rng = random.Random(seed)

    def white_space():
        return "".join(rng.choices(SPACES, k=rng.randint(0, 3)))

    words = " ".join(UNICODE[:5]).split()
    tokenizer = learn_tokenizer([rng.choice(words) + white_space() for _ in range(500)], rng.choice([257, 300, 500]))
    lm = Writer(random_model(seed=seed, vocab_size=tokenizer.vocab_size, context=rng.choice([8, 48])), tokenizer)
    prompts = [rng.choice(["", *words]) + white_space() for _ in range(8)]
    options = {"seed": seed, "max_new_tokens": rng.randint(1, 20), "temperature": rng.choice([0, 1, 5])}
    samples = lm.generate(prompts, **options)
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.prompt == prompt
        assert sample.finish == "eot" or len(sample.token_ids) == options["max_new_tokens"]
        drawn = bytes_of(lm, [index for index in sample.token_ids if index != tokenizer.eot])
        # The drawn bytes are some end of the prompt's white space, the text, and perhaps part of a character.
        owed = prompt[len(prompt.rstrip()) :].encode()
        wholes = [owed[:cut] + drawn for cut in range(len(owed) + 1) if drawn.startswith(owed[cut:])]
        assert owed.decode() + sample.text in [whole.decode(errors="ignore") for whole in wholes if begins_utf8(whole)]
    assert lm.generate(prompts, **options, cache=False) == samples
    assert "".join(lm.pieces(prompts[0], **options)) == lm.generate(prompts[0], **options)[0].text


def test_code_goes_on_as_it_would_without_the_break():
    names = random.Random(0).choices("fgh", k=300)
    code = "".join(f"def {name}(x):\n    if x:\n\treturn\u3000x + 1\n\n" for name in names)
    lm = Writer.of(train(write("code.py", code), steps=80, vocab_size=300, allow_overlap=True))
    whole = "def f(x):\n    if x:\n\treturn\u3000x + 1\n\n"
    prompts = [whole[:end] for end in range(1, len(whole)) if whole[end - 1].isspace() and end > 4]
    for prompt, sample in zip(prompts, lm.generate(prompts, temperature=0, max_new_tokens=20), strict=True):
        assert (prompt + sample.text).startswith(whole)


def test_gpt2_goes_on_after_a_space_as_it_does_without():
    lm = Writer.of(hub_model("distilgpt2"), precision="float32")
    plain, spaced = lm.generate(
        ["The capital of France is", "The capital of France is "], temperature=0, max_new_tokens=5
    )
    assert plain.text == " " + spaced.text and plain.token_ids == spaced.token_ids


def test_a_prompts_white_space_is_neither_a_new_token_nor_a_stop_string():
    lm = Writer.random()
    for prompt in ("a\n\n", "a" + " " * 1_000_000):
        [sample] = lm.generate(prompt, stop=prompt[-2:], max_new_tokens=3, seed=0)
        assert len(sample.token_ids) == 3
    assert lm.generate("a ", max_new_tokens=0)[0].token_ids == []


@pytest.mark.parametrize("first", [0x4E00, 0x1F600], ids=["Chinese", "emoji"])
def test_a_small_model_writes_whole_characters(first):
    text = "".join(map(chr, random.Random(0).choices(range(first, first + 900), k=8000)))
    run = train(write("wide.txt", text), vocab_size=300)
    samples = [sample.text for sample in Writer.of(run).generate("", num_samples=50, max_new_tokens=31, seed=0)]
    logged = [json.loads(line)["text"] for line in (run / "samples.jsonl").read_text().splitlines()]
    assert all(logged) and "\ufffd" not in "".join(samples + logged)
    assert sum(character in text for character in "".join(samples)) > 50
