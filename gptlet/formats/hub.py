"""Find the files behind a MODEL: a path, a short name or a Hugging Face id."""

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
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
CONFIGS = ["config.json", "generation_config.json", "adapter_config.json"]
TOKENIZER = ["tokenizer.json", "vocab.json"]  # it has at least one of these
TOKENIZER_EXTRAS = ["merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"]


def nanogpt_file(model: str) -> Path | None:
    """The checkpoint, if `model` is one or is a folder that has only that."""
    path = user_path(model)
    if model in SHORT_NAMES:
        return None
    if path.suffix in (".pt", ".pth") and path.is_file():
        return path
    if (path / "ckpt.pt").is_file() and not (path / "config.json").exists():
        return path / "ckpt.pt"
    return None


def is_local(model: str) -> bool:
    """A folder that happens to be called gpt2 does not hide OpenAI's, unless it holds a model."""
    path = user_path(model)
    if model in SHORT_NAMES:
        return (path / "config.json").exists()
    return path.is_dir() or bool(nanogpt_file(model))


def model_folder(model: str, wanted: list[str]) -> Path:
    """Of a hub model, the small files are downloaded and those that match `wanted`, unless one of those is here."""
    if is_local(model):
        return user_path(model)
    repo = SHORT_NAMES.get(model, model)
    if Path(model).is_file():
        require(
            Path(model).suffix != ".gguf",
            f"{model} is for llama.cpp and ollama. Here, name the model that it was exported from.",
        )
        raise Error(f"{model} is a file. Name the folder that holds the model.")
    require(
        HUB_ID.fullmatch(repo) and not repo.startswith(f"{RUNS}/"),
        f"there is no model {model}. Name a folder, such as {RUNS / 'NAME'}, a hub id (owner/name), "
        f"or one of {', '.join(SHORT_NAMES)}.",
    )
    return _download(repo, wanted)


def _download(repo: str, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    files = [*CONFIGS, *TOKENIZER, *TOKENIZER_EXTRAS, *wanted]
    # What is already here needs no network, not even to ask for a newer version.
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, allow_patterns=files, ignore_patterns="*/*", local_files_only=True))
        if any(any(folder.glob(pattern)) for pattern in wanted):
            return folder
    try:
        return Path(snapshot_download(repo, allow_patterns=files, ignore_patterns="*/*"))
    except Exception as error:  # of the network, the hub or the disk
        raise Error(
            f"{repo} is not a folder, and could not be downloaded from the Hugging Face hub ({brief(error)}).\n"
            "Check the name and the network, or name a folder that holds the model."
        ) from error
