"""The decode step under torch.compile. On CUDA one graph is replayed for each token, in place of many launches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gptlet.errors import brief
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode
from gptlet.model.gpt import GPT
from gptlet.terminal import note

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
        self.caches: dict[Shape, StaticKVCache] = {}
        self.in_use: set[Shape] = set()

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

    def has_free_cache(self, shape: Shape) -> bool:
        return (
            not self.has_failed and shape not in self.in_use and (shape in self.caches or len(self.caches) < MAX_SHAPES)
        )

    @contextmanager
    def using_cache(self, shape: Shape) -> Iterator[StaticKVCache]:
        if shape not in self.caches:
            self.caches[shape] = StaticKVCache(*shape)
        self.in_use.add(shape)
        try:
            yield self.caches[shape]
        finally:
            self.in_use.remove(shape)
