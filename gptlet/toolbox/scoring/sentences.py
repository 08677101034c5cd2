"""What a model makes of a sentence: the probability of its tokens and words, attention weights and hidden states."""

import codecs
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlet.errors import require
from gptlet.model.attention import CausalSelfAttention
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of
from gptlet.terminal import note, plural
from gptlet.toolbox.models.tokenizer import FullTokenizer, require_embeddings

Pair = tuple[list[int], list[int]]  # the ids that are given, and those of the ending that is scored after them
Window = tuple[list[int], int]  # ids that the model can read at once, and how many of the last are scored
Scored = list[tuple[float, bool]]  # for each token: its log probability, and whether it was the likeliest
Bar = Callable[..., None]  # moves a progress bar


@dataclass(frozen=True)
class Score:
    text: str
    token_ids: list[int]
    tokens: list[str]  # a character that spans tokens goes to the last of them
    logprobs: list[float]  # natural logs
    logprob: float
    words: list[list[str | float]]  # [word, bits]


def batch_tokens(model: GPT) -> int:
    return 1024 if device_of(model).type == "cpu" else 4096


def score_endings(model: GPT, tokenizer: FullTokenizer, pairs: list[Pair], bar: Bar | None = None) -> list[Scored]:
    """What the model's texts begin with goes first, so that a text's first token has a probability too."""
    context = model.config.context
    pairs = [([*tokenizer.before, *given] or tokenizer.start_ids(), ending) for given, ending in pairs]
    require_embeddings(model, tokenizer, (max(given + ending) for given, ending in pairs))
    if too_long := sum(len(given + ending) > context + 1 for given, ending in pairs):
        note(f"{plural(too_long, 'text')} of {len(pairs):,} ran past the context of {context:,}. Windows overlap.")

    windows = [window for given, ending in pairs for window in _windows(given, ending, context)]
    waiting = sorted(range(len(windows)), key=lambda i: len(windows[i][0]))  # like lengths waste little padding
    results: dict[int, Scored] = {}
    while waiting:
        width = max(3, len(windows[waiting[-1]][0]))  # a single column would be taken for decoding, in 16 bits
        width = min(width, context + 1)
        batch_size = min(len(waiting), max(1, batch_tokens(model) // width))
        numbers = [waiting.pop() for _ in range(batch_size)]
        results |= dict(zip(numbers, _score_batch(model, [windows[i] for i in numbers], width), strict=True))
        if bar:
            bar(total=len(windows), advance=batch_size)
    in_order = (token for number in range(len(windows)) for token in results[number])
    return [list(islice(in_order, len(ending))) for _, ending in pairs]


def _score_batch(model: GPT, windows: list[Window], width: int) -> list[Scored]:
    ids = torch.zeros(len(windows), width, dtype=torch.long, device="cpu")
    is_scored = torch.zeros_like(ids, dtype=torch.bool)
    for row, (text, count) in enumerate(windows):
        ids[row, : len(text)] = torch.tensor(text, device="cpu")
        is_scored[row, len(text) - count : len(text)] = True
    ids, is_scored = ids.to(device_of(model)), is_scored[:, 1:].to(device_of(model))
    with evaluating(model):
        logits = model(ids[:, :-1], logits_at=is_scored)  # (scored tokens, vocab)
    targets = ids[:, 1:][is_scored]
    logprobs = -F.cross_entropy(logits, targets, reduction="none")
    tokens = zip(logprobs.tolist(), (logits.argmax(dim=-1) == targets).tolist(), strict=True)
    return [list(islice(tokens, count)) for _, count in windows]


def _windows(given: list[int], ending: list[int], context: int) -> Iterator[Window]:
    """Past the context they overlap by half, so that every token is scored once and none with too little before it."""
    ids, done, stride = given + ending, len(given), max(1, context // 2)
    while done < len(ids):
        end = min(len(ids), max(context + 1, done + stride))
        yield ids[max(0, end - context - 1) : end], end - done
        done = end


def token_strings(tokenizer: FullTokenizer, ids: list[int]) -> list[str]:
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    return [utf8.decode(tokenizer.token_bytes[index]) for index in ids]


def _words(tokens: list[str], logprobs: list[float]) -> list[list[str | float]]:
    """White space counts toward the word after it or, at the end, toward the last. So the bits add up to the whole."""
    words = list(re.finditer(r"\S+", "".join(tokens)))
    ends = [word.end() for word in words]
    bits: dict[int, float] = defaultdict(float)
    start = 0  # of the token, in characters
    for token, logprob in zip(tokens, logprobs, strict=True):
        word_number = min(bisect_right(ends, start), len(words) - 1)
        bits[word_number] -= logprob / math.log(2)
        start += len(token)
    return [[word[0], bits[number]] for number, word in enumerate(words)]


def score_sentences(model: GPT, tokenizer: FullTokenizer, sentences: list[str]) -> list[Score]:
    encoded = [tokenizer.encode_array(sentence).tolist() for sentence in sentences]
    endings = score_endings(model, tokenizer, [([], ids) for ids in encoded])
    scores = []
    for sentence, ids, ending in zip(sentences, encoded, endings, strict=True):
        logprobs = [logprob for logprob, _ in ending]
        tokens = token_strings(tokenizer, ids)
        scores.append(Score(sentence, ids, tokens, logprobs, math.fsum(logprobs), _words(tokens, logprobs)))
    return scores


@torch.no_grad()
def attention_weights(model: GPT, ids: Tensor) -> Tensor:
    """(batch, layer, head, query, key). The fused kernel keeps no weights, so they come from the equations."""
    layers = []

    def attend(layer: CausalSelfAttention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        heads = type(layer).attend(layer, q, k, v, positions)
        layers.append(layer.attention_weights(q, k, positions))
        is_same = (layers[-1] @ v - heads).norm() <= 1e-3 * heads.norm()
        require(is_same, "attend and attention_weights differ. Edit attention_weights, and have attend call that.")
        return heads

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, CausalSelfAttention):
                stack.enter_context(patch.object(layer, "attend", partial(attend, layer)))
        model(ids)
    require(layers, "this edited model never calls CausalSelfAttention.attend, so there are no weights to show.")
    return torch.stack(layers, dim=1)


@torch.no_grad()
def hidden_states(model: GPT, ids: Tensor) -> Tensor:
    """(batch, layer + 1, time, n_embd): what each block is given, and last what the head is, after ln_f."""
    states = []
    with ExitStack() as stack:
        for block in model.h:
            stack.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].clone())))
        last = model.hidden_states(ids)
    return torch.stack([*states, last], dim=1)
