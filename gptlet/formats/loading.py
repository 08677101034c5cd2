"""Fill a model with stored weights, and refuse code that would compute something else with them."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gptlet.errors import Error, require
from gptlet.formats import upgrade
from gptlet.formats.huggingface import StoredModel, flip, weight_files
from gptlet.formats.pickles import nanogpt_weights, pickled_weights
from gptlet.formats.reference import computes_gpt2, gives_stored_logits
from gptlet.formats.tensors import open_tensors, weights_metadata
from gptlet.formats.weights import count_parameters, empty_model, has_gpt2_weights, named_weights
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize
from gptlet.terminal import note, some

PREFIXES = re.compile(r"^(_orig_mod\.|module\.|transformer\.)+")  # of torch.compile, DDP and transformers


def load_model(stored: StoredModel, vocab_size: int) -> GPT:
    """In float32 on the CPU, for sampling and scoring. Rows past `vocab_size` are padding, and go."""
    config = replace(stored.config, vocab_size=min(vocab_size, stored.config.vocab_size))
    weights = _read_weights(stored, config.vocab_size)
    model = empty_model(config).eval()
    if _misfits(model, weights, stored):
        raise _other_code(stored)
    _fill(model, weights)
    del weights
    if not _computes_as_saved(model, stored):
        raise _other_code(stored)
    return model


def load_to_fine_tune(stored: StoredModel, config: GPTConfig, kind: type[GPT]) -> GPT:
    """Training can adapt the weights to other code, so it goes on from those that fit."""
    weights = _read_weights(stored, config.vocab_size)
    model = empty_model(config, kind)
    if misfits := _misfits(model, weights, stored):
        model = kind(config)
        initialize(model, classic=True)
        new = [name for name in misfits if name in named_weights(model)]
        afresh = f" These start afresh: {some(new, 3)}." if new else ""
        note(
            f"{stored.name} has other weights than the code in model/ makes.\n"
            f"Training goes on from the weights that fit, so it may start at a higher loss.{afresh}"
        )
    _fill(model, {name: weight for name, weight in weights.items() if name not in misfits})
    return model


def _fill(model: GPT, weights: dict[str, Tensor]) -> None:
    for name, weight in named_weights(model).items():
        if name in weights:
            weight.copy_(weights[name])


def _computes_as_saved(model: GPT, stored: StoredModel) -> bool:
    if stored.activation:
        return computes_gpt2(model, stored.activation)
    try:
        metadata = upgrade.weights_metadata(
            weights_metadata(stored.path), model.config.context, count_parameters(model)
        )
        return gives_stored_logits(model, metadata["logits"])
    except (KeyError, json.JSONDecodeError) as error:
        raise Error(
            f"{stored.name} is an edited model, and has lost the logits by which its code is recognised.\n"
            "Restore its model.safetensors, or train on from it with --init."
        ) from error


def _other_code(stored: StoredModel) -> Error:
    origin = "is plain GPT-2" if stored.activation else "was trained with an edited model"
    copy = stored.path / "code"
    if stored.activation:
        way_out = "Undo the edit, or put it behind a field of GPTConfig, so that one checkout runs both."
    elif (copy / "model").is_dir():
        way_out = f"Its own code is in {copy}. To use that in place of yours: cp -r {shlex.quote(str(copy))}/. ."
    elif copy.is_dir():
        way_out = f"Make its edit in model/. The code of the version that trained it is in {copy}."
    else:
        way_out = "Make its edit in model/."
    return Error(f"{stored.name} {origin}, but the code in model/ computes something else.\n{way_out}")


def _misfits(model: GPT, weights: dict[str, Tensor], stored: StoredModel) -> list[str]:
    """The weights that only one side has, or that differ in shape. If both sides are GPT-2, the files are at fault."""
    ours = {name: (weight.shape, weight.is_floating_point()) for name, weight in named_weights(model).items()}
    theirs = {name: (weight.shape, weight.is_floating_point()) for name, weight in weights.items()}
    misfits = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    if misfits and stored.activation and has_gpt2_weights(model):
        raise _damaged(stored, f"see {some(misfits, 3)}")
    return misfits


def _read_weights(stored: StoredModel, vocab_size: int) -> dict[str, Tensor]:
    """By our names, and laid out as ours are."""
    weights = {}
    for path in weight_files(stored):
        for name, weight in _read_file(stored, path).items():
            weights[PREFIXES.sub("", name)] = weight
    if stored.activation:
        weights = _gpt2s_own(weights, stored)
    if "wte.weight" in weights:
        weights["wte.weight"] = _resized(weights["wte.weight"], stored, vocab_size)
    return {name: flip(name, weight) for name, weight in weights.items()}


def _read_file(stored: StoredModel, path: Path) -> dict[str, Tensor]:
    if path == stored.path:
        return nanogpt_weights(path)
    if path.suffix != ".safetensors":
        return pickled_weights(path)
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def _gpt2s_own(weights: dict[str, Tensor], stored: StoredModel) -> dict[str, Tensor]:
    """Without the masks, the copy of the tied head and the heads for other tasks that files may hold."""
    masks = (".attn.bias", ".attn.masked_bias")
    weights = {name: weight for name, weight in weights.items() if not name.endswith(masks)}
    head = weights.pop("lm_head.weight", None)
    if head is None:
        is_tied = stored.values.get("tie_word_embeddings", True)
    else:
        wte = weights.setdefault("wte.weight", head)
        is_tied = head.shape == wte.shape and head.equal(wte)
    require(
        is_tied,
        f"{stored.name} is a variant of GPT-2 whose head is not tied (tie_word_embeddings). Run it with transformers.",
    )
    if other_heads := [name for name in weights if name.partition(".")[0] not in ("wte", "wpe", "h", "ln_f")]:
        note(f"{stored.name} also has weights for another task, which are left out: {some(other_heads, 3)}.")
        weights = {name: weight for name, weight in weights.items() if name not in other_heads}

    config = stored.config
    expected = (12 * config.n_layer * config.n_embd + config.vocab_size + config.context) * config.n_embd
    if sum(weight.numel() for weight in weights.values()) < expected / 2:  # before we allocate that shape
        raise _damaged(stored, "most are missing")
    return weights


def _resized(wte: Tensor, stored: StoredModel, vocab_size: int) -> Tensor:
    """Rows past `vocab_size` are padding, and go. Tokens with no row get the mean of the rest."""
    if wte.shape[:1] != (stored.config.vocab_size,) or not wte.is_floating_point():
        return wte  # which is then named as a misfit
    if vocab_size <= len(wte):
        return wte[:vocab_size]
    return torch.cat([wte, wte.mean(dim=0).expand(vocab_size - len(wte), -1)])


def _damaged(stored: StoredModel, fault: str) -> Error:
    return Error(
        f"the weights of {stored.name} do not fit the plain GPT-2 of its config.json: {fault}. Restore the files."
    )
