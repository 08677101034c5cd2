"""The decode loop: read the prompts once (prefill), then add a token at a time (decode)."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gptlet.model.cache import KVCache
from gptlet.model.gpt import GPT
from gptlet.model.sample_settings import SampleSettings
from gptlet.model.sampling import next_tokens


def prefill(model: GPT, cache: KVCache, texts: dict[int, list[int]]) -> Tensor:
    """Fill some rows of the cache from their texts, and return their (rows, vocab) next logits."""
    device, dtype = cache.keys[0].device, cache.keys[0].dtype
    distinct = {text: i for i, text in enumerate(dict.fromkeys(map(tuple, texts.values())))}
    width = max(map(len, distinct))
    # Padding on the right needs no mask, since no token sees what follows it.
    ids = torch.tensor([text + (0,) * (width - len(text)) for text in distinct], device=device)
    fresh = KVCache(model.config, len(distinct), width, device, dtype)
    hidden = model.hidden_states(ids, fresh)  # (distinct, width, n_embd)
    last = hidden[range(len(distinct)), [len(text) - 1 for text in distinct]]  # (distinct, n_embd)

    source_rows = [distinct[tuple(text)] for text in texts.values()]
    cache.copy_rows(list(texts), fresh, source_rows)
    return model.logits(last)[source_rows]


def decode(model: GPT, cache: KVCache, tokens: Tensor) -> Tensor:
    """Add one token to each row, and return the (batch, vocab) logits of the one after it."""
    return model(tokens[:, None], cache)[:, 0]


@functools.cache
def compiled_decode() -> Callable[[GPT, KVCache, Tensor], Tensor]:
    """On CUDA this replays one graph for each token, in place of launching hundreds of kernels."""
    return torch.compile(decode, mode="reduce-overhead", dynamic=False)


def generate_tokens(
    model: GPT, cache: KVCache, prompts: list[list[int]], settings: SampleSettings, generator: torch.Generator
) -> Iterator[list[int]]:
    """Yield the next token of every row, for as long as the caller asks. Run it without gradients."""
    texts = [list(prompt) for prompt in prompts]  # what each row of the cache holds
    logits = prefill(model, cache, dict(enumerate(texts)))
    cache.set_lengths([len(text) for text in texts])
    seen = torch.zeros_like(logits, dtype=torch.bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True

    while True:
        tokens = next_tokens(logits, seen, settings, generator)
        seen.scatter_(1, tokens[:, None], True)
        drawn = tokens.tolist()
        yield drawn

        # Positions are absolute, so a full row cannot slide along. It starts again from the later
        # half of its text: one prefill in every context / 2 tokens.
        half = max(1, cache.capacity // 2)
        if full := {row: text[-half:] for row, text in enumerate(texts) if len(text) == cache.capacity}:
            prefill(model, cache, full)
            texts = [full.get(row, text) for row, text in enumerate(texts)]
            cache.set_lengths([len(text) for text in texts])
        logits = (compiled_decode() if cache.static else decode)(model, cache, tokens)
        for text, token in zip(texts, drawn, strict=True):
            text.append(token)
