import os
from pathlib import Path

# One thread each: tests run side by side, and results are bit-equal only at one thread count.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]

import pytest  # noqa: E402
from helpers import NO_GPU, TEXT, train  # noqa: E402


@pytest.fixture(autouse=True)
def workplace(tmp_path_factory, monkeypatch):
    """An empty folder with book.txt in it, and a token cache of its own."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    monkeypatch.setenv("GPTLET_CACHE", str(tmp_path_factory.mktemp("cache")))
    Path("book.txt").write_text(TEXT, encoding="utf-8")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, NO_GPU])])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, to be read and never changed."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "book.txt").write_text(TEXT, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPTLET_CACHE", str(folder / "cache"))
        return train(folder / "book.txt", out=folder / "run", steps=150, context=32, vocab_size=601)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its status, stdout and stderr."""
    from gptlet.commands import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
