"""A model and its tokenizer together: text in, text out."""

import codecs
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import require
from gptlet.fast.accelerate import cache_works, fuse_attention
from gptlet.fast.compiling import CompiledDecode
from gptlet.fast.half_weights import place_for_inference
from gptlet.formats.huggingface import claimed_activation, load_config, load_model
from gptlet.hashing import hashed
from gptlet.model.cache import KVCache
from gptlet.model.generate import generate
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.sampling import Sampling
from gptlet.parsing import checked
from gptlet.runtime import choose_device, device_of, free_memory, torch_defaults
from gptlet.settings import SampleSettings, values_of
from gptlet.terminal import note, size


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation, without the stop string
    token_ids: list[int]  # all that were drawn
    finish: str  # "length", "stop" or "eot"


@dataclass
class Continuation:
    """One row's text as it grows."""

    prompt: str
    stops: tuple[str, ...]
    token_ids: list[int] = field(default_factory=list)
    finish: str = ""
    pieces: list[str] = field(default_factory=list)
    held: str = ""  # may yet turn out to be the start of a stop string
    # A token can end in the middle of a character.
    utf8: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def add(self, token: int, tokenizer: Tokenizer, last: bool) -> str:
        """Take a token, and return the text that is now certain."""
        self.token_ids.append(token)
        self.finish = "eot" if token == tokenizer.eot else "length" if last else ""
        data = b"" if token == tokenizer.eot else tokenizer.token_bytes[token]
        text = self.held + self.utf8.decode(data, final=bool(self.finish))
        end = len(text)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.finish, end = "stop", min(found)
        elif not self.finish:
            end = next((i for i in range(end) if any(s.startswith(text[i:]) for s in self.stops)), end)
        self.held = text[end:]
        self.pieces.append(text[:end])
        return text[:end]

    def sample(self) -> Sample:
        return Sample(self.prompt, "".join(self.pieces), self.token_ids, self.finish or "length")


@dataclass(eq=False, repr=False)
class LanguageModel:
    """What `gptlet.load` returns. Options are the flags of `gptlet sample`, as keywords."""

    model: GPT
    tokenizer: Tokenizer
    _compiled: CompiledDecode | None = None
    _cached: bool = True  # whether to decode with a KV cache

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[Sample]:
        """Continue all the prompts as one batch. Each prompt's samples come out together."""
        settings = SampleSettings(**checked(SampleSettings, options))
        prompts = [prompts] if isinstance(prompts, str) else prompts
        rows = [Continuation(p, settings.stop) for p in prompts for _ in range(settings.num_samples)]
        for _ in self._extend(rows, settings):
            pass
        return [row.sample() for row in rows]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Continue one prompt, and yield the text as it comes, in whole characters."""
        settings = SampleSettings(**checked(SampleSettings, options))
        require(settings.num_samples == 1, "a stream is one sample. For more, use generate.")
        return filter(None, self._extend([Continuation(prompt, settings.stop)], settings))

    def _encode(self, prompt: str) -> list[int]:
        ids, context = self.tokenizer.encode(prompt), self.model.config.context
        if prompt.endswith(" ") and prompt.strip() and self.tokenizer.merges:
            note("The prompt ends in a space, which hurts: tokens carry their space in front. Leave it out.")
        if len(ids) > context:
            note(f"The prompt has {len(ids):,} tokens, and the model sees only the last {context:,}.")
        return ids[-context:] or [self.tokenizer.eot]

    def _extend(self, rows: list[Continuation], settings: SampleSettings) -> Iterator[str]:
        for row in rows:
            require(isinstance(row.prompt, str), f"a prompt must be a string, not {type(row.prompt).__name__}.")
        if not rows or not settings.max_new_tokens:
            return iter(())
        ids = {prompt: self._encode(prompt) for prompt in dict.fromkeys(row.prompt for row in rows)}
        config, device = self.model.config, device_of(self.model)
        longest = max(map(len, ids.values())) + settings.max_new_tokens
        # Each capacity is compiled anew, so there are few of them.
        capacity = min(config.context, max(256, 2 ** longest.bit_length()) if self._compiled else longest)
        per_row = 2 * config.n_layer * capacity * config.n_embd * 4 + 32 * config.vocab_size
        require(
            len(rows) * per_row < free_memory(device),
            f"{len(rows):,} samples at once need {size(len(rows) * per_row)}, more memory than is "
            "free. Ask for fewer, or for shorter ones.",
        )
        seed = secrets.randbits(63) if settings.seed is None else hashed("sample", settings.seed)
        generator = torch.Generator(device).manual_seed(seed)
        prompts, sampling = [ids[row.prompt] for row in rows], Sampling(**values_of(Sampling, settings))
        return self._as_text(rows, self._tokens(prompts, capacity, sampling, generator), settings.max_new_tokens)

    def _tokens(
        self, prompts: list[list[int]], capacity: int, sampling: Sampling, generator: torch.Generator
    ) -> Iterator[list[int]]:
        shape = (len(prompts), capacity, device_of(self.model))
        if not self._cached:
            yield from generate(self.model, prompts, None, sampling, generator)
        elif self._compiled and self._compiled.can_lend(shape):
            with self._compiled.lending(shape) as cache:
                yield from generate(self.model, prompts, cache, sampling, generator, self._compiled)
        else:
            yield from generate(self.model, prompts, KVCache(*shape), sampling, generator)

    def _as_text(self, rows: list[Continuation], steps: Iterator[list[int]], most: int) -> Iterator[str]:
        for count in range(1, most + 1):
            # Modes are set for one step at a time, since a stream may be abandoned at any yield.
            with torch.inference_mode(not self._compiled), evaluating(self.model):
                tokens = next(steps)
            for row, token in zip(rows, tokens, strict=True):
                if not row.finish:
                    yield row.add(token, self.tokenizer, last=count == most)
            if all(row.finish for row in rows):
                return


@torch_defaults()
def load_language_model(name: str | os.PathLike[str], device: str, precision: str, compile: bool) -> LanguageModel:
    name, where = os.fspath(name), choose_device(device)
    load_config(name)  # first, since it tells best whether this is a GPT-2 at all
    tokenizer = load_tokenizer(name)
    model = load_model(name, tokenizer.vocab_size)
    fuse_attention(model)
    cached = bool(claimed_activation(name)) or cache_works(model)
    if not cached:
        note(
            "With its KV cache this edited model gives other logits, so it samples without one, more slowly.\n"
            "Use the `positions` that each block is given, and let tokens meet only in `attend`."
        )
    place_for_inference(model, where, precision, at_once=compile)
    return LanguageModel(model, tokenizer, CompiledDecode() if compile else None, cached)
