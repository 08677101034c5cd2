"""Where tokens and downloads are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    folder = Path(os.environ.get("GPTLET_CACHE") or platformdirs.user_cache_dir("gptlet"))
    folder = folder.expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
