"""Write files that are either whole or absent, whenever the process dies, read small ones, and find room."""

import errno
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from gptlet.errors import Error, brief, require
from gptlet.terminal import note, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


def stream_folder(draft: Path) -> Path:
    """Beside a draft: for what must outlast a kill, after which the next draft has another name."""
    return draft.with_name(f"{draft.name.rsplit('.', 2)[0]}.stream{DRAFT}")


def remove_drafts(folder: Path, pattern: str = "*") -> None:
    """Those that a killed process left. Call it only while holding the lock of what they were for."""
    for draft in folder.glob(f".{pattern}{DRAFT}"):
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once it is safely on the disk."""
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


@contextmanager
def locked_beside(folder: Path) -> Iterator[None]:
    """Wait until no other process is writing `folder`."""
    from filelock import FileLock, Timeout

    folder = folder.resolve()
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note(f"Waiting for another process, which is writing {folder}.")
        lock.acquire()
    try:
        remove_drafts(folder.parent, glob.escape(folder.name) + "." + "?" * 8)  # tempfile adds 8 characters
        yield
    finally:
        lock.release()


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as it was typed, with ~ expanded."""
    require("\0" not in str(name), f"{str(name)!r} is not a path, since it holds a NUL character.")
    try:
        path = Path(name).expanduser()
    except RuntimeError:
        raise Error(f"{name} names the home of a user who does not exist. Give the full path.") from None
    try:
        path.stat()
    except OSError as error:
        require(
            error.errno != errno.ELOOP, f"{name} is a loop of symbolic links. Remove the link, or give another path."
        )
    return path


def slug(name: str) -> str:
    """Fit to be a file's name."""
    return "".join(c if c.isalnum() or c in "._-" else "-" for c in name).strip(".-")[:60]


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def save_figure(figure: "Figure", path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a character is drawn as a box
        figure.savefig(draft, format=path.suffix[1:].lower())


def decoded(data: bytes) -> str:
    """A config or a prompt, as editors and shells save it."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        import chardet

        encoding = chardet.detect(data, compat_names=False, prefer_superset=True)["encoding"] or "cp1252"
        text = data.decode(encoding, "replace")
        if encoding not in ("utf-16", "utf-32"):  # which have a byte-order mark
            note(f"Guessed the encoding {encoding}, which gives {foreign_word(text)!r}. If that is wrong, use UTF-8.")
    return re.sub("\r\n?", "\n", text)


def foreign_word(text: str) -> str:
    """A word by which to judge a guessed encoding: the first that is not ASCII."""
    word = re.search(r"\S{0,12}[^\x00-\x7f]\S{0,12}", text)
    return word[0] if word else text[:20].strip()


def file_digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged ({brief(error)}). Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise Error(f"{path} should hold a JSON object. Restore it from a copy.")
    return value


def is_empty(folder: Path) -> bool:
    """Or absent. Hidden files do not count."""
    return not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))


def numbered(path: Path) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3, ..."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in range(2, 10**9))


def cache_folder() -> Path:
    """Where tokens and downloads are kept between runs."""
    folder = user_path(os.environ.get("GPTLET_CACHE") or platformdirs.user_cache_dir("gptlet")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_room(folder: Path, byte_count: float, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if byte_count > free:
        raise Error(
            f"{what} needs about {size(byte_count)}, and the disk of {folder} has {size(free)} free.\n"
            "Make room, use less text, or set GPTLET_CACHE to a folder on a larger disk."
        )
