"""Installing with pip."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, finish, flags, start
from packaging.requirements import Requirement

COMMAND = ["-m", "gptlet"] if sys.platform == "win32" else ["site/bin/gptlet"]  # there it is no Python file


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="this is not a git clone")
def test_installed_from_a_git_url_it_prepares_trains_and_samples():
    """pip builds a wheel from the last commit, and installs that."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target=site"]
    subprocess.run([*pip, f"git+{ROOT.as_uri()}"], check=True)
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"bin", "gptlet"}

    env = {"PYTHONPATH": str(Path("site").absolute())}
    assert "site" in Path(finish(start("-c", "import gptlet; print(gptlet.__file__)", env=env)).stdout).parts
    assert finish(start(*COMMAND, "prepare", "book.txt", env=env)).returncode == 0
    trained = finish(start(*COMMAND, "train", "--config=gpu-small", *flags(steps=2), env=env))
    assert trained.returncode == 0, trained.stderr
    assert finish(start(*COMMAND, "sample", "Hello", env=env)).stdout.startswith("Hello")
    [copy] = Path("runs").glob("*/code/train.py")
    assert copy.read_text("utf-8") == Path("site/gptlet/shipped/train.py").read_text("utf-8")


@pytest.mark.parametrize(("platform", "is_allowed"), [("darwin", False), ("linux", True)])
def test_a_mac_never_gets_the_torch_whose_attention_sees_later_tokens(platform, is_allowed):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"])
    torches = [each for each in listed if each.name == "torch"]
    applying = [each for each in torches if not each.marker or each.marker.evaluate({"sys_platform": platform})]
    assert all("2.12.1" in each.specifier for each in applying) == is_allowed
