"""Decide a run before any of it is trained: its folder, its tokens and every setting."""

import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gptlet.data.preparing import cached_corpus, describe
from gptlet.data.shards import Corpus
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.model.folder import load_config, note_other_code, weight_files, weights_metadata
from gptlet.runtime import Runtime, choose_device, choose_dtype
from gptlet.terminal import count, note, plural, size
from gptlet.training import sizing
from gptlet.training.metrics import METRICS
from gptlet.training.runs import Run, find_run, locked, new_facts
from gptlet.training.settings import BUDGET, Settings, overlay
from gptlet.training.state import STATE, WAY_OUT, State, read_state
from gptlet.training.wandb_log import in_sweep


@dataclass
class Plan:
    settings: Settings
    folder: Path | None  # None for a new run, which takes one only when it is sure to start
    facts: dict[str, Any]
    corpus_folder: Path
    config: GPTConfig
    state: State | None  # of the run that is resumed
    flops: float  # a second, if the budget is in minutes


def make_plan(given: dict[str, Any], runtime: Runtime, held: ExitStack) -> Plan | Path:
    """Only the first process calls this. A finished run needs no plan: its folder is returned."""
    choose_device(given.get("device", "auto"), quiet=True)  # a refusal should come before any work
    if "out" in given:
        trial = os.environ.get("WANDB_RUN_ID", "") if in_sweep() else ""
        given = given | {"out": str(Path(given["out"]).expanduser() / trial)}
    run, text, val = find_run(given)
    settings = Settings(**overlay(run.settings if run else {}, given))
    if not settings.steps:
        settings = replace(settings, minutes=settings.minutes or (10.0 if settings.init else 2.0))
    state = _resume(run, settings, held) if run else None
    spent = state and state.finished and all(state.budget.get(n) == getattr(settings, n) for n in BUDGET)
    if run and spent and weights_metadata(run.folder):
        return run.folder

    # A resumed run has its own tokenizer and shape, and needs nothing of the model it began from.
    origin = str(run.folder.absolute()) if run and state else settings.init
    base = load_config(origin) if origin else None
    if settings.init and not state:
        weight_files(settings.init)
        settings = _tokenizer_of_init(settings)
    source = origin or settings.tokenizer
    device = choose_device(settings.device, quiet=True)
    dtype = torch.float32 if device.type == "cpu" else choose_dtype(settings.precision, device)
    flops = sizing.training_flops(replace(runtime, device=device, dtype=dtype)) if settings.minutes else 0
    tokenizer = None if source == "auto" else load_tokenizer(source)
    corpus = cached_corpus(text, val, settings, tokenizer, sizing.most_vocab(settings, flops))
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
    facts = run.facts if run else new_facts(given, text, val)
    return Plan(settings, run.folder if run else None, facts, corpus.folder.absolute(), config, state, flops)


def _resume(run: Run, settings: Settings, held: ExitStack) -> State | None:
    if not settings.dry_run:
        held.enter_context(locked(run.folder))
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


def plan_lines(plan: Plan, settings: Settings, corpus: Corpus, runtime: Runtime, folder: Path) -> list[str]:
    config, step_tokens = plan.config, settings.batch_size * settings.context
    rates = f"AdamW at {settings.lr:g}"
    if settings.optimizer == "muon":
        rates = f"Muon at {settings.muon_lr:g}, {rates}"
    tokens: float
    if settings.steps:
        tokens, budget = settings.steps * step_tokens, f"{plural(settings.steps, 'step')}:"
    else:
        tokens = sizing.affordable_tokens(settings, len(corpus.train), config.vocab_size, plan.flops)
        budget = f"{settings.minutes:g} minute{'' if settings.minutes == 1 else 's'}: roughly"
    fixed, each = sizing.memory_needs(config, settings, runtime)
    passes = math.ceil(settings.batch_size / runtime.world_size / settings.micro_batch_size)
    name = Path(settings.text[0]).name or settings.text[0] if settings.text else "the built-in Python reference"
    name += f" and {len(settings.text) - 1} more" if settings.text[1:] else ""
    more = "For more, raise --minutes or --steps."
    if plan.state and not settings.init and any(plan.state.budget.get(n) != getattr(settings, n) for n in BUDGET):
        more = "The model keeps its size: with a new --out it would be sized for this budget."
    origin = f"{settings.init}, " if settings.init else ""
    resumed = f", resumed at step {plan.state.step:,}" if plan.state else ""
    scored = (
        f" ({count(settings.eval_tokens)} held-out tokens are scored)" if settings.eval_tokens < len(corpus.val) else ""
    )
    return [
        f"Run      {folder}{resumed}",
        f"Text     {name}: {describe(corpus)}{scored}",
        f"Model    {origin}{count(config.parameter_count)} parameters: {plural(config.n_layer, 'layer')}, "
        f"{plural(config.n_head, 'head')}, width {config.n_embd}, context {config.context}",
        f"Batch    {settings.batch_size} x {settings.context} tokens" + (f", in {passes} passes" if passes > 1 else ""),
        f"Recipe   {rates}, weight decay {settings.weight_decay:g}, dropout {settings.dropout:g}",
        f"Device   {runtime.describe()}, about {size(fixed + each * settings.micro_batch_size)} for tensors",
        f"Budget   {budget} {count(tokens)} tokens, {tokens / len(corpus.train):,.2f} epochs. {more}",
    ]
