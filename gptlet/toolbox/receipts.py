"""We replace and delete only what we wrote, from the same origin, and what nobody has changed since.

Beside each such folder lies a hidden receipt, with that origin and a digest of each file. It is written first,
so it outlasts a kill.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gptlet.errors import Error
from gptlet.files import file_digest, is_empty, read_json, write_json
from gptlet.tokens.corpus import MANIFEST

CACHE = "cache"  # the origin of all that can be made again
LAST = "config.json"  # nothing opens a model that lacks it, so it goes out first and comes in last
TOKEN_FILES = r"(train|val)-(\d{4}|examples|scored)\.bin|merges\.txt|(manifest|vocab|tokenizer|tokenizer_config)\.json"


@dataclass(frozen=True)
class Receipt:
    origin: str = ""
    digests: dict[str, list[str]] = field(default_factory=dict)  # by file. It has two while that is being replaced


def origin_of(*facts: object) -> str:
    """A name for where something came from, which gives no path away."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def receipt_path(target: Path) -> Path:
    target = target.resolve()
    return target.parent / f".{target.name}.receipt"


def read_receipt(folder: Path) -> Receipt:
    with suppress(Error, OSError, KeyError, TypeError, AttributeError):
        values = read_json(receipt_path(folder))
        return Receipt(values["origin"], {Path(name).name: list(each) for name, each in values["digests"].items()})
    return Receipt()


def is_ours(folder: Path, origin: str) -> bool:
    return is_empty(folder) or bool(own_files(folder, origin))


def changed_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those of `names` that are there, and are not as we wrote them."""
    digests = read_receipt(folder).digests
    present = [name for name in names if os.path.lexists(folder / name)]
    return [
        name for name in present if not (folder / name).is_file() or digest(folder / name) not in digests.get(name, ())
    ]


def move_in(draft: Path, folder: Path, origin: str, private: bool = False) -> None:
    """Put the draft's files in place of those that we wrote there before. Others of other names stay."""
    folder.mkdir(mode=0o700 if private else 0o777, exist_ok=True)
    old = read_receipt(folder).digests
    new = {file.name: [digest(file)] for file in draft.iterdir()}
    outdated = old.keys() - new.keys()
    outdated -= set(changed_files(folder, outdated))
    both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
    write_json(receipt_path(folder), {"origin": origin, "digests": both})
    for name in [*(new.keys() & {LAST}), *outdated]:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == LAST):
        if private:
            (draft / name).chmod(0o600)
        shutil.move(draft / name, folder / name)
    write_json(receipt_path(folder), {"origin": origin, "digests": new})


def own_files(folder: Path, origin: str) -> list[Path]:
    receipt = read_receipt(folder)
    return [folder / name for name in receipt.digests if (folder / name).is_file()] if receipt.origin == origin else []


def cached_files(folder: Path) -> list[Path]:
    """What we wrote in a folder of the cache. Tokens have no receipt, and are known by their names."""
    with suppress(Error, OSError, KeyError, TypeError):
        if folder.name.startswith(read_json(folder / MANIFEST)["key"]):
            return [file for file in folder.iterdir() if re.fullmatch(TOKEN_FILES, file.name)]
    return own_files(folder, CACHE)


def remove_cached(folder: Path) -> None:
    """What we wrote there, and then the folder if that was all."""
    if files := cached_files(folder):
        for file in sorted(files, key=lambda file: file.name == MANIFEST):  # last, since it shows them to be ours
            file.unlink()
        receipt_path(folder).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def digest(path: Path) -> str:
    return file_digest(path).hex()[:16]
