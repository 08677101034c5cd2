"""Train GPT-2 on your own text, and sample from it.

    run = gptlet.train(["book.txt"], minutes=2)
    print(gptlet.load(run).generate(["Once"])[0].text)

Only the names in `__all__` are public. Every module inside the package is internal.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptlet.errors import Error, as_errors

if TYPE_CHECKING:
    from gptlet.parts import GPT, GPTConfig, PreparedText
    from gptlet.tokens.continuation import Sample
    from gptlet.toolbox.sampling.language_model import LanguageModel
    from gptlet.toolbox.scoring.sentences import Score

__version__ = "0.4.0"
__all__ = ["GPT", "Error", "GPTConfig", "LanguageModel", "Sample", "Score", "load", "prepare", "train"]


def train(
    text: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *,
    documents: Iterable[Any] | None = None,
    **settings: Any,
) -> Path:
    """Train or resume a run, and return its folder. Settings are the flags of `gptlet train`.

    In place of a text on disk, `documents` is any iterable of strings or records.
    """
    from gptlet.commands import import_script

    if documents is not None:
        settings["documents"] = documents
    with as_errors():
        return import_script("train.py").main({"text": text, **settings})


def prepare(text: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (), **options: Any) -> "PreparedText":
    """Tokenize a text, into the cache unless `out` is given. Options are the flags of `gptlet prepare`."""
    from gptlet.commands import import_script
    from gptlet.parts import PreparedText

    with as_errors():
        return PreparedText(import_script("data/prepare.py").prepare({"text": text, **options}))


def load(
    model: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    *,
    compile: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
) -> "LanguageModel":
    """Open a run, a GPT-2 folder, a hub id or a name like "gpt2". With none, the run that was trained last."""
    from gptlet.handover import toolbox_module

    loading = toolbox_module("sampling.language_model", "gptlet.load is not the trainer's.")
    with as_errors():
        return loading.load_language_model(model, device, precision, compile, tokenizer)


def __getattr__(name: str) -> Any:
    """Import GPT, LanguageModel and the like at their first use, so that `import gptlet` does not load torch."""
    if name in ("GPT", "GPTConfig"):
        from gptlet import parts

        return getattr(parts, name)
    if name in ("LanguageModel", "Sample", "Score"):
        from gptlet.handover import toolbox_module

        return getattr(toolbox_module("sampling.language_model", f"gptlet.{name} is not the trainer's."), name)
    raise AttributeError(f"module 'gptlet' has no attribute {name!r}")
