"""`generate` and `stream`, beyond what the trainer's sampler is tested for."""

import pytest
from toolbox_helpers import random_lm

import gptlet


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": -1}, {"stop": ""}),
        *({"repetition_penalty": 0}, {"max_new_tokens": 1.5}, {"num_samples": 0}, {"temprature": 1}),
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(gptlet.Error, match=next(iter(options)).replace("_", "-")):
        random_lm().stream("a", **options)


def test_no_new_tokens_and_no_prompts():
    assert random_lm().generate("a", max_new_tokens=0) == [gptlet.Sample("a", "", [], "length")]
    assert random_lm().generate([]) == []


def test_a_stream_is_the_sample_in_pieces(device):
    lm = random_lm(device)
    pieces = list(lm.stream("a", seed=1, max_new_tokens=30))
    assert len(pieces) > 5 and "".join(pieces) == lm.generate("a", seed=1, max_new_tokens=30)[0].text
