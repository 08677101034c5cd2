"""`gptlet.load`, and what it returns: a model and its tokenizer together."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlet.errors import as_errors, require
from gptlet.files import user_path
from gptlet.flags import checked
from gptlet.model.gpt import GPT, evaluating
from gptlet.run.folder import last_run
from gptlet.runtime import choose_device, device_of, own_torch_state
from gptlet.sampling.half_weights import place_for_inference
from gptlet.sampling.sampler import Sampler, cache_works
from gptlet.terminal import note
from gptlet.threads import sharing_the_cpu
from gptlet.tokens.continuation import Sample
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.toolbox.chat.history import reply, turns_of
from gptlet.toolbox.export.exporting import export_folder, origin_of_model
from gptlet.toolbox.models.generation import LACKING, load_generation
from gptlet.toolbox.models.huggingface import load_any_model, open_any_model, tokenizer_of_model
from gptlet.toolbox.models.tokenizer import FullTokenizer, from_merges, require_embeddings
from gptlet.toolbox.sampling.live_weights import LiveHalfWeights
from gptlet.toolbox.sampling.sampler import CompiledDecode, FullSampler
from gptlet.toolbox.scoring import tasks
from gptlet.toolbox.scoring.sentences import Score, attention_weights, hidden_states, score_sentences
from gptlet.toolbox.settings import DrawFlags, EvalFlags, ModelFlags
from gptlet.training.accelerate import can_compile

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _strings(texts: str | Iterable[str], noun: str) -> list[str]:
    strings = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
    for text in strings:
        require(isinstance(text, str), f"a {noun} must be a string, not {type(text).__name__}.")
    return strings


@dataclass(eq=False, repr=False)
class LanguageModel:
    """A model and its tokenizer. Options are the flags of `gptlet sample`, as keywords."""

    model: GPT
    tokenizer: FullTokenizer
    origin: str = field(default_factory=secrets.token_hex)  # internal: by which its own exports are known
    name: str = "this model"  # internal: as the user gave it
    _half_weights: LiveHalfWeights | None = None
    _compiled: CompiledDecode | None = None
    _cache_works: bool | None = None  # None: its maker may still be changing the model, so it is checked at each use

    def __post_init__(self) -> None:
        kind = type(self.model).__name__
        way_out = "Of a compiled or wrapped one, give the one inside. For another architecture, edit model/."
        require(isinstance(self.model, GPT), f"the model must be a gptlet.GPT, not a {kind}. {way_out}")
        kind = type(self.tokenizer).__name__
        require(isinstance(self.tokenizer, Tokenizer), f"give a corpus's or a model's .tokenizer, not a {kind}.")
        if not isinstance(self.tokenizer, FullTokenizer):
            self.tokenizer = from_merges(self.tokenizer.merges)
        rows, tokens = self.model.config.vocab_size, self.tokenizer.vocab_size
        fits = self.tokenizer.fits(rows)
        require(fits, f"the model has {rows:,} tokens and its tokenizer {tokens:,}. Use vocab_size={tokens}.")

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[Sample]:
        """Continue all the prompts. Each prompt's samples come out together."""
        return list(self.sampler().samples(_strings(prompts, "prompt"), self.draw_flags(options)))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Continue one prompt, and yield the text as it comes, in whole characters."""
        [prompt], flags = _strings([prompt], "prompt"), self.draw_flags(options)
        require(flags.num_samples == 1, "a stream is one sample. For more, use generate.")
        return self.sampler().stream(prompt, flags)

    def chat(self, messages: Iterable[Mapping[str, str]], **options: Any) -> Sample:
        """The reply of a model of conversations. If the context fills, the oldest turns are dropped."""
        row, pieces = reply(self.sampler(), self.tokenizer, turns_of(messages), self.draw_flags(options))
        for _ in pieces:
            pass
        return row.sample()

    def sampler(self) -> Sampler:  # internal
        inference_mode = not (self._compiled or self.model.training or self._cache_works is None)
        use_cache = cache_works(self.model) if self._cache_works is None else self._cache_works
        return FullSampler(self.model, self.tokenizer, use_cache, inference_mode, self._compiled)

    def score(self, sentences: str | Sequence[str]) -> list[Score]:
        """The log probability of each sentence and of its tokens, and the bits of its words."""
        return score_sentences(self.model, self.tokenizer, _strings(sentences, "sentence"))

    def evaluate(self, text: Paths | None = None, **options: Any) -> dict[str, Any]:
        """The figures of `gptlet eval --json`, whose flags are the options. With no text, on a run's own split."""
        require(text not in ([], ()), "the list of texts to score is empty. Name a file.")
        with as_errors(), own_torch_state(), sharing_the_cpu():
            return tasks.evaluate(self, EvalFlags(**checked(EvalFlags, {"text": text, **options})))

    def attention(self, prompt: str) -> Tensor:
        """(layer, head, query, key): how much each token attends to each earlier one."""
        return self._look(attention_weights, prompt)

    def hidden_states(self, prompt: str) -> Tensor:
        """(layer + 1, time, n_embd): the embeddings, and then each block's output. The last is after ln_f."""
        return self._look(hidden_states, prompt)

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> Path:
        """Write the model as it now stands, and return the folder. To replace another model there takes `force`."""
        with as_errors(), own_torch_state(), self._in_float32():
            export_folder(self, user_path(folder), half=False, force=force, card=False)
        return user_path(folder)

    def _in_float32(self) -> AbstractContextManager[None]:
        return self._half_weights.turned_off() if self._half_weights else nullcontext()

    def _look(self, compute: Callable[[GPT, Tensor], Tensor], prompt: str) -> Tensor:
        [prompt] = _strings([prompt], "prompt")
        ids, context = self.tokenizer.encode(prompt), self.model.config.context
        require(0 < len(ids) <= context, f"the prompt has {len(ids):,} tokens. For this model give 1 to {context:,}.")
        require_embeddings(self.model, self.tokenizer, ids)
        with as_errors(), own_torch_state(), self._in_float32(), evaluating(self.model):
            return compute(self.model, torch.tensor([ids], device=device_of(self.model)))[0].float().cpu()

    def draw_flags(self, options: dict[str, Any]) -> DrawFlags:
        """Internal: the options, checked, over the model's own defaults."""
        given = checked(DrawFlags, options)
        if not given.get("raw"):
            generation = self.tokenizer.generation
            lacking = ", ".join(name for name in generation.settings if name in LACKING)
            require(not lacking, f"this model asks for {lacking}, which gptlet lacks. To sample without, add --raw.")
            defaults = checked(DrawFlags, generation.defaults(), file="generation_config.json")
            if "min_new_tokens" in defaults:
                max_new_tokens = given.get("max_new_tokens", DrawFlags.max_new_tokens)
                defaults["min_new_tokens"] = min(defaults["min_new_tokens"], max_new_tokens)
            given = defaults | given
        flags = DrawFlags(**given)
        has_template = self.tokenizer.form == "pairs" and not flags.raw
        require(flags.system is None or has_template, "--system is for a model of conversations, without --raw.")
        return flags


@own_torch_state()
def load_language_model(
    model: Any, device: Any, precision: Any, compile: bool = False, tokenizer: Any = None
) -> LanguageModel:
    """The arguments are those of `gptlet.load`."""
    given = {"model": model, "device": device, "precision": precision, "tokenizer": tokenizer}
    flags = ModelFlags(**checked(ModelFlags, given))
    name, target = flags.model or last_run(), choose_device(flags.device)
    stored = open_any_model(name)
    tokenizer = tokenizer_of_model(stored, flags.tokenizer)
    tokenizer.generation = load_generation(stored)
    if defaults := tokenizer.generation.defaults():
        note(f"{name} has its own defaults for sampling: {', '.join(f'{k}={v}' for k, v in defaults.items())}.")

    model = load_any_model(stored, tokenizer.vocab_size)
    use_cache = cache_works(model, stored.is_gpt2)
    if compile and target.type == "cpu":
        note("Going on without torch.compile, since a CPU decodes faster without it.")
        compile = False
    compiled = CompiledDecode() if compile and can_compile(target) else None
    half_weights = place_for_inference(model, target, flags.precision, stored.is_gpt2 and not compiled, LiveHalfWeights)
    return LanguageModel(model, tokenizer, origin_of_model(stored), name, half_weights, compiled, use_cache)
