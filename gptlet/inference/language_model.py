"""A model and its tokenizer together: text in, text out."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.errors import as_errors, require
from gptlet.files import user_path
from gptlet.flags import checked
from gptlet.formats.exporting import Export, export_folder
from gptlet.formats.generation import Generation
from gptlet.formats.weights import count_parameters
from gptlet.hashing import hashed
from gptlet.inference import chat, inside, tasks
from gptlet.inference.compiled import CompiledDecode
from gptlet.inference.continuation import Continuation, Sample
from gptlet.inference.half_weights import HalfWeights
from gptlet.inference.scoring import Score, require_rows, score_sentences
from gptlet.model.cache import KVCache
from gptlet.model.generate import generate
from gptlet.model.gpt import GPT, evaluating
from gptlet.model.sampling import Sampling
from gptlet.runtime import device_of, free_memory, own_torch_state
from gptlet.settings import EvalSettings, SampleSettings, require_few_enough, values_of
from gptlet.terminal import note, size
from gptlet.text.template import Turn, ask
from gptlet.tokens.tokenizer import Tokenizer

Texts = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _strings(texts: str | Iterable[str], noun: str) -> list[str]:
    strings = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
    for text in strings:
        require(isinstance(text, str), f"a {noun} must be a string, not {type(text).__name__}.")
    return strings


@dataclass(eq=False, repr=False)
class LanguageModel:
    """What `gptlet.load` returns. Options are the flags of `gptlet sample`, as keywords."""

    model: GPT
    tokenizer: Tokenizer
    generation: Generation = field(default_factory=Generation)  # internal
    origin: str = field(default_factory=secrets.token_hex)  # internal: by which its own exports are known
    name: str = "this model"  # internal: as the user gave it
    _half_weights: HalfWeights | None = None
    _compiled: CompiledDecode | None = None
    _cache_works: bool = True

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[Sample]:
        """Continue all the prompts. Each prompt's samples come out together."""
        return list(self.each_sample(prompts, **options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Continue one prompt, and yield the text as it comes, in whole characters."""
        settings = self._settings(_strings([prompt], "prompt"), options)
        require(settings.num_samples == 1, "a stream is one sample. For more, use generate.")
        [batch] = self._batches([prompt], settings)
        return filter(None, self._extend(batch, settings, 0, 1))

    def chat(self, messages: Iterable[Mapping[str, str]], **options: Any) -> Sample:
        """The reply of a model of conversations. If the context fills, the oldest turns are dropped."""
        row, pieces = self.reply(chat.turns_of(messages), options)
        for _ in pieces:
            pass
        return row.sample()

    def reply(self, turns: list[Turn], options: dict[str, Any]) -> tuple[Continuation, Iterator[str]]:
        """Internal: the reply as it grows, and its pieces."""
        settings = self._settings([turns[-1].text], options)
        require(self.tokenizer.form == "pairs", "a chat needs a model that was trained on examples. Use generate.")
        require(not settings.raw, "a chat is always put in the model's template. For raw text, use generate.")
        require(settings.num_samples == 1, "a chat has one reply. For another, ask again.")
        if turns[0].role == "system":
            require(settings.system is None, "this chat has a system message, so leave system= out.")
        elif system := self._system(settings):
            turns = [Turn("system", system), *turns]
        prompts, is_whole = chat.prompts_for(turns, self.tokenizer, self.model.config.context)
        self._require_room(prompts[-1])
        require_rows(self.model, self.tokenizer, prompts[0])
        limits = self._max_tokens(prompts[-1], settings), settings.min_new_tokens
        row = Continuation(turns[-1].text, prompts[0], settings.stop, self._end_ids(), *limits, is_answer=True)
        return row, filter(None, self._reply_pieces(row, prompts, is_whole, settings))

    def _reply_pieces(
        self, row: Continuation, prompts: list[list[int]], is_whole: bool, settings: SampleSettings
    ) -> Iterator[str]:
        """Each time that the context fills, the reply goes on from the next prompt, which has less history."""
        randomness, context = self._randomness(settings, slice(0, 1), 1), self.model.config.context
        has_noted = False
        for prompt_ids in prompts:
            ids = prompt_ids + row.token_ids
            room = min(row.max_tokens - len(row.token_ids), context - len(ids) + 1)
            if room > 0 and not row.finish:
                if not has_noted and not (is_whole and prompt_ids is prompts[0]):
                    line_end = "\n" if row.token_ids else ""  # of a reply that is being shown
                    note(f"{line_end}The oldest turns were dropped, to fit the context of {context:,} tokens.")
                    has_noted = True
                rest = replace(settings, min_new_tokens=max(0, settings.min_new_tokens - len(row.token_ids)))
                yield from self._as_text([row], self._tokens([ids], rest, randomness), room)

    def each_sample(self, prompts: str | Sequence[str], **options: Any) -> Iterator[Sample]:
        """Internal: `generate`, without holding more than a batch of samples at a time."""
        prompts = _strings(prompts, "prompt")
        settings = self._settings(prompts, options)
        done = 0
        for batch in self._batches(prompts, settings):
            for _ in self._extend(batch, settings, done, len(prompts) * settings.num_samples):
                pass
            yield from (row.sample() for row in batch)
            done += len(batch)

    def score(self, sentences: str | Sequence[str]) -> list[Score]:
        """The log probability of each sentence and of its tokens, and the bits of its words."""
        start = self.tokenizer.before or [self.generation.token_ids(self.tokenizer.eot)["bos_token_id"]]
        return score_sentences(self.model, self.tokenizer, _strings(sentences, "sentence"), start)

    def evaluate(self, text: Texts | None = None, **options: Any) -> dict[str, Any]:
        """The figures of `gptlet eval --json`, whose flags are the options. With no text, on a run's own split."""
        require(text not in ([], ()), "the list of texts to score is empty. Name a file.")
        with as_errors(), own_torch_state():
            return tasks.evaluate(self, EvalSettings(**checked(EvalSettings, {"text": text, **options})))

    def attention(self, prompt: str) -> Tensor:
        """(layer, head, query, key): how much each token attends to each earlier one."""
        return self._look(inside.attention_weights, prompt)

    def hidden_states(self, prompt: str) -> Tensor:
        """(layer + 1, time, n_embd): the embeddings, and then each block's output. The last is after ln_f."""
        return self._look(inside.hidden_states, prompt)

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> Path:
        """Write the model as it now stands, and return the folder. To replace another model there takes `force`."""
        with as_errors(), own_torch_state(), self._in_float32():
            export = Export(self.model, self.tokenizer, self.generation, self.origin)
            export_folder(export, user_path(folder), force=force)
        return user_path(folder)

    def _in_float32(self) -> AbstractContextManager[None]:
        return self._half_weights.turned_off() if self._half_weights else nullcontext()

    def _look(self, compute: Callable[[GPT, Tensor], Tensor], prompt: str) -> Tensor:
        [prompt] = _strings([prompt], "prompt")
        ids, context = self.tokenizer.encode(prompt), self.model.config.context
        require(0 < len(ids) <= context, f"the prompt has {len(ids):,} tokens. For this model give 1 to {context:,}.")
        require_rows(self.model, self.tokenizer, ids)
        with as_errors(), own_torch_state(), self._in_float32(), evaluating(self.model):
            return compute(self.model, torch.tensor([ids], device=device_of(self.model)))[0].float().cpu()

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
                max_new_tokens = given.get("max_new_tokens", SampleSettings.max_new_tokens)
                defaults["min_new_tokens"] = min(defaults["min_new_tokens"], max_new_tokens)
            given = defaults | given
        settings = SampleSettings(**given)
        settings = replace(settings, cache=settings.cache and self._cache_works)
        require(
            settings.system is None or self._answers(settings),
            "--system is for a model that was trained on conversations, without --raw. Put the words in the prompt.",
        )
        require_few_enough(len(prompts), settings)
        return replace(settings, seed=secrets.randbits(63)) if settings.seed is None else settings

    def _end_ids(self) -> tuple[int, ...]:
        return (self.tokenizer.eot,) if self.generation.stops is None else self.generation.stops

    def _answers(self, settings: SampleSettings) -> bool:
        return self.tokenizer.form == "pairs" and not settings.raw

    def _system(self, settings: SampleSettings) -> str:
        return self.tokenizer.system if settings.system is None else settings.system

    def _require_room(self, question_ids: list[int]) -> None:
        context = self.model.config.context
        require(
            len(question_ids) < context,
            f"the question has {len(question_ids):,} tokens in its template, and the model's context is {context:,}, "
            "which leaves no room for an answer. Shorten it.",
        )

    def _encode(self, prompt: str, settings: SampleSettings) -> list[int]:
        """As the model's training text had it."""
        tokenizer = self.tokenizer
        if self._answers(settings):
            return tokenizer.encode_array(ask(prompt, self._system(settings)), special=False).tolist()
        ids = tokenizer.encode(prompt) if tokenizer.form == "text" else tokenizer.encode_array(prompt).tolist()
        if tokenizer.form == "lines" and ids[:1] != [tokenizer.eot]:  # every item began so
            ids.insert(0, tokenizer.eot)
        return ids or [self.generation.token_ids(tokenizer.eot)["bos_token_id"]]

    def _prompt_ids(self, prompts: list[str], settings: SampleSettings) -> Iterator[list[int]]:
        context = self.model.config.context
        ends_in_a_space = any(prompt.endswith(" ") and prompt.strip() for prompt in prompts)
        if ends_in_a_space and self.tokenizer.merges and not self._answers(settings):
            note("The prompt ends in a space, which hurts: tokens carry theirs in front. Leave it out.")
        has_noted_a_cut = False
        for prompt in prompts:
            ids = self._encode(prompt, settings)
            require_rows(self.model, self.tokenizer, ids)
            if self._answers(settings):
                self._require_room(ids)
                room = self._max_tokens(ids, settings)
                if room < min(settings.max_new_tokens, context // 4) and not has_noted_a_cut:
                    note(f"An answer can have only {room:,} tokens: the question fills the rest of the context.")
                    has_noted_a_cut = True
            elif len(ids) > context and not has_noted_a_cut:
                note(f"The prompt has {len(ids):,} tokens, and the model sees only the last {context:,}.")
                has_noted_a_cut = True
            yield ids[-context:]

    def _max_tokens(self, prompt_ids: list[int], settings: SampleSettings) -> int:
        """A text goes on past the context. An answer ends there, since it would lose sight of its question."""
        if self._answers(settings):
            return min(settings.max_new_tokens, self.model.config.context - len(prompt_ids) + 1)
        return settings.max_new_tokens

    def _capacity(self, prompt_length: int, settings: SampleSettings) -> int:
        longest = prompt_length + settings.max_new_tokens
        # Each capacity is compiled anew, so there are few of them.
        return min(self.model.config.context, max(256, 2 ** longest.bit_length()) if self._compiled else longest)

    def _row_bytes(self, prompt_length: int, settings: SampleSettings) -> int:
        """An estimate: a row of the cache, the activations and cache of its prefill, and its logits."""
        config, capacity = self.model.config, self._capacity(prompt_length, settings)
        read = prompt_length if settings.cache else capacity  # the most tokens in one pass
        if capacity == config.context:  # a full row is read again from its later half
            read = max(read, config.context // 2)
        floats = 2 * config.n_layer * config.n_embd * (capacity + read) + 20 * config.n_embd * read
        return 4 * floats + 32 * config.vocab_size + 100 * min(settings.max_new_tokens, 10_000)

    def _batches(self, prompts: list[str], settings: SampleSettings) -> Iterator[list[Continuation]]:
        device = device_of(self.model)
        free = free_memory(device)
        room = free / 2
        if device.type == "cpu":  # which is no faster for having more than the weights to work on
            room = min(room, max(2**27, 8 * count_parameters(self.model)))
        batch: list[Continuation] = []
        longest = 0
        for prompt, ids in zip(prompts, self._prompt_ids(prompts, settings), strict=True):
            needed = self._row_bytes(len(ids), settings)
            require(needed < free, f"one sample needs {size(needed)}, more memory than is free. Ask for a shorter one.")
            for _ in range(settings.num_samples):
                if batch and (len(batch) + 1) * self._row_bytes(max(longest, len(ids)), settings) > room:
                    yield batch
                    batch, longest = [], 0
                limits = self._max_tokens(ids, settings), settings.min_new_tokens
                batch.append(
                    Continuation(prompt, ids, settings.stop, self._end_ids(), *limits, self._answers(settings))
                )
                longest = max(longest, len(ids))
        if batch:
            yield batch

    def _extend(self, rows: list[Continuation], settings: SampleSettings, first: int, total: int) -> Iterator[str]:
        """`rows` are those from number `first` of `total`."""
        randomness = self._randomness(settings, slice(first, first + len(rows)), total)
        steps = self._tokens([row.prompt_ids for row in rows], settings, randomness)
        return self._as_text(rows, steps, settings.max_new_tokens)

    def _randomness(self, settings: SampleSettings, mine: slice, total: int) -> Iterator[Tensor]:
        """Every batch draws the numbers of all rows and takes its own, so the text does not depend on the batches."""
        device = device_of(self.model)
        generator = torch.Generator(device).manual_seed(hashed("sample", settings.seed))
        return (torch.rand(total, 1, device=device, generator=generator, dtype=torch.float32)[mine] for _ in count())

    def _tokens(
        self, prompts: list[list[int]], settings: SampleSettings, randomness: Iterator[Tensor]
    ) -> Iterator[list[int]]:
        end_ids = tuple(index for index in self._end_ids() if 0 <= index < self.model.config.vocab_size)
        options = {
            name: value for name, value in values_of(SampleSettings, settings).items() if hasattr(Sampling, name)
        }
        sampling = Sampling(**options, end_ids=end_ids)
        shape = (len(prompts), self._capacity(max(map(len, prompts)), settings), device_of(self.model))
        if not settings.cache:
            yield from generate(self.model, prompts, None, sampling, randomness)
        elif self._compiled and self._compiled.has_free_cache(shape):
            with self._compiled.using_cache(shape) as cache:
                yield from generate(self.model, prompts, cache, sampling, randomness, self._compiled.step)
        else:
            yield from generate(self.model, prompts, KVCache(*shape), sampling, randomness)

    def _as_text(self, rows: list[Continuation], steps: Iterator[list[int]], max_new_tokens: int) -> Iterator[str]:
        # Inference mode is faster, but a tensor that a model keeps from it can never be trained through.
        is_for_inference = not (self._compiled or self.model.training)
        for _ in range(max_new_tokens):
            # Modes are set for one step at a time, since a stream may be abandoned at any yield.
            with torch.inference_mode(is_for_inference), evaluating(self.model):
                tokens = next(steps)
            for row, token in zip(rows, tokens, strict=True):
                if not row.finish:
                    yield row.add(token, self.tokenizer)
            if all(row.finish for row in rows):
                return
