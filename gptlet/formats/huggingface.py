"""What a MODEL says of itself: a Hugging Face folder or hub id, or nanoGPT's checkpoint as if it were such a folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gptlet.errors import Error, require
from gptlet.files import read_json
from gptlet.flags import checked
from gptlet.formats.hub import model_folder, nanogpt_file
from gptlet.formats.pickles import nanogpt_config
from gptlet.formats.tokenizer_files import NoTokenizer, load_tokenizer
from gptlet.model.config import GPTConfig
from gptlet.settings import MODEL_OPTIONS
from gptlet.tokens.tokenizer import Tokenizer

EDITED = "gptlet-edited"  # the model_type of a model that is not GPT-2
EXACT = ("gelu", "gelu_python")  # transformers' names for the exact GELU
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


@dataclass(frozen=True)
class StoredModel:
    name: str  # as the user gave it
    path: Path  # its folder, or nanoGPT's checkpoint
    values: dict[str, Any]  # of config.json
    config: GPTConfig
    activation: str | None  # the GELU of a model that says it is GPT-2, and None for an edited one


def open_model(name: str) -> StoredModel:
    """Its weights are not yet read, nor downloaded."""
    if path := nanogpt_file(name):
        file, values = path, nanogpt_config(path)
    else:
        path = model_folder(name, ["config.json"])
        file = path / "config.json"
        require(
            not (path / "adapter_config.json").exists(),
            f"{name} is a PEFT adapter, which gptlet cannot apply. Merge it into its base with peft's "
            "merge_and_unload(), and save that to a folder of its own.",
        )
        if not file.is_file():
            require(not (path / "run.toml").exists(), f"{name} has no config.json, since it has not yet saved a model.")
            raise Error(f"{name} has no config.json. Name a run folder or a Hugging Face GPT-2 folder.")
        values = read_json(file)
    for alias, key in ALIASES.items():
        if alias in values and alias not in MODEL_OPTIONS:
            values[key] = values[alias]

    kind = values.get("model_type", "gpt2" if "n_embd" in values else "unknown")
    require(kind in ("gpt2", EDITED), f"{name} is another architecture ({kind}). gptlet runs GPT-2 models only.")
    shape = _shape(values, file)
    options = checked(GPTConfig, {key: values[key] for key in MODEL_OPTIONS if key in values}, file=file)
    activation = None
    if kind == "gpt2":
        _require_plain(name, values, shape["n_embd"])
        activation = "gelu" if values.get("activation_function") in EXACT else "gelu_new"
        if "exact_gelu" in MODEL_OPTIONS:
            options["exact_gelu"] = activation == "gelu"
    return StoredModel(name, path, values, GPTConfig(**shape, **options), activation)


def _shape(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """By GPTConfig's names."""
    shape = {key: values.get(key, default) for key, default in SHAPE.items()}
    are_sizes = all(type(number) is int and 0 < number < 2**31 for number in shape.values())
    require(
        are_sizes and shape["n_embd"] % shape["n_head"] == 0,
        f"{file} gives an impossible shape: {str(shape):.200}. Correct it.",
    )
    shape["context"] = shape.pop("n_positions")
    return shape


def _require_plain(name: str, values: dict[str, Any], n_embd: int) -> None:
    for key, allowed in (PLAIN | {"n_inner": (None, 4 * n_embd), "quantization_config": (None,)}).items():
        require(
            key in MODEL_OPTIONS or values.get(key, allowed[0]) in allowed,
            f"{name} is a variant of GPT-2 ({key} = {values.get(key)!r}) that gptlet would "
            "compute differently. Run it with transformers.",
        )


def weight_files(stored: StoredModel) -> list[Path]:
    """The first kind that it has, in transformers' order. Of a hub model, no other is downloaded."""
    if stored.path.is_file():
        return [stored.path]
    names = ["model.safetensors", "pytorch_model.bin"]
    if named := stored.values.get("transformers_weights"):
        names = [Path(str(named)).name.removesuffix(".index.json")]
    for name in names:
        index = f"{name}.index.json"
        folder = model_folder(stored.name, [name, index])
        if (folder / name).is_file():
            return [folder / name]
        if (folder / index).is_file():
            shards = read_json(folder / index).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise Error(f"{folder / index} names no files. Restore it from a copy.")
            files = sorted({Path(str(file)).name for file in shards.values()})
            return [model_folder(stored.name, [file]) / file for file in files]
    raise Error(f"{stored.name} has no model.safetensors or pytorch_model.bin. Name a folder that has the weights.")


def tokenizer_for(stored: StoredModel, other: str | None) -> Tokenizer:
    """The model's own tokenizer or, if it has none, that of `other`."""
    name, rows = stored.name, stored.config.vocab_size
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


def flip(name: str, weight: Tensor) -> Tensor:
    """The files keep a block's matrices as (in, out), and nn.Linear as (out, in)."""
    return weight.T if name.startswith("h.") and weight.ndim == 2 else weight
