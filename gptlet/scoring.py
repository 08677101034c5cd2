"""The log probability of each token of a sentence, and from those the surprisal of each word."""

import codecs
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from gptlet.data.tokenizer import Tokenizer
from gptlet.errors import Error
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of
from gptlet.terminal import note, plural
from gptlet.training.evaluate import ROWS

Window = tuple[list[int], int]  # token ids, and how many of the last are scored


@dataclass(frozen=True)
class Score:
    text: str
    token_ids: list[int]
    tokens: list[str]  # a character that spans tokens goes to the last of them
    logprobs: list[float]  # natural logs
    logprob: float
    words: list[list[str | float]]  # [word, bits]


def batch_tokens(model: GPT) -> int:
    return 1024 if device_of(model).type == "cpu" else 8192


def require_rows(model: GPT, tokenizer: Tokenizer, ids: Iterable[int]) -> None:
    """A token can be added to a tokenizer and not to its model."""
    if (largest := max(ids, default=0)) >= model.config.vocab_size:
        raise Error(
            f"the text holds {tokenizer.decode([largest])}, a token that the model has no embedding for. Take it out."
        )


def score_windows(model: GPT, windows: list[Window]) -> Iterator[tuple[int, list[float], bool]]:
    """For each, in any order: its number, its log probabilities, and whether greedy decoding would write it."""
    device = device_of(model)
    waiting = sorted(range(len(windows)), key=lambda i: len(windows[i][0]))  # like lengths waste little padding
    while waiting:
        width = max(3, len(windows[waiting[-1]][0]))  # a single column would be taken for decoding, in 16 bits
        width = min(width, model.config.context + 1)
        batch = [waiting.pop() for _ in range(min(len(waiting), max(1, batch_tokens(model) // width)))]
        texts, counts = zip(*(windows[i] for i in batch), strict=True)
        ids = torch.tensor([text + [0] * (width - len(text)) for text in texts], device=device)
        ends = torch.tensor([len(text) - 1 for text in texts], device=device)[:, None]
        places = torch.arange(width - 1, device=device)
        scored = (places < ends) & (places >= ends - torch.tensor(counts, device=device)[:, None])  # (batch, time)
        logprobs, right = [], []
        with evaluating(model):
            x, targets = model.hidden_states(ids[:, :-1])[scored], ids[:, 1:][scored]  # (scored tokens, ...)
            for x_rows, target_rows in zip(x.split(ROWS), targets.split(ROWS), strict=True):
                logits = model.logits(x_rows)
                logprobs += (-F.cross_entropy(logits, target_rows, reduction="none")).tolist()
                right += (logits.argmax(dim=-1) == target_rows).tolist()
        at = 0
        for i, count in zip(batch, counts, strict=True):
            yield i, logprobs[at : at + count], all(right[at : at + count])
            at += count


def _windows(ids: list[int], context: int) -> Iterator[Window]:
    """Past the context they overlap by half, so that every token is scored once and none with too little before it."""
    done = 1
    while done < len(ids):
        end = min(len(ids), context + 1 if done == 1 else done + max(1, context // 2))
        yield ids[max(0, end - context - 1) : end], end - done
        done = end


def token_strings(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    return [utf8.decode(tokenizer.token_bytes[index]) for index in ids]


def _words(tokens: list[str], logprobs: list[float]) -> list[list[str | float]]:
    """White space counts toward the word after it or, at the end, toward the last. So the bits add up to the whole."""
    words = list(re.finditer(r"\S+", "".join(tokens)))
    ends, bits, start = [word.end() for word in words], [0.0] * len(words), 0
    for token, logprob in zip(tokens, logprobs, strict=True) if words else ():
        bits[min(bisect_right(ends, start), len(words) - 1)] -= logprob / math.log(2)
        start += len(token)
    return [[word[0], its_bits] for word, its_bits in zip(words, bits, strict=True)]


def score_sentences(model: GPT, tokenizer: Tokenizer, sentences: list[str]) -> list[Score]:
    context, encoded = model.config.context, [tokenizer.encode_array(sentence).tolist() for sentence in sentences]
    require_rows(model, tokenizer, (index for ids in encoded for index in ids))
    if too_long := sum(len(ids) > context for ids in encoded):
        note(
            f"{plural(too_long, 'sentence')} ran past the context of {context:,} tokens. "
            "Each later token is scored on at least half as many before it."
        )
    windows = [list(_windows([tokenizer.eot, *ids], context)) for ids in encoded]
    results = {i: logprobs for i, logprobs, _ in score_windows(model, [each for its in windows for each in its])}
    in_order, scores = (results[i] for i in range(len(results))), []
    for sentence, ids, its_windows in zip(sentences, encoded, windows, strict=True):
        logprobs = [logprob for _ in its_windows for logprob in next(in_order)]
        tokens = token_strings(tokenizer, ids)
        scores.append(Score(sentence, ids, tokens, logprobs, math.fsum(logprobs), _words(tokens, logprobs)))
    return scores
