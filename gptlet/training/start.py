"""A run from end to end: plan it, set it up, call the loop, and report."""

import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gptlet.data.shards import open_corpus
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import require
from gptlet.model.folder import save_config, weights_metadata
from gptlet.runtime import Runtime, can_compile, choose_device, process_group, training_arithmetic
from gptlet.terminal import note
from gptlet.training.clock import Clock
from gptlet.training.job import Job, compile_for_training, make_job
from gptlet.training.loop import accumulate_gradients, train_loop
from gptlet.training.metrics import cut_back
from gptlet.training.plan import Plan, find_intent, make_plan, place
from gptlet.training.reports import announce, opening_words, report, resume_command, sample_of, show_sample
from gptlet.training.runs import Run, new_folder, portable, write_run
from gptlet.training.safekeeping import exit_if_out_of_memory, save
from gptlet.training.signals import leave, stop_requests
from gptlet.training.wandb_log import WandbLog, in_sweep


def train_run(given: dict[str, Any], closing_sample: bool = False) -> Path:
    with process_group() as runtime, ExitStack() as locks:
        intent = runtime.from_first(lambda: find_intent(given, locks))
        dry_run = intent.settings.dry_run
        if intent.run and intent.is_finished:
            note(
                f"{intent.run.folder} is finished, and is left as it is. "
                "To extend it, raise --minutes or --steps. To start afresh, give a new --out."
            )
            if not dry_run:
                return intent.run.folder
        runtime.device = choose_device(intent.settings.device)
        plan = runtime.from_first(lambda: make_plan(intent, runtime))
        place(plan, runtime, "micro_batch_size" in given)
        folder = plan.folder or runtime.from_first(lambda: new_folder(plan.settings, None if dry_run else locks))
        _require_shared(runtime, plan.corpus_folder)
        corpus = open_corpus(plan.corpus_folder)
        announce(plan, corpus, runtime, folder)
        if dry_run:
            return folder
        _require_shared(runtime, folder)
        with training_arithmetic(runtime.device):
            job = make_job(plan, runtime, corpus, folder)
            with exit_if_out_of_memory(job, save_first=False):
                _begin(job, plan)
                _train(job)
    if closing_sample and runtime.rank == 0:
        del job
        show_sample(folder, opening_words(corpus, plan.settings), plan.settings.seed)
    return folder


def _require_shared(runtime: Runtime, folder: Path) -> None:
    require(
        runtime.combine([folder.is_dir()], "MIN")[0],
        f"some processes cannot see {folder}. Put the run folder and the tokens (a prepared "
        "folder, or GPTLET_CACHE) on a disk that all nodes share, at one path.",
    )


def _write_start(job: Job, plan: Plan) -> None:
    facts = plan.facts | {"device": job.runtime.describe()}
    write_run(Run(job.folder, portable(asdict(job.settings)), facts))
    cut_back(job.folder, job.state)
    if not plan.state:
        save_tokenizer(job.corpus.tokenizer, job.folder)
        save_config(job.model.config, job.corpus.tokenizer.eot, job.folder)


def _begin(job: Job, plan: Plan) -> None:
    """All that comes before the clock starts. After it the folder is a whole model, and can be resumed."""
    settings, runtime = job.settings, job.runtime
    runtime.from_first(lambda: _write_start(job, plan))
    if runtime.from_first(lambda: not plan.state or not weights_metadata(job.folder)):
        started = time.perf_counter()
        save(job, must=True)
        job.schedule.save_seconds = 2 * runtime.combine([time.perf_counter() - started], "MAX")[0]
    long_run = (settings.minutes or 0) >= 10 or (settings.steps or 0) >= 2000
    wanted = runtime.device.type == "cuda" and long_run if settings.compile is None else settings.compile
    if wanted and runtime.combine([can_compile(runtime.device)], "MIN")[0]:
        note("Compiling.")
        compile_for_training(job.model)
        accumulate_gradients(job)
        job.model.zero_grad()
    if runtime.rank == 0 and (settings.wandb or in_sweep()):
        config = {name: value for name, value in asdict(settings).items() if value is not None}
        job.log.wandb = WandbLog(settings.wandb, plan.facts["wandb_id"], config, job.folder, lambda: sample_of(job))


def _train(job: Job) -> None:
    exit_code = 1
    with stop_requests() as request:
        clock = Clock(job.state, job.runtime, request)
        try:
            with job.log.showing():
                train_loop(job, clock)
            exit_code = 0
            report(job)
            if job.log.wandb and not clock.signal:
                job.log.wandb.log_sample(job.state.step)
        except KeyboardInterrupt:  # the second Ctrl-C: nothing more is worth waiting for
            note(f"Left at once. To go on from the last save: {resume_command(job)}")
            raise
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                job.log.plot()
                if job.log.wandb:
                    job.log.wandb.finish(exit_code)
    if signal := clock.signal or request.signal:
        leave(signal)
