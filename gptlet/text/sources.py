"""From each TEXT to the files or datasets that it stands for."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gptlet.errors import Error, brief, require
from gptlet.files import cache_folder, replacing, require_room
from gptlet.terminal import note, plural, working

BUILT_IN = "python-reference"
MANIFEST = "manifest.json"  # of a prepared folder
PACKED = (".gz", ".bz2", ".xz", ".zst")
SAVED_DATASET = ("state.json", "dataset_info.json")
KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".ipynb": "notebook",
    ".bin": "ids",
}


@dataclass(frozen=True)
class Source:
    name: str  # as the user would know it
    kind: str  # text, one of KINDS, hub, prepared, built-in, or unused
    path: Path = Path()
    named: bool = True  # False if found by a folder or a glob: unfit ones are skipped, not refused
    split: str = ""  # of a folder that datasets' save_to_disk wrote


def is_prepared(folder: Path) -> bool:
    """True of a half-made or damaged one too, which must not be read as a folder of texts."""
    if not folder.is_dir():
        return False
    return (folder / "train-0000.bin").exists() or ((folder / "merges.txt").exists() and (folder / MANIFEST).exists())


def find_sources(texts: Sequence[str]) -> list[Source]:
    sources: dict[object, Source] = {}
    skipped: Counter[str] = Counter()
    for text in texts:
        for source in _expand(text, skipped):
            place = source.path.resolve() if source.path.name else source.name  # a hub dataset has no path
            sources.setdefault(place, source)
    if skipped:
        note("Skipped " + ", ".join(f"{plural(n, 'item')} ({why})" for why, n in skipped.items()) + ".")
    require(
        len(sources) == 1 or all(source.kind != "prepared" for source in sources.values()),
        "a prepared folder must be the only TEXT. To combine texts, prepare them together.",
    )
    return list(sources.values()) if texts else [Source(BUILT_IN, "built-in")]


def _expand(text: str, skipped: Counter[str]) -> list[Source]:
    require(text, "an empty string is not a TEXT. Name a file or a folder.")
    if text.startswith("hf:"):
        return [Source(text, "hub")]
    if is_url(text):
        return [_file(_download(text), text)]
    is_name = len(text) < 4000 and all(len(part) < 256 for part in Path(text).parts) and "\0" not in text
    require(is_name, f"{text[:40]!r}... is not a file name. Save the text in a file, and name that.")
    path = Path(os.path.expanduser(text))
    if is_prepared(path):
        require((path / MANIFEST).exists(), f"{text} is only half prepared. Delete it and prepare it again.")
        return [Source(text, "prepared", path)]
    if path.is_file():
        return [_file(path, text)]
    require(not path.exists() or path.is_dir(), f"{text} is a pipe or a device. Save it as a file first.")
    require(not (path / "run.toml").exists(), f"{text} is a run, not a text. To resume it, use --out.")
    matches = [path] if path.is_dir() else _glob(path)
    require(matches, f"there is no file or folder {text}. Check the name (a hub dataset is hf:NAME).")
    found = [_found(file, top) for top in matches for file in _walk(top, skipped)]
    if path.is_dir() and (ids := [source for source in found if source.kind == "ids"]):
        skipped[".bin: name such files one by one"] += len(ids)
        found = [source for source in found if source.kind != "ids"]
    require(found, f"{text} holds no text files. Name a file or a folder that has some.")
    return found


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _glob(pattern: Path) -> list[Path]:
    root = next((p for p in pattern.parents if p.is_dir()), Path())  # its name may hold [ or *
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted(root / match for match in matches)


def _walk(path: Path, skipped: Counter[str]) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    if is_prepared(path) or ((path / "run.toml").exists() and any(path.glob("*.safetensors"))):
        skipped["gptlet's own runs and tokens"] += 1
        return []
    files = []
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if child.name.startswith((".", "~$")) or child.name.lower() in ("desktop.ini", "__macosx"):
            skipped["hidden"] += 1
        elif child.name == "node_modules" or (child / "pyvenv.cfg").exists():
            skipped["installed packages"] += 1
        elif not child.is_file() and (child.is_symlink() or not child.is_dir()):
            skipped["links to folders, or not files"] += 1
        else:
            files += _walk(child, skipped)
    return files


def files_in(folder: Path) -> list[Path]:
    return _walk(folder, Counter())


def _found(path: Path, top: Path) -> Source:
    """Of what save_to_disk writes, only the data files hold rows."""
    source = _file(path, str(path), named=False)
    if path.name == "dataset_dict.json" or all(path.with_name(each).exists() for each in SAVED_DATASET):
        has_rows = path.suffix == ".arrow" and not path.name.startswith("cache-")
        if not has_rows:
            return replace(source, kind="unused")
        is_split = top != path.parent and (path.parent.parent / "dataset_dict.json").exists()
        return replace(source, named=True, split=path.parent.name if is_split else "")
    return source


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def _file(path: Path, name: str, named: bool = True) -> Source:
    return Source(name, KINDS.get(_unpacked(path).suffix.lower(), "text"), path, named)


def _download(url: str) -> Path:
    """Fetch it every time, since it may have changed. The last copy serves when there is no answer."""
    import requests

    name = "text" + "".join(Path(unquote(urlsplit(url).path)).suffixes[-2:])
    path = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / _slug(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with requests.get(url, stream=True, timeout=(5, 30)) as response:
            response.raise_for_status()
            require(
                "html" not in response.headers.get("Content-Type", "") or ".htm" in name,
                f"{url} is a web page, not a text file. Use the link to the raw file.",
            )
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdigit() else 0
            require_room(path.parent, total, url)
            with replacing(path) as draft, open(draft, "wb") as file, working("Downloading", total or None) as bar:
                for chunk in response.iter_content(2**20):
                    require_room(path.parent, len(chunk), url)
                    bar(advance=file.write(chunk))
    except requests.RequestException as error:
        answered = isinstance(error, requests.HTTPError)
        cause = brief(error).split(" for url")[0] if answered else type(error).__name__
        if answered or not path.exists():
            raise Error(f"{url} could not be downloaded ({cause}). Check the address and the network.") from error
        note(f"{url} could not be reached, so the copy from last time is used.")
    return path


def _slug(name: str) -> str:
    return "".join(c if c.isalnum() or c in "._-" else "-" for c in name).strip(".-")[:60]


def short_name(texts: Sequence[str]) -> str:
    """The NAME in runs/NAME and data/NAME."""
    if not texts:
        return BUILT_IN
    text = unquote(urlsplit(texts[0]).path) if is_url(texts[0]) else texts[0].removeprefix("hf:")
    path = Path(os.path.abspath(text))
    while "*" in path.name and not path.exists():
        path = path.parent
    return _slug(_unpacked(path).stem if path.suffix and not path.is_dir() else path.name) or "text"


def absolute(text: str) -> str:
    """The same TEXT, as it can be found from any folder."""
    return text if is_url(text) or text.startswith("hf:") else os.path.abspath(os.path.expanduser(text))


def relocated(text: str, run: Path) -> str:
    """A path that a run has stored, once the project's folder has moved. The content found there is checked later."""
    path = Path(text)
    if is_url(text) or not path.is_absolute() or _glob(path) or path.exists():
        return text
    for start in range(1, len(path.parts)):
        for folder in run.absolute().parents[:3]:
            moved = folder.joinpath(*path.parts[start:])
            if moved != run.absolute() and (moved.exists() or _glob(moved)):
                return str(moved)
    return text


def built_in_text() -> str:
    """Python's language reference. It repeats itself, and repeats would flatter the held-out loss."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def hub_name(source: Source) -> tuple[str, str | None]:
    """NAME and CONFIG."""
    text = source.name.removeprefix("hf:")
    name, _, config = text.rpartition(":")
    return (name, config) if name and not Path(text).is_dir() else (text, None)
