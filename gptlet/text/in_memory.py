"""gptlet.train(documents=...): what is in memory is written to the cache, and is then a TEXT like any other."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gptlet.errors import Error, brief, require
from gptlet.files import cache_folder, draft_folder


def _plain(value: Any) -> Any:
    """What JSON does not know: numpy's values, other mappings, dates."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if _is_missing(value) else str(value)


def _is_missing(value: Any) -> bool:
    """As pandas spells an empty cell."""
    return value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value))


def _as_record(item: Any, number: int) -> Any:
    item = item._asdict() if hasattr(item, "_asdict") else item
    if _is_missing(item):
        return ""  # which is counted as an empty record
    require(
        isinstance(item, str | Mapping | list | tuple),
        f"document {number:,} is of type {type(item).__name__}. Give strings, or records such as dicts.",
    )
    return item


def save_documents(documents: Iterable[Any], max_tokens: int | None) -> Path:
    """Its folder is named after its content. They are gone through once, so a generator will do."""
    if isinstance(documents, str):
        documents = [documents]
    elif hasattr(documents, "itertuples"):  # going through a DataFrame would give the names of its columns
        documents = documents.to_dict("records")  # type: ignore[attr-defined]
    require(
        isinstance(documents, Iterable) and not isinstance(documents, Mapping | bytes),
        f"documents cannot be of type {type(documents).__name__}. Give a list of strings or records, or one split.",
    )
    parent, total = cache_folder() / "downloads", hashlib.sha256()
    parent.mkdir(exist_ok=True)
    with draft_folder(parent / "documents") as draft:
        with open(draft / "file", "wb") as file:
            for number, item in enumerate(documents, start=1):
                try:
                    line = json.dumps(_as_record(item, number), default=_plain).encode()
                except (TypeError, ValueError, RecursionError) as error:
                    raise Error(f"document {number:,} is not a plain record ({brief(error)}). Make it one.") from error
                total.update(line + b"\n")
                file.write((b"[\n" if number == 1 else b",\n") + line)
                if max_tokens and file.tell() > 64 * max_tokens + 10**6:  # more than enough, and it may never end
                    break
            require(file.tell(), "documents is empty. A generator can be gone through only once, so make it again.")
            file.write(b"\n]\n")
        path = parent / total.hexdigest()[:16] / "documents.json"
        path.parent.mkdir(exist_ok=True)
        os.replace(draft / "file", path)
    return path
