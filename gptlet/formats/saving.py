"""A whole model folder outside a run: config, weights and tokenizer."""

import os
import shutil
from pathlib import Path

from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import require
from gptlet.files import draft_folder, locked_beside, naming
from gptlet.formats.fingerprint import computes_as, fingerprint, gpt2_activation, tiny_logits
from gptlet.formats.huggingface import save_config, save_weights
from gptlet.formats.tensors import require_utf8, weights_metadata
from gptlet.model.gpt import GPT


def save_model(model: GPT, tokenizer: Tokenizer, folder: Path, metadata: dict[str, str]) -> None:
    """The folder may be new or empty, or hold only a model that was saved in this way."""
    require_utf8(folder)
    require(not (folder / "run.toml").exists(), f"{folder} is a run, and is never written over. Choose another folder.")
    tiny = tiny_logits(model.config, type(model))
    activation = gpt2_activation(model, tiny) if computes_as(model, model.config) else None
    parent = folder.absolute().parent
    with locked_beside(folder), naming(folder), draft_folder(parent) as draft:
        save_tokenizer(tokenizer, draft)
        save_config(model.config, activation, tokenizer.eot, draft)
        save_weights(model, draft, metadata | {"fingerprint": fingerprint(model, tiny), "saved_alone": "true"})
        names = sorted(os.listdir(draft), key=lambda name: name == "config.json")  # without it nothing opens
        there = [path.name for path in folder.glob("[!.]*")]
        is_ours = set(there) <= set(names) and (not there or "saved_alone" in weights_metadata(folder))
        require(is_ours and not folder.is_file(), f"{folder} holds something else. Choose a new or empty folder.")
        folder.mkdir(exist_ok=True)
        (folder / "config.json").unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name != "model.safetensors"):
            shutil.move(draft / name, folder / name)
