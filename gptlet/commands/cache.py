"""gptlet cache"""

from dataclasses import dataclass

from gptlet import receipts
from gptlet.files import DRAFT, cache_folder, locked_beside, remove_drafts
from gptlet.terminal import note, show, size

WORDS = ""  # it takes no bare words


@dataclass(frozen=True)
class Flags:
    """Print where tokens and downloaded texts are cached. GPTLET_CACHE moves it."""

    clear: bool = False
    """Delete them. Runs and prepared folders are not touched."""


def run(flags: Flags) -> None:
    used = 0
    for folder in [*cache_folder().glob("tokens/*"), *cache_folder().glob("downloads/*")]:
        files = receipts.own_files(folder, receipts.CACHE)
        used += sum(file.stat().st_size for file in files)
        if flags.clear and (files or folder.name.endswith(DRAFT) or any(folder.glob(f".text*{DRAFT}"))):
            # Another process may be writing there. Taking the lock also removes what a killed one left.
            key = folder.name.removeprefix(".").replace(".", "-").partition("-")[0]
            with locked_beside(folder.with_name(key)):
                remove_drafts(folder, "text*")  # of a download
                remove_drafts(folder.parent, f"{key}.stream")  # of a hub dataset
                receipts.remove(folder, receipts.CACHE)
    if flags.clear:
        remove_drafts(cache_folder(), "documents.json.*")  # which a killed gptlet.train(documents=...) left
    show(str(cache_folder()))
    note(f"Freed {size(used)}." if flags.clear else f"It holds {size(used)}. --clear empties it.")
