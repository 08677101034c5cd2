"""From each TEXT to the files or datasets that it stands for."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gptlet.errors import Error, require
from gptlet.files import slug
from gptlet.terminal import note, plural
from gptlet.tokens.corpus import MANIFEST, is_prepared
from gptlet.tokens.reading import UnusableFile, find_encoding, unpacked_name
from gptlet.tokens.text import BUILT_IN
from gptlet.toolbox.sources.folders import files_in, glob_matches, glob_root, splits_among
from gptlet.toolbox.sources.remote import download, is_url, newest_revision, path_in, without_secrets

SAVED_DATASET = ("state.json", "dataset_info.json")
CORPUS_SUFFIXES = (".txt", ".raw", ".tokens")  # train.py and test.py are no splits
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
    split: str = ""  # of `dataset`: a folder that datasets' save_to_disk wrote, or files named train and test
    dataset: str = ""
    revision: str = ""  # of a hub dataset


def find_sources(
    texts: Sequence[str], file_splits: bool = True, revisions: Mapping[str, str] | None = None
) -> list[Source]:
    """A hub dataset is at its newest revision, unless `revisions` has another for its TEXT."""
    sources: dict[object, Source] = {}
    skipped: Counter[str] = Counter()
    for text in dict.fromkeys(texts):
        found = [_hub_dataset(text, revisions or {})] if text.startswith("hf:") else _expand(text, file_splits, skipped)
        for source in found:
            place = source.path.resolve() if source.path.name else source.name  # a hub dataset has no path
            sources.setdefault(place, source)
    if skipped:
        note(_summary(skipped))
    require(
        len(sources) == 1 or all(source.kind != "prepared" for source in sources.values()),
        "a prepared folder must be the only TEXT. To combine texts, prepare them together.",
    )
    return list(sources.values()) if texts else [Source(BUILT_IN, "built-in")]


def _summary(skipped: Counter[str]) -> str:
    return "Skipped " + ", ".join(f"{plural(number, 'item')} ({why})" for why, number in skipped.items()) + "."


def _hub_dataset(text: str, revisions: Mapping[str, str]) -> Source:
    name, _ = hub_name(Source(text, "hub"))
    return Source(text, "hub", revision="" if Path(name).is_dir() else revisions.get(text) or newest_revision(name))


def _expand(text: str, file_splits: bool, skipped: Counter[str]) -> list[Source]:
    require(text, "an empty string is not a TEXT. Name a file or a folder.")
    if is_url(text):
        return [_file(download(text), without_secrets(text))]
    is_name = len(text) < 4000 and all(len(part) < 256 for part in Path(text).parts) and "\0" not in text
    require(is_name, f"{text[:40]!r}... is not a file name. Save the text in a file, and name that.")
    path = Path(os.path.expanduser(text))
    if is_prepared(path):
        require((path / MANIFEST).exists(), f"{text} is only half prepared. Delete it and prepare it again.")
        return [Source(text, "prepared", path)]
    if path.is_file():
        return [_file(path, text)]
    require(not path.exists() or path.is_dir(), f"{text} is a pipe or a device. Save it as a file first.")
    require(
        not (path / "run.toml").exists(),
        f"{text} is a run, not a text. To resume it, use --out, and to score it, --model.",
    )
    top, matches = (path, None) if path.is_dir() else (glob_root(path), glob_matches(path))
    require(
        path.is_dir() or matches,
        f"there is no file or folder {without_secrets(text)}. Check the name (a hub dataset is hf:NAME).",
    )
    found = [_found(file, top) for file in files_in(top, skipped, matches)]
    if path.is_dir() and (ids := [source for source in found if source.kind == "ids"]):
        skipped[".bin: name such files one by one"] += len(ids)
        found = [source for source in found if source.kind != "ids"]
    why_not = f" {_summary(skipped)} A file that is named on its own is always read." if skipped else ""
    require(found, f"{text} holds no text files. Name a file or a folder that has some.{why_not}")
    return _with_file_splits(found, top) if file_splits else found


def _with_file_splits(sources: list[Source], top: Path) -> list[Source]:
    def is_data(source: Source) -> bool:
        return (
            source.kind in ("json", "table", "parquet", "arrow") or unpacked_name(source.path).suffix in CORPUS_SUFFIXES
        )

    splits = splits_among([source.path for source in sources if is_data(source) and not source.named], top)
    return [
        replace(source, split=splits[source.path][0], dataset=splits[source.path][1])
        if source.path in splits
        else source
        for source in sources
    ]


def _found(path: Path, top: Path) -> Source:
    """Of what save_to_disk writes, only the data files hold rows."""
    source = _file(path, str(path), named=False)
    if path.name == "dataset_dict.json" or all(path.with_name(each).exists() for each in SAVED_DATASET):
        has_rows = path.suffix == ".arrow" and not path.name.startswith("cache-")
        if not has_rows:
            return replace(source, kind="unused")
        if top != path.parent and (path.parents[1] / "dataset_dict.json").exists():
            return replace(source, named=True, split=path.parent.name, dataset=str(path.parents[1]))
        return replace(source, named=True)
    return source


def _file(path: Path, name: str, named: bool = True) -> Source:
    return Source(name, KINDS.get(unpacked_name(path).suffix.lower(), "text"), path, named)


def name_for(texts: Sequence[str]) -> str:
    """The NAME in runs/NAME and data/NAME."""
    if not texts:
        return BUILT_IN
    text = "/" + path_in(texts[0]) if is_url(texts[0]) else texts[0].removeprefix("hf:")
    path = Path(os.path.abspath(text))
    while "*" in path.name and not path.exists():
        path = path.parent
    return slug(unpacked_name(path).stem if path.suffix and not path.is_dir() else path.name) or "text"


def stored_name(text: str) -> str:
    """The same TEXT as it is stored: to be found from any folder, and with no secret in it."""
    return (
        without_secrets(text) if is_url(text) or text.startswith("hf:") else os.path.abspath(os.path.expanduser(text))
    )


def hub_name(source: Source) -> tuple[str, str | None]:
    """NAME and CONFIG."""
    text = source.name.removeprefix("hf:")
    name, _, config = text.rpartition(":")
    return (name, config) if name and not Path(text).is_dir() else (text, None)


def exists(path: Path) -> bool:
    """As a file, a folder or a glob."""
    return path.exists() or bool(glob_matches(path))


def is_binary(source: Source) -> bool:
    with suppress(Error):  # a damaged archive, which reading will report
        try:
            find_encoding(source.path, source.name, None)
        except UnusableFile:
            return True
    return False
