"""A faster decode step for a GPU, where launching its hundreds of tiny kernels takes longer than running them."""

import functools

import torch
from torch import Tensor

from gptlet.model.cache import KVCache
from gptlet.model.decoding import Decode, decode
from gptlet.model.gpt import GPT


@functools.cache
def compiled_decode() -> Decode:
    """Fewer kernels. With this option inductor writes its own products for one row, and fuses the rest into them."""
    return torch.compile(decode, dynamic=False, options={"coordinate_descent_tuning": True})


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, since cuBLAS keeps a work space for each


def recorded(step: Decode, model: GPT, cache: KVCache) -> Decode:
    """Record a step on a static cache, which is still empty, as a CUDA graph: one launch then replays it all."""
    tokens = torch.zeros_like(cache.lengths)  # a graph always reads and writes the same memory
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(tokens.device)
    stream.wait_stream(torch.cuda.current_stream(tokens.device))
    with torch.cuda.stream(stream):
        step(model, cache, tokens)  # what happens only at a first call cannot be recorded
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = step(model, cache, tokens)

    def replay(model: GPT, cache: KVCache, new_tokens: Tensor) -> Tensor:
        tokens.copy_(new_tokens)
        graph.replay()
        return logits

    return replay


def fastest_decode(model: GPT, cache: KVCache, compile: bool | None) -> Decode:
    """With `compile` unset a GPU gets a graph, which needs no compiler and no wait."""
    on_gpu = cache.lengths.is_cuda
    if not (on_gpu if compile is None else compile):
        return decode
    cache.make_static()
    step = compiled_decode() if compile else decode
    return recorded(step, model, cache) if on_gpu else step
