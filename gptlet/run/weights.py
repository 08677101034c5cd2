"""A model's weights by name, and whether it is GPT-2. It is if it gives the logits of the plain GPT-2 below.

A model that is not is stored with a few logits of its own, by which its code is recognised.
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
# Differences in the logits, as a share of their size. The last is wider, so that what was saved is never refused.
ROUNDING, SAME_WHEN_SAVED, SAME_WHEN_LOADED = 1e-6, 1e-4, 3e-4


class _SkipInitialization(TorchFunctionMode):
    """Drawing random weights that are about to be replaced takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def empty_model(config: GPTConfig, kind: type[GPT] = GPT) -> GPT:
    with torch.random.fork_rng(devices=[]), _SkipInitialization():
        return kind(config)


def outline_of(config: GPTConfig) -> GPT:
    """With shapes and no values, since the model may be too large to build."""
    with suppress(RuntimeError), torch.device("meta"):  # which fails if an edited __init__ reads a tensor's values
        return empty_model(config)
    return empty_model(config)


def named_weights(model: nn.Module) -> Weights:
    """Its state dict, in which a tied weight stands once, under its first name."""
    weights, seen = {}, set()
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) not in seen:
            seen.add(id(weight))
            weights[name.replace("_orig_mod.", "")] = weight.detach()  # as torch.compile renames it
    return weights


def adapters_in(model: nn.Module) -> dict[str, Any]:
    """An adapter, such as LoRA's, trains a change to one weight. It has that weight's name, and can merge into it."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "merged_into")}


def own_weights(model: nn.Module) -> Weights:
    """All but those of adapters."""
    adapters = tuple(f"{name}." for name in adapters_in(model))
    return {name: weight for name, weight in named_weights(model).items() if not name.startswith(adapters)}


def merged_weights(model: nn.Module) -> Weights:
    """With every adapter's change added in, as a model is saved. The copies are on the CPU, to spare a GPU's memory."""
    weights = own_weights(model)
    for adapter in adapters_in(model).values():
        weights[adapter.weight_name] = adapter.merged_into(weights[adapter.weight_name]).cpu()
    return weights


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def has_gpt2_weights(model: GPT) -> bool:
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
    """(time,) ids to the (positions, vocab) logits of OpenAI's GPT-2. This shares no code with model/."""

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
    """transformers' name for the GELU with which GPT-2 computes what this model does, or None if it does not."""
    if not has_gpt2_weights(model):
        return None
    likelier, other = ("gelu", "gelu_new") if getattr(model.config, "exact_gelu", False) else ("gelu_new", "gelu")
    errors = {likelier: gpt2_error(model, weights, likelier, model.config.context)}
    if errors[likelier] > ROUNDING:
        errors[other] = gpt2_error(model, weights, other, model.config.context)
    closest = min(errors, key=lambda gelu: errors[gelu])
    return closest if errors[closest] <= SAME_WHEN_SAVED else None


def computes_as_saved(model: GPT, activation: str | None, logits: str) -> bool:
    """With GPT-2's `activation`, or else with the `logits` that were stored for an edited model."""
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
    return is_same and not gpt2_activation(model, weights)  # a few logits can miss a slight edit, and there is one


def few_logits(model: GPT, positions: list[int] | None = None) -> dict[str, Any]:
    positions = positions or _spread_over(model.config.context)
    _, logits = _probe(model, positions)
    return {"positions": positions, "logits": logits[:, :: model.config.vocab_size // 8].tolist()}


def _spread_over(length: int) -> list[int]:
    """Up to 16 positions, which end with the last."""
    return sorted({(length - 1) * part // 15 for part in range(16)})


def _probe(model: GPT, positions: list[int]) -> tuple[Tensor, Tensor]:
    """Some (time,) ids, and the model's (positions, vocab) logits for them."""
    with own_torch_state(device_of(model)), evaluating(model):
        ids = torch.arange(positions[-1] + 1, device=device_of(model)) * 7919 % model.config.vocab_size
        columns = torch.tensor(positions, device=ids.device)
        return ids, model(ids[None], logits_at=(torch.zeros_like(columns), columns)).float().cpu()


def _error(ours: Tensor, theirs: Tensor) -> float:
    """An edit may rule tokens out with -inf, which counts as one more value here."""
    ours, theirs = (logits.nan_to_num(posinf=1e4, neginf=-1e4) for logits in (ours, theirs))
    return float((ours - theirs).double().norm() / theirs.double().norm().clamp(min=1e-9))
