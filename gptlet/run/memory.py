"""How much memory training needs, and so how large a micro-batch can be."""

from contextlib import suppress

import torch

from gptlet.errors import require
from gptlet.fast.kernels import chunk_rows, use_chunked_loss, use_fused_attention
from gptlet.formats.fingerprint import tiny_model
from gptlet.model.config import GPTConfig
from gptlet.runtime import Runtime, free_memory, total_memory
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
    rows = min(chunk_rows(config.vocab_size, runtime.device), settings.batch_size * settings.context)
    fixed += 12 * config.vocab_size * (config.n_embd + rows)  # the loss's work space

    block = 20 * (4 if runtime.dtype == torch.float32 else 2.75) * config.n_embd  # bytes kept for a token
    transient = 0 if chunked else 16 * config.vocab_size  # the logits, their log-softmax and both gradients
    if not fused or runtime.device.type == "mps":  # whose fused kernel has no backward pass
        block += (4 if runtime.dtype == torch.float32 else 6) * config.n_head * settings.context  # attention weights
        transient += 8 * config.n_head * settings.context
    kept = 4 * config.n_layer * config.n_embd + block if settings.activation_checkpointing else block * config.n_layer
    return fixed, (kept + block + transient) * settings.context


def fitting_micro_batch(
    fixed: float, each: float, parameters: int, settings: Settings, runtime: Runtime, insists: bool
) -> int:
    """An estimate can be too careful, so a user who `insists` on a micro-batch may try it."""
    free = free_memory(runtime.device)
    if fixed + each >= free:
        needs = (
            f"training {count(parameters)} parameters at context {settings.context:,} needs about "
            f"{size(fixed + each)}, and {runtime.device} has {size(free)} free."
        )
        may_fit = 16 * parameters < total_memory(runtime.device)
        way_out = "Choose a smaller model or --context, or try --activation-checkpointing."
        way_out += " To try all the same, give --micro-batch-size 1." if may_fit else ""
        if insists and may_fit:
            note(f"Memory may run out: {needs}")
        else:
            require(settings.dry_run, f"{needs}\n{way_out}")
            note(f"This run would be refused here: {needs}\n{way_out}")
    # A CPU is no faster for having more, and on a GPU each further chunk of the loss is more to compile.
    enough = 1.5e9 / each if runtime.device.type == "cpu" else 2**16 / settings.context
    return max(1, int(min(0.8 * (free - fixed) / each, enough)))
