"""Open any GPT-2: a Hugging Face folder or hub id, or nanoGPT's checkpoint as if it were such a folder."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gptlet.errors import Error, require
from gptlet.files import read_json
from gptlet.hub import model_folder
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.run.folder import model_metadata, open_tensors
from gptlet.run.huggingface import MASKS, StoredModel, describe_model, flip, load_model
from gptlet.run.weights import Weights, count_parameters, outline_of
from gptlet.settings import MODEL_OPTIONS
from gptlet.toolbox.models.pickles import nanogpt_config, nanogpt_file, nanogpt_weights, pickled_weights
from gptlet.toolbox.models.tokenizer import FullTokenizer, NoTokenizer, load_any_tokenizer

# Their name for each part of the shape, and its value where config.json leaves it out.
SHAPE = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768}
ALIASES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}  # which win over those
ALIASES |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
PREFIXES = re.compile(r"^(_orig_mod\.|module\.|transformer\.)+")  # of torch.compile, DDP and transformers


def open_any_model(name: str) -> StoredModel:
    """Its weights are not yet read, nor downloaded."""
    if path := nanogpt_file(name):
        values = nanogpt_config(path)
    else:
        path = model_folder(name, ["config.json"])
        is_adapter = (path / "adapter_config.json").exists()
        require(not is_adapter, f"{name} is a PEFT adapter. Merge it into its base, with peft's merge_and_unload().")
        require((path / "config.json").is_file(), f"{name} has no config.json. Name a folder that holds a model.")
        values = read_json(path / "config.json")
    for alias, key in ALIASES.items():
        if alias in values and alias not in MODEL_OPTIONS:
            values[key] = values[alias]
    return describe_model(name, path, SHAPE | {"model_type": "gpt2" if "n_embd" in values else "unknown"} | values)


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
            files = sorted({Path(file).name for file in read_json(folder / index).get("weight_map", {}).values()})
            return [model_folder(stored.name, [file]) / file for file in files]
    raise Error(f"{stored.name} has no model.safetensors or pytorch_model.bin. Name a folder that has the weights.")


def tokenizer_of_model(stored: StoredModel, other: str | None) -> FullTokenizer:
    """The model's own tokenizer or, if it has none, that of `other`."""
    name, rows = stored.name, stored.config.vocab_size
    tokenizer = load_any_tokenizer(other or name)
    if other:
        with suppress(NoTokenizer):
            own = load_any_tokenizer(name)
            require(own.hash == tokenizer.hash, f"{name} only understands its own tokenizer. Leave --tokenizer out.")
            tokenizer = own
    fits = tokenizer.fits(rows)
    require(fits, f"{name} has {tokenizer.vocab_size:,} tokens, but its weights only {rows:,}. Use its own tokenizer.")
    return tokenizer


def load_any_model(stored: StoredModel, vocab_size: int) -> GPT:
    """In float32 on the CPU, for sampling and scoring. Rows past `vocab_size` are padding, and go."""
    config = replace(stored.config, vocab_size=min(vocab_size, stored.config.vocab_size))
    weights = read_any_weights(stored, config.vocab_size)
    metadata = {} if stored.is_gpt2 else _with_stored_logits(model_metadata(stored.path), config)
    return load_model(replace(stored, config=config), weights, metadata)


def read_any_weights(stored: StoredModel, vocab_size: int) -> Weights:
    """By our names, and laid out as ours are."""
    weights = {}
    for path in weight_files(stored):
        for name, weight in _read_file(stored, path).items():
            weights[PREFIXES.sub("", name)] = weight
    if stored.is_gpt2:
        weights = _gpt2s_own(weights, stored)
    if "wte.weight" in weights:
        weights["wte.weight"] = _resized(weights["wte.weight"], stored, vocab_size)
    return {name: flip(name, weight) for name, weight in weights.items()}


def _read_file(stored: StoredModel, path: Path) -> Weights:
    if path == stored.path:
        return nanogpt_weights(path)
    if path.suffix != ".safetensors":
        return pickled_weights(path)
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def _gpt2s_own(weights: Weights, stored: StoredModel) -> Weights:
    """Without the masks, the copy of the tied head and the heads for other tasks that files may hold."""
    head = weights.pop("lm_head.weight", None)
    if head is None:
        is_tied = stored.values.get("tie_word_embeddings", True)
    else:
        is_tied = head.equal(weights.setdefault("wte.weight", head).to(head.dtype))
    require(is_tied, f"{stored.name} is a variant of GPT-2 whose head is not tied. Run it with transformers.")
    names = [name for name in weights if name.startswith(("wte.", "wpe.", "h.", "ln_f.")) and not name.endswith(MASKS)]
    return {name: weights[name] for name in names}


def _resized(wte: Tensor, stored: StoredModel, vocab_size: int) -> Tensor:
    """Rows past `vocab_size` are padding, and go. Tokens with no row get the mean of the rest."""
    if wte.shape[:1] != (stored.config.vocab_size,) or not wte.is_floating_point():
        return wte  # which is then named as a misfit
    if vocab_size <= len(wte):
        return wte[:vocab_size]
    return torch.cat([wte, wte.mean(dim=0).expand(vocab_size - len(wte), -1)])


def _with_stored_logits(metadata: dict[str, str], config: GPTConfig) -> dict[str, str]:
    """An edited model of 0.2 has the logits of one position, after as many tokens as were quick."""
    if "fingerprint" not in metadata:
        return metadata
    length = min(config.context, max(16, 2**29 // count_parameters(outline_of(config))), 1024)
    logits = json.loads(metadata["fingerprint"])["own"]
    return metadata | {"logits": json.dumps({"positions": [length - 1], "logits": [logits]})}
