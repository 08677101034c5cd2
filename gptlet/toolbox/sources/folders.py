"""Which files a folder or a glob brings in, and which of them are a dataset's splits."""

import glob
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from gptlet.tokens.corpus import is_prepared
from gptlet.tokens.reading import decoded
from gptlet.toolbox.export.receipts import receipt_path

PACKAGE_FOLDERS = ("node_modules", "site-packages", "dist-packages")
KEY_FILE_NAME = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)\w*|.*\.(pem|key|ppk|p12|pfx|env)", re.IGNORECASE)
PRIVATE_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----(\s|\\[rn])|PuTTY-User-Key-File-\d")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")
SHARD_NUMBER = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?|\d+")

IgnoreFiles = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that it lies in, the outermost first


def glob_root(pattern: Path) -> Path:
    return next((parent for parent in pattern.parents if parent.is_dir()), Path())  # its name may hold [ or *


def glob_matches(pattern: Path) -> list[Path]:
    root = glob_root(pattern)
    return sorted(root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))


def files_in(folder: Path, skipped: Counter[str], matches: list[Path] | None = None) -> Iterator[Path]:
    """In order of name. With a glob's `matches`, only those, and what lies in those that are folders."""
    on_the_way = {parent for match in matches or () for parent in match.parents}
    wanted = set(matches or [folder])

    def walk(here: Path, ignore_files: IgnoreFiles, takes_all: bool) -> Iterator[Path]:
        if (here / ".gitignore").is_file():
            ignore_files = [*ignore_files, (here, _ignore_rules(here / ".gitignore"))]
        for child in sorted(here.iterdir(), key=lambda child: child.name):
            if not (takes_all or child in wanted or child in on_the_way):
                continue
            if why := _why_skipped(child, ignore_files):
                skipped[why] += 1
            elif child.is_dir():
                yield from walk(child, ignore_files, takes_all or child in wanted)
            else:
                yield child

    return walk(folder, [], folder in wanted)


def _ignore_rules(path: Path) -> GitIgnoreSpec:
    patterns: list[Any] = []
    for line in decoded(path.read_bytes()).split("\n"):
        with suppress(ValueError, re.error):  # git passes over such a line too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


def _why_skipped(path: Path, ignore_files: IgnoreFiles) -> str:
    is_folder = path.is_dir() and not path.is_symlink()
    if path.name.startswith((".", "~$")) or path.name.lower() in ("desktop.ini", "__macosx"):
        return "hidden"
    if not (is_folder or path.is_file()):
        return "links to folders, or not files"
    if is_folder and (path.name in PACKAGE_FOLDERS or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()):
        return "installed packages"
    if is_folder and _is_ours(path):
        return "gptlet's own runs and tokens"
    if _is_ignored(path, is_folder, ignore_files):
        return "named in .gitignore"
    return "private keys and secrets" if not is_folder and _is_secret(path) else ""


def _is_ours(folder: Path) -> bool:
    is_run = (folder / "run.toml").exists() and any(folder.glob("*.safetensors"))
    return is_run or is_prepared(folder) or (receipt_path(folder).exists() and (folder / "config.json").exists())


def _is_ignored(path: Path, is_folder: bool, ignore_files: IgnoreFiles) -> bool:
    """As in git, the innermost file that speaks of it decides."""
    for folder, rules in reversed(ignore_files):
        verdict = rules.check_file(path.relative_to(folder).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _is_secret(path: Path) -> bool:
    if KEY_FILE_NAME.fullmatch(path.name):
        return True
    with open(path, "rb") as file:
        return bool(PRIVATE_KEY.search(file.read(2**16)))


def splits_among(paths: list[Path], top: Path) -> dict[Path, dict[str, Any]]:
    """The split and the dataset of each file whose path is that of a train file but for that word."""
    named = {}
    for path in paths:
        relative = path.relative_to(top).as_posix().lower()
        if words := list(SPLIT_WORD.finditer(relative)):
            before, split, after = relative[: words[0].start()], words[0][0], relative[words[0].end() :]
            after = f"/*{path.suffix}" if after.startswith("/") else SHARD_NUMBER.sub("", after)
            named[path] = (split, f"{top / before}{'' if before[-1:].strip('/') else '/'}*{after}")
    with_train = {dataset for split, dataset in named.values() if split == "train"}
    kept = with_train & {dataset for split, dataset in named.values() if split != "train"}
    return {path: {"split": split, "dataset": dataset} for path, (split, dataset) in named.items() if dataset in kept}
