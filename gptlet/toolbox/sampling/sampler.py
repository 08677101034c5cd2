"""The trainer's sampler, with checks of a prompt and, on CUDA, a decoding step that is replayed as one graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gptlet.errors import brief
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, generate
from gptlet.model.gpt import GPT
from gptlet.model.sampling import Sampling
from gptlet.runtime import device_of
from gptlet.sampling.sampler import Sampler
from gptlet.settings import DrawSettings
from gptlet.terminal import note
from gptlet.tokens.continuation import Continuation
from gptlet.toolbox.models.tokenizer import require_embeddings

Shape = tuple[int, int, torch.device]  # a cache's batch, capacity and device
MAX_SHAPES = 8  # torch compiles no more forms of one function


class StaticKVCache(KVCache):
    """Attention sees every slot, masked, so that no shape changes and one CUDA graph serves all steps."""

    def advance(self, time: int) -> Tensor:
        positions = self.lengths[:, None] + torch.arange(time, device=self.lengths.device)
        self.lengths += time
        return positions

    def set_lengths(self, lengths: list[int]) -> None:
        super().set_lengths(lengths)
        self.longest, self.lengths_differ = self.capacity, True
        for tensor in (*self.keys.values(), *self.values.values(), self.rows, self.lengths):
            torch._dynamo.mark_static_address(tensor, guard=False)


class CompiledDecode:
    """A CUDA graph is tied to its cache's addresses. So caches are kept, or every call would record another."""

    def __init__(self) -> None:
        self.decode = torch.compile(decode, mode="reduce-overhead", dynamic=False)
        self.has_failed = False
        self.caches: dict[Shape, StaticKVCache | None] = {}  # None while it is in use

    def step(self, model: GPT, cache: KVCache, tokens: Tensor) -> Tensor:
        """If compiling, recording or replaying fails, this step and all later ones are eager."""
        if not self.has_failed:
            lengths = cache.lengths.clone()
            try:
                return self.decode(model, cache, tokens)
            except Exception as error:  # torch raises many kinds
                note(f"Going on without torch.compile, which failed ({brief(error)}).")
                self.has_failed = True
                cache.lengths.copy_(lengths)  # it may have come half-way
        return decode(model, cache, tokens)

    def take_cache(self, shape: Shape) -> StaticKVCache | None:
        if shape not in self.caches and len(self.caches) < MAX_SHAPES:
            self.caches[shape] = StaticKVCache(*shape)
        if cache := self.caches.get(shape):
            self.caches[shape] = None
        return cache


@dataclass
class FullSampler(Sampler):
    compiled: CompiledDecode | None = None

    def encode_prompts(self, prompts: Sequence[str], settings: DrawSettings) -> list[Continuation]:
        rows = super().encode_prompts(prompts, settings)
        require_embeddings(self.model, self.tokenizer, (index for row in rows for index in row.prompt_ids))
        room = min((row.settings.max_new_tokens for row in rows), default=settings.max_new_tokens)
        if room < min(settings.max_new_tokens, self.model.config.context // 4):
            note(f"An answer can have only {room:,} tokens: the question fills the rest of the context.")
        return rows

    def draw(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        settings: DrawSettings,
        randomness: Iterator[Tensor],
        allowed: Iterator[Tensor],
    ) -> Iterator[list[int]]:
        shape = (len(prompts), self.capacity(max(map(len, prompts)), settings), device_of(self.model))
        compiled = self.compiled if settings.cache and self.use_cache else None
        if not compiled or compiled.has_failed or not (cache := compiled.take_cache(shape)):
            yield from super().draw(prompts, sampling, settings, randomness, allowed)
            return
        try:
            yield from generate(self.model, prompts, cache, sampling, randomness, allowed, compiled.step)
        finally:
            compiled.caches[shape] = cache

    def capacity(self, prompt_length: int, settings: DrawSettings) -> int:
        if not self.compiled:
            return super().capacity(prompt_length, settings)
        # Each capacity is compiled anew, so there are few of them.
        return min(self.model.config.context, max(256, 2 ** (prompt_length + settings.max_new_tokens).bit_length()))
