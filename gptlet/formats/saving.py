"""Write a Hugging Face folder, which claims to be GPT-2 only if it is."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import require
from gptlet.files import draft_folder, locked_beside, naming, write_json, write_text
from gptlet.formats.fingerprint import computes_as, fingerprint, gpt2_activation, tiny_logits
from gptlet.formats.generation import Generation
from gptlet.formats.huggingface import EDITED, OUR_SHAPE, PLAIN, SHAPE, flip
from gptlet.formats.tensors import require_utf8, save_tensors, weights_metadata
from gptlet.formats.weights import named_weights
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import note

CARD = "README.md"


def save_config(config: GPTConfig, activation: str | None, token_ids: dict[str, Any], folder: Path) -> None:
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
        "n_ctx": config.context,  # llama.cpp's converter reads this
        **token_ids,
        **{name: getattr(config, name) for name in MODEL_OPTIONS},
    }
    write_json(folder / "config.json", values)


def save_weights(model: GPT, folder: Path, metadata: dict[str, str], half: bool = False) -> None:
    tensors = {f"transformer.{name}": flip(name, weight) for name, weight in named_weights(model).items()}
    if half:
        tensors = {name: weight.half() if weight.is_floating_point() else weight for name, weight in tensors.items()}
    save_tensors(tensors, folder / "model.safetensors", {"format": "pt", **metadata})


def save_model(
    model: GPT,
    tokenizer: Tokenizer,
    generation: Generation,
    folder: Path,
    metadata: dict[str, str],
    card: str = "",
    half: bool = False,
) -> None:
    """A whole model outside a run. The folder may be new or empty, or hold only a model that was saved in this way."""
    require_utf8(folder)
    require(not (folder / "run.toml").exists(), f"{folder} is a run, and is never written over. Choose another folder.")
    tiny, token_ids = tiny_logits(model.config, type(model)), generation.token_ids(tokenizer.eot)
    activation = gpt2_activation(model, tiny) if computes_as(model, model.config) else None
    metadata = metadata | {"fingerprint": fingerprint(model, tiny), "card": _digest(card.encode())}
    with locked_beside(folder), naming(folder), draft_folder(folder.resolve().parent) as draft:
        save_tokenizer(tokenizer, draft)
        save_config(model.config, activation, token_ids, draft)
        write_json(draft / "generation_config.json", token_ids | {"pad_token_id": tokenizer.eot} | generation.settings)
        save_weights(model, draft, metadata, half)
        there = {path.name for path in folder.glob("[!.]*")}
        earlier_card = weights_metadata(folder).get("card") if there <= {CARD, *os.listdir(draft)} else None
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
        for name in sorted(os.listdir(draft), key=lambda name: (name == "config.json", name != "model.safetensors")):
            shutil.move(draft / name, folder / name)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
