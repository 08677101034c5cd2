"""A run keeps a copy of the code that decides its result, in code/. So an edit is noticed, and can be looked up."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Any

import gptlet.model
from gptlet.files import draft_folder, numbered, write_text
from gptlet.terminal import note

Code = dict[str, str]  # each file's text, by its path in a clone
PACKAGE = Path(__file__).parents[1]


def _read(script: Path) -> Code:
    model = Path(gptlet.model.__path__[0])  # which a clone has at its top, and a wheel inside the package
    paths = {"train.py": script}
    for folder, name in ((model, "model"), (PACKAGE / "training", "gptlet/training")):
        for file in sorted(folder.glob("**/[!.]*.py")):
            paths[f"{name}/{file.relative_to(folder).as_posix()}"] = file
    paths["gptlet/settings.py"] = PACKAGE / "settings.py"
    return {name: _text(path) for name, path in paths.items()}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


_as_imported = functools.cache(_read)


def running_code(script: Path) -> Code:
    """Python does not read a file again once it is imported, which matters in a notebook."""
    code = _as_imported(script)
    if stale := edited_files(code, _read(script)):
        note(f"{', '.join(stale)} changed after gptlet was imported. To train with that edit, restart Python.")
    return code


@functools.lru_cache(maxsize=256)
def _meaning(text: str) -> str:
    """The code without its comments, docstrings and formatting."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return text
    for node in ast.walk(tree):
        for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
            block[:] = [each for each in block if not _is_docstring(each)]
    return ast.unparse(tree)


def code_hash(code: Code) -> str:
    """Equal for code that differs only in its comments and formatting."""
    meanings = sorted((name, _meaning(text)) for name, text in code.items())
    return hashlib.sha256(repr(meanings).encode()).hexdigest()[:8]


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def edited_files(before: Code, after: Code) -> list[str]:
    changed = [name for name in after | before if before.get(name) != after.get(name)]
    return [name for name in changed if _meaning(before.get(name, "")) != _meaning(after.get(name, ""))]


def read_copy(folder: Path) -> Code:
    copy = folder / "code"
    return {path.relative_to(copy).as_posix(): _text(path) for path in sorted(copy.glob("**/*.py"))}


def edited_since(folder: Path, metadata: dict[str, Any], code: Code) -> list[str]:
    """Another version's code differs without anyone's edit, so it is not compared."""
    copy = read_copy(folder) if metadata.get("version") == gptlet.__version__ else {}
    return edited_files(copy, code) if copy else []


def write_copy(code: Code, folder: Path, step: int) -> None:
    """If other code took the first `step` steps, its copy is kept too."""
    before, copy = read_copy(folder), folder / "code"
    if before == code:
        return
    with draft_folder(copy) as draft:
        for name, text in code.items():
            (draft / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            write_text(draft / "new" / name, text)
        if step and before and edited_files(before, code):
            names = numbered(folder / f"code-until-step-{step}")
            copy.rename(next(path for path in names if not path.exists()))
        elif copy.exists():
            copy.rename(draft / "old")
        (draft / "new").rename(copy)
