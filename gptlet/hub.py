"""Find the folder behind a model's name: a path, a short name like gpt2, or an id on the Hugging Face hub."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from gptlet.errors import Error, brief, require
from gptlet.files import RUNS, user_path

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}
WEIGHTS = "model.safetensors"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SMALL_FILES = [  # of a model's config and its tokenizer
    *("config.json", "generation_config.json", "adapter_config.json", "tokenizer.json", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"),
]


def is_local(model: str) -> bool:
    """Whether `model` is a path on this disk. A folder called gpt2 hides OpenAI's only if it holds a model."""
    path = user_path(model)
    return (path / "config.json").exists() if model in SHORT_NAMES else path.exists()


def model_folder(model: str, wanted: list[str]) -> Path:
    """Return a model's folder. From the hub, download its config, its tokenizer and the `wanted` files, once."""
    if is_local(model):
        require(user_path(model).is_dir(), f"{model} is a file. Name the folder that holds the model.")
        return user_path(model)
    repo = SHORT_NAMES.get(model, model)
    if not HUB_ID.fullmatch(repo) or repo.startswith(f"{RUNS}/"):
        raise Error(f"there is no model {model}. Name a folder, a hub id (owner/name), or {', '.join(SHORT_NAMES)}.")
    from huggingface_hub import snapshot_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    files = [*SMALL_FILES, *wanted]
    # A model in the Hugging Face cache needs no network, not even to ask for a newer version.
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, allow_patterns=files, ignore_patterns="*/*", local_files_only=True))
        if any(any(folder.glob(pattern)) for pattern in wanted):
            return folder
    try:
        return Path(snapshot_download(repo, allow_patterns=files, ignore_patterns="*/*"))
    except Exception as error:  # of the network, the hub or the disk
        cause = f"{repo} is not a folder, and could not be downloaded from the Hugging Face hub ({brief(error)})."
        raise Error(f"{cause}\nCheck the name and the network. For a gated model, run: hf auth login") from error
