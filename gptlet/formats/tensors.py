"""safetensors files. Reading their metadata does not import torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from gptlet.errors import Error, brief, require
from gptlet.files import replacing

if TYPE_CHECKING:
    from torch import Tensor


def require_utf8(path: Path) -> None:
    """Python spells a byte that it cannot decode as a surrogate."""
    require(
        not re.search("[\ud800-\udfff]", str(path)),
        f"the path {path} is not UTF-8 in this locale, as safetensors needs. Rename it, or set PYTHONUTF8=1.",
    )


def save_tensors(tensors: dict[str, "Tensor"], path: Path, metadata: dict[str, str]) -> None:
    from safetensors.torch import save_file

    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"could not be written: {brief(error)}") from error
        os.chmod(draft, mode)  # safetensors leaves its files readable by their owner alone


@contextmanager
def open_tensors(path: Path, way_out: str = "Copy or download it again.", framework: str = "pt") -> Iterator[Any]:
    require_utf8(path)
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise Error(f"{path} is cut short or damaged ({brief(error)}). {way_out}") from error


def read_metadata(path: Path, way_out: str) -> dict[str, str]:
    with open_tensors(path, way_out, "numpy") as file:
        return file.metadata() or {}


def weights_metadata(folder: Path) -> dict[str, str]:
    """In a run: the step and validation figures of the model that it keeps."""
    if not (folder / "model.safetensors").is_file():
        return {}
    way_out = "Restore it or, in a run, delete it: gptlet train --out RUN then writes the latest weights."
    return read_metadata(folder / "model.safetensors", way_out)
