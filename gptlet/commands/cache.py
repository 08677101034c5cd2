"""gptlet cache"""

import re
import shutil
from dataclasses import dataclass

from gptlet.files import cache_folder, clear_dead_drafts
from gptlet.parsing import parse_flags
from gptlet.terminal import note, show, size


@dataclass(frozen=True)
class Flags:
    """Print where tokens, downloaded texts and timings are cached. GPTLET_CACHE moves it."""

    clear: bool = False
    """Delete them. Runs and prepared folders are not touched."""


def run(arguments: list[str]) -> None:
    flags = Flags(**parse_flags(Flags, arguments, "gptlet cache"))
    # Only our own folders: GPTLET_CACHE may point at a place that holds more.
    parts = [part for name in ("tokens", "downloads") for part in (cache_folder() / name).glob("*")]
    parts = [part for part in parts if part.is_dir() and re.match(r"\.?[0-9a-f]{16}\b", part.name)]
    for folder in (cache_folder() / "tokens", cache_folder() / "downloads", *parts) if flags.clear else ():
        clear_dead_drafts(folder)
    parts = [part for part in parts if not any(part.glob(".draft-*"))]  # another process is downloading into it
    timings = [file for file in cache_folder().glob("timings/*.json") if re.fullmatch(r"[0-9a-f]{16}", file.stem)]
    used = sum(file.stat().st_size for part in parts for file in part.iterdir())
    if flags.clear:
        for part in parts:
            shutil.rmtree(part)
        for file in timings:
            file.unlink(missing_ok=True)
    show(str(cache_folder()))
    note(f"Freed {size(used)}." if flags.clear else f"It holds {size(used)}. --clear empties it.")
