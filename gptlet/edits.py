"""Notice edits to the code. A run keeps a copy of its code in code/, and comments do not count as edits."""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Any

import gptlet.model
from gptlet.files import PACKAGE, draft_folder, numbered

Code = dict[str, str]  # each file's text, by its path in a clone
RELEASED_MODEL = "c5c657196386cdb2"  # `model_hash()` of model/ as it is released. A test keeps it true


def model_hash() -> str:
    code = code_in(Path(gptlet.model.__path__[0]), "model")
    return hashlib.sha256("".join(code.values()).encode()).hexdigest()[:16]


def is_unedited(model: Any) -> bool:
    """Whether model/ is as released, and all of this model's modules come from there or from torch."""
    packages = ("gptlet.model.", "gptlet.training.", "torch.nn.")
    has_known_modules = all(type(module).__module__.startswith(packages) for module in model.modules())
    return has_known_modules and model_hash() == RELEASED_MODEL


def trainer_code(script: str) -> Code:
    """The source of the training script, model/, and all of this package but the toolbox."""
    code = {"train.py": _as_imported(Path(script).resolve())} | code_in(Path(gptlet.model.__path__[0]), "model")
    code |= code_in(PACKAGE, "gptlet", "[!.]*.py")
    for name in ("tokens", "training", "sampling", "run"):
        code |= code_in(PACKAGE / name, f"gptlet/{name}")
    return code


def code_in(folder: Path, name: str, pattern: str = "**/[!.]*.py") -> Code:
    """The source of the Python files in `folder`, whose path in a clone is `name`."""
    files = sorted(folder.glob(pattern))
    return {f"{name}/{file.relative_to(folder).as_posix()}": _as_imported(file) for file in files}


@functools.cache
def _as_imported(path: Path) -> str:
    """A file's source, read only once: in a notebook, an edit made after the import is not what runs."""
    return path.read_text("utf-8-sig", "replace")


@functools.lru_cache(maxsize=512)
def _meaning(text: str) -> str:
    """The code without its comments, docstrings and formatting."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return text
    for node in ast.walk(tree):
        for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
            block[:] = [n for n in block if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    return ast.unparse(tree)


def code_hash(code: Code) -> str:
    """A hash that is equal for code that differs only in its comments and formatting."""
    meanings = sorted((name, _meaning(text)) for name, text in code.items())
    return hashlib.sha256(repr(meanings).encode()).hexdigest()[:8]


def edited_files(before: Code, after: Code) -> list[str]:
    changed = [name for name in after | before if before.get(name) != after.get(name)]
    return [name for name in changed if _meaning(before.get(name, "")) != _meaning(after.get(name, ""))]


def read_copy(run: Path) -> Code:
    files = sorted(run.glob("code/**/*.py"))
    return {file.relative_to(run / "code").as_posix(): file.read_text("utf-8-sig", "replace") for file in files}


def edited_since(folder: Path, metadata: dict[str, Any], code: Code) -> list[str]:
    """The files edited since the run in `folder` copied them. A run of another gptlet version is not compared."""
    copy = read_copy(folder) if metadata.get("version") == gptlet.__version__ else {}
    return edited_files(copy, code) if copy else []


def write_copy(code: Code, folder: Path, step: int) -> None:
    """Copy the code into the run's code/. If other code trained the first `step` steps, keep its copy too."""
    before, copy = read_copy(folder), folder / "code"
    if before == code:
        return
    with draft_folder(copy) as draft:
        for name, text in code.items():
            (draft / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / "new" / name).write_text(text, encoding="utf-8", newline="\n")
        if step and before and edited_files(before, code):
            names = numbered(folder / f"code-until-step-{step}")
            copy.rename(next(path for path in names if not path.exists()))
        elif copy.exists():
            copy.rename(draft / "old")
        (draft / "new").rename(copy)
