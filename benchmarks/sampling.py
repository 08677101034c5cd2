"""Tokens a second from GPT-2 124M: greedy decoding, and reading a prompt."""

import json
import multiprocessing
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import gptlet
from benchmarks.common import OwnTime, gpt2_folder, in_turns, print_table, text_of
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode
from gptlet.toolbox.export.gguf_file import write_gguf

# The batch, and the tokens that each row reads and writes.
SHAPES = {"Batch 1, 128 tokens": (1, 8, 128), "Batch 16, 64 tokens": (16, 8, 64), "A prompt of 512": (1, 512, 1)}
LLAMA = "llama-batched-bench"  # it must be built for this processor: a packaged one is several times slower
Generate = Callable[[list[list[int]], int], object]


def ours(lm: gptlet.LanguageModel, **options: Any) -> Generate:
    return lambda ids, count: lm.generate(
        list(map(lm.tokenizer.decode, ids)), min_new_tokens=count, max_new_tokens=count, temperature=0, **options
    )


def transformers_model(folder: Path, device: torch.device) -> Generate:
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=None)
    model.to(device, torch.float16 if device.type == "cuda" else torch.float32)
    return lambda ids, count: model.generate(
        torch.tensor(ids, device=device), min_new_tokens=count, max_new_tokens=count, do_sample=False
    ).tolist()


@cache
def _ctranslate2_generator(converted: str, threads: int) -> Any:
    import ctranslate2

    return ctranslate2.Generator(converted, compute_type="float32", intra_threads=threads)


def _ctranslate2_generate(converted: str, threads: int, tokens: list[list[str]], count: int) -> None:
    generator = _ctranslate2_generator(converted, threads)
    generator.generate_batch(tokens, min_length=count, max_length=count, include_prompt_in_result=False)


def ctranslate2_model(folder: Path, scratch: Path, vocab: dict[str, int]) -> Generate:
    """In a process of its own. With more OpenMP threads than cores in one process, all of them sleep between calls."""
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(str(folder)).convert(str(scratch / "ct2"))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    spelled = {index: token for token, index in vocab.items()}

    def generate(ids: list[list[int]], count: int) -> None:
        tokens = [[spelled[i] for i in row] for row in ids]
        process.submit(_ctranslate2_generate, converted, torch.get_num_threads(), tokens, count).result()

    return generate


def llama_cpp_model(lm: gptlet.LanguageModel, path: Path) -> Generate:
    """Its times are those of the forward passes alone, where ours include tokenizing and sampling."""
    write_gguf(lm.model, lm.tokenizer, path, half=True)

    def generate(ids: list[list[int]], count: int) -> OwnTime:
        flags = f"-c 2048 -npl {len(ids)} -npp {len(ids[0])} -ntg {max(1, count - 1)} -t {torch.get_num_threads()}"
        command = [LLAMA, "-m", str(path), *flags.split(), "--output-format", "jsonl"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        times = json.loads(output[output.index("{") : output.index("}") + 1])
        return OwnTime(times["t"] if count > 1 else times["t_pp"])  # the first token comes with the prompt

    return generate


@torch.no_grad()
def divergence(exact: gptlet.LanguageModel, fast: gptlet.LanguageModel, ids: torch.Tensor) -> float:
    """The mean KL divergence, with `fast` decoding a token at a time as it does when it samples."""
    kv_cache = KVCache(1, len(ids), ids.device)
    q = torch.cat([decode(fast.model, kv_cache, token[None]) for token in ids]).double().log_softmax(-1)
    p = exact.model(ids[None])[0].double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def whole_words(lm: gptlet.LanguageModel, ids: list[int]) -> list[int]:
    """The tokens that come back the same from text, since gptlet takes its prompts as text."""
    return [i for i in ids if re.fullmatch(rb" [A-Za-z]+", lm.tokenizer.token_bytes[i])]


def report_cache(device: torch.device, rounds: int, scratch: Path, text: Path | None) -> None:
    """Both in float32, so that they differ in the cache alone."""
    lm = gptlet.load(gpt2_folder(scratch), str(device), "float32")
    ids = whole_words(lm, lm.tokenizer.encode(text_of(text)[:20_000]))
    rows = []
    for length in (8, 256):
        rivals = {str(cache): partial(ours(lm, cache=cache), [ids[:length]], 32) for cache in (True, False)}
        cached, uncached = in_turns(rivals, rounds).values()
        rows.append([f"{length} tokens", f"{32 / cached:.1f}", f"{32 / uncached:.1f}", f"{uncached / cached:.1f}"])
    print_table("Writing 32 tokens, in tokens/s", ["After a prompt of", "KV cache", "--no-cache", "Ratio"], rows)


def report(device: torch.device, rounds: int, scratch: Path, text: Path | None) -> None:
    folder = gpt2_folder(scratch)
    fast, exact = (gptlet.load(folder, str(device), precision) for precision in ("auto", "float32"))
    ids = exact.tokenizer.encode(text_of(text)[:20_000])[:512]
    clock = [time.perf_counter()]
    clock += (time.perf_counter() for _ in fast.stream("Once upon a", temperature=0, max_new_tokens=2))
    print("\nSeconds from the prompt to its first tokens:", ", ".join(f"{each - clock[0]:.2f}" for each in clock[1:]))
    rivals = {"gptlet": ours(fast), "gptlet, float32": ours(exact)}
    if device.type == "cuda":
        rivals["gptlet, --compile"] = ours(gptlet.load(folder, str(device), compile=True))
    if shutil.which(LLAMA) and device.type == "cpu":
        rivals["llama.cpp, float16"] = llama_cpp_model(exact, scratch / "gpt2.gguf")
    if find_spec("transformers"):
        rivals["transformers"] = transformers_model(folder, device)
        if find_spec("ctranslate2") and device.type == "cpu":
            rivals["CTranslate2, float32"] = ctranslate2_model(folder, scratch, exact.tokenizer.vocab)

    words = whole_words(exact, ids * 9)
    columns = []
    for batch, length, count in SHAPES.values():
        prompts = [words[length * row : length * (row + 1)] for row in range(batch)]
        for generate in rivals.values():  # packing and compiling happen here
            generate(prompts, 5)
        seconds = in_turns({name: partial(generate, prompts, count) for name, generate in rivals.items()}, rounds)
        tokens = batch * max(length, count)
        columns.append([f"{tokens / s:,.0f} ({s / seconds['gptlet']:.2f})" for s in seconds.values()])
    header = ["", *SHAPES]
    print_table(
        "Sampling, in tokens/s (and gptlet's speed as a multiple)", header, list(zip(rivals, *columns, strict=True))
    )
    kl = divergence(exact, fast, torch.tensor(ids, device=device))
    print(f"\nMean KL divergence of --precision auto from float32 over {len(ids)} tokens: {kl:.1e}")
