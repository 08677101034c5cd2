"""Write files that are either whole or absent, whenever the process dies, read small ones, and find room."""

import json
import os
import platform
import re
import secrets
import shutil
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from gptlet.errors import Error, brief, require
from gptlet.terminal import note, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Process ids mean something only on one machine and, on Linux, in one container.
_NAMESPACE = os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""
HOST = f"{zlib.crc32((platform.node() + _NAMESPACE).encode()):08x}"
RENAME_WAITS = (0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder that no other writer shares. It is removed at the end or, after a kill, by the next writer."""
    clear_dead_drafts(parent)
    folder = parent / f".draft-{HOST}-{os.getpid()}-{secrets.token_hex(4)}.partial"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_dead_drafts(parent: Path) -> None:
    """We cannot ask after another machine's process, so its draft is dead once it has lain for a day."""
    for folder in parent.glob(".draft-*.partial"):
        import psutil

        with suppress(OSError, ValueError, OverflowError):
            _, host, pid, _ = folder.name.split("-")
            idle = time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if idle > 86_400 if host != HOST else not psutil.pid_exists(int(pid)):
                shutil.rmtree(folder)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file, and a draft's name would mean nothing to the user."""
    try:
        yield
    except OSError as error:
        if error.errno and ".draft-" in str(error.filename or ".draft-"):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once it is safely on the disk."""
    with naming(path), draft_folder(path.parent) as folder:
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
        yield
    finally:
        lock.release()


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as it was typed, with ~ expanded."""
    require("\0" not in str(name), f"{str(name)!r} is not a path, since it holds a NUL character.")
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise Error(f"{name} names the home of a user who does not exist. Give the full path.") from None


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
    """A config or a prompt, as editors and shells save it. A byte that is not UTF-8 is Windows-1252."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
        text = re.sub("[\udc80-\udcff]", lambda odd: bytes([ord(odd[0]) & 255]).decode("cp1252", "replace"), text)
    return re.sub("\r\n?", "\n", text)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged ({brief(error)}). Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise Error(f"{path} should hold a JSON object. Restore it from a copy.")
    return value


def numbered(path: Path) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3, ..."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in range(2, 10**9))


def shipped(name: str) -> Path:
    """train.py, sample.py or configs/. A clone has them beside the package, and a wheel inside it."""
    package = Path(__file__).parent
    return (package / "shipped" if (package / "shipped" / name).exists() else package.parent) / name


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
