"""From each TEXT to the files or datasets that it stands for."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from gptlet.errors import Error, require
from gptlet.terminal import note, plural, some
from gptlet.tokens.corpus import is_prepared
from gptlet.tokens.reading import UnusableFile, find_encoding, unpacked_name
from gptlet.tokens.text import BUILT_IN, find_file, name_of
from gptlet.toolbox.sources.folders import (
    files_in,
    glob_matches,
    glob_root,
    ignore_file_in,
    ignore_files_for,
    splits_among,
    why_skipped,
)
from gptlet.toolbox.sources.remote import download, hub_name, is_url, newest_revision, path_in, without_secrets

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
    named: bool = True  # False if found by a folder or a glob
    alone: bool = True  # the only TEXT, which is always read. Any other is skipped if it is unfit or private
    split: str = ""  # of `dataset`: a folder that datasets' save_to_disk wrote, or files named train and test
    dataset: str = ""
    revision: str = ""  # of a hub dataset


def find_sources(
    texts: Sequence[str], file_splits: bool = True, revisions: Mapping[str, str] | None = None
) -> list[Source]:
    """A hub dataset is at its newest revision, unless `revisions` has another for its TEXT."""
    if not texts:
        return [Source(BUILT_IN, "built-in")]
    sources: dict[object, Source] = {}
    skipped: Counter[str] = Counter()
    alone = len(set(texts)) == 1
    for text in texts[:1] if alone else _to_be_read(texts):
        single = _single(text, revisions or {})
        for source in [replace(single, alone=alone)] if single else _folder_or_glob(text, alone, file_splits, skipped):
            place = source.path.resolve() if source.path.name else source.name  # a hub dataset has no path
            sources.setdefault(place, source)
    for why, number in skipped.items():
        note(f"Skipped {plural(number, 'item')} ({why}).")
    why_not = f" Some were skipped ({'; '.join(skipped)})." if skipped else ""
    way_out = "Name a file or a folder that has some. A file that is named on its own is always read."
    require(sources, f"{some(list(map(without_secrets, texts))):.200} holds no text files.{why_not} {way_out}")
    has_prepared = any(source.kind == "prepared" for source in sources.values())
    require(len(sources) == 1 or not has_prepared, "a prepared folder must be the only TEXT. Prepare them together.")
    return list(sources.values())


def _to_be_read(texts: Sequence[str]) -> Iterator[str]:
    """Of several, those that their folders would bring in. The shell may have made them of a *."""
    paths = {text: Path(os.path.abspath(os.path.expanduser(text))) for text in texts if text}
    local = {path for path in paths.values() if os.path.lexists(path) and not is_prepared(path)}
    by_folder = groupby(sorted(local, key=lambda path: path.parent), key=lambda path: path.parent)
    ignore_files = {folder: ignore_files_for(folder, list(named)) for folder, named in by_folder}
    for text in dict.fromkeys(texts):
        if why := paths.get(text) in local and why_skipped(paths[text], ignore_files[paths[text].parent]):
            note(f"Skipped {text} ({why}).")
        else:
            yield text


def _single(text: str, revisions: Mapping[str, str]) -> Source | None:
    """The one source that a TEXT is, unless it is a folder or a glob."""
    require(text, "an empty string is not a TEXT. Name a file or a folder.")
    if text.startswith("hf:"):
        name, _ = hub_name(text)
        revision = "" if Path(name).is_dir() else revisions.get(text) or newest_revision(name)
        return Source(text, "hub", revision=revision)
    if is_url(text):
        return _file(download(text), without_secrets(text))
    path = Path(os.path.expanduser(text))
    if is_prepared(path):
        return Source(text, "prepared", find_file(text))
    return _file(find_file(text), text) if path.exists() and not path.is_dir() else None


def _folder_or_glob(text: str, alone: bool, file_splits: bool, skipped: Counter[str]) -> list[Source]:
    path, name = Path(os.path.expanduser(text)), without_secrets(text)
    require(not (path / "run.toml").exists(), f"{name} is a run, not a text. Give it as --out or --model.")
    top, matches = (path, None) if path.is_dir() else (glob_root(path), glob_matches(path))
    require(path.is_dir() or matches, f"there is no file or folder {name:.200}. Check the name.")
    ignore_files = ignore_files_for(top, matches or (list(top.glob("[!.]*")) if alone else []))
    ignore_files += [] if matches else ignore_file_in(top)  # a folder's own holds, whatever that leaves
    found = [_found(file, top) for file in files_in(top, ignore_files, skipped, matches)]
    if path.is_dir() and (ids := [source for source in found if source.kind == "ids"]):
        skipped[".bin: name such files one by one"] += len(ids)
        found = [source for source in found if source.kind != "ids"]
    data = [each for each in found if is_records(each) or unpacked_name(each.path).suffix in CORPUS_SUFFIXES]
    splits = splits_among([source.path for source in data if not source.named], top) if file_splits else {}
    return [replace(source, **splits.get(source.path, {})) for source in found]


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
    return Source(name, KINDS.get(unpacked_name(path).suffix.lower(), "text"), path, named, alone=named)


def name_for(texts: Sequence[str]) -> str:
    """The NAME in runs/NAME and data/NAME."""
    if not texts:
        return BUILT_IN
    text = "/" + path_in(texts[0]) if is_url(texts[0]) else texts[0].removeprefix("hf:")
    path = Path(text)
    while "*" in path.name and not path.exists():
        path = path.parent
    return name_of(path)


def stored_name(text: str) -> str:
    """The same TEXT as it is stored: to be found from any folder, and with no secret in it."""
    is_remote = is_url(text) or text.startswith("hf:")
    return without_secrets(text) if is_remote else os.path.abspath(os.path.expanduser(text))


def is_records(source: Source) -> bool:
    return source.kind in ("json", "table", "parquet", "arrow", "hub")


def exists(path: Path) -> bool:
    """As a file, a folder or a glob."""
    return path.exists() or bool(glob_matches(path))


def is_binary(source: Source) -> bool:
    try:
        find_encoding(source.path, source.name, None, [])
    except Error as error:  # any other is a damaged archive, which reading will report
        return isinstance(error, UnusableFile)
    return False
