"""Write a Hugging Face folder, which claims to be GPT-2 only if it is."""

from pathlib import Path
from typing import Any

from gptlet.files import write_json
from gptlet.formats.generation import Generation
from gptlet.formats.huggingface import EDITED, PLAIN, flip
from gptlet.formats.reference import gpt2_activation, logits_to_store
from gptlet.formats.tensors import save_tensors
from gptlet.formats.tokenizer_files import save_tokenizer
from gptlet.formats.weights import named_weights
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.settings import MODEL_OPTIONS
from gptlet.tokens.tokenizer import Tokenizer


def save_config(config: GPTConfig, activation: str | None, token_ids: dict[str, Any], folder: Path) -> None:
    """`activation` is GPT-2's kind of GELU, or None for a model that is not GPT-2."""
    values: dict[str, Any]
    if activation:
        values = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        values |= {name: allowed[0] for name, allowed in PLAIN.items()}
        values["activation_function"] = activation
    else:  # GPT2LMHeadModel only warns of another model_type, but it stops at an activation that it does not know
        values = {"model_type": EDITED, "activation_function": EDITED}
    values |= {
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": 0.0,
        "n_ctx": config.context,  # llama.cpp's converter reads this
        **token_ids,
        **{name: getattr(config, name) for name in MODEL_OPTIONS},
    }
    write_json(folder / "config.json", values)


def save_weights(
    model: GPT, activation: str | None, folder: Path, metadata: dict[str, str], half: bool = False
) -> None:
    tensors = {f"transformer.{name}": flip(name, weight) for name, weight in named_weights(model).items()}
    if half:
        tensors = {name: weight.half() if weight.is_floating_point() else weight for name, weight in tensors.items()}
    if not activation:
        metadata = metadata | {"logits": logits_to_store(model)}
    save_tensors(tensors, folder / "model.safetensors", {"format": "pt", **metadata})


def write_model(
    model: GPT, tokenizer: Tokenizer, generation: Generation, folder: Path, metadata: dict[str, str], half: bool = False
) -> None:
    """All of a model's files, into an empty folder."""
    activation = gpt2_activation(model)
    token_ids = generation.token_ids(tokenizer.eot)
    if tokenizer.form == "lines":
        token_ids["bos_token_id"] = tokenizer.eot
    save_tokenizer(tokenizer, folder)
    save_config(model.config, activation, token_ids, folder)
    write_json(folder / "generation_config.json", token_ids | {"pad_token_id": tokenizer.eot} | generation.settings)
    save_weights(model, activation, folder, metadata, half)
