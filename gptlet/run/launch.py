"""A run from end to end: plan it, and hand it to `fit` in train.py."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gptlet.data.corpus import open_corpus
from gptlet.errors import require
from gptlet.processes import process_group
from gptlet.run.folders import new_folder
from gptlet.run.plan import find_intent, fit_to_device, make_plan, training_dtype
from gptlet.run.reports import announce
from gptlet.run.run import Run
from gptlet.run.samples import show_sample
from gptlet.run.source import running_source
from gptlet.runtime import Runtime, choose_device, own_torch_state, torch_defaults
from gptlet.scripts import import_script
from gptlet.terminal import note


def train_run(given: dict[str, Any], script_path: str | None = None, closing_sample: bool = False) -> Path:
    script = import_script("train.py", script_path)
    source = running_source(Path(str(script.__file__)))
    with torch_defaults(), process_group() as (rank, world_size, group), ExitStack() as locks:
        runtime = Runtime(torch.device("cpu"), torch.float32, rank, world_size, group)
        intent = runtime.on_rank0(lambda: find_intent(given, source, locks))
        dry_run = intent.settings.dry_run
        if intent.run and intent.is_finished:
            note(
                f"{intent.run.folder} is finished, and is left as it is. "
                "To extend it, raise --minutes or --steps. To start afresh, give a new --out."
            )
            if not dry_run:
                return intent.run.folder
        runtime = replace(runtime, device=choose_device(intent.settings.device))
        plan = runtime.on_rank0(lambda: make_plan(intent, runtime))
        runtime = replace(runtime, dtype=training_dtype(plan.settings, runtime))
        plan = fit_to_device(plan, runtime, "micro_batch_size" in given)
        folder = plan.folder or runtime.on_rank0(lambda: new_folder(plan.settings, None if dry_run else locks))
        _require_shared(runtime, plan.corpus_folder)
        corpus = open_corpus(plan.corpus_folder).within(plan.settings.context)
        if dry_run:
            announce(plan, corpus, runtime, folder)
            return folder
        _require_shared(runtime, folder)
        run = Run(plan, corpus, runtime, folder, source)
        with own_torch_state(runtime.device, tf32=True), run.supervising():
            script.fit(run)
    if closing_sample and runtime.rank == 0 and run.saver.can_be_loaded:
        del run
        gc.collect()  # the fast paths are bound to the model, in cycles
        show_sample(folder, corpus, plan.settings)
    return folder


def _require_shared(runtime: Runtime, folder: Path) -> None:
    require(
        runtime.all_reduce([folder.is_dir()], "MIN")[0],
        f"some processes cannot see {folder}. Put the run folder and the tokens (a prepared "
        "folder, or GPTLET_CACHE) on a disk that all nodes share, at one path.",
    )
