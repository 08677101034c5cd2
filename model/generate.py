"""The decode loop: read the prompts once (prefill), then add a token at a time (decode). Texts are token ids."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .cache import KVCache
from .gpt import GPT
from .sampling import Sampling, next_tokens


def next_logits(model: GPT, texts: list[tuple[int, ...]], cache: KVCache | None = None) -> Tensor:
    """Return the (texts, vocab) logits of the token that follows each text."""
    width = max(map(len, texts))
    # Padding on the right needs no mask, since no token sees what follows it.
    padded = [text + (0,) * (width - len(text)) for text in texts]
    ids = torch.tensor(padded, device=model.wte.weight.device)  # (texts, width)
    rows = torch.arange(len(texts), device=ids.device)
    last = torch.tensor([len(text) - 1 for text in texts], device=ids.device)
    return model(ids, cache=cache, logits_at=(rows, last))


def prefill(model: GPT, cache: KVCache, texts: dict[int, tuple[int, ...]]) -> Tensor:
    """Fill some rows of the cache from their texts, and return their (rows, vocab) next logits."""
    distinct = {text: i for i, text in enumerate(dict.fromkeys(texts.values()))}  # equal texts are read once
    fresh = KVCache(len(distinct), max(map(len, distinct)), cache.lengths.device)
    logits = next_logits(model, list(distinct), fresh)
    source_rows = [distinct[text] for text in texts.values()]
    cache.copy_rows(list(texts), fresh, source_rows)
    return logits[source_rows]


def decode(model: GPT, cache: KVCache, tokens: Tensor) -> Tensor:
    """Add one token to each row, and return the (batch, vocab) logits of the one after it."""
    return model(tokens[:, None], cache=cache)[:, 0]


def generate(
    model: GPT,
    prompts: list[list[int]],
    cache: KVCache | None,
    sampling: Sampling,
    randomness: Iterator[Tensor] | None = None,  # (batch, 1) for each token, in place of torch.rand
    decode_step: Callable[[GPT, KVCache, Tensor], Tensor] = decode,  # or a compiled form of it
) -> Iterator[list[int]]:
    """Yield the next token of every row, for as long as the caller asks. Run it without gradients."""
    texts = [tuple(prompt) for prompt in prompts]  # what the model sees of each row
    if cache is None:
        logits = next_logits(model, texts)
    else:
        logits = prefill(model, cache, dict(enumerate(texts)))
        cache.set_lengths([len(text) for text in texts])
    seen = torch.zeros_like(logits, dtype=torch.bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True
    end_ids = torch.tensor(sampling.end_ids, dtype=torch.long, device=logits.device)

    for step in itertools.count():
        if step < sampling.min_new_tokens:
            logits = logits.index_fill(1, end_ids, -torch.inf)
        uniform = next(randomness) if randomness else torch.rand(len(texts), 1, device=logits.device)
        tokens = next_tokens(logits, seen, sampling, uniform)
        seen.scatter_(1, tokens[:, None], True)
        drawn = tokens.tolist()
        yield drawn

        # Positions are absolute, so a row that fills the context cannot slide along. It starts again
        # from the later half of its text: one prefill in every context / 2 tokens.
        context = model.config.context
        shortened = {row: text[-max(1, context // 2) :] for row, text in enumerate(texts) if len(text) == context}
        texts = [(*shortened.get(row, text), drawn[row]) for row, text in enumerate(texts)]
        if cache is None:
            logits = next_logits(model, texts)
            continue
        if shortened:
            prefill(model, cache, shortened)
            cache.set_lengths([len(text) - 1 for text in texts])
        logits = decode_step(model, cache, tokens)
