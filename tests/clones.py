"""A copy of the repository to edit and run, as a user would. This file must not import gptlet."""

import gc
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Forking a process that has torch already saves each command several seconds.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform != "linux" else "forkserver")
if sys.platform == "linux":
    LIBRARIES = (
        "torch torch._dynamo matplotlib.figure matplotlib.backends.backend_agg pytest tiktoken tokenizers chardet"
    )
    LIBRARIES += " rich.progress safetensors.torch filelock psutil xopen torch.distributed.run"
    PROCESSES.set_forkserver_preload(LIBRARIES.split())


@dataclass
class Result:
    status: int
    out: str
    err: str


def _python(root, arguments, environment, output):
    gc.freeze()  # or a garbage collection would copy all of the memory that was forked
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.dont_write_bytecode = True  # or an edit within the same second as the last could go unseen
    sys.path.insert(0, str(root))
    assert "gptlet" not in sys.modules
    with (
        open(output / "out", "w", encoding="utf-8") as sys.stdout,
        open(output / "err", "w", encoding="utf-8") as sys.stderr,
    ):
        sys.argv = [str(root / arguments[0]), *arguments[1:]]
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except Exception:
            traceback.print_exc()
            raise SystemExit(1) from None


class Script:
    """A script that runs in a process of its own, in the test's folder."""

    def __init__(self, *arguments, root=ROOT):
        self.output = Path(tempfile.mkdtemp(dir=os.environ["GPTLET_CACHE"]))
        arguments = (root, list(map(str, arguments)), dict(os.environ), self.output)
        self.process = PROCESSES.Process(target=_python, args=arguments)
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def finish(self, seconds=200):
        self.process.join(seconds)
        self.process.kill()
        self.process.join()
        return Result(self.process.exitcode, *((self.output / name).read_text("utf-8") for name in ("out", "err")))


class Clone:
    """It has no links, as on Windows, where git writes gptlet/model as a file that holds the link's target."""

    def __init__(self, name="clone"):
        self.root = Path(name).absolute()
        shutil.copytree(ROOT / "gptlet", self.root / "gptlet", ignore=shutil.ignore_patterns("model"))
        shutil.copytree(ROOT / "model", self.root / "model")
        (self.root / "gptlet/model").write_text("../model")
        (self.root / "data").mkdir()
        for script in ("train.py", "sample.py", "data/prepare.py"):
            shutil.copy(ROOT / script, self.root / script)

    def edit(self, file, *old_and_new):
        """`file` is a name that only one file has."""
        paths = list(self.root.rglob(file))
        [path] = [path for path in paths if "toolbox" not in path.parts] or paths
        text = path.read_text("utf-8")
        for old, new in zip(old_and_new[::2], old_and_new[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new)
        path.write_text(text, "utf-8")
        return self

    def run(self, *arguments, status=0):
        result = Script(*arguments, root=self.root).finish()
        assert result.status == status, result.err
        return result

    def gptlet(self, *arguments, status=0):
        return self.run("gptlet/__main__.py", *arguments, status=status)

    def python(self, code):
        (self.root / "check.py").write_text(code, "utf-8")
        return self.run("check.py")
