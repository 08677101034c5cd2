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


def _load(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise Error(
            f"{path} holds more than tensors and plain values, and loading it could run code, so gptlet does not.\n"
            "If you trust it, load it with the code that made it, and save only its state dict."
        ) from None
    except Exception as error:  # a damaged pickle can fail in any way
        raise Error(f"{path} is cut short or damaged ({brief(error)}). Copy or download it again.") from error


def _tensors(weights: Any, path: Path) -> dict[str, Tensor]:
    is_plain = isinstance(weights, dict) and all(
        isinstance(k, str) and isinstance(w, Tensor) for k, w in weights.items()
    )
    require(is_plain, f"{path} does not hold a model's weights by name. Save the model's state dict.")
    require(
        not any(weight.is_meta for weight in weights.values()),
        f"{path} has meta tensors, which are shapes with no values. Save the model again, with its weights loaded.",
    )
    require(
        all(weight.layout == torch.strided and not weight.is_quantized for weight in weights.values()),
        f"{path} has sparse or quantised tensors. Save the model again, with plain ones.",
    )
    return {key: weight.detach() for key, weight in weights.items()}


def pickled_weights(path: Path) -> dict[str, Tensor]:
    return _tensors(_load(path), path)


def _nanogpt(path: Path) -> dict[str, Any]:
    checkpoint = _load(path)
    require(
        isinstance(checkpoint, dict) and isinstance(checkpoint.get("model_args"), dict) and "model" in checkpoint,
        f"{path} is not a checkpoint of nanoGPT, which has model and model_args. Name the folder that holds a model.",
    )
    return checkpoint


def nanogpt_config(path: Path) -> dict[str, Any]:
    """As a config.json would have it. nanoGPT's model has the exact GELU."""
    arguments = _nanogpt(path)["model_args"]
    shape = {name: arguments.get(name) for name in ("vocab_size", "n_layer", "n_head", "n_embd")}
    rows = shape["vocab_size"]
    if isinstance(rows, int) and rows not in GPT2_VOCABS:
        if rows < 1000:
            cause = f"is a character-level model (of {rows} tokens), whose characters are not in it"
        else:
            cause = f"has {rows:,} tokens, so its tokenizer is not GPT-2's, and it does not say which it is"
        raise Error(f"{path} {cause}.\nTrain again on its text, which takes minutes: gptlet train input.txt")
    return {"model_type": "gpt2", "n_positions": arguments.get("block_size"), "activation_function": "gelu", **shape}


def nanogpt_weights(path: Path) -> dict[str, Tensor]:
    """Laid out as in transformers' files, whose blocks have (in, out) matrices. Absent biases are zeros."""
    weights = {}
    for key, weight in _tensors(_nanogpt(path)["model"], path).items():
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
