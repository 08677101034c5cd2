"""A run from end to end: plan it, set it up, call the loop, and report."""

import math
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptlet.data.shards import Corpus, open_corpus
from gptlet.data.tokenizer_files import save_tokenizer
from gptlet.errors import require
from gptlet.language_model import LanguageModel, load_language_model
from gptlet.model.folder import save_config, weights_metadata
from gptlet.runtime import Runtime, choose_device, choose_dtype, process_group, training_arithmetic
from gptlet.terminal import command, note, plural, show
from gptlet.training.job import Job, make_job
from gptlet.training.loop import accumulate_gradients, train_loop
from gptlet.training.metrics import cut_back, duration, read_rows
from gptlet.training.plan import Plan, make_plan, plan_lines
from gptlet.training.runs import Run, new_folder, portable, write_run
from gptlet.training.safekeeping import exit_if_out_of_memory, save
from gptlet.training.settings import Settings
from gptlet.training.signals import leave, stop_requests
from gptlet.training.sizing import fitting_micro_batch, most_epochs
from gptlet.training.wandb_log import WandbLog, in_sweep


def train_run(given: dict[str, Any], closing_sample: bool = False) -> Path:
    with process_group() as runtime, ExitStack() as held:
        plan = runtime.from_first(lambda: make_plan(given, runtime, held))
        if isinstance(plan, Path):
            note(f"{plan} is finished, and is left as it is. To extend it, raise --minutes or --steps.")
            return plan
        settings = _place(plan, runtime, "micro_batch_size" in given)
        folder = plan.folder or runtime.from_first(
            lambda: new_folder(settings, None if settings.dry_run else held)
        )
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
        _show_sample(folder, _opening(corpus, settings), settings.seed)
    return folder


def _opening(corpus: Corpus, settings: Settings) -> str:
    """Left to itself, a fine-tuned model starts as it learned to before. So give it a few words."""
    if not settings.init:
        return ""
    ids = (corpus.val if len(corpus.val) else corpus.train).windows(np.array([1]), 12)[0]
    return (
        corpus.tokenizer.decode(ids).split(corpus.tokenizer.end_token)[0].strip().rpartition(" ")[0].rstrip()
    )


def _show_sample(folder: Path, opening: str, seed: int) -> None:
    model = load_language_model(folder, "cpu", "float32", compile=False)
    note("\nA sample:")
    for piece in chain([opening], model.stream(opening, max_new_tokens=120, seed=seed, stop="\n" * 6)):
        show(piece, end="")
    show("")
    note(f'\nFor more: {command("sample", "--model", folder)} "Your opening words"')


def _place(plan: Plan, runtime: Runtime, micro_batch_is_given: bool) -> Settings:
    """Settle this process's device and precision, and a micro-batch that fits in every process."""
    settings = plan.settings
    runtime.device = choose_device(settings.device)
    # On a CPU, a narrow model loses more to the casts than its small products can gain.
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
        writer, opening = LanguageModel(job.model, job.corpus.tokenizer), _opening(job.corpus, settings)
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
            _report(job)
            if job.log.wandb and not signal:
                job.log.wandb.log_sample(job.state.step, sample())
        except KeyboardInterrupt:  # the second Ctrl-C: nothing more is worth waiting for
            note(f"Left at once. To go on from the last save: {_resume_command(job)}")
            raise
        finally:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                job.log.plot()
                if job.log.wandb:
                    job.log.wandb.finish(exit_code)
    if signal or stop.signal:
        leave(signal or stop.signal)


def _resume_command(job: Job) -> str:
    return (
        "the same torchrun command" if job.runtime.world_size > 1 else command("train", "--out", job.folder)
    )


def _report(job: Job) -> None:
    state, best = job.state, weights_metadata(job.folder)
    if not state.finished:
        note(f"Stopped and saved at step {state.step:,}. To go on: {_resume_command(job)}")
        return
    if job.schedule.text_is_used_up():
        note(
            f"Stopped early: after {most_epochs(job.settings)} epochs the text is used up. "
            "More text would help; more time would not."
        )
    kept = "the last model"
    if "val_loss" in best:
        kept = (
            f"the best model, from step {int(best['step']):,}: held-out loss {float(best['val_loss']):.3f}, "
            f"{float(best['val_bits_per_byte']):.3f} bits per byte"
        )
    note(f"Trained {plural(state.step, 'step')} in {duration(state.seconds)}. {job.folder} keeps {kept}.")
    first = next(iter(read_rows(job.folder)), {}) if job.settings.init and job.runtime.rank == 0 else {}
    if first.get("step") == 0 and "val_loss" in best:
        gain = (
            ""
            if best["step"] != "0"
            else " Nothing improved on the original: try a lower --lr, or more text."
        )
        note(
            f"Held-out loss was {first['val_loss']:.3f} before fine-tuning, "
            f"and is {float(best['val_loss']):.3f} after.{gain}"
        )
