"""How much memory training needs, and so how large a micro-batch can be."""

import torch

from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.runtime import Runtime, free_memory, total_memory
from gptlet.settings import Settings
from gptlet.terminal import count, note, size
from gptlet.training.fine_tuning import RANK
from gptlet.training.lora import adapter_parameters


def memory_needs(config: GPTConfig, parameters: int, settings: Settings, runtime: Runtime) -> tuple[float, float]:
    """Estimated bytes: those that training always needs, and those for each sequence in a micro-batch."""
    # Weights, gradients and two moments (or Muon's one and its work space), all in float32. DDP adds its buckets.
    fixed = (20 if runtime.world_size > 1 else 16) * parameters
    fixed += 12 * config.vocab_size * config.n_embd  # the tied weights get a gradient as the head and as embeddings
    if settings.lora:  # A frozen weight has none of those but itself, and in mixed precision its 16-bit copy.
        fixed = (4 if runtime.dtype == torch.float32 else 6) * parameters
        fixed += 20 * adapter_parameters(config.n_layer, config.n_embd, settings.lora)
        fixed += (4 if settings.freeze_embeddings else 24) * config.vocab_size * config.n_embd

    # From here on, bytes for one token.
    is_float32 = runtime.dtype == torch.float32
    block = (68 if is_float32 else 44) * config.n_embd  # activations that are kept for the backward pass
    if settings.dropout:
        block += 8 * config.n_embd  # its masks
    block_gradients = block / 4
    if runtime.device.type == "mps":  # whose fused attention has no backward pass, so it keeps the weights
        block += (4 if is_float32 else 6) * config.n_head * settings.context
        block_gradients += 8 * config.n_head * settings.context
    loss = 12 * config.vocab_size  # the log-softmax, its gradient, and that of the logits
    if settings.activation_checkpointing:  # only each block's input is kept, and one block at a time is run again
        token = config.n_layer * 4 * config.n_embd + max(loss, block) + block_gradients
    else:
        token = config.n_layer * block + loss + block_gradients
    return fixed, token * settings.context


def sequences_that_fit(
    fixed: float, each: float, parameters: int, settings: Settings, runtime: Runtime, insists: bool
) -> int:
    """An estimate can be too careful, so a user who `insists` on a micro-batch may try it."""
    free = free_memory(runtime.device)
    if fixed + each >= free:
        needs = (
            f"training {count(parameters)} parameters at context {settings.context:,} needs about "
            f"{size(fixed + each)}, and {runtime.device} has {size(free)} free."
        )
        way_out = "Choose a smaller model or --context."
        if settings.init and not settings.lora:
            way_out += f" Or add --lora {RANK}."
        if not settings.activation_checkpointing:
            way_out += " Or try --activation-checkpointing."
        may_fit = (4 if settings.lora else 16) * parameters < total_memory(runtime.device)
        if may_fit:
            way_out += " To try all the same, give --micro-batch-size 1."
        if insists and may_fit:
            note(f"Memory may run out: {needs}")
        else:
            require(settings.dry_run, f"{needs}\n{way_out}")
            note(f"This run would be refused here: {needs}\n{way_out}")
    return max(1, int(0.8 * (free - fixed) / each))


def sequences_worth_having(each: float, settings: Settings, runtime: Runtime) -> int:
    """A larger micro-batch is no faster."""
    return max(1, int(1.5e9 / each) if runtime.device.type == "cpu" else 2**16 // settings.context)
