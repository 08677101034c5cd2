"""How much memory training needs, and so how large a micro-batch can be."""

from contextlib import suppress

import torch

from gptlet.errors import require
from gptlet.fast.kernels import chunk_rows, use_chunked_loss, use_fused_attention
from gptlet.formats.fingerprint import tiny_model
from gptlet.model.config import GPTConfig
from gptlet.runtime import Runtime, free_memory
from gptlet.settings import Settings
from gptlet.terminal import count, note, size


def memory_needs(config: GPTConfig, parameters: int, settings: Settings, runtime: Runtime) -> tuple[float, float]:
    """Estimated bytes: those that training always needs, and those for each sequence in a pass."""
    fused = chunked = False
    with suppress(Exception):  # an edited model may not build at that size
        tiny = tiny_model(config)
        fused, chunked = use_fused_attention(tiny), use_chunked_loss(tiny)

    # Weights, gradients and two moments (or Muon's one and its work space), all in float32.
    fixed = (20 if runtime.world_size > 1 else 16) * parameters
    rows = min(chunk_rows(config.vocab_size, runtime.device), settings.step_tokens)
    fixed += 12 * config.vocab_size * (config.n_embd + rows)  # the loss's work space

    block = 20 * (4 if runtime.dtype == torch.float32 else 2.75) * config.n_embd  # bytes kept for a token
    if not fused:
        block += 8 * config.n_head * settings.context  # the attention weights, and their scores or gradient
    kept = 4 * config.n_layer * config.n_embd + block if settings.activation_checkpointing else block * config.n_layer
    logits = 0 if chunked else 16 * config.vocab_size  # with their log-softmax and both gradients
    return fixed, (kept + block + logits) * settings.context


def fitting_micro_batch(fixed: float, each: float, parameters: int, settings: Settings, runtime: Runtime) -> int:
    free = free_memory(runtime.device)
    if fixed + each >= free:
        message = (
            f"training {count(parameters)} parameters at context {settings.context:,} needs about "
            f"{size(fixed + each)}, and {runtime.device} has {size(free)} free.\n"
            "Choose a smaller model or --context, or try --activation-checkpointing."
        )
        require(settings.dry_run, message)
        note(f"This run would be refused here: {message}")
    # A CPU is no faster for having more, and on a GPU each further chunk of the loss is more to compile.
    enough = 1.5e9 / each if runtime.device.type == "cpu" else 2**16 / settings.context
    return max(1, int(min(0.8 * (free - fixed) / each, enough)))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
