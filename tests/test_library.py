"""gptlet from Python and from a notebook: scores, saving, and the models that a run keeps on its way."""

import io
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from helpers import POSIX, TINY, UNICODE, files_of, hub_model, logits_of, random_lm, train

import gptlet
from gptlet.run.state import read_state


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
def test_a_words_bits_are_those_of_its_tokens_and_a_long_sentence_loses_none(device, capsys):
    lm = random_lm(device)
    short, long = lm.score(["ab 🙂", "x y" * 40])
    assert [bits * -math.log(2) for _, bits in short.words] == pytest.approx(
        [sum(short.logprobs[:2]), sum(short.logprobs[2:])]
    )
    assert len(long.logprobs) == 120 and "past the context of 48" in capsys.readouterr().err
    ids = torch.tensor([lm.tokenizer.eot, *long.token_ids], device=device)
    for token, start in ((1, 0), (48, 0), (49, 24), (72, 24), (73, 48), (120, 72)):
        expected = lm.model(ids[None, start:token])[0, -1].log_softmax(-1)[ids[token]].item()
        assert long.logprobs[token - 1] == pytest.approx(expected, abs=1e-4)


def test_the_score_command(cli, trained, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffthe class\r\n\r\nzq\x1b[2Jx [red]\r\n".encode()))
    )
    scores = [json.loads(line) for line in cli("score", "a b", "-", "--model", trained, "--json")[1].splitlines()]
    assert scores == [vars(score) for score in gptlet.load(trained).score(["a b", "the class", "", "zq\x1b[2Jx [red]"])]
    assert list(scores[0]) == ["text", "token_ids", "tokens", "logprobs", "logprob", "words"]
    plain = cli("score", "the zq\x1b[2Jx", "--model", trained)[1]
    assert "\x1b" not in plain and plain.split()[1] == "the" and float(plain.split()[0]) < 0
    (
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True),
        monkeypatch.setenv("TERM", "xterm"),
        monkeypatch.delenv("NO_COLOR", False),
    )
    assert "mzq\\x1b[2Jx\x1b[0m" in cli("score", "the zq\x1b[2Jx", "--model", trained)[1]
    assert cli("score")[0] == 2


def test_save_writes_a_model_with_what_was_done_to_it_and_never_over_anything_else(trained):
    lm, ids = gptlet.load(trained, precision="float16"), torch.arange(64).view(4, 16)
    with torch.no_grad():
        lm.model.h[0].mlp.c_proj.weight.mul_(3)
        assert lm.save("a/mine") == lm.save("a/mine") == Path("a/mine")
        assert (
            (logits_of("a/mine") - lm.model(ids)).abs().max() < 0.05 < (logits_of(trained) - lm.model(ids)).abs().max()
        )
    assert gptlet.load("a/mine").model.h[0].mlp.c_proj.weight.equal(lm.model.h[0].mlp.c_proj.weight)
    before = files_of(trained)
    for folder, message in ((trained, "is a run"), (".", "holds something else"), ("book.txt", "holds something else")):
        with pytest.raises(gptlet.Error, match=message):
            lm.save(folder)
    assert files_of(trained) == before


def test_keep_every_keeps_the_model_of_each_such_step():
    run = train(steps=7, keep_every=3, val_fraction=0)
    assert [path.name for path in sorted(run.glob("checkpoints/[!.]*"))] == ["step-3", "step-6"]
    train(steps=9, val_fraction=0)
    assert logits_of(run / "checkpoints/step-9").equal(logits_of(run))
    assert not logits_of(run / "checkpoints/step-3").equal(logits_of(run / "checkpoints/step-6"))


def test_no_sample_ends_within_min_new_tokens(device):
    lm = random_lm(device)
    lm.model.ln_f.weight.data.zero_()
    lm.model.wte.weight.data[lm.tokenizer.eot] = 100 * lm.model.ln_f.bias.data  # so it would always end at once
    assert [len(s.token_ids) for n in (0, 1, 60) for s in lm.generate(["a", "bc"], min_new_tokens=n)] == [
        1,
        1,
        2,
        2,
        61,
        61,
    ]
    [sample] = lm.generate("a", min_new_tokens=3, temperature=0)
    assert lm.generate("a", min_new_tokens=3, temperature=0, stop=sample.text[0]) == [sample]
    with pytest.raises(gptlet.Error, match="--min-new-tokens is above"):
        lm.generate("a", min_new_tokens=3, max_new_tokens=2)


@POSIX
def test_in_a_jupyter_kernel_progress_is_one_line_and_an_interrupt_saves():
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(kernel_name="python3")
    try:
        client.execute(f"import gptlet; gptlet.train('book.txt', steps=10**6, eval_every=5, **{TINY})")
        seen = []
        while "error" not in (kinds := [message["msg_type"] for message in seen]):
            seen.append(client.get_iopub_msg(timeout=120))
            if seen[-1]["msg_type"] == "update_display_data" and kinds.count("update_display_data") == 2:
                manager.interrupt_kernel()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    printed = "".join(message["content"]["text"] for message in seen if message["msg_type"] == "stream")
    assert kinds.count("display_data") == 1 and "train loss" not in printed and "Stopped and saved" in printed
    assert seen[-1]["content"]["ename"] == "KeyboardInterrupt" and read_state(Path("runs/book")).step > 0
