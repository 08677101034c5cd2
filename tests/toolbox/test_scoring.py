"""lm.score and gptlet score"""

import io
import json
import math
import sys

import pytest
import torch
from helpers import UNICODE, hub_model
from toolbox_helpers import random_lm

import gptlet


@torch.no_grad()
def test_scores_agree_with_transformers_alone_and_in_a_ragged_batch():
    transformers = pytest.importorskip("transformers")
    repo, sentences = hub_model("gpt2"), ["The dog barks.", "The dog bark.", "I", *UNICODE[:1], "So 🙂 it goes  on "]
    model, tokenizer = (
        each.from_pretrained(repo) for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    lm = gptlet.load("gpt2", "cpu")
    for sentence, score in zip(sentences, lm.score(sentences), strict=True):
        ids = torch.tensor([50256, *tokenizer(sentence).input_ids])
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
        assert score.token_ids == ids[1:].tolist()
        for each in (score, *lm.score(sentence)):
            assert each.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sentence", [*UNICODE, "", "  ", " a  🙂b c "])
def test_tokens_and_words_add_up_to_the_sentence(trained, sentence):
    [score] = gptlet.load(trained).score([sentence])
    assert "".join(score.tokens) == sentence == score.text and len(score.logprobs) == len(score.token_ids) == len(
        score.tokens
    )
    assert [word for word, _ in score.words] == sentence.split() and score.logprob == pytest.approx(sum(score.logprobs))
    assert not score.words or sum(bits for _, bits in score.words) == pytest.approx(-score.logprob / math.log(2))


@torch.no_grad()
def test_a_words_bits_are_those_of_its_tokens(device):
    lm = random_lm(device)
    [short] = lm.score("ab 🙂")
    assert [bits * -math.log(2) for _, bits in short.words] == pytest.approx(
        [sum(short.logprobs[:2]), sum(short.logprobs[2:])]
    )


@torch.no_grad()
def test_a_sentence_past_the_context_loses_no_token(device, capsys):
    lm = random_lm(device)
    _, long = lm.score(["ab", "x y" * 40])
    assert len(long.logprobs) == 120 and "past the context of 48" in capsys.readouterr().err
    ids = torch.tensor([lm.tokenizer.eot, *long.token_ids], device=device)
    for token, start in ((1, 0), (48, 0), (49, 24), (72, 24), (73, 48), (120, 72)):
        expected = lm.model(ids[None, start:token])[0, -1].log_softmax(-1)[ids[token]].item()
        assert long.logprobs[token - 1] == pytest.approx(expected, abs=1e-4)


def test_the_command_gives_the_librarys_scores(cli, trained, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffthe class\r\n\r\nzq\x1b[2Jx [red]\r\n".encode()))
    )
    scores = [json.loads(line) for line in cli("score", "a b", "-", "--model", trained, "--json")[1].splitlines()]
    assert scores == [vars(score) for score in gptlet.load(trained).score(["a b", "the class", "", "zq\x1b[2Jx [red]"])]
    assert list(scores[0]) == ["text", "token_ids", "tokens", "logprobs", "logprob", "words"]


def test_words_are_exact_in_a_pipe_and_stay_text_on_a_terminal(cli, trained, monkeypatch):
    plain = cli("score", "the zq\x1b[2Jx", "--model", trained)[1]
    assert "zq\x1b[2Jx" in plain and plain.split()[1] == "the" and float(plain.split()[0]) < 0
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "zq\\x1b[2Jx" in cli("score", "the zq\x1b[2Jx", "--model", trained)[1]


def test_closed_standard_input_is_named(trained, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    status, _, err = cli("score", "-", "--model", trained)
    assert status == 2 and "standard input, which is closed" in err
