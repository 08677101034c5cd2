"""A model on disk: a Hugging Face GPT-2 folder, which is the only format there is."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gptlet.errors import Error, brief, require
from gptlet.files import read_json, replacing, write_json
from gptlet.hub import model_file
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.terminal import note

# The options of transformers' GPT-2 that change its arithmetic, and the values that mean plain GPT-2.
PLAIN: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
# Their name for each part of the shape, and its value where config.json leaves it out.
SHAPE = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768}


def _flip(name: str, weight: Tensor) -> Tensor:
    """The files keep a block's matrices as (in, out), and nn.Linear as (out, in)."""
    return weight.T if name.startswith("h.") and weight.ndim == 2 else weight


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {brief(error)}") from error
        os.chmod(draft, mode)  # safetensors leaves its files readable by their owner alone


@contextmanager
def open_tensors(path: Path, way_out: str = "Copy or download it again.") -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise Error(f"{path} is cut short or damaged ({brief(error)}). {way_out}") from error


def weights_metadata(folder: Path) -> dict[str, str]:
    if not (folder / "model.safetensors").is_file():
        return {}
    way_out = "Restore it or, in a run, delete it: gptlet train --out RUN then writes the latest weights."
    with open_tensors(folder / "model.safetensors", way_out) as file:
        return file.metadata() or {}


def code_hash() -> str:
    """People edit the model to experiment, and weights from other code may mean something else."""
    code = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("attention.py", "gpt.py"))
    return hashlib.sha256("".join(code).encode()).hexdigest()[:16]


def note_other_code(model: str) -> None:
    if weights_metadata(Path(model)).get("code_hash", code_hash()) != code_hash():
        note(f"{model} was made by other model code: another version of gptlet, or an edit of yours.")


def save_config(config: GPTConfig, eot: int, folder: Path) -> None:
    shape = (config.vocab_size, config.context, config.n_layer, config.n_head, config.n_embd)
    values = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **dict(zip(SHAPE, shape, strict=True)),
        **{name: allowed[0] for name, allowed in PLAIN.items()},
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": 0.0,
        "bos_token_id": eot,
        "eos_token_id": eot,
    }
    write_json(folder / "config.json", values)


def save_weights(model: GPT, folder: Path, metadata: dict[str, str]) -> None:
    tensors = {f"transformer.{name}": _flip(name, w) for name, w in model.state_dict().items()}
    save_tensors(tensors, folder / "model.safetensors", {"format": "pt", "code_hash": code_hash(), **metadata})


def load_config(model: str) -> GPTConfig:
    path = model_file(model, "config.json")
    if path is None:
        raise Error(f"{model} has no config.json. Name a run folder or a Hugging Face GPT-2 folder.")
    values = read_json(path)
    kind = values.get("model_type", "gpt2" if "n_embd" in values else "unknown")
    require(kind == "gpt2", f"{model} is another architecture ({kind}). gptlet runs GPT-2 models only.")
    shape = [values.get(name, default) for name, default in SHAPE.items()]
    require(
        all(type(n) is int and n > 0 for n in shape) and shape[4] % shape[3] == 0,
        f"{path} gives an impossible shape: {dict(zip(SHAPE, shape, strict=True))}. Correct it.",
    )
    for name, allowed in (PLAIN | {"n_inner": (None, 4 * shape[4])}).items():
        require(
            values.get(name, allowed[0]) in allowed,
            f"{model} is a variant of GPT-2 ({name} = {values.get(name)!r}) that gptlet would "
            "compute differently. Run it with transformers.",
        )
    return GPTConfig(*shape)


def weight_files(model: str) -> list[Path]:
    if whole := model_file(model, "model.safetensors"):
        return [whole]
    if index := model_file(model, "model.safetensors.index.json"):
        names = sorted({Path(name).name for name in read_json(index).get("weight_map", {}).values()})
        return [model_file(model, name) or index.with_name(name) for name in names]
    raise Error(
        f"{model} has no model.safetensors, and gptlet never opens pickled weights, which can run code.\n"
        "If it has a pytorch_model.bin that you trust, convert that with transformers' save_pretrained."
    )


class _SkipInitialization(TorchFunctionMode):
    """Drawing random weights that are about to be replaced takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def empty_model(config: GPTConfig) -> GPT:
    with _SkipInitialization():
        return GPT(config)


def load_model(model: str, vocab_size: int, dropout: float = 0.0) -> GPT:
    """Load float32 weights on the CPU. Rows past the tokenizer's `vocab_size` are padding, and go."""
    config = load_config(model)
    stored: dict[str, Tensor] = {}
    for path in weight_files(model):
        with open_tensors(path) as file:
            stored |= {name.removeprefix("transformer."): file.get_tensor(name) for name in file.keys()}
    require(
        vocab_size <= config.vocab_size,
        f"the tokenizer of {model} has {vocab_size:,} tokens, but its weights only "
        f"{config.vocab_size:,}. Restore the tokenizer files that it was trained with.",
    )
    masks = (".attn.bias", ".attn.masked_bias")
    stored = {name: _flip(name, w) for name, w in stored.items() if not name.endswith(masks)}
    head = stored.pop("lm_head.weight", None)
    if head is not None and not torch.equal(stored.setdefault("wte.weight", head), head):
        raise Error(f"{model} is a variant of GPT-2 whose head is not tied. Run it with transformers.")

    misfit = f"the weights of {model} do not fit the plain GPT-2 of its config.json"
    way_out = "Restore the files, or run it with the code that made it."
    enough = sum(w.numel() for w in stored.values()) * 2 > config.parameter_count
    require(enough, f"{misfit}: most are missing. {way_out}")  # before we allocate that shape
    gpt = empty_model(replace(config, vocab_size=vocab_size, dropout=dropout))
    if "wte.weight" in stored and len(stored["wte.weight"]) == config.vocab_size:
        stored["wte.weight"] = stored["wte.weight"][:vocab_size]
    found = {name: w.shape for name, w in stored.items() if w.is_floating_point()}
    wanted = {name: w.shape for name, w in gpt.state_dict().items()}
    odd = sorted(name for name in stored | wanted if found.get(name, 0) != wanted.get(name))
    require(not odd, f"{misfit}: see {', '.join(odd[:3])}. {way_out}")
    gpt.load_state_dict(stored)
    return gpt.eval()
