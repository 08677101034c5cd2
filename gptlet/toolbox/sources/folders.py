"""Which files a folder, a glob or several names bring in, and which of them are a dataset's splits."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from gptlet.tokens.corpus import is_prepared
from gptlet.tokens.reading import decoded, unpacked_name
from gptlet.toolbox.export.receipts import receipt_path

PACKAGE_FOLDERS = ("node_modules", "site-packages", "dist-packages")
KEY_FILE_NAME = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)\w*|.*\.(pem|key|ppk|p12|pfx|env)", re.IGNORECASE)
LOG_NAME, PLAN = re.compile(r"(?i)log|out|err"), re.compile(rb"(?m)^Run {6}.*\nText {5}.*\nModel {4}")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")
SHARD_NUMBER = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?|\d+")

IgnoreFiles = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that it lies in, the outermost first


def glob_root(pattern: Path) -> Path:
    return next((parent for parent in pattern.parents if parent.is_dir()), Path())  # its name may hold [ or *


def glob_matches(pattern: Path) -> list[Path]:
    root = glob_root(pattern)
    return sorted(root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))


def files_in(
    folder: Path, ignore_files: IgnoreFiles, skipped: Counter[str], matches: list[Path] | None = None
) -> Iterator[Path]:
    """In order of name. With a glob's `matches`, only those, and what lies in those that are folders."""
    on_the_way = {parent for match in matches or () for parent in match.parents}
    wanted = set(matches or [folder])

    def walk(here: Path, ignore_files: IgnoreFiles, takes_all: bool) -> Iterator[Path]:
        for child in sorted(here.iterdir(), key=lambda child: child.name):
            if not (takes_all or child in wanted or child in on_the_way):
                continue
            is_link = child.is_symlink() and child.is_dir()
            if why := "links to folders" if is_link else why_skipped(child, ignore_files):
                skipped[why] += 1
            elif child.is_dir():
                yield from walk(child, ignore_files + ignore_file_in(child), takes_all or child in wanted)
            else:
                yield child

    return walk(folder, ignore_files, folder in wanted)


def ignore_files_for(folder: Path, named: list[Path]) -> IgnoreFiles:
    """Those of a folder and above it, up to its repository's top. `named` is what the user named in that folder.

    A corpus is often kept out of git. So no line counts that ignores this folder, nor one that leaves nothing named.
    """
    folders = [folder.resolve(), *folder.resolve().parents]
    top = next((at for at, each in enumerate(folders) if (each / ".git").exists()), len(folders))
    above = [file for each in reversed(folders[1 : top + 1]) for file in ignore_file_in(each)]
    return _sparing(_sparing(above, folders[:1]) + ignore_file_in(folder), named)


def _sparing(ignore_files: IgnoreFiles, paths: list[Path]) -> IgnoreFiles:
    """If all these paths are ignored, leave out the lines that say so."""
    if not all(_is_ignored(path, ignore_files) for path in paths):
        return ignore_files
    spared = []
    for folder, rules in ignore_files:
        names = [_name_in(folder, path) for path in paths]
        lines = [line for line in rules.patterns if not (line.include and any(map(line.match_file, names)))]
        spared.append((folder, GitIgnoreSpec(lines)))
    return spared


def _name_in(folder: Path, path: Path) -> str:
    """As a line of that folder's .gitignore sees it."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder)).as_posix() + ("/" if path.is_dir() else "")


def ignore_file_in(folder: Path) -> IgnoreFiles:
    if not (folder / ".gitignore").is_file():
        return []
    patterns: list[Any] = []
    for line in decoded((folder / ".gitignore").read_bytes()).split("\n"):
        with suppress(ValueError, re.error):  # git passes over such a line too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder.resolve(), GitIgnoreSpec(patterns))]


def why_skipped(path: Path, ignore_files: IgnoreFiles) -> str:
    is_folder = path.is_dir()
    if path.name.startswith((".", "~$")) or path.name.lower() in ("desktop.ini", "__macosx"):
        return "hidden"
    if not (is_folder or path.is_file()):
        return "not files"
    if is_folder and (path.name in PACKAGE_FOLDERS or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()):
        return "installed packages"
    if is_folder and _is_ours(path):
        return "gptlet's own runs and tokens"
    if _is_ignored(path, ignore_files):
        return "named in .gitignore"
    if not is_folder and KEY_FILE_NAME.fullmatch(unpacked_name(path).name):
        return "private keys and secrets"
    return "gptlet's own logs" if not is_folder and _is_our_log(path) else ""


def _is_ours(folder: Path) -> bool:
    is_run = (folder / "run.toml").exists() and any(folder.glob("*.safetensors"))
    return is_run or is_prepared(folder) or (receipt_path(folder).exists() and (folder / "config.json").exists())


def _is_ignored(path: Path, ignore_files: IgnoreFiles) -> bool:
    """As in git, the innermost file that speaks of it decides."""
    for folder, rules in reversed(ignore_files):
        verdict = rules.check_file(_name_in(folder, path)).include
        if verdict is not None:
            return verdict
    return False


def _is_our_log(path: Path) -> bool:
    """Where this command's output goes, or an earlier one's went. It grows, so the run would never resume."""
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    if not LOG_NAME.search(path.name):
        return False
    with open(path, "rb") as file:
        head = file.read(2**16)
    return path.name == "nohup.out" or not head or bool(PLAN.search(head))  # tee has yet to write to an empty one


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
