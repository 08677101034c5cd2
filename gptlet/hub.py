"""Find the folder behind a MODEL: a path, a short name or a Hugging Face id."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from gptlet.errors import Error, brief
from gptlet.files import user_path
from gptlet.terminal import note

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}
RUNS = Path("runs")


def newest_run() -> str:
    models = [path for path in RUNS.glob("*/model.safetensors") if (path.parent / "run.toml").exists()]
    if not models:
        raise Error("there is no run under runs/. Train one, or name a model, as in --model gpt2.")
    run = max(models, key=lambda path: path.stat().st_mtime).parent
    note(f"Using {run}, the newest run.")
    return str(run)


def nanogpt_file(model: str) -> Path | None:
    """The checkpoint, if `model` is one or is a folder that has only that."""
    path = user_path(model)
    if model in SHORT_NAMES:
        return None
    if path.suffix in (".pt", ".pth") and path.is_file():
        return path
    return path / "ckpt.pt" if (path / "ckpt.pt").is_file() and not (path / "config.json").exists() else None


def is_local(model: str) -> bool:
    """A folder that happens to be called gpt2 does not hide OpenAI's, unless it holds a model."""
    path = user_path(model)
    return (path / "config.json").exists() if model in SHORT_NAMES else path.is_dir() or bool(nanogpt_file(model))


def model_file(model: str, name: str) -> Path | None:
    """One of a model's files, downloaded on first use; None if the model has no such file."""
    if is_local(model):
        path = user_path(model) / name
        return path if path.is_file() else None
    repo = SHORT_NAMES.get(model, model)
    if (RUNS / model / "run.toml").exists() and model not in SHORT_NAMES:
        raise Error(f"there is no model {model}. Did you mean {RUNS / model}?")
    if Path(model).is_file() and Path(model).suffix == ".gguf":
        raise Error(f"{model} is for llama.cpp and ollama. Here, name the model that it was exported from.")
    if Path(model).is_file():
        raise Error(f"{model} is a file. Name the folder that holds the model.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) or repo.startswith(f"{RUNS}/"):
        raise Error(
            f"there is no model {model}. Name a folder, a hub id (owner/name), or one of {', '.join(SHORT_NAMES)}."
        )
    return _download(repo, name)


def optional_file(model: str, name: str) -> Path | None:
    """A model that an earlier version downloaded must go on opening with no network to ask for more."""
    with suppress(Error):
        return model_file(model, name)
    return None


def _download(repo: str, name: str) -> Path | None:
    import huggingface_hub as hub

    # What is already here needs no network, not even to ask for a newer version.
    known = hub.try_to_load_from_cache(repo, name)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # This fails at once when there is no network, where a download would try for a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, name), timeout=10)
    except hub.errors.EntryNotFoundError:
        pass  # the download records that it is missing, so that we need not ask again
    except Exception as error:
        # Some mirrors do not say that it is only the file that they lack. Every model has a config.json.
        if getattr(getattr(error, "response", None), "status_code", None) == 404 and name != "config.json":
            return None
        raise _failure(repo, name, error) from error
    try:
        return Path(hub.hf_hub_download(repo, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _failure(repo, name, error) from error


def _failure(repo: str, name: str, error: Exception) -> Error:
    return Error(
        f"{repo} is not a folder, and its {name} could not be downloaded from the Hugging Face hub "
        f"({brief(error)}).\nCheck the name and the network, or name a folder that holds the model."
    )
