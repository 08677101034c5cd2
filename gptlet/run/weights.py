"""Check whether a model is still GPT-2, by comparing its logits with those of a reference GPT-2, `gpt2_logits`.

An edited model is saved with a few of its own logits. On loading, those show whether model/ has the same edit.
"""

import json
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gptlet.edits import is_unedited
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of, own_torch_state

Weights = dict[str, Tensor]
GELUS = {"gelu_new": "tanh", "gelu": "none"}  # transformers' names, and torch's
# Tolerances for `_error`. Loading allows more than saving, so that a model that was saved is never refused.
ROUNDING, SAME_WHEN_SAVED, SAME_WHEN_LOADED = 1e-6, 1e-4, 3e-4


class _SkipInitialization(TorchFunctionMode):
    """Skip weight initialization, which takes seconds, for weights that are about to be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def empty_model(config: GPTConfig, kind: type[GPT] = GPT) -> GPT:
    with torch.random.fork_rng(devices=[]), _SkipInitialization():
        return kind(config)


def outline_of(config: GPTConfig) -> GPT:
    """A model on the meta device, with shapes and no values, since the real one may not fit in memory."""
    with suppress(RuntimeError), torch.device("meta"):  # which fails if an edited __init__ reads a tensor's values
        return empty_model(config)
    return empty_model(config)


def named_weights(model: nn.Module) -> Weights:
    """The model's state dict, with a tied weight only once, under its first name."""
    weights, seen = {}, set()
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) not in seen:
            seen.add(id(weight))
            weights[name.replace("_orig_mod.", "")] = weight.detach()  # as torch.compile renames it
    return weights


def adapters_in(model: nn.Module) -> dict[str, Any]:
    """The model's LoRA adapters, by name. Each has a `weight_name`, and can be merged into that weight."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "merged_into")}


def own_weights(model: nn.Module) -> Weights:
    """The model's weights, without those of adapters."""
    adapters = tuple(f"{name}." for name in adapters_in(model))
    return {name: weight for name, weight in named_weights(model).items() if not name.startswith(adapters)}


def merged_weights(model: nn.Module) -> Weights:
    """The weights as they are saved, with adapters merged in. The copies are on the CPU, to spare a GPU's memory."""
    weights = own_weights(model)
    for adapter in adapters_in(model).values():
        weights[adapter.weight_name] = adapter.merged_into(weights[adapter.weight_name]).cpu()
    return weights


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def has_gpt2_weights(model: GPT) -> bool:
    """Whether the model's weights have exactly GPT-2's names and shapes."""
    config, d = model.config, model.config.n_embd
    block = {"ln_1": (d,), "attn.c_attn": (3 * d, d), "attn.c_proj": (d, d)}
    block |= {"ln_2": (d,), "mlp.c_fc": (4 * d, d), "mlp.c_proj": (d, 4 * d)}
    layers = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()}
    layers["ln_f"] = (d,)
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (config.vocab_size, d), "wpe.weight": (config.context, d)}
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes == {name: weight.shape for name, weight in own_weights(model).items()}


def gpt2_logits(weights: Weights, n_head: int, gelu: str, ids: Tensor, positions: list[int]) -> Tensor:
    """The reference GPT-2: (time,) ids to (positions, vocab) logits. It shares no code with model/."""

    def weight(name: str) -> Tensor:
        return weights[name].to(ids.device, torch.float32)

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weight(f"{name}.weight"), weight(f"{name}.bias"))

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[1:], weight(f"{name}.weight"), weight(f"{name}.bias"), 1e-5)

    wte = weight("wte.weight")
    x = wte[ids] + weight("wpe.weight")[: len(ids)]  # (time, n_embd)
    for block in [name.removesuffix(".ln_1.bias") for name in weights if name.endswith(".ln_1.bias")]:
        qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = qkv.view(1, len(ids), 3, n_head, -1).permute(2, 0, 3, 1, 4)  # each (1, head, time, d)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(heads[0].transpose(0, 1).flatten(1), f"{block}.attn.c_proj")
        hidden = F.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate=GELUS[gelu])
        x = x + linear(hidden, f"{block}.mlp.c_proj")
    return norm(x[positions], "ln_f") @ wte.T


def gpt2_error(model: GPT, weights: Weights, gelu: str, length: int) -> float:
    """How far the model's logits are from those that GPT-2 computes from `weights`."""
    positions = _spread_over(length)
    ids, ours = _probe(model, positions)
    with own_torch_state(ids.device):
        return _error(ours, gpt2_logits(weights, model.config.n_head, gelu, ids, positions).cpu())


def gpt2_activation(model: GPT, weights: Weights) -> str | None:
    """If the model is GPT-2, transformers' name for its GELU. None if an edit has changed its logits."""
    if not has_gpt2_weights(model):
        return None
    likelier, other = ("gelu", "gelu_new") if getattr(model.config, "exact_gelu", False) else ("gelu_new", "gelu")
    errors = {likelier: gpt2_error(model, weights, likelier, model.config.context)}
    if errors[likelier] > ROUNDING:
        errors[other] = gpt2_error(model, weights, other, model.config.context)
    closest = min(errors, key=lambda gelu: errors[gelu])
    return closest if errors[closest] <= SAME_WHEN_SAVED else None


def computes_as_saved(model: GPT, activation: str | None, logits: str) -> bool:
    """Whether a loaded model gives the logits of GPT-2 or, with no `activation`, its own stored `logits`."""
    weights = named_weights(model)
    if activation:
        length = model.config.context  # an edit may act only on the later positions
        if is_unedited(model):  # then a few will do, so that a large model keeps nobody waiting
            length = min(length, max(16, 2**31 // count_parameters(model)))
        return has_gpt2_weights(model) and gpt2_error(model, weights, activation, length) <= SAME_WHEN_LOADED
    stored = json.loads(logits)
    theirs = torch.tensor(stored["logits"])
    ours = torch.tensor(few_logits(model, stored["positions"])["logits"])
    is_same = ours.shape == theirs.shape and _error(ours, theirs) <= SAME_WHEN_LOADED
    return is_same and not gpt2_activation(model, weights)  # a few logits could miss that a slight edit is gone


def few_logits(model: GPT, positions: list[int] | None = None) -> dict[str, Any]:
    """A fingerprint of an edited model: a few of its logits on fixed ids."""
    positions = positions or _spread_over(model.config.context)
    _, logits = _probe(model, positions)
    return {"positions": positions, "logits": logits[:, :: model.config.vocab_size // 8].tolist()}


def _spread_over(length: int) -> list[int]:
    """Up to 16 positions, which end with the last."""
    return sorted({(length - 1) * part // 15 for part in range(16)})


def _probe(model: GPT, positions: list[int]) -> tuple[Tensor, Tensor]:
    """Run the model on fixed ids. Return the (time,) ids and the (positions, vocab) logits."""
    with own_torch_state(device_of(model)), evaluating(model):
        ids = torch.arange(positions[-1] + 1, device=device_of(model)) * 7919 % model.config.vocab_size
        columns = torch.tensor(positions, device=ids.device)
        return ids, model(ids[None], logits_at=(torch.zeros_like(columns), columns)).float().cpu()


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The relative difference of two sets of logits. An edit may give -inf, which is replaced by a large number."""
    ours, theirs = (logits.nan_to_num(posinf=1e4, neginf=-1e4) for logits in (ours, theirs))
    return float((ours - theirs).double().norm() / theirs.double().norm().clamp(min=1e-9))
