"""A model on disk: a Hugging Face folder, which claims to be GPT-2 only if it is."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.errors import Error, require
from gptlet.files import read_json, user_path, write_json
from gptlet.formats.fingerprint import has_gpt2_weights, matches, tiny_logits
from gptlet.formats.tensors import open_tensors, read_metadata, save_tensors
from gptlet.formats.weights import empty_model, named_weights
from gptlet.hub import model_file
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize
from gptlet.parsing import checked, flag
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import note

EDITED = "gptlet-edited"  # the model_type of a model that is not GPT-2
# The options of transformers' GPT-2 that change its arithmetic, and the values that mean plain GPT-2.
PLAIN: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
# Their name for each part of the shape, and its value where config.json leaves it out.
SHAPE = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768}
OUR_SHAPE = ("vocab_size", "context", "n_layer", "n_head", "n_embd")


def _flip(name: str, weight: Tensor) -> Tensor:
    """The files keep a block's matrices as (in, out), and nn.Linear as (out, in)."""
    return weight.T if name.startswith("h.") and weight.ndim == 2 else weight


def save_config(config: GPTConfig, activation: str | None, eot: int, folder: Path) -> None:
    """`activation` is GPT-2's kind of GELU, or None for a model that is not GPT-2."""
    shape = [getattr(config, name) for name in OUR_SHAPE]
    # GPT2LMHeadModel only warns of another model_type, but it stops at an activation that it does not know.
    claim: dict[str, Any] = {"model_type": EDITED, "activation_function": EDITED}
    if activation:
        claim = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        claim |= {name: allowed[0] for name, allowed in PLAIN.items()} | {"activation_function": activation}
    values = {
        **claim,
        **dict(zip(SHAPE, shape, strict=True)),
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": 0.0,
        "bos_token_id": eot,
        "eos_token_id": eot,
        **{name: getattr(config, name) for name in MODEL_OPTIONS},
    }
    write_json(folder / "config.json", values)


def save_weights(model: GPT, folder: Path, metadata: dict[str, str]) -> None:
    tensors = {f"transformer.{name}": _flip(name, weight) for name, weight in named_weights(model).items()}
    save_tensors(tensors, folder / "model.safetensors", {"format": "pt", **metadata})


def _config_values(name: str) -> dict[str, Any]:
    path = model_file(name, "config.json")
    if path is None:
        raise Error(f"{name} has no config.json. Name a run folder or a Hugging Face GPT-2 folder.")
    return read_json(path)


def claimed_activation(name: str) -> str | None:
    """The GELU of a folder that claims to be GPT-2, and None for an edited model."""
    values = _config_values(name)
    if values.get("model_type") == EDITED:
        return None
    return "gelu" if values.get("activation_function") == "gelu" else "gelu_new"


def load_config(name: str) -> GPTConfig:
    values, path = _config_values(name), model_file(name, "config.json")
    kind = values.get("model_type", "gpt2" if "n_embd" in values else "unknown")
    require(kind in ("gpt2", EDITED), f"{name} is another architecture ({kind}). gptlet runs GPT-2 models only.")
    shape = [values.get(key, default) for key, default in SHAPE.items()]
    require(
        all(type(n) is int and 0 < n < 2**31 for n in shape) and shape[4] % shape[3] == 0,
        f"{path} gives an impossible shape: {str(dict(zip(SHAPE, shape, strict=True))):.200}. Correct it.",
    )
    options = checked(GPTConfig, {key: values[key] for key in MODEL_OPTIONS if key in values}, file=path)
    if kind == "gpt2":
        for key, allowed in (PLAIN | {"n_inner": (None, 4 * shape[4])}).items():
            require(
                key in options or values.get(key, allowed[0]) in allowed,
                f"{name} is a variant of GPT-2 ({key} = {values.get(key)!r}) that gptlet would "
                "compute differently. Run it with transformers.",
            )
        if "exact_gelu" in MODEL_OPTIONS:
            options["exact_gelu"] = claimed_activation(name) == "gelu"
    return GPTConfig(**dict(zip(OUR_SHAPE, shape, strict=True)), **options)


def weight_files(name: str) -> list[Path]:
    if whole := model_file(name, "model.safetensors"):
        return [whole]
    if index := model_file(name, "model.safetensors.index.json"):
        files = sorted({Path(file).name for file in read_json(index).get("weight_map", {}).values()})
        return [model_file(name, file) or index.with_name(file) for file in files]
    raise Error(
        f"{name} has no model.safetensors, and gptlet never opens pickled weights, which can run code.\n"
        "If it has a pytorch_model.bin that you trust, convert that with transformers' save_pretrained."
    )


def _read_weights(name: str, vocab_size: int) -> dict[str, Tensor]:
    """By our names. Rows past the tokenizer's `vocab_size` are padding, and go."""
    config, stored = load_config(name), dict[str, Tensor]()
    for path in weight_files(name):
        with open_tensors(path) as file:
            stored |= {key.removeprefix("transformer."): file.get_tensor(key) for key in file.keys()}
    require(
        vocab_size <= config.vocab_size,
        f"the tokenizer of {name} has {vocab_size:,} tokens, but its weights only "
        f"{config.vocab_size:,}. Restore the tokenizer files that it was trained with.",
    )
    if claimed_activation(name):
        stored = {key: w for key, w in stored.items() if not key.endswith((".attn.bias", ".attn.masked_bias"))}
        head = stored.pop("lm_head.weight", None)
        if head is not None and not torch.equal(stored.setdefault("wte.weight", head), head):
            raise Error(f"{name} is a variant of GPT-2 whose head is not tied. Run it with transformers.")
        wanted = (12 * config.n_layer * config.n_embd + config.vocab_size + config.context) * config.n_embd
        if 2 * sum(weight.numel() for weight in stored.values()) < wanted:  # before we allocate that shape
            raise _damaged(name, "most are missing")
        if len(stored.get("wte.weight", ())) == config.vocab_size:
            stored["wte.weight"] = stored["wte.weight"][:vocab_size]
    return {key: _flip(key, weight) for key, weight in stored.items()}


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _damaged(name: str, fault: str) -> Error:
    return Error(f"the weights of {name} do not fit the plain GPT-2 of its config.json: {fault}. Restore the files.")


def _misfits(model: GPT, stored: dict[str, Tensor]) -> list[str]:
    """The weights that only one side has, or that differ in shape."""
    ours, theirs = (
        {key: (weight.shape, weight.is_floating_point()) for key, weight in weights.items()}
        for weights in (named_weights(model), stored)
    )
    return sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))


def _load(name: str, config: GPTConfig, kind: type[GPT]) -> tuple[GPT, str, list[str]]:
    """The model, in float32 on the CPU. If it computes something else than it did, also why, and the misfits."""
    stored, activation = _read_weights(name, config.vocab_size), claimed_activation(name)
    model, tiny = empty_model(config, kind), tiny_logits(config, kind)
    if misfits := _misfits(model, stored):
        if activation and has_gpt2_weights(model):
            raise _damaged(name, f"see {_some(misfits)}")
        model = kind(config)
        initialize(model, classic=True)
    for key, weight in named_weights(model).items():
        if key not in misfits:
            weight.copy_(stored[key])
    del stored

    saved = read_metadata(weight_files(name)[0], "Copy or download it again.").get("fingerprint")
    if not misfits and matches(model.eval(), tiny, saved, activation):
        return model, "", []
    changed = [flag(key) for key in MODEL_OPTIONS if getattr(config, key) != getattr(load_config(name), key)]
    culprit = f"with {', '.join(changed)} the model" if changed else "the code in gptlet/model/ now"
    origin = "is plain GPT-2" if activation else "was trained with an edited model"
    return model, f"{name} {origin}, but {culprit} computes something else", misfits


def load_model(name: str, vocab_size: int) -> GPT:
    """For sampling and scoring, which other code would get wrong."""
    with torch.random.fork_rng(devices=[]):
        model, difference, _ = _load(name, replace(load_config(name), vocab_size=vocab_size), GPT)
    if not difference:
        return model
    copy, way_out = user_path(name) / "code", "Use the code that made it."
    if claimed_activation(name):
        way_out = "Undo the edit, or put it behind a field of GPTConfig, so that one checkout runs both."
    elif copy.is_dir():
        way_out = f"Its own code is in {copy}. To use that in place of yours: cp -r {shlex.quote(str(copy))}/. ."
    raise Error(f"{difference}.\n{way_out}")


def load_to_fine_tune(name: str, config: GPTConfig, kind: type[GPT]) -> GPT:
    """Training can adapt the weights to other code."""
    model, difference, misfits = _load(name, config, kind)
    if difference:
        new = [key for key in misfits if key in named_weights(model)]
        afresh = f" These start afresh: {_some(new)}." if new else ""
        note(f"{difference}.\nTraining goes on from the weights that fit, so it may start at a higher loss.{afresh}")
    return model
