"""Decide a run before any of it is trained: its folder, its tokens and every setting."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gptlet.data.preparing import Request, cached_corpus
from gptlet.data.sources import Text
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.model.folder import load_config, note_other_code, weight_files, weights_metadata
from gptlet.runtime import Runtime, choose_dtype
from gptlet.terminal import note
from gptlet.training import sizing
from gptlet.training.metrics import METRICS
from gptlet.training.runs import Run, find_run, locked, new_facts
from gptlet.training.settings import Settings, overlay
from gptlet.training.state import STATE, WAY_OUT, State, read_state
from gptlet.training.wandb_log import in_sweep


@dataclass
class Intent:
    """What a command asks for, as far as that is known without any tokens."""

    settings: Settings
    text: Text
    val: Text
    facts: dict[str, Any]
    run: Run | None  # that it goes on with
    state: State | None  # of that run, if it has been saved
    is_finished: bool


@dataclass
class Plan:
    settings: Settings
    folder: Path | None  # None for a new run, which takes one only when it is sure to start
    facts: dict[str, Any]
    corpus_folder: Path
    config: GPTConfig
    state: State | None  # of the run that is resumed
    flops: float  # a second, or 0 if the budget is in steps


def find_intent(given: dict[str, Any], locks: ExitStack) -> Intent:
    """Only the first process calls this and `make_plan`. A run that is found stays locked while `locks` is open."""
    if "out" in given:
        trial = os.environ.get("WANDB_RUN_ID", "") if in_sweep() else ""
        given = given | {"out": str(Path(given["out"]).expanduser() / trial)}
    run, text, val = find_run(given)
    settings = Settings(**overlay(run.settings if run else {}, given))
    if not settings.steps:
        settings = replace(settings, minutes=settings.minutes or (10.0 if settings.init else 2.0))
    state = _resume(run, settings, locks) if run else None
    finished = bool(
        run and state and state.finished and state.budget == settings.budget and weights_metadata(run.folder)
    )
    return Intent(settings, text, val, run.facts if run else new_facts(given, text, val), run, state, finished)


def make_plan(intent: Intent, runtime: Runtime) -> Plan:
    """Tokenize the text, and choose all that is unset."""
    settings, run, state, val = intent.settings, intent.run, intent.state, intent.val
    # A resumed run has its own tokenizer and shape, and needs nothing of the model it began from.
    origin = str(run.folder.absolute()) if run and state else settings.init
    base = load_config(origin) if origin else None
    if settings.init and not state:
        weight_files(settings.init)
        settings = _tokenizer_of_init(settings)
    source = origin or settings.tokenizer
    dtype = torch.float32 if runtime.device.type == "cpu" else choose_dtype(settings.precision, runtime.device)
    flops = sizing.training_flops(replace(runtime, dtype=dtype)) if settings.minutes else 0
    tokenizer = None if source == "auto" else load_tokenizer(source)
    corpus = cached_corpus(Request(intent.text, val, settings, tokenizer, sizing.most_vocab(settings, flops)))
    for line in corpus.manifest.get("notes", []):
        note(line)
    require(len(corpus.val) > 1 or not val.sources, "--val has no text to score. Name another file.")
    if not state:
        settings = sizing.resolve(settings, corpus, base, flops)
        if settings.tokenizer == "auto" and "vocab_size" in corpus.manifest:
            settings = replace(settings, vocab_size=corpus.manifest["vocab_size"])

    config = sizing.model_config(settings, corpus.tokenizer.vocab_size)
    if base:  # training on shorter windows does not take the model's later positions away
        config = replace(config, context=base.context)
    return Plan(settings, run.folder if run else None, intent.facts, corpus.folder.absolute(), config, state, flops)


def _resume(run: Run, settings: Settings, locks: ExitStack) -> State | None:
    if not settings.dry_run:
        locks.enter_context(locked(run.folder))
    if (run.folder / STATE).exists():
        note_other_code(str(run.folder))
        return read_state(run.folder)
    metrics = run.folder / METRICS
    require(not (metrics.exists() and metrics.stat().st_size), f"{run.folder / STATE} is missing. {WAY_OUT}")
    return None  # it was killed before its first step


def _tokenizer_of_init(settings: Settings) -> Settings:
    require(
        settings.tokenizer in ("auto", settings.init)
        or load_tokenizer(settings.tokenizer).hash == load_tokenizer(settings.init).hash,
        f"{settings.init} only understands its own tokenizer. With --init, leave --tokenizer out.",
    )
    return replace(settings, tokenizer=settings.init if settings.tokenizer == "auto" else settings.tokenizer)


def place(plan: Plan, runtime: Runtime, micro_batch_is_given: bool) -> None:
    """Every process calls this, to settle its precision and a micro-batch that fits in all."""
    settings = plan.settings
    # On a CPU, a narrow model's products are too small a part of its work to repay the casts.
    narrow = runtime.device.type == "cpu" and settings.precision == "auto" and settings.n_embd < 256
    runtime.dtype = torch.float32 if narrow else choose_dtype(settings.precision, runtime.device)
    if settings.precision == "auto" and runtime.combine([runtime.dtype == torch.bfloat16], "MIN") == [0]:
        runtime.dtype = choose_dtype("auto", runtime.device, bfloat16=False)  # all must scale alike

    fits = sizing.fitting_micro_batch(plan.config, settings, runtime)
    fits = settings.micro_batch_size if micro_batch_is_given else int(runtime.combine([fits], "MIN")[0])
    # A resumed run keeps its micro-batch where that still fits: dropout depends on it, and it may have been given.
    plan.settings = replace(settings, micro_batch_size=min(fits, settings.micro_batch_size or settings.batch_size))
