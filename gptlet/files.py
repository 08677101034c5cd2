"""Paths, locks and atomic writes: a file is either whole or absent, whenever the process dies."""

import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from gptlet.errors import Error, brief, require
from gptlet.terminal import note, size

PACKAGE = Path(__file__).parent
RUNS = Path("runs")
DRAFT = ".partial"  # ends the name of a hidden folder in which something is being written
RENAME_WAITS = (0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


@contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`, in which to write what will be renamed to it."""
    try:
        with tempfile.TemporaryDirectory(DRAFT, f".{target.name}.", target.parent, ignore_cleanup_errors=True) as name:
            yield Path(name)
    except OSError as error:
        # A full disk's error names no file, and a draft's name would mean nothing to the user.
        if not error.filename or DRAFT in str(error.filename):
            raise OSError(error.errno, error.strerror or brief(error), str(target)) from error
        raise


def remove_drafts(folder: Path, pattern: str = "*") -> None:
    """Delete the temporary folders that a killed process left. Call this only while holding their target's lock."""
    for draft in folder.glob(f".{pattern}{DRAFT}"):
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Atomic write: yield a temporary path, and rename it to `path` once its content is safely on the disk."""
    with draft_folder(path) as folder:
        draft = folder / "file"
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        for wait in RENAME_WAITS:
            with suppress(PermissionError):  # Windows refuses while a reader has the file open
                os.replace(draft, path)
                return
            time.sleep(wait)
        os.replace(draft, path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged ({brief(error)}). Restore it from a copy.") from error
    require(isinstance(value, dict), f"{path} should hold a JSON object. Restore it from a copy.")
    return value


@contextmanager
def locked_beside(folder: Path) -> Iterator[None]:
    """Lock `folder`, by a hidden file beside it. If another process has the lock, wait for it."""
    folder = folder.resolve()
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        note(f"Waiting for another process, which is writing {folder}.")
        held = lock.acquire()
    with held:
        remove_drafts(folder.parent, glob.escape(folder.name) + "." + "?" * 8)  # tempfile adds 8 characters
        yield


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as it was typed, with ~ expanded."""
    try:
        path = Path(name).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # which fails now, and not later, on a loop of links
    except (RuntimeError, ValueError) as error:  # an unknown user's home, or a NUL character
        raise Error(f"{str(name)!r:.200} is not a path ({brief(error)}). Give the full one.") from None
    return path


def require_utf8(path: Path) -> None:
    """Refuse a path that is not UTF-8, since safetensors cannot write there."""
    is_utf8 = not re.search("[\ud800-\udfff]", str(path))
    require(is_utf8, f"the path {path} is not UTF-8. Choose another, or set PYTHONUTF8=1.")


def absolute(name: str) -> str:
    """The absolute path, as run.toml stores it. A name that is no path here, such as gpt2, stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def slug(name: str) -> str:
    """`name`, made safe to use as a file name."""
    return "".join(c if c.isalnum() or c in "._-" else "-" for c in name).strip(".-")[:60]


def file_digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def file_version(path: Path) -> tuple[int, ...]:
    """A file's inode, size and times, which change when it is written to or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_empty(folder: Path) -> bool:
    """Whether the folder is empty or absent. Hidden files do not count."""
    return not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))


def numbered(path: Path) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3, ..."""
    return itertools.chain([path], (path.with_name(f"{path.name}-{number}") for number in itertools.count(2)))


def cache_folder() -> Path:
    """Where tokens and downloads are kept between runs."""
    folder = user_path(os.environ.get("GPTLET_CACHE") or platformdirs.user_cache_dir("gptlet")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_room(folder: Path, byte_count: float, what: str) -> None:
    free = shutil.disk_usage(folder).free
    cause = f"{what} needs about {size(byte_count)}, and the disk of {folder} has {size(free)} free."
    require(byte_count <= free, f"{cause}\nMake room, use less text, or set GPTLET_CACHE to a larger disk.")


def shipped(name: str) -> Path:
    """The path of a script, or of configs/. A clone has them beside the package, and a wheel inside it."""
    return PACKAGE / "shipped" / name if (PACKAGE / "shipped").is_dir() else PACKAGE.parent / name
