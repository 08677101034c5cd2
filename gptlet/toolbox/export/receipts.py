"""An export replaces only what we wrote, from the same model, and what nobody has changed since.

Beside each export lies a hidden receipt, with that model's origin and a digest of each file. It is written first,
so it outlasts a kill.
"""

import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gptlet.errors import Error
from gptlet.files import file_digest, read_json, write_json

Digests = dict[str, list[str]]  # by file. It has two while that is being replaced


def origin_of(*facts: object) -> str:
    """A name for where something came from, which gives no path away."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def receipt_path(target: Path) -> Path:
    return target.resolve().parent / f".{target.resolve().name}.receipt"


def read_receipt(target: Path) -> tuple[str, Digests]:
    with suppress(Error, OSError, KeyError, TypeError, AttributeError):
        values = read_json(receipt_path(target))
        return values["origin"], {Path(name).name: list(each) for name, each in values["digests"].items()}
    return "", {}


def write_receipt(target: Path, origin: str, digests: Digests) -> None:
    write_json(receipt_path(target), {"origin": origin, "digests": digests})


def digest(path: Path) -> str:
    return file_digest(path).hex()[:16] if path.is_file() else ""


def changed_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those of `names` that are there, and are not as we wrote them."""
    _, ours = read_receipt(folder)
    return [
        name for name in names if os.path.lexists(folder / name) and digest(folder / name) not in ours.get(name, ())
    ]


def move_in(draft: Path, folder: Path, origin: str) -> None:
    """Put the draft's files in place of those that we wrote there before. Others of other names stay."""
    folder.mkdir(exist_ok=True)
    _, old = read_receipt(folder)
    new = {file.name: [digest(file)] for file in draft.iterdir()}
    outdated = old.keys() - new.keys()
    outdated -= set(changed_files(folder, outdated))
    write_receipt(folder, origin, {name: old.get(name, []) + new.get(name, []) for name in old | new})
    for name in ["config.json", *outdated]:  # nothing opens a model that lacks it, so it goes first and comes last
        (folder / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == "config.json"):
        shutil.move(draft / name, folder / name)
    write_receipt(folder, origin, new)
