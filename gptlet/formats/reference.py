"""Is this model GPT-2? It is if, with its real weights, it gives the logits of the plain GPT-2 below.

A model that is not is stored with a few logits of its own, by which its code is recognised.
"""

import json

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlet.formats.weights import count_parameters, has_gpt2_weights, named_weights
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of, own_torch_state

GELUS = {"gelu_new": "tanh", "gelu": "none"}  # transformers' names, and torch's
# Differences in the logits, as a share of their size.
ROUNDING = 1e-6
SAME_WHEN_SAVED = 1e-4
SAME_WHEN_LOADED = 3e-4  # wider, so that what was saved as the same is never refused


def gpt2_logits(weights: dict[str, Tensor], n_head: int, gelu: str, ids: Tensor, positions: list[int]) -> Tensor:
    """(time,) ids to the (positions, vocab) logits of OpenAI's GPT-2. This shares no code with model/."""

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float())

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[1:], weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float(), 1e-5)

    wte = weights["wte.weight"].float()
    x = wte[ids] + weights["wpe.weight"][: len(ids)]  # (time, n_embd)
    for block in [name.removesuffix(".ln_1.bias") for name in weights if name.endswith(".ln_1.bias")]:
        qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = qkv.view(1, len(ids), 3, n_head, -1).permute(2, 0, 3, 1, 4)  # each (1, head, time, d)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(heads[0].transpose(0, 1).flatten(1), f"{block}.attn.c_proj")
        hidden = F.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate=GELUS[gelu])
        x = x + linear(hidden, f"{block}.mlp.c_proj")
    return norm(x[positions], "ln_f") @ wte.T


def gpt2_activation(model: GPT) -> str | None:
    """transformers' name for the GELU with which GPT-2 computes what this model does, or None if it does not."""
    if not has_gpt2_weights(model):
        return None
    positions = _spread_over(model.config.context)
    ours = _own_logits(model, positions)
    errors = {}
    for gelu in ("gelu", "gelu_new") if getattr(model.config, "exact_gelu", False) else ("gelu_new", "gelu"):
        errors[gelu] = _error(ours, _reference_logits(model, gelu, positions))
        if errors[gelu] <= ROUNDING:
            break
    closest = min(errors, key=errors.__getitem__)
    return closest if errors[closest] <= SAME_WHEN_SAVED else None


def computes_gpt2(model: GPT, gelu: str) -> bool:
    """For opening a folder that says it is GPT-2. So as not to keep anyone waiting, a large model reads few tokens."""
    if not has_gpt2_weights(model):
        return False
    positions = _spread_over(min(model.config.context, max(16, 2**31 // count_parameters(model))))
    return _error(_own_logits(model, positions), _reference_logits(model, gelu, positions)) <= SAME_WHEN_LOADED


def logits_to_store(model: GPT) -> str:
    positions = _spread_over(model.config.context)
    return json.dumps({"positions": positions, "logits": _few_logits(model, positions).tolist()})


def gives_stored_logits(model: GPT, stored: str) -> bool:
    values = json.loads(stored)
    ours, theirs = _few_logits(model, values["positions"]), torch.tensor(values["logits"])
    if ours.shape != theirs.shape or _error(ours, theirs) > SAME_WHEN_LOADED:
        return False
    return gpt2_activation(model) is None  # a few logits can miss a slight edit, but the folder says that there is one


def _spread_over(length: int) -> list[int]:
    """Up to 16 positions, which end with the last."""
    return sorted({(length - 1) * part // 15 for part in range(16)})


def _ids(model: GPT, length: int) -> Tensor:
    return torch.arange(length, device=device_of(model)) * 7919 % model.config.vocab_size


def _own_logits(model: GPT, positions: list[int]) -> Tensor:
    with own_torch_state(device_of(model)), evaluating(model):
        ids = _ids(model, positions[-1] + 1)
        columns = torch.tensor(positions, device=ids.device)
        return model(ids[None], logits_at=(torch.zeros_like(columns), columns)).float().cpu()


def _few_logits(model: GPT, positions: list[int]) -> Tensor:
    return _own_logits(model, positions)[:, :: model.config.vocab_size // 8]


def _reference_logits(model: GPT, gelu: str, positions: list[int]) -> Tensor:
    with own_torch_state(device_of(model)):
        ids = _ids(model, positions[-1] + 1)
        return gpt2_logits(named_weights(model), model.config.n_head, gelu, ids, positions).cpu()


def _error(ours: Tensor, theirs: Tensor) -> float:
    """An edit may rule tokens out with -inf, which counts as one more value here."""
    ours, theirs = (logits.nan_to_num(posinf=1e4, neginf=-1e4) for logits in (ours, theirs))
    return float((ours - theirs).double().norm() / theirs.double().norm().clamp(min=1e-9))
