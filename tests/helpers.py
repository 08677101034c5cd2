import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gptlet
from gptlet.data.identity import find_text, find_val
from gptlet.data.preparing import Request, cached_corpus
from gptlet.data.sources import built_in_text
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.parsing import checked
from gptlet.scripts import import_script
from gptlet.settings import TextSettings

ROOT = Path(__file__).parents[1]
EOT = "<|endoftext|>"
TEXT = built_in_text()[:40_000]
TINY = {"n_layer": 2, "n_head": 2, "n_embd": 32, "context": 16, "batch_size": 8, "device": "cpu"}
CANNOT_COMPILE = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("triton")),
    reason="compiling and CUDA graphs need a real GPU and Triton, and cannot be simulated",
)
POSIX = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals or file names")
UNICODE = [
    "Hello, world! It's 2024; they'll pay $1,234.56.",
    "  two spaces,\ttab\n\n\nnewlines \r\n and trailing   ",
    "naïve café, Straße, e\u0301, Ελληνικά, Привет, мир",
    "日本語のテキスト、中文，한국어 العربية עברית हिन्दी",
    "🙂👩‍👩‍👧 🇩🇪 \u200b\u00a0\u2028\x00\x1c\x1f\x85 ①²½",
    f"before{EOT}after {EOT}\n",
    "DON'T I'M 'S x's '''",
]


def train(text="book.txt", **settings):
    """A run of a tiny model, which takes a fraction of a second."""
    budget = {} if "minutes" in settings else {"steps": 12}
    return gptlet.train(text, **{**TINY, **budget, **settings})


def script():
    """train.py, as gptlet.train runs it."""
    return import_script("train.py")


def before_step(patch, action):
    """Call action(step) in the loop, as a line added to train.py would."""
    real = script().get_batch
    patch.setattr(script(), "get_batch", lambda *arguments: (action(arguments[2]), real(*arguments))[1])


def files_of(run):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(run).rglob("[!.]*") if file.is_file()}


def flags(**settings):
    return [f"--{name}={value}" for name, value in {**TINY, **settings}.items()]


def random_model(device="cpu", seed=0, **shape):
    """Every weight is random, biases and norms too, so that no mistake can hide behind a 0 or a 1."""
    torch.manual_seed(seed)
    model = GPT(GPTConfig(**{"vocab_size": 257, "context": 48, "n_layer": 2, "n_head": 4, "n_embd": 32} | shape))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model.to(device).eval()


def skip_without_bfloat16(device):
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no native bfloat16")


def random_lm(device="cpu", **shape):
    return gptlet.LanguageModel(random_model(device, **shape), load_tokenizer("bytes"))


def corpus_of(*texts, tokenizer="bytes", **options):
    options = checked(TextSettings, options)
    settings = TextSettings(text=tuple(map(str, texts)), tokenizer=tokenizer, **{"val_fraction": 0} | options)
    loaded = None if tokenizer == "auto" else load_tokenizer(tokenizer)
    return cached_corpus(Request(find_text(settings.text), find_val(settings.val), settings, loaded))


def ids_of(tokens):
    return tokens.windows(np.array([0]), len(tokens))[0].tolist()


def documents(*texts, **options):
    """The documents that training would see."""
    corpus = corpus_of(*texts, **options)
    return corpus.tokenizer.decode(ids_of(corpus.train)).split(EOT)[1:]


def notes(*texts, **options):
    return "\n".join(corpus_of(*texts, **options).manifest["notes"])


def rows(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(a, b):
    for name in ("model.safetensors", "state.safetensors"):
        first, second = load_file(Path(a) / name), load_file(Path(b) / name)
        assert first.keys() == second.keys()
        assert [key for key in first if not torch.equal(first[key], second[key])] == []


@torch.no_grad()
def logits_of(run):
    model = gptlet.load(run, device="cpu", precision="float32").model
    return model(torch.arange(64).view(4, 16))


def start(*arguments, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes | options)


def finish(process, text=None):
    try:
        out, err = process.communicate(text, timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def wait_for_step(process, run, step):
    metrics, deadline = Path(run) / "metrics.jsonl", time.monotonic() + 200
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def public_data(name):
    path = Path(os.environ.get("GPTLET_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the public file {name} is absent: set GPTLET_TEST_DATA to a folder that has it")
    return path


def hub_model(name):
    from gptlet.hub import SHORT_NAMES, model_file

    try:
        model_file(name, "model.safetensors")
    except gptlet.Error as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return SHORT_NAMES[name]
