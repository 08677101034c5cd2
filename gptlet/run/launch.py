"""A run from end to end: plan it, and hand it to `fit` in train.py."""

import gc
import inspect
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gptlet.errors import require
from gptlet.run.choosing import claim_folder
from gptlet.run.code import running_code
from gptlet.run.plan import fit_to_device, make_plan
from gptlet.run.processes import process_group
from gptlet.run.reports import announce, show_sample
from gptlet.run.run import Run
from gptlet.run.wandb_log import log_finished_run
from gptlet.runtime import CPU, Runtime, choose_device, choose_dtype, own_torch_state
from gptlet.scripts import Entry, import_script
from gptlet.settings import Settings
from gptlet.tokens.corpus import open_corpus
from gptlet.training.matmul import training_dtype


def train_run(given: dict[str, Any], fit: Entry | None = None, closing_sample: bool = False) -> Path:
    fit = fit or import_script("train.py").fit
    code = running_code(Path(inspect.getfile(inspect.unwrap(fit))).resolve())
    with own_torch_state(), process_group() as (rank, world_size, group), ExitStack() as locks:
        runtime = Runtime(CPU, torch.float32, rank, world_size, group)
        planned = runtime.on_rank0(lambda: make_plan(given, code, world_size, locks))
        if isinstance(planned, Path):
            if runtime.rank == 0 and (given.get("wandb") or given.get("wandb_model")):
                log_finished_run(planned, given.get("wandb"), given.get("wandb_model", False))
            return planned
        runtime = _on_device(runtime, planned.settings)
        plan = fit_to_device(planned, runtime, "micro_batch_size" in given)
        folder = plan.folder or runtime.on_rank0(lambda: claim_folder(plan.settings, locks))
        _require_shared(runtime, plan.corpus_folder)
        corpus = open_corpus(plan.corpus_folder).within(plan.settings.context)
        if plan.settings.dry_run:
            announce(plan, corpus, runtime, folder)
            return folder
        _require_shared(runtime, folder)
        run = Run(plan, corpus, runtime, folder, code)
        with own_torch_state(runtime.device, tf32=True), run.supervising():
            fit(run)
    if closing_sample and runtime.rank == 0:
        del run
        gc.collect()  # the model's memory, before the kept one is loaded
        show_sample(folder, corpus, plan.settings)
    return folder


def _on_device(runtime: Runtime, settings: Settings) -> Runtime:
    """Every process calls this, and all get the same kind of loss scaling."""
    device = choose_device(settings.device)
    dtype = training_dtype(settings, device)
    [all_have_bfloat16] = runtime.all_reduce([dtype == torch.bfloat16], "MIN")
    if settings.precision == "auto" and not all_have_bfloat16:
        dtype = choose_dtype("auto", device, bfloat16=False)
    return replace(runtime, device=device, dtype=dtype)


def _require_shared(runtime: Runtime, folder: Path) -> None:
    require(
        runtime.all_reduce([folder.is_dir()], "MIN")[0],
        f"some processes cannot see {folder}. Put the run folder and the tokens (a prepared "
        "folder, or GPTLET_CACHE) on a disk that all nodes share, at one path.",
    )
