"""Write a Hugging Face folder, which claims to be GPT-2 only if it is."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from gptlet.errors import require
from gptlet.files import draft_folder, locked_beside, write_json, write_text
from gptlet.formats.card import model_card
from gptlet.formats.generation import Generation
from gptlet.formats.huggingface import EDITED, PLAIN, flip
from gptlet.formats.reference import gpt2_activation, logits_to_store
from gptlet.formats.tensors import require_utf8, save_tensors, weights_metadata
from gptlet.formats.tokenizer_files import save_tokenizer
from gptlet.formats.weights import named_weights
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import note
from gptlet.tokens.tokenizer import Tokenizer

CARD = "README.md"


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


def save_model(
    model: GPT,
    tokenizer: Tokenizer,
    generation: Generation,
    folder: Path,
    metadata: dict[str, str] | None = None,
    card_facts: dict[str, object] | None = None,  # of its training. With None it gets no card
    half: bool = False,  # this rounds the model's own weights too
) -> None:
    """A whole model outside a run. The folder may be new or empty, or hold only a model that was saved in this way."""
    require_utf8(folder)
    require(not (folder / "run.toml").exists(), f"{folder} is a run, and is never written over. Choose another folder.")
    if half:  # so that an edited model's stored logits are those of the stored weights
        for weight in named_weights(model).values():
            weight.copy_(weight.half() if weight.is_floating_point() else weight)
    activation = gpt2_activation(model)
    card = ""
    if card_facts is not None:
        card = model_card(model, tokenizer.form, bool(activation), folder.resolve().name, card_facts)
    token_ids = generation.token_ids(tokenizer.eot)
    with locked_beside(folder), draft_folder(folder.resolve()) as draft:
        save_tokenizer(tokenizer, draft)
        save_config(model.config, activation, token_ids, draft)
        write_json(draft / "generation_config.json", token_ids | {"pad_token_id": tokenizer.eot} | generation.settings)
        save_weights(model, activation, draft, (metadata or {}) | {"card": _digest(card.encode())}, half)
        _replace_export(draft, folder, card)


def _replace_export(draft: Path, folder: Path, card: str) -> None:
    there = {path.name for path in folder.glob("[!.]*")}
    has_only_our_files = there <= {CARD, *os.listdir(draft)}
    earlier_card = weights_metadata(folder).get("card") if has_only_our_files else None
    require(
        (earlier_card or not there) and not folder.is_file(),
        f"{folder} holds something else. Choose a new or empty folder.",
    )
    if CARD in there and _digest((folder / CARD).read_bytes()) != earlier_card:
        note(f"{folder / CARD} has been edited, so it stays as it is.")
    elif card:
        write_text(draft / CARD, card)
    else:
        (folder / CARD).unlink(missing_ok=True)  # it told of other weights

    folder.mkdir(exist_ok=True)
    (folder / "config.json").unlink(missing_ok=True)  # nothing opens a folder without it, so it goes in last
    first_to_last = {"model.safetensors": 0, "config.json": 2}
    for name in sorted(os.listdir(draft), key=lambda name: first_to_last.get(name, 1)):
        shutil.move(draft / name, folder / name)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
