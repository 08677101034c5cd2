"""A model and its tokenizer together: text in, text out."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from gptlet.continuation import Continuation, Sample
from gptlet.data.template import ask
from gptlet.data.tokenizer import Tokenizer
from gptlet.errors import as_errors, require
from gptlet.fast.accelerate import cache_works, fuse_attention
from gptlet.fast.compiling import CompiledDecode
from gptlet.fast.half_weights import place_for_inference
from gptlet.files import user_path
from gptlet.formats.generation import Generation, load_generation
from gptlet.formats.huggingface import claimed_activation, config_values, load_model, tokenizer_for
from gptlet.formats.saving import save_model
from gptlet.formats.weights import count_parameters
from gptlet.hashing import hashed
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, generate
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.sampling import Sampling
from gptlet.parsing import checked
from gptlet.runtime import choose_device, device_of, free_memory, torch_defaults
from gptlet.scoring import Score, require_rows, score_sentences
from gptlet.settings import SampleSettings, require_few_enough, values_of
from gptlet.terminal import note, size


def _strings(texts: str | Iterable[str], noun: str) -> list[str]:
    strings = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
    for text in strings:
        require(isinstance(text, str), f"a {noun} must be a string, not {type(text).__name__}.")
    return strings


class WithoutEnd:
    """Stands in for a model in `generate`, and rules out the tokens in `banned`."""

    def __init__(self, model: GPT, banned: list[int], decode_step: Callable[..., torch.Tensor]) -> None:
        self.model, self.banned, self.decode_step = model, banned, decode_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def _masked(self, logits: torch.Tensor) -> torch.Tensor:
        for token in self.banned:
            logits[..., token].fill_(-torch.inf)
        return logits

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._masked(self.model.logits(x))

    def decode(self, _: object, cache: KVCache, tokens: torch.Tensor) -> torch.Tensor:
        return self._masked(self.decode_step(self.model, cache, tokens))


@dataclass(eq=False, repr=False)
class LanguageModel:
    """What `gptlet.load` returns. Options are the flags of `gptlet sample`, as keywords."""

    model: GPT
    tokenizer: Tokenizer
    generation: Generation = field(default_factory=Generation)  # internal
    _compiled: CompiledDecode | None = None
    _cached: bool = True  # whether to decode with a KV cache
    _fused: bool = True  # whether attention is

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[Sample]:
        """Continue all the prompts. Each prompt's samples come out together."""
        return list(self.each_sample(prompts, **options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Continue one prompt, and yield the text as it comes, in whole characters."""
        settings = self._settings(_strings([prompt], "prompt"), options)
        require(settings.num_samples == 1, "a stream is one sample. For more, use generate.")
        [batch] = self._batches([prompt], settings)
        return filter(None, self._extend(batch, settings, 0, 1))

    def each_sample(self, prompts: str | Sequence[str], **options: Any) -> Iterator[Sample]:
        """Internal: `generate`, without holding more than a batch of samples at a time."""
        prompts = _strings(prompts, "prompt")
        settings, done = self._settings(prompts, options), 0
        for batch in self._batches(prompts, settings):
            for _ in self._extend(batch, settings, done, len(prompts) * settings.num_samples):
                pass
            yield from (row.sample() for row in batch)
            done += len(batch)

    def score(self, sentences: str | Sequence[str]) -> list[Score]:
        """The log probability of each sentence and of its tokens, and the bits of its words."""
        return score_sentences(self.model, self.tokenizer, _strings(sentences, "sentence"))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model as it now stands, with its tokenizer, and return the folder."""
        with as_errors(), torch_defaults():
            save_model(self.model, self.tokenizer, self.generation, user_path(folder), {})
        return user_path(folder)

    def _settings(self, prompts: list[str], options: dict[str, Any]) -> SampleSettings:
        given = checked(SampleSettings, options)
        if not given.get("raw"):
            lacking = ", ".join(self.generation.lacking())
            require(
                not lacking,
                f"this model's generation config asks for {lacking}, which gptlet lacks. To sample without, add --raw.",
            )
            defaults = checked(SampleSettings, self.generation.defaults(), file="generation_config.json")
            if "min_new_tokens" in defaults:
                most = given.get("max_new_tokens", SampleSettings.max_new_tokens)
                defaults["min_new_tokens"] = min(defaults["min_new_tokens"], most)
            given = defaults | given
        settings = SampleSettings(**given)
        require_few_enough(len(prompts), settings)
        return replace(settings, seed=secrets.randbits(63)) if settings.seed is None else settings

    def _end_ids(self) -> tuple[int, ...]:
        return (self.tokenizer.eot,) if self.generation.stops is None else self.generation.stops

    def _answers(self, settings: SampleSettings) -> bool:
        return self.tokenizer.form == "pairs" and not settings.raw

    def _encode(self, prompt: str, settings: SampleSettings, noted: set[str]) -> list[int]:
        context, remarks = self.model.config.context, {}
        if self._answers(settings):
            ids = self.tokenizer.encode_array(ask(prompt), special=False).tolist()
        else:
            ids = (
                self.tokenizer.encode(prompt)
                if self.tokenizer.form == "text"
                else self.tokenizer.encode_array(prompt).tolist()
            )
            if prompt.endswith(" ") and prompt.strip() and self.tokenizer.merges:
                remarks["space"] = (
                    "The prompt ends in a space, which hurts: tokens carry theirs in front. Leave it out."
                )
            if self.tokenizer.form == "lines":  # every item began so
                ids = [self.tokenizer.eot] * (ids[:1] != [self.tokenizer.eot]) + ids
        if len(ids) > context:
            remarks["cut"] = f"The prompt has {len(ids):,} tokens, and the model sees only the last {context:,}."
        for kind in sorted(remarks.keys() - noted):
            note(remarks[kind])
            noted.add(kind)
        require_rows(self.model, self.tokenizer, ids)
        return ids[-context:] or [self.generation.token_ids(self.tokenizer.eot)["bos_token_id"]]

    def _capacity(self, prompt_length: int, settings: SampleSettings) -> int:
        longest = prompt_length + settings.max_new_tokens
        # Each capacity is compiled anew, so there are few of them.
        return min(self.model.config.context, max(256, 2 ** longest.bit_length()) if self._compiled else longest)

    def _row_bytes(self, prompt_length: int, settings: SampleSettings) -> int:
        """An estimate: a row of the cache, the activations and cache of its prefill, and its logits."""
        config, capacity = self.model.config, self._capacity(prompt_length, settings)
        read = prompt_length if self._cached else capacity  # the most tokens in one pass
        read = max(read, config.context // 2) if capacity == config.context else read
        attention = 0 if self._fused else 3 * config.n_head * read
        floats = 2 * config.n_layer * config.n_embd * (capacity + read) + (20 * config.n_embd + attention) * read
        return 4 * floats + 32 * config.vocab_size + 100 * min(settings.max_new_tokens, 10_000)

    def _batches(self, prompts: list[str], settings: SampleSettings) -> Iterator[list[Continuation]]:
        device = device_of(self.model)
        free = free_memory(device)
        # A CPU is no faster for having more than the weights to work on.
        room = min(free / 2, max(2**27, 8 * count_parameters(self.model)) if device.type == "cpu" else free)
        batch: list[Continuation] = []
        longest, noted = 0, set[str]()
        for prompt in prompts:
            ids = self._encode(prompt, settings, noted)
            needed = self._row_bytes(len(ids), settings)
            require(needed < free, f"one sample needs {size(needed)}, more memory than is free. Ask for a shorter one.")
            for _ in range(settings.num_samples):
                if batch and (len(batch) + 1) * self._row_bytes(max(longest, len(ids)), settings) > room:
                    yield batch
                    batch, longest = [], 0
                batch.append(
                    Continuation(
                        prompt, ids, settings.stop, self._end_ids(), settings.min_new_tokens, self._answers(settings)
                    )
                )
                longest = max(longest, len(ids))
        if batch:
            yield batch

    def _extend(self, rows: list[Continuation], settings: SampleSettings, first: int, total: int) -> Iterator[str]:
        """`rows` are those from number `first` of `total`."""
        device = device_of(self.model)
        generator = torch.Generator(device).manual_seed(hashed("sample", settings.seed))
        # Every batch draws the numbers of all rows and takes its own, so the text does not depend on the batches.
        mine = slice(first, first + len(rows))
        randomness = (
            torch.rand(total, 1, device=device, generator=generator, dtype=torch.float32)[mine] for _ in count()
        )
        steps = self._tokens([row.prompt_ids for row in rows], settings, randomness)
        return self._as_text(rows, steps, settings.max_new_tokens)

    def _tokens(
        self, prompts: list[list[int]], settings: SampleSettings, randomness: Iterator[torch.Tensor]
    ) -> Iterator[list[int]]:
        shape = (len(prompts), self._capacity(max(map(len, prompts)), settings), device_of(self.model))
        with ExitStack() as stack:
            cache: KVCache | None = None
            model: Any = self.model
            step: Callable[..., torch.Tensor] = decode
            if self._cached and self._compiled and self._compiled.can_lend(shape):
                cache, step = stack.enter_context(self._compiled.lending(shape)), self._compiled
            elif self._cached:
                cache = KVCache(*shape)
            if settings.min_new_tokens:
                model = WithoutEnd(
                    self.model, [i for i in self._end_ids() if 0 <= i < self.model.config.vocab_size], step
                )
                step = model.decode
            tokens = generate(model, prompts, cache, Sampling(**values_of(Sampling, settings)), randomness, step)
            yield from islice(tokens, settings.min_new_tokens)
            if settings.min_new_tokens:
                model.banned = []
            yield from tokens

    def _as_text(self, rows: list[Continuation], steps: Iterator[list[int]], most: int) -> Iterator[str]:
        for length in range(1, most + 1):
            # Modes are set for one step at a time, since a stream may be abandoned at any yield.
            with torch.inference_mode(not self._compiled), evaluating(self.model):
                tokens = next(steps)
            for row, token in zip(rows, tokens, strict=True):
                if not row.finish:
                    yield row.add(token, self.tokenizer, last=length == most)
            if all(row.finish for row in rows):
                return


@torch_defaults()
def load_language_model(
    name: str | os.PathLike[str], device: str, precision: str, compile: bool, other_tokenizer: str | None = None
) -> LanguageModel:
    name, where = os.fspath(name), choose_device(device)
    tokenizer = tokenizer_for(name, other_tokenizer)
    generation = load_generation(name, config_values(name), tokenizer.eot)
    if defaults := generation.defaults():
        note(f"{name} has its own defaults for sampling: {', '.join(f'{k}={v}' for k, v in defaults.items())}.")
    model = load_model(name, tokenizer.vocab_size)
    fused = fuse_attention(model)
    cached = bool(claimed_activation(name)) or cache_works(model)
    if not cached:
        note(
            "With its KV cache this edited model gives other logits, so it samples without one, more slowly.\n"
            "Use the `positions` that each block is given, and let tokens meet only in `attend`."
        )
    place_for_inference(model, where, precision, at_once=compile)
    return LanguageModel(model, tokenizer, generation, CompiledDecode() if compile else None, cached, fused)
