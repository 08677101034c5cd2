"""A model and its tokenizer together: text in, text out."""

import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from gptlet.continuation import Continuation, Sample
from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import require
from gptlet.fast.accelerate import cache_works, fuse_attention
from gptlet.fast.compiling import CompiledDecode
from gptlet.fast.half_weights import place_for_inference
from gptlet.formats.huggingface import claimed_activation, load_config, load_model
from gptlet.formats.weights import count_parameters
from gptlet.hashing import hashed
from gptlet.model.cache import KVCache
from gptlet.model.generate import generate
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.sampling import Sampling
from gptlet.parsing import checked
from gptlet.runtime import choose_device, device_of, free_memory, torch_defaults
from gptlet.settings import SampleSettings, require_few_enough, values_of
from gptlet.terminal import note, size


def _settings(prompts: list[str], options: dict[str, Any]) -> SampleSettings:
    settings = SampleSettings(**checked(SampleSettings, options))
    for prompt in prompts:
        require(isinstance(prompt, str), f"a prompt must be a string, not {type(prompt).__name__}.")
    require_few_enough(len(prompts), settings)
    return replace(settings, seed=secrets.randbits(63)) if settings.seed is None else settings


@dataclass(eq=False, repr=False)
class LanguageModel:
    """What `gptlet.load` returns. Options are the flags of `gptlet sample`, as keywords."""

    model: GPT
    tokenizer: Tokenizer
    _compiled: CompiledDecode | None = None
    _cached: bool = True  # whether to decode with a KV cache
    _fused: bool = True  # whether attention is

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[Sample]:
        """Continue all the prompts. Each prompt's samples come out together."""
        return list(self.each_sample(prompts, **options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Continue one prompt, and yield the text as it comes, in whole characters."""
        settings = _settings([prompt], options)
        require(settings.num_samples == 1, "a stream is one sample. For more, use generate.")
        [batch] = self._batches([prompt], settings)
        return filter(None, self._extend(batch, settings, 0, 1))

    def each_sample(self, prompts: str | Sequence[str], **options: Any) -> Iterator[Sample]:
        """Internal: `generate`, without holding more than a batch of samples at a time."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        settings, done = _settings(prompts, options), 0
        for batch in self._batches(prompts, settings):
            for _ in self._extend(batch, settings, done, len(prompts) * settings.num_samples):
                pass
            yield from (row.sample() for row in batch)
            done += len(batch)

    def _encode(self, prompt: str, noted: set[str]) -> list[int]:
        ids, context, remarks = self.tokenizer.encode(prompt), self.model.config.context, {}
        if prompt.endswith(" ") and prompt.strip() and self.tokenizer.merges:
            remarks["space"] = (
                "The prompt ends in a space, which hurts: tokens carry their space in front. Leave it out."
            )
        if len(ids) > context:
            remarks["cut"] = f"The prompt has {len(ids):,} tokens, and the model sees only the last {context:,}."
        for kind in sorted(remarks.keys() - noted):
            note(remarks[kind])
            noted.add(kind)
        return ids[-context:] or [self.tokenizer.eot]

    def _capacity(self, prompt_length: int, settings: SampleSettings) -> int:
        longest = prompt_length + settings.max_new_tokens
        # Each capacity is compiled anew, so there are few of them.
        return min(self.model.config.context, max(256, 2 ** longest.bit_length()) if self._compiled else longest)

    def _row_bytes(self, prompt_length: int, settings: SampleSettings) -> int:
        """An estimate: a row of the cache, the activations and cache of its prefill, and its logits."""
        config, capacity = self.model.config, self._capacity(prompt_length, settings)
        read = prompt_length if self._cached else capacity  # the most tokens in one pass
        read = max(read, config.context // 2) if capacity == config.context else read
        attention = 0 if self._fused else 3 * config.n_head * read
        floats = 2 * config.n_layer * config.n_embd * (capacity + read) + (20 * config.n_embd + attention) * read
        return 4 * floats + 32 * config.vocab_size + 100 * min(settings.max_new_tokens, 10_000)

    def _batches(self, prompts: list[str], settings: SampleSettings) -> Iterator[list[Continuation]]:
        device = device_of(self.model)
        free = free_memory(device)
        # A CPU is no faster for having more than the weights to work on.
        room = min(free / 2, max(2**27, 8 * count_parameters(self.model)) if device.type == "cpu" else free)
        batch: list[Continuation] = []
        longest, noted = 0, set[str]()
        for prompt in prompts:
            ids = self._encode(prompt, noted)
            needed = self._row_bytes(len(ids), settings)
            require(needed < free, f"one sample needs {size(needed)}, more memory than is free. Ask for a shorter one.")
            for _ in range(settings.num_samples):
                if batch and (len(batch) + 1) * self._row_bytes(max(longest, len(ids)), settings) > room:
                    yield batch
                    batch, longest = [], 0
                batch.append(Continuation(prompt, ids, settings.stop))
                longest = max(longest, len(ids))
        if batch:
            yield batch

    def _extend(self, rows: list[Continuation], settings: SampleSettings, first: int, total: int) -> Iterator[str]:
        """`rows` are those from number `first` of `total`."""
        device = device_of(self.model)
        generator = torch.Generator(device).manual_seed(hashed("sample", settings.seed))
        # Every batch draws the numbers of all rows and takes its own, so the text does not depend on the batches.
        mine = slice(first, first + len(rows))
        randomness = (
            torch.rand(total, 1, device=device, generator=generator, dtype=torch.float32)[mine] for _ in count()
        )
        prompts = [row.prompt_ids for row in rows]
        capacity, sampling = self._capacity(max(map(len, prompts)), settings), Sampling(**values_of(Sampling, settings))
        return self._as_text(rows, self._tokens(prompts, capacity, sampling, randomness), settings.max_new_tokens)

    def _tokens(
        self, prompts: list[list[int]], capacity: int, sampling: Sampling, randomness: Iterator[torch.Tensor]
    ) -> Iterator[list[int]]:
        shape = (len(prompts), capacity, device_of(self.model))
        if not self._cached:
            yield from generate(self.model, prompts, None, sampling, randomness)
        elif self._compiled and self._compiled.can_lend(shape):
            with self._compiled.lending(shape) as cache:
                yield from generate(self.model, prompts, cache, sampling, randomness, self._compiled)
        else:
            yield from generate(self.model, prompts, KVCache(*shape), sampling, randomness)

    def _as_text(self, rows: list[Continuation], steps: Iterator[list[int]], most: int) -> Iterator[str]:
        for length in range(1, most + 1):
            # Modes are set for one step at a time, since a stream may be abandoned at any yield.
            with torch.inference_mode(not self._compiled), evaluating(self.model):
                tokens = next(steps)
            for row, token in zip(rows, tokens, strict=True):
                if not row.finish:
                    yield row.add(token, self.tokenizer, last=length == most)
            if all(row.finish for row in rows):
                return


@torch_defaults()
def load_language_model(name: str | os.PathLike[str], device: str, precision: str, compile: bool) -> LanguageModel:
    name, where = os.fspath(name), choose_device(device)
    load_config(name)  # first, since it tells best whether this is a GPT-2 at all
    tokenizer = load_tokenizer(name)
    model = load_model(name, tokenizer.vocab_size)
    fused = fuse_attention(model)
    cached = bool(claimed_activation(name)) or cache_works(model)
    if not cached:
        note(
            "With its KV cache this edited model gives other logits, so it samples without one, more slowly.\n"
            "Use the `positions` that each block is given, and let tokens meet only in `attend`."
        )
    place_for_inference(model, where, precision, at_once=compile)
    return LanguageModel(model, tokenizer, CompiledDecode() if compile else None, cached, fused)
