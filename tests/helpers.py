import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import gptlet
from gptlet.commands import import_script, main
from gptlet.hub import SHORT_NAMES, model_folder
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.run.folder import model_metadata
from gptlet.run.huggingface import load_model, open_model, read_weights
from gptlet.sampling.half_weights import place_for_inference
from gptlet.sampling.sampler import Sampler
from gptlet.settings import DrawSettings
from gptlet.tokens.corpus import open_corpus
from gptlet.tokens.reading import built_in_text
from gptlet.tokens.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1]
RUN = Path("runs/book")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(50)
EOT = "<|endoftext|>"
TEXT = built_in_text()[:40_000]
TINY = {"n_layer": 2, "n_head": 2, "n_embd": 32, "context": 16, "batch_size": 8, "device": "cpu"}
CANNOT_COMPILE = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("triton")),
    reason="compiling and CUDA graphs need a real GPU and Triton, and cannot be simulated",
)
THOROUGH = pytest.mark.skipif(not os.environ.get("GPTLET_TEST_SLOW"), reason="slow: set GPTLET_TEST_SLOW=1")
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


def prepared(*texts, **options):
    """The folder that `gptlet prepare` makes of some texts. Its error, if it has one, is raised."""
    out = Path(tempfile.mkdtemp(dir=os.environ["GPTLET_CACHE"]), "tokens")
    arguments = ["prepare", *map(str, texts), f"--out={out}"]
    for name, value in ({"tokenizer": "bytes", "val_fraction": 0} | options).items():
        values = value if isinstance(value, list | tuple) else [value]
        arguments += [f"--{name}={each}" for each in values if each is not None]
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(io.StringIO()):
        status = main(arguments)
    if status:
        raise gptlet.Error(err.getvalue())
    print(err.getvalue(), file=sys.stderr)
    return out


def corpus_of(*texts, **options):
    return open_corpus(prepared(*texts, **options))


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


def losses(run):
    return [(row["step"], row["train_loss"], row.get("val_loss")) for row in rows(run)]


def settings_of(run):
    return tomllib.loads(Path(run, "run.toml").read_text("utf-8"))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text("utf-8"))


def metadata_of(file):
    with safe_open(file, "pt") as tensors:
        return tensors.metadata()


def saved_step(run):
    return int(metadata_of(Path(run, "state.safetensors"))["step"])


def is_finished(run):
    return json.loads(metadata_of(Path(run, "state.safetensors"))["finished"])


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def write_records(name, records):
    return write(name, json_lines(records))


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def stopped(step, action=ctrl_c, **settings):
    """A run that is interrupted in the step that follows `step` steps."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, lambda now: now == step and action())
        train(**settings)


def assert_same_weights(a, b):
    for name in ("model.safetensors", "state.safetensors"):
        first, second = load_file(Path(a) / name), load_file(Path(b) / name)
        assert first.keys() == second.keys()
        assert [key for key in first if not torch.equal(first[key], second[key])] == []


def model_of(run):
    """As sample.py loads it, in float32 on the CPU."""
    stored = open_model(str(run))
    return load_model(stored, read_weights(stored), model_metadata(stored.path))


@torch.no_grad()
def logits_of(run):
    return model_of(run)(torch.arange(64).view(4, 16))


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
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


def public_data(name):
    path = Path(os.environ.get("GPTLET_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the public file {name} is absent: set GPTLET_TEST_DATA to a folder that has it")
    return path


def hub_model(name):
    try:
        model_folder(name, ["model.safetensors"])
    except gptlet.Error as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return SHORT_NAMES[name]


def set_free_memory(patch, size):
    memory = psutil.virtual_memory()._replace(available=size)
    patch.setattr(psutil, "virtual_memory", lambda: memory)


class Writer(Sampler):
    """The trainer's sampler, with the flags of `gptlet sample` as keywords."""

    @classmethod
    def of(cls, run, device="cpu", precision="auto"):
        place_for_inference(model := model_of(run), torch.device(device), precision, open_model(str(run)).is_gpt2)
        return cls(model, load_tokenizer(str(run)))

    @classmethod
    def random(cls, device="cpu", **shape):
        return cls(random_model(device, **shape), load_tokenizer("bytes"))

    def generate(self, prompts, **options):
        return list(self.samples([prompts] if isinstance(prompts, str) else prompts, self._settings(**options)))

    def pieces(self, prompt, **options):
        return self.stream(prompt, self._settings(**options))

    def _settings(self, stop=(), **options):
        return DrawSettings(stop=(stop,) if isinstance(stop, str) else tuple(stop), **options)


def bytes_of(lm, ids):
    return b"".join(lm.tokenizer.token_bytes[index] for index in ids)


def begins_utf8(data):
    """Whether some ending makes it valid."""
    endings = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")
    return any((data + ending).decode(errors="ignore").encode() == data + ending for ending in endings)


def fake_clock(patch):
    """Time stands still, but for the seconds that are added to the list which this returns."""
    seconds = []
    patch.setattr(time, "perf_counter", lambda: sum(seconds))
    patch.setattr(time, "process_time", iter(range(0, 10**18, 10**6)).__next__)  # busy, and so never suspended
    return seconds


def logits_at_evaluations(patch, ids):
    """A list that gets those of the model in training, each time that it is evaluated."""
    seen, evaluate = [], script().evaluate

    def noting_logits(model, *rest):
        with torch.no_grad():
            seen.append(model.eval()(ids))
        return evaluate(model.train(), *rest)

    patch.setattr(script(), "evaluate", noting_logits)
    return seen
