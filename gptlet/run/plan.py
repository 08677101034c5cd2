"""Plan a run before training starts: its settings, its model's shape, its precision and its micro-batch size."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gptlet import __version__
from gptlet.edits import edited_since
from gptlet.errors import Error, require
from gptlet.model.config import GPTConfig
from gptlet.run.claim import Claim, refusal
from gptlet.run.folder import RunFolder, State, model_metadata, read_rows, read_run, run_of, set_last_run
from gptlet.run.huggingface import StoredModel, load_model, open_model, read_weights, weights_file
from gptlet.run.weights import count_parameters, has_gpt2_weights, outline_of
from gptlet.runtime import Runtime, choose_device, choose_dtype, free_memory
from gptlet.settings import DEFAULTS, MODEL_OPTIONS, S, Settings, fill, flag
from gptlet.terminal import count, note, plural, show, size, some
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.tokenizer import Tokenizer, load_tokenizer
from gptlet.training import fine_tuning, recipe
from gptlet.training.matmul import training_dtype
from gptlet.training.recipe import Speed
from gptlet.training.sizing import memory_needs, micro_batch_for

RECIPE = ["optimizer", "lr", "muon_lr", "schedule", "weight_decay", "embedding_decay", "dropout", "lora"]


@dataclass
class Plan:
    """Everything that is decided before training. `--dry-run` prints it."""

    claim: Claim
    settings: Settings
    corpus: Corpus
    config: GPTConfig  # of the model
    speed: Speed  # zeros if the budget is not in minutes
    is_finished: bool = False  # True if the run finished earlier, so there is nothing to train
    best_loss: float = math.inf  # the validation loss of the best model that a resumed run has kept
    parameter_count: int = 0  # these two are filled in by `fit_to_device`
    memory: float = 0

    @property
    def folder(self) -> RunFolder:
        return self.claim.folder


def inherited(settings: Settings, claim: Claim) -> tuple[StoredModel | None, Tokenizer | None]:
    """Return the model to fine-tune, or None, and the tokenizer to use, or None if one is to be learned."""
    base_name, tokenizer_name = names_to_inherit(settings, claim)
    base = open_model(base_name) if base_name else None
    tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else None
    if base and tokenizer and not claim.state:
        is_its_own = tokenizer_name == base.name or tokenizer.hash == load_tokenizer(base.name).hash
        require(is_its_own, f"{base.name} only understands its own tokenizer. Leave --tokenizer out.")
        weights_file(base.name)  # so that a download comes, or fails, before the work of tokenizing
    return base, tokenizer


def names_to_inherit(settings: Settings, claim: Claim) -> tuple[str | None, str | None]:
    """Name the base model and the tokenizer. A resumed run has both in its own folder."""
    if not claim.state:
        return settings.init, (settings.init if settings.tokenizer == "auto" else settings.tokenizer)
    own = str(claim.folder.path.absolute())
    base_name = own if settings.init and (claim.folder.path / "config.json").exists() else settings.init
    return base_name, own


def resolve_settings(settings: S, given: dict[str, Any], corpus: Corpus, base: StoredModel | None, speed: Speed) -> S:
    """Choose every unset setting of a new run. The rules are in training/recipe.py."""
    settings = with_known_settings(settings, given, corpus, base)
    return recipe.resolve(settings, corpus, describe_base(base, settings) if base else None, speed)


def with_known_settings(settings: S, given: dict[str, Any], corpus: Corpus, base: StoredModel | None) -> S:
    """Fill in what follows from the tokens, and from the model that is fine-tuned."""
    settings = fill(settings, val_fraction=corpus.manifest.get("val_fraction"))
    if not base:
        for name in ("lora", "match_frequencies"):
            require(not getattr(settings, name), f"{flag(name)} is for fine-tuning. Add --init MODEL.")
        return fill(settings, vocab_size=corpus.manifest.get("vocab_size") if settings.tokenizer == "auto" else None)
    known = {name: getattr(base.config, name) for name in MODEL_OPTIONS if name not in given}
    known["tokenizer"] = settings.init if settings.tokenizer == "auto" else settings.tokenizer
    return replace(fine_tuning.with_shape_of(base.config, settings), **known)


def describe_base(stored: StoredModel, settings: Settings) -> fine_tuning.Base:
    run, outline = run_of(stored.path), outline_of(stored.config)
    device = choose_device(settings.device)
    runtime = Runtime(device, training_dtype(settings, device))
    shortest = replace(settings, context=settings.context or min(256, stored.config.context), lora=0)
    needs = sum(memory_needs(stored.config, count_parameters(outline), shortest, runtime))
    trained_with = read_run(run)[0] if run else {}
    tokens_seen = 20 * count_parameters(outline)  # with no training log, assume 20 tokens for each parameter
    if run and "init" not in trained_with:
        tokens_seen = max((row.get("token_count", 0) for row in read_rows(run)), default=0) or tokens_seen
    is_gpt2 = stored.is_gpt2 and has_gpt2_weights(outline)
    return fine_tuning.Base(stored.config, trained_with, tokens_seen, is_gpt2, needs < 0.9 * free_memory(device))


def make_plan(claim: Claim, settings: Settings, corpus: Corpus, base: StoredModel | None, speed: Speed) -> Plan:
    """Put the plan together. For a resumed run, first check that its text, budget and code allow that."""
    has_val_text = len(corpus.val) > 1 or corpus.manifest.get("unscored_bytes")
    require(has_val_text or not settings.val, "--val has no text to score. Name another file.")
    config = settings.model_config(corpus.tokenizer.vocab_size)
    if base:  # training on shorter windows does not take the model's later positions away
        config = replace(config, context=base.config.context)
    plan = Plan(claim, settings, corpus, config, speed)
    if state := claim.state:
        check_same_text(plan)
        check_budget_and_code(plan, state)
    claim.metadata |= {"text_hash": claim.hashes["text"], "val_hash": claim.hashes["val"]}
    claim.metadata["tokens_hash"] = corpus.manifest["tokens_hash"]
    claim.metadata["val_text_hash"] = corpus.val.text_hash()  # runs' losses compare only if this is the same
    return plan


def check_same_text(plan: Plan) -> None:
    """Refuse to resume on another text. If the same file now gives other tokens, go on with a note."""
    claim, folder = plan.claim, plan.folder.path
    if plan.corpus.manifest["tokens_hash"] == claim.metadata.get("tokens_hash"):
        return
    for name, what in (("text", "text"), ("val", "validation text (--val)")):
        if claim.hashes[name] != claim.metadata.get(f"{name}_hash"):
            raise refusal(folder, f"its {what} was different, or has been edited since")
    if claim.stored.get("encoding") not in (None, plan.settings.encoding):
        raise refusal(folder, f"its --encoding is {claim.stored['encoding']}")
    if "tokens_hash" in claim.metadata:  # its earlier validation losses do not compare
        note("The text now gives other tokens than it did. If the run goes on with these, it keeps its last model.")
        plan.settings = replace(plan.settings, keep="last")


def check_budget_and_code(plan: Plan, state: State) -> None:
    claim, settings, folder = plan.claim, plan.settings, plan.folder.path
    edited = ", ".join(edited_since(folder, claim.metadata, claim.code))
    if state.budget != settings.budget:
        [name] = settings.budget
        steps = recipe.step_budget(settings, plan.corpus.train)
        if steps and steps <= state.step:
            raise refusal(folder, f"it has trained for {state.step:,} steps, and {flag(name)} counts those too")
        if not steps and name not in state.budget and 60 * settings.minutes <= state.seconds:
            raise refusal(folder, f"it has trained for {state.seconds / 60:g} minutes, and --minutes counts those too")
    elif state.finished and model_metadata(folder):
        require(not edited, f"{folder} is finished, and the code has been edited since: {edited}. Choose a new --out.")
        note(f"{folder} is finished, and is left as it is.")
        note(f"To extend it, give --out {folder} and a larger budget. To log it, give that --out and --wandb.")
        plan.is_finished = not settings.dry_run
        if plan.is_finished:  # make this the run that `gptlet sample` opens by default
            set_last_run(folder)
    if edited:
        note(f"{folder} goes on from its checkpoint, though the code has been edited since: {edited}.")
    if edited or state.budget != settings.budget:  # from now on only --out finds this run
        claim.metadata.pop("command", None)
    if settings.keep == "best" and not plan.is_finished:
        plan.best_loss = loss_to_beat(folder, bool(edited) or claim.metadata.get("version") != __version__)


def loss_to_beat(folder: Path, has_other_code: bool) -> float:
    """The validation loss of the best model so far, or infinity if the edited code no longer runs that model."""
    kept = model_metadata(folder) if (folder / "config.json").exists() else {}
    if "val_loss" not in kept or kept.get("step") == "0":
        return math.inf
    try:
        if has_other_code:
            stored = open_model(str(folder.absolute()))
            load_model(stored, read_weights(stored), kept)
    except Error:
        note("The model now computes something else than it did, so its best validation loss so far is dropped.")
        return math.inf
    return float(kept["val_loss"])


def fit_to_device(plan: Plan, runtime: Runtime, given: dict[str, Any]) -> tuple[Plan, Runtime]:
    """Choose the device, and a precision and a micro-batch size that suit every process. All of them call this."""
    settings = plan.settings
    device = choose_device(settings.device)
    dtype = training_dtype(settings, device)
    [all_have_bfloat16] = runtime.all_reduce([dtype == torch.bfloat16], "MIN")
    if settings.precision == "auto" and not all_have_bfloat16:
        dtype = choose_dtype("auto", device, bfloat16=False)
    runtime = replace(runtime, device=device, dtype=dtype)

    parameters = count_parameters(outline_of(plan.config))
    fixed, each = memory_needs(plan.config, parameters, settings, runtime)
    micro_batch_size = micro_batch_for(fixed, each, parameters, settings, runtime, "micro_batch_size" in given)
    settings = replace(settings, micro_batch_size=micro_batch_size)
    memory = fixed + each * settings.pass_size(runtime.world_size)
    return replace(plan, settings=settings, parameter_count=parameters, memory=memory), runtime


def print_plan(plan: Plan, runtime: Runtime) -> None:
    settings, config, corpus, state = plan.settings, plan.config, plan.corpus, plan.claim.state
    names = some([Path(text).name or text for text in settings.text]) or "the built-in Python reference"
    scored = min(settings.eval_tokens, corpus.val.epoch_tokens)
    options = [name for name in MODEL_OPTIONS if getattr(config, name) != DEFAULTS[name]]
    shape = listed(config, ["n_layer", "n_head", "n_embd", "context", *options])
    row_length, steps = corpus.train.row_length(settings.context), recipe.step_budget(settings, corpus.train)
    tokens = steps * settings.batch_size * row_length if steps else recipe.planned_tokens(settings, corpus, plan.speed)
    budget = f"{plural(steps, 'step')}:" if steps else f"{settings.minutes:g} min: roughly"
    start = f", from its checkpoint at step {state.step:,}" if state else ""
    recipe_names = [name for name in RECIPE if name != "muon_lr" or settings.optimizer == "muon"]
    lines = [
        f"Run      {plan.folder.path}{start}",
        f"Text     {names}: {corpus.describe()}. {count(scored)} validation tokens are scored",
        f"Model    {settings.init or 'new'}, {count(plan.parameter_count)} parameters: {shape}",
        f"Batch    {settings.batch_size} x {row_length:.0f} tokens, {settings.micro_batch_size} to a micro-batch",
        f"Recipe   {listed(settings, recipe_names)}",
        f"Device   {runtime.describe()}, about {size(plan.memory)} for tensors",
        f"Budget   {budget} {count(tokens)} tokens, {tokens / corpus.train.epoch_tokens:,.2f} epochs",
    ]
    for line in corpus.manifest["notes"]:  # what was guessed or left out in reading the text
        note(line)
    tell = show if settings.dry_run else note
    if runtime.rank == 0:
        tell("\n".join(lines))


def listed(settings: GPTConfig, names: list[str]) -> str:
    return ", ".join(f"{name}={getattr(settings, name)}" for name in names if getattr(settings, name))
