"""torch.compile for the training step and the decode step. Each is tried beside the eager code before it is used."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gptlet.errors import brief
from gptlet.fast.checks import close
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode
from gptlet.model.gpt import GPT
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.terminal import note

Shape = tuple[int, int, torch.device]  # a cache's batch, capacity and device
MOST_SHAPES = 8  # torch compiles no more forms of one function


def _step_aside(why: str) -> None:
    note(f"Going on without torch.compile, which does not work here: {why}.")


def _compiled_while_training(eager: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """Evaluating and sampling stay eager, since each of their shapes would be compiled anew."""
    compiled = torch.compile(eager, dynamic=dynamic)

    def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (compiled if module.training else eager)(module, *args, **kwargs)

    return method


def compile_for_training(model: GPT, settings: Settings, runtime: Runtime) -> None:
    """Compile the loss, and one block that all layers share, so a deep model compiles as soon as a shallow one."""
    sequences = max(1, len(range(runtime.rank, settings.batch_size, runtime.world_size)))
    passes = math.ceil(sequences / settings.micro_batch_size)

    def trial(rows: int) -> Tensor:
        ids = torch.arange(rows * settings.context, device=runtime.device).view(rows, -1) % model.config.vocab_size
        with runtime.autocast:
            loss = model(ids, ids.roll(-1))
        loss.backward()
        model.zero_grad()
        return loss.detach()

    note("Compiling.")
    expected = {rows: trial(rows) for rows in {sequences // passes, math.ceil(sequences / passes)}}
    methods = [(model, "loss"), *((block, "forward") for block in model.h)]
    eager = [getattr(module, name) for module, name in methods]
    dynamic = settings.form in ("lines", "pairs")  # whose batches differ in width
    try:
        # Bound methods, since copy.deepcopy binds those to the copy.
        for (module, name), method in zip(methods, eager, strict=True):
            setattr(module, name, MethodType(_compiled_while_training(method.__func__, dynamic), module))
        tolerance = 1 if settings.dropout else 0.02  # compiled dropout draws other masks
        if all(close(trial(rows), loss, tolerance) for rows, loss in expected.items()):
            return
        _step_aside("its loss is not that of the eager code")
    except Exception as error:  # each missing tool fails in its own way
        _step_aside(brief(error))
    model.zero_grad()
    for (module, name), method in zip(methods, eager, strict=True):
        setattr(module, name, method)


class StaticKVCache(KVCache):
    """Attention sees every slot, masked, so that no shape changes and one CUDA graph serves all steps."""

    def advance(self, time: int) -> Tensor:
        positions = self.lengths[:, None] + torch.arange(time, device=self.lengths.device)
        self.lengths += time
        return positions

    def set_lengths(self, lengths: list[int]) -> None:
        super().set_lengths(lengths)
        self.longest, self.ragged = self.capacity, True
        for tensor in (*self.keys.values(), *self.values.values(), self.rows, self.lengths):
            torch._dynamo.mark_static_address(tensor, guard=False)


class CompiledDecode:
    """`decode`, compiled if its first result is that of the eager code.

    On CUDA it replays one graph for each token, in place of launching hundreds of kernels.
    """

    def __init__(self) -> None:
        self.step: Callable[[GPT, KVCache, Tensor], Tensor] | None = None
        self.caches: dict[Shape, StaticKVCache] = {}
        self.in_use: set[Shape] = set()

    def can_lend(self, shape: Shape) -> bool:
        return shape not in self.in_use and (shape in self.caches or len(self.caches) < MOST_SHAPES)

    @contextmanager
    def lending(self, shape: Shape) -> Iterator[StaticKVCache]:
        """A CUDA graph is tied to its cache's addresses. So caches are kept, or every call would record another."""
        if shape not in self.caches:
            self.caches[shape] = StaticKVCache(*shape)
        self.in_use.add(shape)
        try:
            yield self.caches[shape]
        finally:
            self.in_use.remove(shape)

    def __call__(self, model: GPT, cache: KVCache, tokens: Tensor) -> Tensor:
        if self.step:
            return self.step(model, cache, tokens)
        self.step, before = decode, cache.lengths.clone()
        expected = decode(model, cache, tokens)
        cache.lengths.copy_(before)
        try:
            compiled = torch.compile(decode, mode="reduce-overhead", dynamic=False)
            if close(compiled(model, cache, tokens), expected, 0.02):
                self.step = compiled
            else:
                _step_aside("its logits are not those of the eager code")
        except Exception as error:
            _step_aside(brief(error))
        cache.lengths.copy_(before)
        return decode(model, cache, tokens)  # so that the cache holds what the eager code writes
