"""Open a model: a Hugging Face folder or hub id, or nanoGPT's checkpoint, read as if it were such a folder."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import NoTokenizer, load_tokenizer
from gptlet.errors import Error, require
from gptlet.files import read_json, user_path
from gptlet.formats.fingerprint import has_gpt2_weights, matches, tiny_logits
from gptlet.formats.pickles import nanogpt_config, nanogpt_weights, pickled_weights
from gptlet.formats.tensors import open_tensors, read_metadata
from gptlet.formats.weights import empty_model, named_weights
from gptlet.hub import model_file, nanogpt_file
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize
from gptlet.parsing import checked, flag
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import note

EDITED = "gptlet-edited"  # the model_type of a model that is not GPT-2
EXACT = ("gelu", "gelu_python")  # its names for the exact GELU
# The options of transformers' GPT-2 that change its arithmetic, and the values that mean plain GPT-2.
PLAIN: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate", *EXACT),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True, False),  # the weights are checked instead
}
# Their name for each part of the shape, and its value where config.json leaves it out.
SHAPE = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768}
ALIASES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}  # which win over those
ALIASES |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
OUR_SHAPE = ("vocab_size", "context", "n_layer", "n_head", "n_embd")

PREFIXES = re.compile(r"^(_orig_mod\.|module\.|transformer\.)+")  # of torch.compile, DDP and transformers


def flip(name: str, weight: Tensor) -> Tensor:
    """The files keep a block's matrices as (in, out), and nn.Linear as (out, in)."""
    return weight.T if name.startswith("h.") and weight.ndim == 2 else weight


def config_values(name: str) -> dict[str, Any]:
    if checkpoint := nanogpt_file(name):
        return nanogpt_config(checkpoint)
    path = model_file(name, "config.json")
    if path is None:
        raise Error(f"{name} has no config.json. Name a run folder or a Hugging Face GPT-2 folder.")
    values = read_json(path)
    return values | {
        ours: values[alias] for alias, ours in ALIASES.items() if alias in values.keys() - {*MODEL_OPTIONS}
    }


def claimed_activation(name: str) -> str | None:
    """The GELU of a folder that claims to be GPT-2, and None for an edited model."""
    values = config_values(name)
    if values.get("model_type") == EDITED:
        return None
    return "gelu" if values.get("activation_function") in EXACT else "gelu_new"


def load_config(name: str) -> GPTConfig:
    values, path = config_values(name), nanogpt_file(name) or model_file(name, "config.json")
    kind = values.get("model_type", "gpt2" if "n_embd" in values else "unknown")
    require(kind in ("gpt2", EDITED), f"{name} is another architecture ({kind}). gptlet runs GPT-2 models only.")
    shape = [values.get(key, default) for key, default in SHAPE.items()]
    require(
        all(type(n) is int and 0 < n < 2**31 for n in shape) and shape[4] % shape[3] == 0,
        f"{path} gives an impossible shape: {str(dict(zip(SHAPE, shape, strict=True))):.200}. Correct it.",
    )
    options = checked(GPTConfig, {key: values[key] for key in MODEL_OPTIONS if key in values}, file=path)
    if kind == "gpt2":
        for key, allowed in (PLAIN | {"n_inner": (None, 4 * shape[4]), "quantization_config": (None,)}).items():
            require(
                key in options or values.get(key, allowed[0]) in allowed,
                f"{name} is a variant of GPT-2 ({key} = {values.get(key)!r}) that gptlet would "
                "compute differently. Run it with transformers.",
            )
        if "exact_gelu" in MODEL_OPTIONS:
            options["exact_gelu"] = claimed_activation(name) == "gelu"
    return GPTConfig(**dict(zip(OUR_SHAPE, shape, strict=True)), **options)


def weight_files(name: str) -> list[Path]:
    """The first kind that it has, in transformers' order. Of a hub model, no other is downloaded."""
    if checkpoint := nanogpt_file(name):
        return [checkpoint]
    kinds = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    named = config_values(name).get("transformers_weights")
    for kind in [Path(str(named)).name] if named else kinds:
        path = model_file(name, kind)
        if path and path.suffix != ".json":
            return [path]
        if path:
            shards = read_json(path).get("weight_map")
            require(isinstance(shards, dict) and shards, f"{path} names no files. Restore it from a copy.")
            files = sorted({Path(str(file)).name for file in (shards or {}).values()})
            return [model_file(name, file) or path.with_name(file) for file in files]
    raise Error(f"{name} has no model.safetensors or pytorch_model.bin. Name a folder that has the weights.")


def _read_file(name: str, path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return nanogpt_weights(path) if nanogpt_file(name) else pickled_weights(path)
    with open_tensors(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}


def _read_weights(name: str, vocab_size: int) -> dict[str, Tensor]:
    """By our names. Rows past `vocab_size` are padding, and go. Tokens with no row get the mean of the rest."""
    config = load_config(name)
    stored = {PREFIXES.sub("", key): w for path in weight_files(name) for key, w in _read_file(name, path).items()}
    if claimed_activation(name):
        stored = {key: w for key, w in stored.items() if not key.endswith((".attn.bias", ".attn.masked_bias"))}
        head = stored.pop("lm_head.weight", None)
        if head is None:
            is_tied = config_values(name).get("tie_word_embeddings", True)
        else:
            is_tied = head.shape == stored.setdefault("wte.weight", head).shape and head.equal(stored["wte.weight"])
        require(
            is_tied,
            f"{name} is a variant of GPT-2 whose head is not tied (tie_word_embeddings). Run it with transformers.",
        )
        if other_heads := [key for key in stored if key.partition(".")[0] not in ("wte", "wpe", "h", "ln_f")]:
            note(f"{name} also has weights for another task, which are left out: {_some(other_heads)}.")
            stored = {key: weight for key, weight in stored.items() if key not in other_heads}
        wanted = (12 * config.n_layer * config.n_embd + config.vocab_size + config.context) * config.n_embd
        if 2 * sum(weight.numel() for weight in stored.values()) < wanted:  # before we allocate that shape
            raise _damaged(name, "most are missing")
        wte = stored.get("wte.weight", torch.zeros(0))
        if wte.shape[:1] == (config.vocab_size,) and wte.is_floating_point():
            new_rows = wte.mean(dim=0).expand(max(0, vocab_size - len(wte)), -1)
            stored["wte.weight"] = torch.cat([wte, new_rows]) if len(new_rows) else wte[:vocab_size]
    return {key: flip(key, weight) for key, weight in stored.items()}


def tokenizer_for(name: str, other: str | None) -> Tokenizer:
    """The model's own tokenizer or, if it has none, that of `other`."""
    rows = load_config(name).vocab_size  # first, since it tells best whether this is a GPT-2 at all
    tokenizer = load_tokenizer(other or name)
    if other:
        with suppress(NoTokenizer):
            own = load_tokenizer(name)
            require(own.hash == tokenizer.hash, f"{name} only understands its own tokenizer. Leave --tokenizer out.")
            tokenizer = own
    # People add a padding token and leave the model as it is.
    without_rows = {token for token, index in tokenizer.vocab.items() if index >= rows}
    require(
        without_rows <= tokenizer.added.keys() and tokenizer.eot < rows,
        f"the tokenizer of {other or name} has {tokenizer.vocab_size:,} tokens, but its weights only "
        f"{rows:,}. Use the tokenizer that it was trained with.",
    )
    return tokenizer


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

    first = weight_files(name)[0]
    saved = read_metadata(first, "Copy it again.").get("fingerprint") if first.suffix == ".safetensors" else None
    if not misfits and matches(model.eval(), tiny, saved, activation):
        return model, "", []
    changed = [flag(key) for key in MODEL_OPTIONS if getattr(config, key) != getattr(load_config(name), key)]
    culprit = f"with {', '.join(changed)} the model" if changed else "the code in gptlet/model/ now"
    origin = "is plain GPT-2" if activation else "was trained with an edited model"
    return model, f"{name} {origin}, but {culprit} computes something else", misfits


def load_model(name: str, vocab_size: int) -> GPT:
    """For sampling and scoring, which other code would get wrong."""
    with torch.random.fork_rng(devices=[]):
        config = load_config(name)
        model, difference, _ = _load(name, replace(config, vocab_size=min(vocab_size, config.vocab_size)), GPT)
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
