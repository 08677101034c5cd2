"""Decide a run before any of it is trained: its folder, its tokens and every setting."""

import os
import secrets
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gptlet import __version__
from gptlet.errors import Error, require
from gptlet.files import is_empty, user_path
from gptlet.flags import flag, overlay
from gptlet.formats.generation import Generation, load_generation
from gptlet.formats.huggingface import StoredModel, open_model, tokenizer_for, weight_files
from gptlet.formats.loading import load_model
from gptlet.formats.tensors import require_utf8, weights_metadata
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.formats.weights import count_parameters, has_gpt2_weights, outline_of, parameters_of
from gptlet.model.config import GPTConfig
from gptlet.run import choosing, stored_text
from gptlet.run.code import Code, edited_since
from gptlet.run.folder import CHECKPOINT, WAY_OUT, State, is_run, locked, read_rows, read_run, read_state, run_of
from gptlet.run.wandb_log import projects_of
from gptlet.run.wandb_session import in_sweep
from gptlet.runtime import Runtime, choose_device, free_memory
from gptlet.settings import EXECUTION, MODEL_OPTIONS, Settings
from gptlet.terminal import count, duration, note
from gptlet.text.sources import short_name
from gptlet.tokens.corpus import Corpus, open_corpus
from gptlet.tokens.examples import Examples
from gptlet.tokens.identity import Texts, find_texts
from gptlet.tokens.preparing import cached_corpus
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.training import fine_tuning, recipe
from gptlet.training.matmul import training_dtype
from gptlet.training.memory import memory_needs, sequences_that_fit, sequences_worth_having
from gptlet.training.recipe import Speed
from gptlet.training.speed import measure_speed

WANDB_FLAGS = {"wandb", "wandb_model"}


@dataclass
class Plan:
    settings: Settings
    metadata: dict[str, Any]  # run.toml's [run] table
    corpus_folder: Path
    config: GPTConfig
    tokenizer: Tokenizer
    generation: Generation
    speed: Speed  # zeros if the budget is not in minutes
    base_activation: str | None  # of the model that it starts from, if that is GPT-2
    folder: Path | None = None  # a new run takes one only when it is sure to start
    state: State | None = None  # of the run that is resumed
    has_other_code: bool = False  # than that which trained it so far
    parameter_count: int = 0  # these two are filled in by `fit_to_device`
    memory: float = 0


def make_plan(given: dict[str, Any], code: Code, world_size: int, locks: ExitStack) -> Plan | Path:
    """A finished run needs no plan, and gives its folder. A run that is found stays locked while `locks` is open."""
    if "out" in given:
        out = user_path(given["out"])
        if in_sweep():
            out /= os.environ.get("WANDB_RUN_ID", "")
        require_utf8(out)
        given = given | {"out": str(out)}
        if is_run(out):
            return _plan_for_run(out, given, None, code, world_size, locks)
        require(is_empty(out), f"{out} holds other files, and no run.toml. Choose a new or empty --out.")

    texts = find_texts(given.get("text", ()), given.get("val", ()), given.get("allow_overlap", False))
    said = choosing.describe_command(given, texts)
    if "out" not in given and (folder := choosing.run_started_by(said, short_name(given.get("text", ())), code)):
        free_to_differ = {name: given[name] for name in ("text", "val", "dry_run", *EXECUTION) if name in given}
        return _plan_for_run(folder, free_to_differ, texts, code, world_size, locks)
    metadata = {
        "given": choosing.fixed_flags(given),
        "wandb_id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
        "command": said,
        "init_hash": said.get("init", ""),
    }
    return _plan_new(given, texts, metadata, world_size)


def _plan_for_run(
    folder: Path, given: dict[str, Any], texts: Texts | None, code: Code, world_size: int, locks: ExitStack
) -> Plan | Path:
    if not given.get("dry_run"):
        locks.enter_context(locked(folder))
    stored, metadata = read_run(folder)
    state = _saved_state(folder)
    choosing.require_same_settings(folder, stored, metadata, given)
    choosing.require_no_less_budget(folder, stored, state or State(), given)
    values = overlay(stored_text.with_paths_found(stored, folder), given) | {"form": stored["form"]}
    if "wandb" not in given and (projects := projects_of(folder)):  # it may have been logged only once it was finished
        values["wandb"] = projects[-1]
    settings = Settings(**values)
    _require_a_project(settings)
    is_finished = state and state.finished and state.budget == settings.budget and weights_metadata(folder)
    if is_finished and given.keys() - WANDB_FLAGS == {"out"} and given.keys() & WANDB_FLAGS:
        return folder  # to be logged, which needs neither its text nor its code

    texts = texts or _texts_of_run(folder, values, metadata, given)
    edited = edited_since(folder, metadata, code)
    if state is None or (edited and choosing.is_free(folder)):  # it has learned nothing, so it starts again
        return replace(_plan_new(values, texts, metadata, world_size), folder=folder)
    if edited:
        since = f"the code has been edited since: {', '.join(edited)}"
        require(not is_finished, f"{folder} is finished, and {since}.\nTo train with the edit, choose a new --out.")
        note(f"{folder} goes on from its checkpoint, though {since}.")
        metadata.pop("command", None)  # no command alone would train this run again

    has_same_files = stored_text.has_same_files(texts, stored, metadata)
    if not is_finished or not has_same_files or settings.dry_run:
        plan = _plan_resumed(folder, settings, texts, metadata, world_size)
        _require_same_tokens(folder, plan, stored, metadata, has_same_files)
        corpus = open_corpus(plan.corpus_folder).within(settings.context)
        choosing.require_steps_left(folder, state, settings.budget, recipe.in_steps(settings, corpus).steps)
    if is_finished:
        note(
            f"{folder} is finished, and is left as it is. "
            f"To extend it, give --out {folder} and a larger budget. To start afresh, give a new --out."
        )
        if not settings.dry_run:
            return folder
    has_other_code = bool(edited) or metadata.get("version") != __version__
    return replace(plan, folder=folder, state=state, has_other_code=has_other_code)


def _require_a_project(settings: Settings) -> None:
    has_project = settings.wandb or in_sweep()
    require(has_project or not settings.wandb_model, "--wandb-model needs a project. Add --wandb PROJECT.")


def _saved_state(folder: Path) -> State | None:
    if (folder / CHECKPOINT).exists():
        return read_state(folder)
    has_trained = any(read_rows(folder)) or (folder / "model.safetensors").exists()
    require(not has_trained, f"{folder / CHECKPOINT} is missing. {WAY_OUT}")
    return None  # it was killed before its first step


def _texts_of_run(folder: Path, values: dict[str, Any], metadata: dict[str, Any], given: dict[str, Any]) -> Texts:
    try:
        return stored_text.texts_of(values, metadata)
    except Error as error:
        if "text" in given:
            raise
        raise Error(
            f"{error}\nIt is the text of {folder}. If it moved, or its URL had a password or a query, give it again."
        ) from error


def _require_same_tokens(
    folder: Path, plan: Plan, stored: dict[str, Any], metadata: dict[str, Any], has_same_files: bool
) -> None:
    """Other bytes will do if they give the run's own tokens, and other tokens if its own bytes are now read better."""
    if plan.metadata["tokens_hash"] == metadata.get("tokens_hash"):
        return
    if not has_same_files:
        is_val = plan.metadata["text_hash"] == metadata.get("text_hash")
        which = "validation text (--val)" if is_val else "text"
        raise choosing.refusal(folder, f"its {which} was different, or has been edited since")
    if stored.get("encoding") not in (None, plan.settings.encoding):
        raise choosing.refusal(folder, f"its --encoding is {stored['encoding']}, not {plan.settings.encoding}")
    if "tokens_hash" in metadata:
        note("The text now gives other tokens than when this run began. It goes on with these.")


def _plan_resumed(folder: Path, settings: Settings, texts: Texts, metadata: dict[str, Any], world_size: int) -> Plan:
    """A run has its own tokenizer and shape, and needs nothing of the model that it began from."""
    tokenizer = load_tokenizer(str(folder.absolute()))
    corpus = _tokenize(texts, stored_text.reading_of(folder, settings, texts), tokenizer)
    origin = str(folder) if (folder / "config.json").exists() else settings.init  # it may not yet have saved a model
    base = open_model(origin) if origin else None
    if base and not base.activation and metadata.get("version") != __version__:
        load_model(base, tokenizer.vocab_size)  # which refuses code that lacks its edit
    return _assemble(settings, metadata, texts, corpus, tokenizer, base, _measure_speed(settings, world_size))


def _plan_new(given: dict[str, Any], texts: Texts, metadata: dict[str, Any], world_size: int) -> Plan:
    settings = Settings(**given)
    _require_a_project(settings)
    settings = replace(settings, **settings.budget)  # type: ignore[arg-type]
    for name in ("lora", "add_token", "new_token_lr", "match_frequencies"):
        require(settings.init or not getattr(settings, name), f"{flag(name)} is for fine-tuning. Add --init MODEL.")
    base = open_model(settings.init) if settings.init else None
    tokenizer = None
    if base:
        tokenizer = tokenizer_for(base, None if settings.tokenizer == "auto" else settings.tokenizer)
        tokenizer = tokenizer.with_tokens(settings.add_token) if settings.add_token else tokenizer
        weight_files(base)  # so that a download comes, or fails, before the work of tokenizing
        settings = fine_tuning.with_shape_of(base.config, settings)
        inherited = {name: getattr(base.config, name) for name in MODEL_OPTIONS if name not in given}
        tokenizer_name = settings.init if settings.tokenizer == "auto" else settings.tokenizer
        settings = replace(settings, tokenizer=tokenizer_name, **inherited)
    elif settings.tokenizer != "auto":
        tokenizer = load_tokenizer(settings.tokenizer)

    speed = _measure_speed(settings, world_size)
    if speed.flops and given.keys() & {"batch_size", "context", "n_layer", "n_embd"}:
        _require_a_step_to_fit(settings, texts, speed.flops)
    corpus = _tokenize(texts, settings, tokenizer, speed.flops)
    if settings.add_token:
        _note_unused_tokens(settings.add_token, corpus)
    settings = replace(settings, form=corpus.form)  # type: ignore[arg-type]
    if settings.val_fraction is None:
        settings = replace(settings, val_fraction=corpus.manifest.get("val_fraction"))
    settings = recipe.resolve(settings, corpus, _as_base(base, settings) if base else None, speed)
    if settings.tokenizer == "auto" and "vocab_size" in corpus.manifest:
        settings = replace(settings, vocab_size=corpus.manifest["vocab_size"])
    return _assemble(settings, metadata, texts, corpus, tokenizer or corpus.tokenizer, base, speed)


def _as_base(stored: StoredModel, settings: Settings) -> fine_tuning.Base:
    run, outline = run_of(stored.path), outline_of(stored.config)
    device = choose_device(settings.device)
    runtime = Runtime(device, training_dtype(settings, device))
    shortest = replace(settings, context=settings.context or min(256, stored.config.context), lora=0)
    needs = sum(memory_needs(stored.config, count_parameters(outline), shortest, runtime))
    trained_with = read_run(run)[0] if run else {}
    tokens_seen = 20 * count_parameters(outline)  # as is usual, where nothing says otherwise
    if run and "init" not in trained_with:
        tokens_seen = max((row.get("token_count", 0) for row in read_rows(run)), default=0) or tokens_seen
    return fine_tuning.Base(
        stored.config,
        trained_with,
        tokens_seen,
        has_gpt2_weights=bool(stored.activation) and has_gpt2_weights(outline),
        fits_in_full=needs < 0.9 * free_memory(device),
    )


def _note_unused_tokens(added: tuple[str, ...], corpus: Corpus) -> None:
    tokens = corpus.train_tokens
    first_million = tokens.windows(np.array([0]), min(len(tokens), 2**20))
    for token in added:
        if corpus.tokenizer.vocab[token] not in first_million:
            where = "The text" if len(tokens) <= 2**20 else "The text's first million tokens"
            note(f"{where} never had {token!r}, so the model may not learn it. Check its spelling.")


def _measure_speed(settings: Settings, world_size: int) -> Speed:
    device = choose_device(settings.device)
    return measure_speed(settings, device, world_size) if settings.minutes else Speed()


def _tokenize(texts: Texts, settings: Settings, tokenizer: Tokenizer | None, flops: float = 0) -> Corpus:
    corpus = cached_corpus(texts, settings, tokenizer, recipe.max_vocab(settings, flops))
    for line in corpus.manifest["notes"]:
        note(line)
    require(len(corpus.val) > 1 or not texts.val.sources, "--val has no text to score. Name another file.")
    return corpus


def _assemble(
    settings: Settings,
    metadata: dict[str, Any],
    texts: Texts,
    corpus: Corpus,
    tokenizer: Tokenizer,
    base: StoredModel | None,
    speed: Speed,
) -> Plan:
    if too_long := corpus.too_long(settings.context):
        note(too_long)
    config = settings.model_config(tokenizer.vocab_size)
    generation = Generation()
    if base:  # training on shorter windows does not take the model's later positions away
        config = replace(config, context=base.config.context)
        generation = load_generation(base, tokenizer.eot).after_training(tokenizer.eot, config.vocab_size)
    hashes = {"text_hash": texts.train.hash, "val_hash": texts.val.hash, "tokens_hash": corpus.tokens_hash}
    if revisions := texts.revisions():
        metadata = metadata | {"revisions": revisions}
    # Cached tokens may have come with the same tokenizer under other names for its special tokens.
    has_turns = isinstance(corpus.train, Examples) and corpus.train.has_several_turns()
    tokenizer = replace(tokenizer, form=corpus.form, system=corpus.tokenizer.system, has_turns=has_turns)
    has_its_options = base and all(getattr(config, name) == getattr(base.config, name) for name in MODEL_OPTIONS)
    activation = base.activation if base and has_its_options else None
    return Plan(settings, metadata | hashes, corpus.folder.absolute(), config, tokenizer, generation, speed, activation)


def _require_a_step_to_fit(settings: Settings, texts: Texts, flops: float) -> None:
    """What is still unset counts at its smallest, and records may be short examples. So the margin is wide."""
    is_text = settings.form in ("auto", "text") and all(source.kind == "text" for source in texts.train.sources)
    length = (settings.context or 32) if is_text else 2
    config = GPTConfig(257, length, n_layer=settings.n_layer or 1, n_head=1, n_embd=settings.n_embd or 64)
    step_tokens = (settings.batch_size or 1) * length
    seconds = step_tokens * recipe.flops_per_token(config) / flops
    if seconds > max(10, 2 * 60 * settings.minutes):
        message = (
            f"one step of {count(step_tokens)} tokens would take at least {duration(seconds)} here, and the budget is "
            f"{duration(60 * settings.minutes)}.\nLower --batch-size or the model's size, or raise --minutes."
        )
        require(settings.dry_run, message)
        note(f"This run would be refused here: {message}")


def fit_to_device(plan: Plan, runtime: Runtime, micro_batch_is_given: bool) -> Plan:
    """Every process calls this, to settle a micro-batch that fits in all."""
    settings = plan.settings
    parameter_count = parameters_of(plan.config)
    fixed, each = memory_needs(plan.config, parameter_count, settings, runtime)
    fits = sequences_that_fit(fixed, each, parameter_count, settings, runtime, micro_batch_is_given)
    if not micro_batch_is_given:
        # A resumed run keeps its micro-batch where that still fits: dropout depends on it, and it may have been given.
        wanted = settings.micro_batch_size or min(settings.batch_size, sequences_worth_having(each, settings, runtime))
        [fits_in_all] = runtime.all_reduce([fits], "MIN")
        settings = replace(settings, micro_batch_size=min(wanted, int(fits_in_all)))
    memory = fixed + each * settings.pass_size(runtime.world_size)
    return replace(plan, settings=settings, parameter_count=parameter_count, memory=memory)
