"""A run from end to end: plan it, set it up, call the loop, and report."""

import math
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from gptlet.data.shards import open_corpus
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import require
from gptlet.language_model import LanguageModel
from gptlet.model.folder import save_config, weights_metadata
from gptlet.runtime import Runtime, choose_device, choose_dtype, process_group, training_arithmetic
from gptlet.terminal import note, show
from gptlet.training.closing import opening_words, report, resume_command, show_sample
from gptlet.training.job import Job, make_job
from gptlet.training.loop import accumulate_gradients, train_loop
from gptlet.training.metrics import cut_back
from gptlet.training.plan import Plan, make_plan, plan_lines
from gptlet.training.runs import Run, new_folder, portable, write_run
from gptlet.training.safekeeping import exit_if_out_of_memory, save
from gptlet.training.settings import Settings
from gptlet.training.signals import leave, stop_requests
from gptlet.training.sizing import fitting_micro_batch
from gptlet.training.wandb_log import WandbLog, in_sweep


def train_run(given: dict[str, Any], closing_sample: bool = False) -> Path:
    with process_group() as runtime, ExitStack() as held:
        plan = runtime.from_first(lambda: make_plan(given, runtime, held))
        if isinstance(plan, Path):
            note(f"{plan} is finished, and is left as it is. To extend it, raise --minutes or --steps.")
            return plan
        settings = _place(plan, runtime, "micro_batch_size" in given)
        folder = plan.folder or runtime.from_first(lambda: new_folder(settings, None if settings.dry_run else held))
        _require_shared(runtime, [plan.corpus_folder, *([] if settings.dry_run else [folder])])
        corpus = open_corpus(plan.corpus_folder)
        lines = "\n".join(plan_lines(plan, settings, corpus, runtime, folder))
        if settings.dry_run:
            if runtime.rank == 0:
                show(lines)
            return folder
        note(lines)
        with training_arithmetic(runtime.device):
            job = make_job(settings, runtime, corpus, plan.config, folder, resumed=bool(plan.state))
            with exit_if_out_of_memory(job, save_first=False):
                _train(job, plan)
    if closing_sample and runtime.rank == 0:
        del job
        show_sample(folder, opening_words(corpus, settings), settings.seed)
    return folder


def _place(plan: Plan, runtime: Runtime, micro_batch_is_given: bool) -> Settings:
    """Settle this process's device and precision, and a micro-batch that fits in every process."""
    settings = plan.settings
    runtime.device = choose_device(settings.device)
    # On a CPU, a narrow model's products are too small a part of its work to repay the casts.
    narrow = runtime.device.type == "cpu" and settings.precision == "auto" and settings.n_embd < 256
    runtime.dtype = torch.float32 if narrow else choose_dtype(settings.precision, runtime.device)
    if settings.precision == "auto" and runtime.combine([runtime.dtype == torch.bfloat16], "MIN") == [0]:
        runtime.dtype = choose_dtype("auto", runtime.device, bfloat16=False)  # all must scale alike

    fits = fitting_micro_batch(plan.config, settings, runtime)
    fits = settings.micro_batch_size if micro_batch_is_given else int(runtime.combine([fits], "MIN")[0])
    # A resumed run keeps its micro-batch where that still fits, since dropout depends on it.
    share = math.ceil(settings.batch_size / runtime.world_size)
    return replace(settings, micro_batch_size=min(fits, share, settings.micro_batch_size or share))


def _require_shared(runtime: Runtime, folders: list[Path]) -> None:
    for folder in folders:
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


def _train(job: Job, plan: Plan) -> None:
    settings, runtime = job.settings, job.runtime
    runtime.from_first(lambda: _write_start(job, plan))
    # From here on the folder is a whole model, and can be resumed.
    if runtime.from_first(lambda: not plan.state or not weights_metadata(job.folder)):
        started = time.perf_counter()
        save(job, must=True)
        job.schedule.save_seconds = 2 * runtime.combine([time.perf_counter() - started], "MAX")[0]
    if hasattr(job.network, "_orig_mod"):  # compile before the clock starts
        note("Compiling.")
        accumulate_gradients(job)
        job.model.zero_grad()

    def sample() -> str:
        writer, opening = LanguageModel(job.model, job.corpus.tokenizer), opening_words(job.corpus, settings)
        return opening + writer.generate(opening, max_new_tokens=100, seed=settings.seed)[0].text

    if runtime.rank == 0 and (settings.wandb or in_sweep()):
        config = {name: value for name, value in asdict(settings).items() if value is not None}
        job.log.wandb = WandbLog(settings.wandb, plan.facts["wandb_id"], config, job.folder, sample)
    exit_code = 1
    with stop_requests() as stop:
        try:
            with job.log.showing():
                signal = train_loop(job, stop)
            exit_code = 0
            report(job)
            if job.log.wandb and not signal:
                job.log.wandb.log_sample(job.state.step, sample())
        except KeyboardInterrupt:  # the second Ctrl-C: nothing more is worth waiting for
            note(f"Left at once. To go on from the last save: {resume_command(job)}")
            raise
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                job.log.plot()
                if job.log.wandb:
                    job.log.wandb.finish(exit_code)
    if signal or stop.signal:
        leave(signal or stop.signal)
