"""Train GPT-2 on your own text, and sample from it.

    run = gptlet.train(["book.txt"], minutes=2)
    print(gptlet.load(run).generate(["Once"])[0].text)

Only the names in `__all__` are public. Every module inside the package is internal.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptlet.errors import Error, as_errors, require

if TYPE_CHECKING:
    from gptlet.inference.language_model import LanguageModel, Sample, Score

__version__ = "0.3.0"
__all__ = ["Error", "LanguageModel", "Sample", "Score", "load", "train"]


def train(
    text: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *,
    documents: Iterable[Any] | None = None,
    **settings: Any,
) -> Path:
    """Train or resume a run, and return its folder. Settings are the flags of `gptlet train`.

    In place of a text on disk, `documents` is any iterable of strings or records.
    """
    from gptlet.flags import given_settings

    with as_errors(), ExitStack() as cleanup:
        given = given_settings({"text": text, **settings})  # before the slow import of torch
        if documents is not None:
            from gptlet.settings import Settings
            from gptlet.text.in_memory import as_file

            require(not text, "give a text or documents, not both.")
            given["text"] = (str(cleanup.enter_context(as_file(documents, Settings(**given)))),)
        from gptlet.run.launch import train_run

        return train_run(given)


def load(
    model: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    *,
    compile: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
) -> "LanguageModel":
    """Open a run, a GPT-2 folder, a hub id or a name like "gpt2". With none, the run that was trained last."""
    from gptlet.flags import checked
    from gptlet.run.folder import last_run
    from gptlet.settings import ModelSettings

    with as_errors():
        given = {"model": model, "device": device, "precision": precision, "tokenizer": tokenizer}
        settings = ModelSettings(**checked(ModelSettings, given))
        name = settings.model or last_run()
        from gptlet.inference.loading import load_language_model

        return load_language_model(name, settings.device, settings.precision, compile, settings.tokenizer)


def __getattr__(name: str) -> Any:
    if name in ("LanguageModel", "Sample", "Score"):  # these bring torch with them
        from gptlet.inference import language_model

        return getattr(language_model, name)
    raise AttributeError(f"module 'gptlet' has no attribute {name!r}")
