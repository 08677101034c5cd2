"""Text generation: encode the prompts, put them in batches that fit in memory, and run model/generate.py on those.

tokens/allowed.py says which tokens may be drawn, and `Continuation.add` turns them back into text.
"""

import operator
import os
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gptlet.edits import is_unedited
from gptlet.errors import require
from gptlet.hashing import hashed
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, generate, next_logits, prefill
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.sampling import Sampling
from gptlet.run.weights import count_parameters
from gptlet.runtime import device_of, free_memory, own_torch_state
from gptlet.settings import DrawSettings, SampleSettings, values_of
from gptlet.terminal import note, size
from gptlet.threads import sharing_the_cpu
from gptlet.tokens.continuation import Continuation, Sample
from gptlet.tokens.reading import decoded
from gptlet.tokens.tokenizer import Tokenizer


@dataclass
class Sampler:
    model: GPT
    tokenizer: Tokenizer
    use_cache: bool = True
    inference_mode: bool = True  # faster than no_grad, but tensors made under it cannot be used in training

    def stream(self, prompt: str, settings: DrawSettings) -> Iterator[str]:
        """Yield one sample's text as it comes, in whole characters."""
        rows = self.encode_prompts([prompt], settings)
        self.batch_size(rows, settings)  # only to refuse a sample that does not fit in memory
        return filter(None, self.extend(rows, settings, self.randomness(settings.seed)))

    def samples(self, prompts: Sequence[str], settings: DrawSettings) -> Iterator[Sample]:
        """Yield each prompt's samples in turn. No more than a batch of them is held at a time."""
        total = len(prompts) * settings.num_samples
        require(total <= 10**6, f"{total:,} samples are past the limit of 1,000,000 at a time. Lower --num-samples.")
        encoded = self.encode_prompts(prompts, settings)
        batch_size = self.batch_size(encoded, settings)
        for start in range(0, total, batch_size):
            stop = min(total, start + batch_size)
            rows = [replace(encoded[number // settings.num_samples]) for number in range(start, stop)]  # copies
            for _ in self.extend(rows, settings, self.randomness(settings.seed, slice(start, stop), total)):
                pass
            yield from (row.sample() for row in rows)

    def encode_prompts(self, prompts: Sequence[str], settings: DrawSettings) -> list[Continuation]:
        """Return a Continuation for each prompt, with its ids and nothing drawn yet."""
        context = self.model.config.context
        rows = [self.tokenizer.continuation(prompt, settings, context) for prompt in prompts]
        if any(len(row.prompt_ids) > context for row in rows):
            note(f"A prompt is too long, so the model sees only its last {context:,} tokens.")
        return [replace(row, prompt_ids=row.prompt_ids[-context:]) for row in rows]

    def extend(self, rows: list[Continuation], settings: DrawSettings, randomness: Iterator[Tensor]) -> Iterator[str]:
        """Draw tokens until every row is finished, and yield the text that each token adds."""
        # Spelling a prompt's white space may take a token for each of its bytes.
        settings = replace(settings, max_new_tokens=settings.max_new_tokens + max(len(row.owed) for row in rows))
        # The temperature, top_k and the other settings that shape the probabilities have the same names in both.
        sampling = Sampling(**values_of(Sampling, settings))
        prompts = [row.prompt_ids + row.token_ids for row in rows]
        steps = self.draw(prompts, sampling, settings, randomness, self.allowed_tokens(rows))
        with sharing_the_cpu():
            for _ in range(settings.max_new_tokens):
                if all(row.finish for row in rows):
                    return
                # Modes are set for one step at a time, since a stream may be abandoned at any yield.
                with torch.inference_mode(self.inference_mode), evaluating(self.model):
                    tokens = next(steps)
                for row, token in zip(rows, tokens, strict=True):
                    if not row.finish:
                        yield row.add(token)

    def draw(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        settings: DrawSettings,
        randomness: Iterator[Tensor],
        allowed: Iterator[Tensor],
    ) -> Iterator[list[int]]:
        """Yield the next token of every row, from the decoding loop."""
        cache = None
        if settings.cache and self.use_cache:
            cache = KVCache(len(prompts), self.capacity(max(map(len, prompts)), settings), device_of(self.model))
        return generate(self.model, prompts, cache, sampling, randomness, allowed)

    def allowed_tokens(self, rows: list[Continuation]) -> Iterator[Tensor]:
        """Yield a (batch, vocab) mask for each step. It is copied to the device only when it changes."""
        masks: list[np.ndarray] = []
        while True:
            before, masks = masks, [row.next_mask() for row in rows]
            if not before or any(map(operator.is_not, before, masks)):
                allowed = torch.from_numpy(np.stack(masks))  # (batch, the tokenizer's vocab)
                # The model may have more rows, as padding, or none for an added token.
                allowed = F.pad(allowed, (0, self.model.config.vocab_size - allowed.shape[1])).to(device_of(self.model))
            yield allowed

    def randomness(self, seed: int | None, mine: slice = slice(0, 1), total: int = 1) -> Iterator[Tensor]:
        """Yield a random number for each row, at each step.

        Every batch draws the numbers of all `total` samples and takes its own, so the batch size changes no text.
        """
        device = device_of(self.model)
        seed = secrets.randbits(63) if seed is None else seed
        generator = torch.Generator(device).manual_seed(hashed("sample", seed))
        return (torch.rand(total, 1, device=device, generator=generator, dtype=torch.float32)[mine] for _ in count())

    def capacity(self, prompt_length: int, settings: DrawSettings) -> int:
        """The tokens in a row of the KV cache."""
        return min(self.model.config.context, prompt_length + settings.max_new_tokens)

    def batch_size(self, rows: list[Continuation], settings: DrawSettings) -> int:
        """How many rows like the longest of these fit in memory, with their cache, their prefill and their logits."""
        config, device = self.model.config, device_of(self.model)
        prompt_length = max((len(row.prompt_ids) + len(row.owed) for row in rows), default=1)
        capacity = self.capacity(prompt_length, settings)
        read = prompt_length if settings.cache and self.use_cache else capacity  # the most tokens in one pass
        if capacity == config.context:  # a full row is read again from its later half
            read = max(read, config.context // 2)
        floats = 2 * config.n_layer * config.n_embd * (capacity + read) + 20 * config.n_embd * read
        needed = 4 * floats + 32 * config.vocab_size + 100 * min(settings.max_new_tokens, 10_000)  # bytes

        free = free_memory(device)
        require(needed < free, f"one sample needs {size(needed)}, more memory than is free. Ask for a shorter one.")
        room = free // 2
        if device.type == "cpu":  # a CPU gains nothing from a batch that is much larger than the weights
            room = min(room, max(2**27, 8 * count_parameters(self.model)))
        return max(1, room // needed)


def cache_works(model: GPT, is_gpt2: bool = False) -> bool:
    """Whether the KV cache gives the logits of an uncached pass. An edit may mix tokens outside of attention."""
    is_as_released = is_unedited(model)
    if is_gpt2 and is_as_released:
        return True
    if model.config.context < 2:  # there is no earlier token to keep
        return False
    time = min(model.config.context, 6) if is_as_released else model.config.context  # an edit may act only later
    ids = torch.arange(3 * time, device=device_of(model)).view(3, time) % model.config.vocab_size
    with own_torch_state(ids.device), evaluating(model):
        for lengths in ([time - 1] * 3, [time - 1, time // 2, 1]):  # rows of one length, and of several
            cache = KVCache(3, time, ids.device)
            texts = [tuple(ids[row, : length + 1].tolist()) for row, length in enumerate(lengths)]
            expected = next_logits(model, texts)  # (3, vocab)
            tolerance = 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max())
            try:
                prefill(model, cache, {row: text[:-1] for row, text in enumerate(texts)})
                cache.set_lengths(lengths)
                works = torch.allclose(decode(model, cache, ids[range(3), lengths]), expected, atol=tolerance)
            except (RuntimeError, TypeError, ValueError, IndexError):
                works = False
            if not works:
                note("With its KV cache this edited model gives other logits, so it samples without one, more slowly.")
                return False
    return True


def read_prompts(settings: SampleSettings) -> list[str]:
    require(settings.prompt.count("-") < 2, "standard input holds one prompt. Give - only once.")
    return [read_prompt(prompt) for prompt in settings.prompt]


def read_prompt(argument: str) -> str:
    """Return the prompt for an argument. A lone - reads standard input, less its last line end."""
    if argument == "-":
        require(sys.stdin, "- stands for standard input, which is closed. Give the text itself.")
        return decoded(sys.stdin.buffer.read()).removesuffix("\n")
    unreadable = re.search("[\udc80-\udcff]", argument)  # in this locale
    return decoded(os.fsencode(argument)) if unreadable else argument
