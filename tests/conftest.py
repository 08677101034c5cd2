import compileall
import gc
import os
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

# One thread each: tests run side by side, and results are bit-equal only at one thread count.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import CANNOT_COMPILE, ROOT, TEXT, train  # noqa: E402
from simulated_gpu import PROFILES, simulated_gpu  # noqa: E402

# Or, where Python is told to write no bytecode, each of the tests' many processes would compile the package again.
compileall.compile_dir(ROOT / "gptlet", quiet=2), compileall.compile_dir(ROOT / "model", quiet=2)

GPUS = ["cuda"] if torch.cuda.is_available() else [f"simulated {profile}" for profile in PROFILES]
GPUS = [pytest.param(name, marks=pytest.mark.cuda) for name in GPUS]


def pytest_collection_finish():
    gc.freeze()  # or each garbage collection would go through all that torch and transformers have imported


@pytest.fixture(autouse=True)
def workplace(tmp_path_factory, monkeypatch, request):
    """An empty folder with book.txt in it, and a token cache of its own."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    monkeypatch.setenv("GPTLET_CACHE", str(tmp_path_factory.mktemp("cache")))
    Path("book.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut would show the difference
    if not request.node.get_closest_marker("plots"):  # drawing loss.png is half of a tiny run's time
        monkeypatch.setattr("gptlet.run.log.plot_losses", lambda folder: None)
    if torch.backends.mps.is_available():
        import_module("torch._dynamo")  # which fails if it is first imported after this
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    if not request.node.get_closest_marker("cuda") and torch.cuda.is_available():  # so --device auto is the CPU
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


@pytest.fixture(autouse=True)
def ctrl_c_as_on_a_terminal():
    """A background job, which CI may be, starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def on_gpu(profile):
    if profile == "cuda":
        yield "cuda"
        return
    with simulated_gpu(profile.removeprefix("simulated ")):
        yield "cuda"


@pytest.fixture(params=GPUS)
def gpu(request, workplace):
    """The name of a CUDA device: the real one or, with none, each of the simulated ones."""
    yield from on_gpu(request.param)


@pytest.fixture(params=[pytest.param(name, id=f"simulated {name}", marks=pytest.mark.cuda) for name in PROFILES])
def card(request, workplace):
    """For tests that set a card's memory or count its work, and so always simulate."""
    with simulated_gpu(request.param) as card:
        yield card


@pytest.fixture(params=["cpu", GPUS[-1]])
def device(request, workplace):
    """The simulated cards differ only in memory and bfloat16, so here one of them is enough."""
    yield from ["cpu"] if request.param == "cpu" else on_gpu(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.compiles, CANNOT_COMPILE])])
def real_device(request):
    return request.param


def pytest_terminal_summary(terminalreporter):
    passed = [report for report in terminalreporter.stats.get("passed", []) if "cuda" in report.keywords]
    if simulated := sum("simulated" in report.nodeid for report in passed):
        terminalreporter.write_line(f"{simulated} of the {len(passed)} CUDA tests that passed ran on a simulated card.")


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


@pytest.fixture
def counter():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.fixture
def counting(counter, monkeypatch):
    """torch.compile, without its slow last stage, and raising at any graph break."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda what, dynamic, **_: real(what, backend=counter, fullgraph=True, dynamic=dynamic)
    )
    monkeypatch.setattr("gptlet.training.accelerate.can_compile", lambda device: True)  # whose trial would count too
    return counter


@pytest.fixture
def attempts(monkeypatch):
    """Cut the network off, and list the attempts to use it."""
    attempts = []

    def unreachable(*arguments, **_):
        attempts.append(arguments)
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    pytest.importorskip("huggingface_hub").close_session()
    return attempts


@pytest.fixture
def tune(trained):
    """The settings of a fine-tune with LoRA."""
    return {"init": trained, "lora": 2, "lr": 0.01, "keep": "last"}


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")


@pytest.fixture
def service(monkeypatch, tmp_path):
    """The stand-in for wandb's."""
    yield from import_module("wandb_service").serving(monkeypatch, tmp_path)  # only now, since it imports wandb


@pytest.fixture
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
