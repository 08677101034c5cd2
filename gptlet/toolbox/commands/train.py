"""gptlet train, for any text and any model. It takes the steps of train.py's `main`, with its own in between."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlet.edits import code_in, trainer_code
from gptlet.errors import Error, NeedsToolbox, require
from gptlet.files import PACKAGE, replacing
from gptlet.flags import Arguments, read_config, read_flags, with_config
from gptlet.handover import is_one_plain_text, require_own_inputs
from gptlet.run.claim import find_run, settings_for
from gptlet.run.folder import RunFolder, is_run, with_stored_text, write_run
from gptlet.run.huggingface import StoredModel
from gptlet.run.plan import (
    Plan,
    describe_base,
    fit_to_device,
    make_plan,
    print_plan,
    resolve_settings,
    with_known_settings,
)
from gptlet.run.run import open_run
from gptlet.runtime import start_processes
from gptlet.settings import fill
from gptlet.terminal import note
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.chat.examples import examples_in, too_long, within
from gptlet.toolbox.chat.recipe import resolve_for_examples
from gptlet.toolbox.commands.sample import show_answers
from gptlet.toolbox.corpus.in_memory import DOCUMENTS, as_file, is_from_memory
from gptlet.toolbox.corpus.loading import RECORD_OPTIONS, load_any_corpus
from gptlet.toolbox.export.to_wandb import log_finished_run, require_a_project, take_finished_run
from gptlet.toolbox.models.starting import inherited_from_any, model_hashes, starting_model, tokenizer_to_save
from gptlet.toolbox.settings import TrainFlags, with_hints
from gptlet.toolbox.sources.identity import Texts, find_texts, tokenizer_of
from gptlet.toolbox.sources.remote import command_without_secrets
from gptlet.toolbox.sources.sources import exists, name_for, stored_name
from gptlet.toolbox.upgrade.formats import is_split_by_position, read_any_run, store_wandb_projects, upgraded_config
from gptlet.toolbox.upgrade.resuming import upgraded_claim
from gptlet.training.fine_tuning import rounded
from gptlet.training.recipe import Speed, max_vocab
from gptlet.training.sizing import TrainStep, measure_speed, require_time_for_a_step


def main(arguments: Arguments, script: str, train: Callable[..., None], train_step: TrainStep) -> Path:
    """`train` and `train_step` are those of the `script`."""
    with (
        given_flags(arguments) as given,
        command_without_secrets(),
        start_processes() as runtime,
        closing(RunFolder()) as folder,
    ):
        uploads_model = given.pop("wandb_model", None)  # which may differ when a run resumes, so it is no setting
        is_to_be_logged = "wandb" in given or uploads_model
        if is_to_be_logged and runtime.on_rank0(lambda: take_finished_run(given, folder)):
            runtime.on_rank0(lambda: log_finished_run(folder, given.get("wandb"), uploads_model))
            return Path(given["out"])
        plan = runtime.on_rank0(lambda: plan_run(given, uploads_model, folder, script, train_step, runtime.world_size))
        if plan.is_finished:
            if is_to_be_logged:
                runtime.on_rank0(lambda: log_finished_run(folder, given.get("wandb"), uploads_model))
            return plan.folder.path
        plan, runtime = fit_to_device(plan, runtime, given)
        if plan.settings.dry_run:
            print_plan(plan, runtime)
            return plan.folder.path

        for examples in examples_in(plan.corpus):
            examples.has_few_widths = runtime.device.type != "cpu"
        with open_run(plan, runtime) as run:
            runtime.on_rank0(lambda: write_own_files(plan))
            train(run, starting_model(plan))
        if plan.claim.metadata.get("wandb_model"):
            runtime.on_rank0(lambda: log_finished_run(folder, plan.settings.wandb, uploads_model=True))
        if plan.corpus.manifest["form"] == "pairs" and isinstance(arguments, list) and runtime.rank == 0:
            show_answers(plan.folder.path, plan.corpus)
        return plan.folder.path


def plan_run(
    given: dict[str, Any], uploads_model: bool | None, folder: RunFolder, script: str, step: TrainStep, world_size: int
) -> Plan:
    texts = texts_for(given)
    hashes = {"text": texts.train.hash, "val": texts.val.hash} | model_hashes(given)
    is_needed, toolbox_code = is_needed_for(given), code_in(PACKAGE / "toolbox", "gptlet/toolbox")
    code = trainer_code(script) | (toolbox_code if is_needed else {})
    claim = find_run(folder, TrainFlags, given, name_for(given.get("text", ())), hashes, code)
    claim = upgraded_claim(claim, texts)
    if is_needed or claim.metadata.get("toolbox"):
        claim.code |= toolbox_code
        claim.metadata["toolbox"] = True
    if revisions := texts.revisions():
        claim.metadata["revisions"] = revisions
    flags = settings_for(TrainFlags, given, claim)
    if uploads_model:
        require_a_project(flags.wandb)
        claim.metadata["wandb_model"] = True
    elif uploads_model is not None:
        claim.metadata.pop("wandb_model", None)
    base, tokenizer = inherited_from_any(flags, claim)

    speed = measure_speed(flags, step, world_size)
    is_text = flags.form in ("auto", "text") and all(source.kind == "text" for source in texts.train.sources)
    require_time_for_a_step(flags if is_text else replace(flags, context=2), given, speed)  # examples may be short
    corpus = load_any_corpus(texts, flags, tokenizer, max_vocab(flags, speed), is_split_by_position(claim.metadata))
    corpus = replace(corpus, tokenizer=tokenizer_to_save(tokenizer, corpus, base))

    if not claim.state:
        flags = resolve_any(flags, given, corpus, base, speed)
    if examples_in(corpus):
        if skipped := too_long(corpus, flags.context):
            note(skipped)
        corpus = within(corpus, flags.context)
        flags = fill(flags, compile=False)  # their batches have many widths, which take long to compile
    flags = replace(flags, text=stored_names(flags.text), val=stored_names(flags.val))
    return make_plan(claim, flags, corpus, base, speed)


@contextmanager
def given_flags(arguments: Arguments) -> Iterator[dict[str, Any]]:
    """What was given by flag or by --config. `documents` are in a file for as long as this is open."""
    documents = arguments.pop("documents", None) if isinstance(arguments, dict) else None
    with with_hints():
        given = read_flags(TrainFlags, arguments, "train", words="text")
        if "config" in given:
            given = with_config(TrainFlags, given, upgraded_config(read_config(given["config"])))
    flags = TrainFlags(**given)
    with ExitStack() as cleanup:
        if documents is not None:
            require(not flags.text, "give a text or documents, not both.")
            given["text"] = (str(cleanup.enter_context(as_file(documents, flags))),)
        given = with_stored_text(given, exists)
        # A flag that asks for what would happen anyway must not make it another run.
        if flags.form == "auto" or (flags.form == "text" and is_one_plain_text(given.get("text", ()))):
            given.pop("form", None)
        yield {name: value for name, value in given.items() if value != ()}


def is_needed_for(given: dict[str, Any]) -> bool:
    """Whether the toolbox makes this run's tokens or its starting model. Only then is it part of the run's code."""
    try:
        require_own_inputs(given)
    except NeedsToolbox:
        return True
    return any(given.get(name) for name in (*RECORD_OPTIONS, "add_token", "new_token_lr"))


def texts_for(given: dict[str, Any]) -> Texts:
    """A run that --out names is read as it was before, and at the same revision of a hub dataset."""
    is_stored = "out" in given and is_run(Path(given["out"]))
    stored, metadata = read_any_run(Path(given["out"])) if is_stored else ({}, {})
    allow_overlap = (stored | given).get("allow_overlap", False)
    try:
        return find_texts(given.get("text", ()), given.get("val", ()), allow_overlap, metadata.get("revisions"))
    except Error as error:
        if not is_stored:
            raise
        raise Error(f"{error}\nThat is needed to resume {given['out']}, so give it again.") from error


def resolve_any(
    flags: TrainFlags, given: dict[str, Any], corpus: Corpus, base: StoredModel | None, speed: Speed
) -> TrainFlags:
    if not is_one_plain_text(flags.text):
        flags = replace(flags, form=corpus.manifest["form"])
    if examples_in(corpus):
        flags = with_known_settings(flags, given, corpus, base)
        flags = resolve_for_examples(flags, corpus, describe_base(base, flags) if base else None, speed)
    else:
        flags = resolve_settings(flags, given, corpus, base, speed)
    if base and tokenizer_of(corpus).new_tokens:
        flags = fill(flags, new_token_lr=rounded(2 / flags.n_embd))
    return flags


def stored_names(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Each once."""
    return tuple({os.path.realpath(name): name for name in map(stored_name, texts)}.values())


def write_own_files(plan: Plan) -> None:
    """A run keeps a copy of `documents`, whose file is gone when training ends."""
    folder = plan.folder.path
    store_wandb_projects(folder, plan.claim.metadata)
    if any(map(is_from_memory, plan.settings.text)):
        [documents] = plan.settings.text
        plan.settings = replace(plan.settings, text=(os.path.abspath(folder / DOCUMENTS),))
        if not is_run(folder):  # first, since a folder that holds only other files is never trained into
            write_run(folder, plan.settings, plan.claim.metadata)
        with replacing(folder / DOCUMENTS) as draft:
            shutil.copyfile(documents, draft)
            draft.chmod(0o600)
