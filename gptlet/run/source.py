"""A run keeps a copy of the code that decides its result, in code/. So an edit is noticed, and can be looked up."""

import ast
import functools
from pathlib import Path

from gptlet.files import draft_folder, naming, numbered, write_text
from gptlet.terminal import note

Source = dict[str, str]  # each file's text, by its path in a clone
PACKAGE = Path(__file__).parents[1]


def _read(script: Path) -> Source:
    files = [*sorted(PACKAGE.glob("model/**/*.py")), *sorted(PACKAGE.glob("training/**/*.py")), PACKAGE / "settings.py"]
    paths = {"train.py": script} | {f"gptlet/{file.relative_to(PACKAGE).as_posix()}": file for file in files}
    return {name: _text(path) for name, path in paths.items() if not path.name.startswith(".")}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


_as_imported = functools.cache(_read)


def running_source(script: Path) -> Source:
    """Python does not read a file again once it is imported, which matters in a notebook."""
    source = _as_imported(script)
    if stale := edited_files(source, _read(script)):
        note(f"{', '.join(stale)} changed after gptlet was imported. To train with that edit, restart Python.")
    return source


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
    return ast.dump(tree)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def edited_files(before: Source, after: Source) -> list[str]:
    changed = [name for name in after | before if before.get(name) != after.get(name)]
    return [name for name in changed if _meaning(before.get(name, "")) != _meaning(after.get(name, ""))]


def read_copy(folder: Path) -> Source:
    code = folder / "code"
    return {path.relative_to(code).as_posix(): _text(path) for path in sorted(code.glob("**/*.py"))}


def write_copy(source: Source, folder: Path, step: int) -> None:
    """If other code took the first `step` steps, its copy is kept too."""
    before, code = read_copy(folder), folder / "code"
    if before == source:
        return
    with naming(code), draft_folder(folder) as draft:
        for name, text in source.items():
            (draft / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            write_text(draft / "new" / name, text)
        if step and before and edited_files(before, source):
            code.rename(next(path for path in numbered(folder / f"code-until-step-{step}") if not path.exists()))
        elif code.exists():
            code.rename(draft / "old")
        (draft / "new").rename(code)
