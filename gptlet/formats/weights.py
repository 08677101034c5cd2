"""A model's weights by name, and models that are built only to be filled or measured."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT


class _SkipInitialization(TorchFunctionMode):
    """Drawing random weights that are about to be replaced takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def empty_model(config: GPTConfig, kind: type[GPT] = GPT) -> GPT:
    with torch.random.fork_rng(devices=[]), _SkipInitialization():
        return kind(config)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Its state dict, in which a tied weight stands once, under its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        first.setdefault(id(weight), (name.replace("_orig_mod.", ""), weight.detach()))  # as torch.compile renames it
    return dict(first.values())


def has_gpt2_weights(model: GPT, but_for: tuple[str, ...] = ()) -> bool:
    """Weights whose names end as in `but_for` do not count."""
    config, d = model.config, model.config.n_embd
    block = {"ln_1": (d,), "attn.c_attn": (3 * d, d), "attn.c_proj": (d, d)}
    block |= {"ln_2": (d,), "mlp.c_fc": (4 * d, d), "mlp.c_proj": (d, 4 * d)}
    layers = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()}
    layers["ln_f"] = (d,)
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (config.vocab_size, d), "wpe.weight": (config.context, d)}
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes == {name: weight.shape for name, weight in named_weights(model).items() if not name.endswith(but_for)}


def count_parameters(model: nn.Module, but_for: tuple[str, ...] = ()) -> int:
    return sum(weight.numel() for name, weight in model.named_parameters() if not name.endswith(but_for))


def outline_of(config: GPTConfig) -> GPT:
    """With shapes and no values, since the model may be too large to build."""
    try:
        with torch.device("meta"):
            return empty_model(config)
    except (RuntimeError, NotImplementedError):  # an edited __init__ that reads a tensor's values
        return empty_model(config)


def parameters_of(config: GPTConfig) -> int:
    return count_parameters(outline_of(config))
