"""Save and load models in Hugging Face's format. An edited model is saved as "gptlet-edited", and not as "gpt2"."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gptlet.errors import Error, require
from gptlet.files import read_json, write_json
from gptlet.flags import checked
from gptlet.hub import WEIGHTS, model_folder
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.run.checkpoint import save_tensors
from gptlet.run.folder import open_tensors
from gptlet.run.weights import (
    Weights,
    computes_as_saved,
    empty_model,
    few_logits,
    gpt2_activation,
    has_gpt2_weights,
    merged_weights,
    named_weights,
)
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import note, some
from gptlet.tokens.tokenizer import Tokenizer

EDITED = "gptlet-edited"  # the model_type of a model that is not GPT-2
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
EXACT_GELUS = ("gelu", "gelu_python")
MASKS = (".attn.bias", ".attn.masked_bias")  # OpenAI's files hold the causal mask too
PLAIN: dict[str, tuple[Any, ...]] = {  # transformers' options that change the arithmetic, and what means plain GPT-2
    "activation_function": (*TANH_GELUS, *EXACT_GELUS),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True, False),  # the weights are checked instead
}


@dataclass(frozen=True)
class StoredModel:
    """A model on disk, as its config.json describes it."""

    name: str  # as the user gave it
    path: Path
    values: dict[str, Any]  # of config.json
    config: GPTConfig
    activation: str | None  # transformers' name for GPT-2's kind of GELU, or None for an edited model

    @property
    def is_gpt2(self) -> bool:
        """False if it was trained with an edit to model/ that changes the logits."""
        return self.activation is not None


def flip(name: str, weight: Tensor) -> Tensor:
    """Transpose a block's matrix. GPT-2's files keep it as (in, out), and nn.Linear as (out, in)."""
    return weight.T if name.startswith("h.") and weight.ndim == 2 else weight


def save_model(model: GPT, tokenizer: Tokenizer, folder: Path, metadata: dict[str, str], half: bool = False) -> bool:
    """Write model.safetensors and config.json, in float16 if `half`. Return whether the model is GPT-2."""
    weights, config = merged_weights(model), model.config
    activation = gpt2_activation(model, weights)
    values: dict[str, Any] = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    values |= {name: allowed[0] for name, allowed in PLAIN.items()} | {"activation_function": activation}
    if not activation:  # transformers only warns of another model_type, but it stops at an unknown activation
        values = {"model_type": EDITED, "activation_function": EDITED}
        metadata = metadata | {"logits": json.dumps(few_logits(model))}
    values |= {name: getattr(config, name) for name in ("vocab_size", "n_layer", "n_head", "n_embd", *MODEL_OPTIONS)}
    values |= {"n_positions": config.context, "n_ctx": config.context}  # llama.cpp's converter reads the second
    values["max_length"] = config.context  # or transformers' pipeline writes past the last position
    values |= {"embd_pdrop": config.dropout, "resid_pdrop": config.dropout, "attn_pdrop": 0.0}

    tensors = {f"transformer.{name}": flip(name, weight) for name, weight in weights.items()}
    if half:
        tensors = {name: weight.half() if weight.is_floating_point() else weight for name, weight in tensors.items()}
    save_tensors(tensors, folder / WEIGHTS, {"format": "pt", **metadata})
    write_json(folder / "config.json", values | tokenizer.start_and_end_ids())
    return activation is not None


def open_model(name: str) -> StoredModel:
    """Read a model's config.json. Its weights are not yet read, nor downloaded."""
    folder = model_folder(name, ["config.json"])
    return describe_model(name, folder, read_json(folder / "config.json"))


def describe_model(name: str, path: Path, values: dict[str, Any]) -> StoredModel:
    """Check the `values` of a config.json, and turn them into a GPTConfig."""
    kind, file = values.get("model_type"), path / "config.json"
    require(kind in ("gpt2", EDITED), f"{name} is another architecture ({kind}). gptlet runs GPT-2 models only.")
    shape: dict[str, Any] = {key: values.get(key) for key in ("vocab_size", "n_layer", "n_head", "n_embd")}
    shape["context"] = values.get("n_positions")
    if not all(type(n) is int and 0 < n < 2**31 for n in shape.values()) or shape["n_embd"] % shape["n_head"]:
        raise Error(f"{file} gives an impossible shape: {str(shape):.200}. Correct it.")
    options = checked(GPTConfig, {key: values[key] for key in MODEL_OPTIONS if key in values}, file)
    if kind == EDITED:
        return StoredModel(name, path, values, GPTConfig(**shape, **options), None)

    for key, allowed in (PLAIN | {"n_inner": (None, 4 * shape["n_embd"]), "quantization_config": (None,)}).items():
        if key not in MODEL_OPTIONS and values.get(key, allowed[0]) not in allowed:
            raise Error(f"{name} is a variant of GPT-2 ({key} = {values[key]!r}). Run it with transformers.")
    is_exact = values.get("activation_function") in EXACT_GELUS
    if "exact_gelu" in MODEL_OPTIONS:
        options["exact_gelu"] = is_exact
    return StoredModel(name, path, values, GPTConfig(**shape, **options), "gelu" if is_exact else "gelu_new")


def weights_file(name: str) -> Path:
    """The path of model.safetensors. For a hub model, this call downloads it."""
    return model_folder(name, [WEIGHTS]) / WEIGHTS


def read_weights(stored: StoredModel) -> Weights:
    """Read a model's weights, with the names and the layout that GPT uses."""
    with open_tensors(weights_file(stored.name)) as file:
        weights: dict[str, Tensor] = {key.removeprefix("transformer."): file.get_tensor(key) for key in file.keys()}
    return {name: flip(name, w) for name, w in weights.items() if not (stored.is_gpt2 and name.endswith(MASKS))}


def load_model(stored: StoredModel, weights: Weights, metadata: dict[str, str]) -> GPT:
    """Build a GPT from stored weights, in float32 on the CPU. Refuse if model/ now gives other logits with them."""
    model, misfits = _filled_model(stored, weights, stored.config, GPT)
    weights.clear()  # to free their memory
    logits = metadata.get("logits", "")
    require(stored.is_gpt2 or logits, f"{stored.name} has lost its edit's logits. Train on with --init.")
    if misfits or not computes_as_saved(model.eval(), stored.activation, logits):
        cause = f"the code in model/ computes something else than {stored.name}"
        code = stored.path / "code"  # a run has this, and an export does not
        way_out = f"Its own code is in {code}." if code.is_dir() else "Restore the edit that it was saved with."
        require(stored.is_gpt2, f"{cause}, an edited model. {way_out}")
        raise Error(f"{cause}, which is plain GPT-2. Undo the edit, or put it behind a field of GPTConfig.")
    return model


def load_to_fine_tune(stored: StoredModel, weights: Weights, config: GPTConfig, kind: type[GPT]) -> GPT:
    """Build a GPT from the stored weights that fit model/. Any others start at random, and are trained."""
    model, misfits = _filled_model(stored, weights, config, kind)
    if misfits:
        note(f"{stored.name} has other weights than the code in model/ makes: {some(misfits, 3)}. Those start afresh.")
    return model


def _filled_model(stored: StoredModel, weights: Weights, config: GPTConfig, kind: type[GPT]) -> tuple[GPT, list[str]]:
    """Return a GPT with the weights copied in, and the names of those that are missing, extra or misshapen."""
    damaged = f"the weights of {stored.name} do not fit the plain GPT-2 of its config.json"
    expected = (12 * config.n_layer * config.n_embd + config.vocab_size + config.context) * config.n_embd
    has_enough = not stored.is_gpt2 or sum(weight.numel() for weight in weights.values()) >= expected / 2
    require(has_enough, f"{damaged}: most are missing. Restore the files.")  # before that shape is allocated
    model = empty_model(config, kind)
    ours = {name: (weight.shape, weight.is_floating_point()) for name, weight in named_weights(model).items()}
    theirs = {name: (weight.shape, weight.is_floating_point()) for name, weight in weights.items()}
    misfits = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    if misfits:
        require(not (stored.is_gpt2 and has_gpt2_weights(model)), f"{damaged}: see {some(misfits, 3)}. Restore it.")
        model = kind(config)
    for name, weight in named_weights(model).items():
        if name not in misfits:
            weight.copy_(weights[name])
    return model, misfits
