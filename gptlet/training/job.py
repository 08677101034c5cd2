"""Everything that the loop works with, built for a new run or restored for an old one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gptlet.data.shards import Corpus
from gptlet.hashing import hashed
from gptlet.model.folder import empty_model, load_model, weights_metadata
from gptlet.model.gpt import GPT, initialize
from gptlet.runtime import Runtime
from gptlet.training.embeddings import start_from_text
from gptlet.training.metrics import Log
from gptlet.training.optimizers import make_optimizers
from gptlet.training.plan import Plan
from gptlet.training.schedule import Schedule
from gptlet.training.settings import Settings
from gptlet.training.state import State, load_state


@dataclass
class Job:
    settings: Settings
    runtime: Runtime
    corpus: Corpus
    folder: Path
    model: GPT
    network: Any  # the model as training calls it: with several processes, inside DDP
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler
    state: State
    schedule: Schedule
    log: Log
    best_loss: float | None  # of model.safetensors; None until a model has been scored


def make_job(plan: Plan, runtime: Runtime, corpus: Corpus, folder: Path) -> Job:
    settings, state = plan.settings, plan.state or State()
    model, seconds = _model(plan, corpus)
    state.seconds += runtime.combine([seconds], "MAX")[0]
    model.to(runtime.device).train()
    model.checkpointing = settings.activation_checkpointing
    optimizers = make_optimizers(model, settings, runtime.dtype)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    best_loss = None
    if plan.state:
        load_state(folder, model, optimizers)
        if state.loss_scale:
            scaler.load_state_dict(state.loss_scale)
        if stored := weights_metadata(folder).get("val_loss"):
            best_loss = float(stored)
    elif settings.init and len(corpus.val):  # the model that we start from is the one to beat
        state.owed_row = {"step": 0, "seconds": 0.0, "token_count": 0}
    if settings.budget != state.budget:  # a new stretch begins here
        state.budget, state.finished = settings.budget, False
        state.stretch_step, state.stretch_seconds = state.step, state.seconds

    network, log = _network(model, runtime), Log(settings, runtime, state, folder)
    schedule = Schedule(settings, state, len(corpus.train), min(settings.eval_tokens, len(corpus.val)))
    return Job(settings, runtime, corpus, folder, model, network, optimizers, scaler, state, schedule, log, best_loss)


def _model(plan: Plan, corpus: Corpus) -> tuple[GPT, float]:
    """The model to start from, and the seconds of the budget that went into it."""
    settings, config = plan.settings, plan.config
    if plan.state:
        return empty_model(config), 0
    if settings.init:
        return load_model(settings.init, config.vocab_size, config.dropout), 0
    torch.default_generator.manual_seed(hashed("weights", settings.seed))
    model = GPT(config)
    initialize(model, classic=settings.initial_weights == "classic")
    if settings.initial_weights == "classic":
        return model, 0
    started = time.perf_counter()
    start_from_text(model, corpus.train)
    return model, time.perf_counter() - started


def _network(model: GPT, runtime: Runtime) -> Any:
    if runtime.world_size == 1:
        return model
    group = dist.new_group(backend="nccl" if runtime.device.type == "cuda" else "gloo")
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def compile_for_training(model: GPT) -> None:
    """All blocks share one compiled form, so a deep model compiles as soon as a shallow one.

    Evaluating and sampling stay eager, since each of their shapes would be compiled anew.
    """

    def while_training(eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, dynamic=False)
        return lambda *args, **kwargs: (compiled if model.training else eager)(*args, **kwargs)

    for module, method in [(model, "loss"), *((block, "forward") for block in model.h)]:
        setattr(module, method, while_training(getattr(module, method)))
