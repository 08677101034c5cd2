"""An export replaces only what we wrote, from the same model, and what nobody has changed since.

Beside each export lies a hidden receipt, with that model's origin and a digest of each file.
"""

from contextlib import suppress
from pathlib import Path

from gptlet.errors import Error
from gptlet.files import file_digest, read_json, write_json


def receipt_path(target: Path) -> Path:
    return target.resolve().parent / f".{target.resolve().name}.receipt"


def write_receipt(target: Path, origin: str, files: list[Path]) -> None:
    """A file and the draft that is to replace it may both be among `files`. Then either counts as ours."""
    digests: dict[str, list[str]] = {}
    for file in files:
        digests.setdefault(file.name, []).append(_digest(file))
    write_json(receipt_path(target), {"origin": origin, "digests": digests})


def read_receipt(target: Path) -> tuple[str, list[Path]]:
    """The origin of the export at `target`, a folder or one file, and those of its files that are as we wrote them."""
    with suppress(Error, OSError, KeyError, TypeError):  # there is no receipt, or it is damaged
        receipt = read_json(receipt_path(target))
        files = target.iterdir() if target.is_dir() else [target]
        listed = [file for file in files if file.name in receipt["digests"] and file.is_file()]
        return receipt["origin"], [file for file in listed if _digest(file) in receipt["digests"][file.name]]
    return "", []


def _digest(path: Path) -> str:
    return file_digest(path).hex()[:16]
