"""What a model computes, judged by its output and not by its source, so that a folder never lies.

A fingerprint has two parts. The logits of a tiny model with fixed weights show even a slight edit to the
code. The logits of the saved weights show an edit that only acts at their size.
"""

import json
import zlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlet.formats.weights import count_parameters, empty_model, named_weights
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of, exact_float32
from gptlet.settings import MODEL_OPTIONS, Settings

CPU = torch.device("cpu")
LENGTHS = (16, 64, 256, 1024)  # the tiny model reads the first of these that covers the real one's context
# What GPT-2 computes, by transformers' name for its activation: the tiny model's logits after each of LENGTHS.
GPT2_LOGITS = {
    "gelu_new": [
        [1.64831, -2.19340, 7.87855, -10.48133, -11.55472, -4.77215, -0.17579, 4.48901],
        [4.68798, -4.35896, -2.07871, -0.60818, -0.29629, -1.46578, -1.22940, 7.42998],
        [7.13131, -4.54280, 5.50468, -14.55347, -2.79823, 1.99788, -1.52027, 11.17355],
        [6.37619, 1.28027, 1.44328, -11.18189, -1.08964, 1.61565, -2.12219, 6.15274],
    ],
    "gelu": [
        [1.65126, -2.20120, 7.88126, -10.48336, -11.55184, -4.77215, -0.17493, 4.49484],
        [4.68633, -4.35741, -2.08405, -0.60514, -0.29639, -1.46379, -1.22996, 7.42766],
        [7.13192, -4.54516, 5.50350, -14.55080, -2.79854, 2.00041, -1.51833, 11.17434],
        [6.37693, 1.28185, 1.44199, -11.18189, -1.09183, 1.61849, -2.12318, 6.15209],
    ],
}


def _noise(name: str, count: int) -> Tensor:
    """Numbers between -1 and 1 that no version of torch will change."""
    index = torch.arange(count) + zlib.crc32(name.encode()) % 10_000
    return (index**2 % 10_007).double().sin().float()


@torch.no_grad()
def tiny_model(config: GPTConfig, kind: type[GPT] = GPT) -> GPT:
    """A small model with `config`'s options. Never change it: saved fingerprints depend on it."""
    context = next((length for length in LENGTHS if length >= config.context), LENGTHS[-1])
    shape = {"vocab_size": 8, "context": context, "n_layer": 6, "n_head": 2, "n_embd": 16}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind(replace(config, **shape, dropout=0.0))  # type: ignore[arg-type]
    for name, weight in model.named_parameters():
        noise = _noise(name, weight.numel()).view_as(weight)
        # Small embeddings show a change to LayerNorm's epsilon, and large logits a cap on them.
        scale = 0.02 if name.startswith(("wte", "wpe")) else 200 if name == "ln_f.weight" else 0.4
        weight.copy_(1 + scale * noise if weight.ndim == 1 and name.endswith("weight") else scale * noise)
    return model.eval()


def tiny_ids(context: int) -> Tensor:
    return ((_noise("ids", context) + 1) * 4).long().clamp(max=7)[None]


def tiny_logits(config: GPTConfig, kind: type[GPT] = GPT) -> list[list[float]]:
    """Empty if the code cannot run at that size, which GPT-2 can."""
    try:
        with exact_float32(CPU), torch.no_grad():
            model = tiny_model(config, kind)
            logits = model(tiny_ids(model.config.context))[0]
        return [logits[length - 1].tolist() for length in LENGTHS if length <= model.config.context]
    except Exception:
        return []


def _activation(tiny: list[list[float]]) -> str | None:
    return next((name for name, rows in GPT2_LOGITS.items() if tiny and _close(tiny, rows[: len(tiny)], 2e-5)), None)


def has_gpt2_weights(model: GPT) -> bool:
    config, d = model.config, model.config.n_embd
    block = {"ln_1": (d,), "attn.c_attn": (3 * d, d), "attn.c_proj": (d, d)}
    block |= {"ln_2": (d,), "mlp.c_fc": (4 * d, d), "mlp.c_proj": (d, 4 * d)}
    layers = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()} | {"ln_f": (d,)}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (config.vocab_size, d), "wpe.weight": (config.context, d)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _shapes(model) == shapes


def gpt2_activation(model: GPT, tiny: list[list[float]]) -> str | None:
    """transformers' name for the GELU with which GPT-2 computes what this model does, or None if it does not."""
    if not has_gpt2_weights(model):
        return None
    # An option such as a number of heads means something else in the tiny model. So, where the code is GPT-2
    # without its options, they are also judged at the model's own size.
    defaults = {name: value for name, value in asdict(Settings()).items() if name in MODEL_OPTIONS}
    defaults.pop("exact_gelu", None)
    baseline = replace(model.config, **defaults)
    if baseline != model.config and (without := _activation(tiny_logits(baseline, type(model)))):
        if not computes_as(model, baseline):
            return None
        if not tiny:
            return without
    return _activation(tiny)


def _shapes(model: GPT) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in named_weights(model).items()}


def _close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if np.shape(ours) != np.shape(theirs):
        return False
    largest = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(initial=1)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)


def _own_logits(model: GPT) -> list[float]:
    """A few logits after a fixed input, which is as long as is quick."""
    config, device = model.config, device_of(model)
    length = min(config.context, max(16, 2**29 // count_parameters(model)), LENGTHS[-1])
    ids = torch.arange(length, device=device) * 7919 % config.vocab_size
    with exact_float32(device), evaluating(model):
        logits = model.logits(model.hidden_states(ids[None])[:, -1])[0]
    return logits[:: config.vocab_size // 8].tolist()


def _weights_checksum(model: GPT) -> int:
    """Of a sample of each weight."""
    samples = [weight.flatten()[:: weight.numel() // 64 + 1].float() for weight in named_weights(model).values()]
    return zlib.crc32(torch.cat(samples).cpu().sort().values.numpy().data)


def fingerprint(model: GPT, tiny: list[list[float]]) -> str:
    return json.dumps({"tiny": tiny, "own": _own_logits(model), "weights": _weights_checksum(model)})


def matches(model: GPT, tiny: list[list[float]], saved: str | None, activation: str | None) -> bool:
    """Whether this code computes with these weights what the code that saved them did.

    Weights with no fingerprint, such as OpenAI's, go by their folder's word: GPT-2 with `activation`, or None.
    """
    try:
        values = json.loads(saved or "")
        their_tiny, their_own = (np.array(values[part], dtype=float) for part in ("tiny", "own"))
        changed_since = values["weights"] != _weights_checksum(model)  # by a tool that kept the metadata
    except (ValueError, TypeError, KeyError):
        return gpt2_activation(model, tiny) == activation
    # The tolerances allow for rounding on another machine.
    same_code = _activation(tiny) == _activation(their_tiny.tolist()) and _close(tiny, their_tiny, 1e-4)
    same_code = same_code or (activation is not None and gpt2_activation(model, tiny) == activation)
    return same_code and (changed_since or _close(_own_logits(model), their_own, 2e-3))


def computes_as(model: GPT, config: GPTConfig) -> bool:
    """Whether it computes what a fresh GPT(config) does with its weights."""
    fresh = empty_model(config)
    if _shapes(fresh) != _shapes(model):
        return False
    fresh.load_state_dict(model.state_dict(), assign=True)  # which shares their memory
    return _close(_own_logits(fresh.to(device_of(model))), _own_logits(model), 1e-4)
