"""Pickled weights: pytorch_model.bin, and nanoGPT's ckpt.pt. They go through torch.load(weights_only=True) alone."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.errors import Error, brief, require
from gptlet.files import user_path
from gptlet.hub import SHORT_NAMES

GPT2_VOCABS = (50257, *range(50304, 51201, 64))  # as it is, and padded for speed
TO_PLAIN = """run this in Python, and then name plain.pt. It is for a checkpoint of build-nanogpt.
import torch
class GPTConfig: pass
saved = torch.load({!r}, "cpu", weights_only=False)
torch.save(dict(model=saved["model"], config=vars(saved["config"])), "plain.pt")"""


def _load(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        cause = f"{path} holds more than tensors and plain values, and loading it could run code."
        way_out = TO_PLAIN.format(str(path)) if path.suffix != ".bin" else "save the model's state dict in its place."
        raise Error(f"{cause} If you trust it, {way_out}") from None
    except Exception as error:  # a damaged pickle can fail in any way
        raise Error(f"{path} is cut short or damaged ({brief(error)}). Copy or download it again.") from error


def pickled_weights(path: Path, key: str | None = None) -> dict[str, Tensor]:
    """All of the file, or what it has under `key`."""
    weights = _load(path)[key] if key else _load(path)
    is_named = isinstance(weights, dict) and all(isinstance(weight, Tensor) for weight in weights.values())
    require(is_named, f"{path} does not hold a model's weights by name. Save the model's state dict.")
    is_odd = any(weight.is_meta or weight.is_quantized or weight.layout != torch.strided for weight in weights.values())
    require(not is_odd, f"{path} has meta tensors, or sparse or quantised ones. Save it again, with plain weights.")
    return {str(name): weight.detach() for name, weight in weights.items()}


def nanogpt_config(path: Path) -> dict[str, Any]:
    """As a config.json would have it. nanoGPT's model has the exact GELU, and build-nanogpt's the tanh one."""
    checkpoint = _load(path)
    is_theirs = isinstance(checkpoint, dict) and "model" in checkpoint
    values: Any = is_theirs and checkpoint.get("model_args", checkpoint.get("config"))
    require(isinstance(values, dict), f"{path} is not a checkpoint of nanoGPT. Name the folder that holds a model.")
    shape = {name: values.get(name) for name in ("vocab_size", "n_layer", "n_head", "n_embd")}
    rows = shape["vocab_size"]
    if isinstance(rows, int) and rows not in GPT2_VOCABS:
        cause = "it is a character-level model" if rows < 1000 else "its tokenizer is not GPT-2's"
        raise Error(f"{path} has {rows:,} tokens, so {cause}. Train again on its text: gptlet train input.txt")
    gelu = "gelu" if "model_args" in checkpoint else "gelu_new"
    return {"model_type": "gpt2", "n_positions": values.get("block_size"), "activation_function": gelu, **shape}


def nanogpt_weights(path: Path) -> dict[str, Tensor]:
    """Laid out as in transformers' files, whose blocks have (in, out) matrices. Absent biases are zeros."""
    weights = {}
    for key, weight in pickled_weights(path, "model").items():
        weights[key] = weight.T if ".h." in key and weight.ndim == 2 else weight
        if key.endswith(".weight") and weight.ndim and (".h." in key or "ln_f" in key):
            weights.setdefault(key.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    return weights


def nanogpt_file(model: str) -> Path | None:
    """The checkpoint, if `model` is one or is a folder that has only that."""
    path = user_path(model)
    if model in SHORT_NAMES:
        return None
    if path.suffix in (".pt", ".pth") and path.is_file():
        return path
    if (path / "ckpt.pt").is_file() and not (path / "config.json").exists():
        return path / "ckpt.pt"
    return None
