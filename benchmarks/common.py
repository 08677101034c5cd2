"""What the benchmarks share: taking turns, tables, and a GPT-2 124M that needs no network."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, product
from pathlib import Path

import gptlet
from gptlet.hub import model_folder
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT
from gptlet.run.huggingface import save_model
from gptlet.tokens.tokenizer import BYTE_OF, END_OF_TEXT, Tokenizer
from gptlet.toolbox.records.documents import Reading, read_each, read_text
from gptlet.toolbox.settings import ReadFlags
from gptlet.toolbox.sources.sources import find_sources

GPT2 = GPTConfig(vocab_size=50257, context=1024, n_layer=12, n_head=12, n_embd=768)


class OwnTime(float):
    """Seconds that another program has reported, which leave out its start-up."""


def in_turns(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds. Taking turns spreads a noisy machine's moods over all the rivals."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            started = time.perf_counter()
            result = run()
            seconds[name].append(result if isinstance(result, OwnTime) else time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in seconds.items()}


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|", flush=True)


def text_of(path: Path | None) -> str:
    sources = find_sources([str(path)] if path else [])
    return "".join(read_each(Reading(sources, ReadFlags(), []), read_text)).replace(END_OF_TEXT, "")


def gpt2_folder(scratch: Path) -> Path:
    """OpenAI's GPT-2 or, with no network, random weights of its shape, which are just as fast."""
    try:
        return model_folder("gpt2", ["model.safetensors"])
    except gptlet.Error:
        print("\ngpt2 cannot be downloaded, so random weights stand in. KL figures then mean little.")
        return random_folder(scratch, GPT2)


def random_folder(scratch: Path, config: GPTConfig) -> Path:
    folder = scratch / "random-gpt2"
    if not (folder / "model.safetensors").exists():
        folder.mkdir(exist_ok=True)
        tokenizer = Tokenizer(list(islice(product(BYTE_OF, BYTE_OF), config.vocab_size - 257)))
        tokenizer.save(folder)
        model = GPT(config)
        save_model(model, tokenizer, folder, {})
    return folder
