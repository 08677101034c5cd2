"""Decide a run before any of it is trained: its folder, its tokens and every setting."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gptlet.data.identity import Text
from gptlet.data.preparing import Request, cached_corpus
from gptlet.data.tokenizer import Tokenizer
from gptlet.data.tokenizer_files import load_tokenizer
from gptlet.errors import require
from gptlet.files import user_path
from gptlet.formats.generation import Generation, load_generation
from gptlet.formats.huggingface import config_values, load_config, tokenizer_for, weight_files
from gptlet.formats.tensors import require_utf8, weights_metadata
from gptlet.formats.weights import parameters_of
from gptlet.model.config import GPTConfig
from gptlet.parsing import overlay
from gptlet.run.folders import StoredRun, locked, new_metadata, portable
from gptlet.run.matching import find_run, model_hash
from gptlet.run.memory import fitting_micro_batch, memory_needs
from gptlet.run.metrics import METRICS
from gptlet.run.source import Source
from gptlet.run.speed import Speedometer, peak_speed, usual_matmul
from gptlet.run.state import CHECKPOINT, WAY_OUT, State, read_state
from gptlet.run.wandb_log import in_sweep
from gptlet.runtime import Runtime, choose_dtype
from gptlet.settings import BUDGET, EXECUTION, MODEL_OPTIONS, Settings
from gptlet.terminal import count, duration, note
from gptlet.training import recipe
from gptlet.training.embeddings import ROWS


@dataclass
class Intent:
    """What a command asks for, as far as that is known without any tokens."""

    given: dict[str, Any]
    settings: Settings
    text: Text
    val: Text
    run: StoredRun | None  # that it goes on with
    state: State | None  # of that run, if it has been saved
    is_finished: bool


@dataclass
class Plan:
    settings: Settings
    folder: Path | None  # None for a new run, which takes one only when it is sure to start
    metadata: dict[str, Any]  # for run.toml
    corpus_folder: Path
    config: GPTConfig
    tokenizer: Tokenizer
    generation: Generation
    parameter_count: int
    state: State | None  # of the run that is resumed
    flops: float  # a second, at this shape, or 0 if the budget is in steps
    memory: float = 0  # bytes, once the plan is fitted to the device


def find_intent(given: dict[str, Any], source: Source, locks: ExitStack) -> Intent:
    """Only rank 0 calls this and `make_plan`. A run that is found stays locked while `locks` is open."""
    if "out" in given:
        trial = os.environ.get("WANDB_RUN_ID", "") if in_sweep() else ""
        given = given | {"out": str(user_path(given["out"]) / trial)}
        require_utf8(Path(given["out"]))
    run, text, val = find_run(given, source)
    if run and not given.get("dry_run"):
        locks.enter_context(locked(run.folder))
    stored = run.settings if run else {}
    state = _saved_state(run.folder) if run else None
    edited = run.edited_files(source) if run else []
    if run and edited and not run.has_trained():  # start afresh, with what the edited code chooses
        kept = ("text", *BUDGET, *EXECUTION, *run.metadata.get("given", ()))
        stored, state, edited = {name: value for name, value in stored.items() if name in kept}, None, []

    if state:  # a run keeps its form, which is text unless it says otherwise
        given = given | {"form": stored.get("form", "text")}
    settings = Settings(**overlay(stored, given))
    if not settings.steps:
        settings = replace(settings, minutes=settings.minutes or (10.0 if settings.init else 2.0))
    finished = bool(
        run and state and state.finished and state.budget == settings.budget and weights_metadata(run.folder)
    )
    if run and edited:
        since = f"the code has been edited since: {', '.join(edited)}"
        require(not finished, f"{run.folder} is finished, and {since}.\nTo train with the edit, choose a new --out.")
        note(f"{run.folder} goes on from its checkpoint, though {since}.")
    return Intent(given, settings, text, val, run, state, finished)


def _saved_state(folder: Path) -> State | None:
    if (folder / CHECKPOINT).exists():
        return read_state(folder)
    metrics = folder / METRICS
    require(not (metrics.exists() and metrics.stat().st_size), f"{folder / CHECKPOINT} is missing. {WAY_OUT}")
    return None  # it was killed before its first step


def make_plan(intent: Intent, runtime: Runtime) -> Plan:
    """Tokenize the text, and choose all that is unset."""
    settings, run, state, val = intent.settings, intent.run, intent.state, intent.val
    # A resumed run has its own tokenizer and shape, and needs nothing of the model it began from.
    origin = str(run.folder.absolute()) if run and state else settings.init
    base = load_config(origin) if origin else None
    if base:
        settings = replace(settings, **{name: intent.given.get(name, getattr(base, name)) for name in MODEL_OPTIONS})
    tokenizer = None if origin or settings.tokenizer == "auto" else load_tokenizer(settings.tokenizer)
    if origin:
        tokenizer = tokenizer_for(origin, None if state or settings.tokenizer == "auto" else settings.tokenizer)
    if settings.init and not state:
        weight_files(settings.init)
        settings = replace(settings, tokenizer=settings.init if settings.tokenizer == "auto" else settings.tokenizer)
    flops = peak_speed(settings, runtime) if settings.minutes else 0
    if not state:
        # Before the work of tokenizing. Until then, records may yet turn out to be short examples.
        is_text = settings.form in ("auto", "text") and all(each.kind == "text" for each in intent.text.sources)
        _require_a_step_to_fit(intent.given, settings, (settings.context or 32) if is_text else 2, base, 257, flops)
    most_vocab, reading = recipe.most_vocab(settings, flops), settings
    text_bytes = sum(source.path.stat().st_size for source in intent.text.digests if source.kind == "text")
    if not (tokenizer or settings.vocab_size) and recipe.is_brief(settings, flops, text_bytes):
        reading = replace(settings, vocab_size=most_vocab)  # longer tokens let it read more of the text
    corpus = cached_corpus(Request(intent.text, val, reading, tokenizer, most_vocab))
    speed = Speedometer(runtime, corpus.tokenizer.vocab_size, flops)
    for line in corpus.manifest.get("notes", []):
        note(line)
    require(len(corpus.val) > 1 or not val.sources, "--val has no text to score. Name another file.")
    settings = replace(settings, form=corpus.form)  # type: ignore[arg-type]
    if not state:
        settings = recipe.resolve(settings, corpus, base, speed)
        length = round(corpus.within(settings.context).sequence_length(settings.context))
        _require_a_step_to_fit(intent.given, settings, length, base, corpus.tokenizer.vocab_size, flops)
        if settings.tokenizer == "auto" and "vocab_size" in corpus.manifest:
            settings = replace(settings, vocab_size=corpus.manifest["vocab_size"])

    matmul, flops = speed.measure(settings)
    if not state and settings.precision in ("auto", "float32"):
        settings = replace(settings, cpu_matmul=settings.cpu_matmul or matmul)
    if settings.bigram_steps and not state:
        require(
            corpus.form == "text" and corpus.tokenizer.vocab_size <= ROWS and not base,
            f"--bigram-steps is for a new model of a plain text, with at most {ROWS:,} tokens in its vocabulary. "
            "Leave it out.",
        )
    if too_long := corpus.too_long(settings.context):
        note(too_long)
    config = settings.model_config(corpus.tokenizer.vocab_size)
    if base:  # training on shorter windows does not take the model's later positions away
        config = replace(config, context=base.context)
    folder, metadata = (run.folder, run.metadata) if run else (None, new_metadata(intent.given))
    if metadata.get("tokens_hash", corpus.tokens_hash) != corpus.tokens_hash:
        note("The text now gives other tokens than when this run began. It goes on with these.")
    metadata = metadata | {"text_hash": intent.text.hash, "val_hash": val.hash, "tokens_hash": corpus.tokens_hash}
    if settings.init and not state:
        metadata["init_hash"] = model_hash(portable({"init": settings.init})["init"])
    # Cached tokens may have come with the same tokenizer under other names for its special tokens.
    tokenizer = replace(tokenizer, form=corpus.form) if tokenizer else corpus.tokenizer
    generation = load_generation(origin, config_values(origin), tokenizer.eot) if origin else Generation()
    generation = generation.after_training(tokenizer.eot, config.vocab_size)
    parameters = parameters_of(config)
    return Plan(
        settings, folder, metadata, corpus.folder.absolute(), config, tokenizer, generation, parameters, state, flops
    )


def _require_a_step_to_fit(
    given: dict[str, Any], settings: Settings, length: int, base: GPTConfig | None, vocab_size: int, flops: float
) -> None:
    """What is still unset counts at its smallest. The estimate is rough, so it is given a wide margin."""
    if not (flops and given.keys() & {"batch_size", "context", "n_layer", "n_embd"}):
        return
    smallest = base or GPTConfig(vocab_size, context=32, n_layer=1, n_head=1, n_embd=64)
    shape = {name: getattr(settings, name) or getattr(smallest, name) for name in ("n_layer", "n_embd")}
    config = replace(smallest, **shape, context=length)
    step_tokens = (settings.batch_size or 1) * config.context
    seconds = step_tokens * recipe.flops_per_token(config) / flops
    if seconds > max(10, 2 * 60 * settings.minutes):
        message = (
            f"one step of {count(step_tokens)} tokens would take at least {duration(seconds)} here, and the budget is "
            f"{duration(60 * settings.minutes)}.\nLower --batch-size or the model's size, or raise --minutes."
        )
        require(settings.dry_run, message)
        note(f"This run would be refused here: {message}")


def training_dtype(settings: Settings, runtime: Runtime) -> torch.dtype:
    """Every process calls this, and all get the same kind of loss scaling."""
    dtype = choose_dtype(settings.precision, runtime.device)
    on_cpu = runtime.device.type == "cpu" and settings.precision == "auto"
    if on_cpu and (settings.cpu_matmul or usual_matmul(settings)) != "bfloat16":
        dtype = torch.float32
    if settings.precision == "auto" and runtime.all_reduce([dtype == torch.bfloat16], "MIN") == [0]:
        return choose_dtype("auto", runtime.device, bfloat16=False)
    return dtype


def fit_to_device(plan: Plan, runtime: Runtime, micro_batch_is_given: bool) -> Plan:
    """Every process calls this, to settle a micro-batch that fits in all."""
    settings = plan.settings
    fixed, each = memory_needs(plan.config, plan.parameter_count, settings, runtime)
    fits = fitting_micro_batch(fixed, each, plan.parameter_count, settings, runtime, micro_batch_is_given)
    fits = settings.micro_batch_size if micro_batch_is_given else int(runtime.all_reduce([fits], "MIN")[0])
    # A resumed run keeps its micro-batch where that still fits: dropout depends on it, and it may have been given.
    settings = replace(settings, micro_batch_size=min(fits, settings.micro_batch_size or settings.batch_size))
    return replace(plan, settings=settings, memory=fixed + each * settings.pass_size(runtime.world_size))
