"""train.py, sample.py and data/prepare.py stand outside the package, so that they are what people see first."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

Entry = Callable[..., None]  # train.py's `fit`, or another script's `run`


def shipped(name: str) -> Path:
    """A script, or configs/. A clone has them beside the package, and a wheel inside it."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.exists() else package.parent / name


def import_script(name: str) -> ModuleType:
    """For `gptlet train` and `gptlet.train`, which were not started as the script."""
    file = shipped(name).resolve()
    module_name = f"gptlet.{file.name.replace('.', '_')}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec and spec.loader
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
