"""gptlet cache"""

import re
import shutil
from dataclasses import dataclass

from gptlet.files import cache_folder, locked_beside
from gptlet.terminal import note, show, size

WORDS = ""  # it takes no bare words
OURS = re.compile(r"\.?([0-9a-f]{16})\b|\.documents\.")  # GPTLET_CACHE may point at a place that holds more


@dataclass(frozen=True)
class Flags:
    """Print where tokens and downloaded texts are cached. GPTLET_CACHE moves it."""

    clear: bool = False
    """Delete them. Runs and prepared folders are not touched."""


def run(flags: Flags) -> None:
    folders = [*cache_folder().glob("tokens/*"), *cache_folder().glob("downloads/*")]
    ours = {folder: match[1] for folder in folders if folder.is_dir() and (match := OURS.match(folder.name))}
    used = sum(file.stat().st_size for folder in ours for file in folder.rglob("*") if file.is_file())
    if flags.clear:
        for folder, key in ours.items():
            with locked_beside(folder.with_name(key or "documents")):  # another process may be tokenizing into it
                if folder.exists():
                    shutil.rmtree(folder)
    show(str(cache_folder()))
    note(f"Freed {size(used)}." if flags.clear else f"It holds {size(used)}. --clear empties it.")
