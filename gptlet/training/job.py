"""Everything that the loop works with, built for a new run or restored for an old one."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gptlet.data.blocks import hashed
from gptlet.data.shards import Corpus
from gptlet.model.config import GPTConfig
from gptlet.model.folder import empty_model, load_model, weights_metadata
from gptlet.model.gpt import GPT, initialize
from gptlet.runtime import Runtime, can_compile
from gptlet.training.embeddings import start_from_text
from gptlet.training.metrics import Log
from gptlet.training.optimizers import make_optimizers
from gptlet.training.schedule import Schedule
from gptlet.training.settings import BUDGET, Settings
from gptlet.training.state import State, load_state, read_state


@dataclass
class Job:
    settings: Settings
    runtime: Runtime
    corpus: Corpus
    folder: Path
    model: GPT
    network: Any  # the model as training calls it: perhaps compiled, perhaps inside DDP
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler
    state: State
    schedule: Schedule
    log: Log
    best_loss: float | None  # of model.safetensors; None until a model has been scored


def make_job(
    settings: Settings, runtime: Runtime, corpus: Corpus, config: GPTConfig, folder: Path, resumed: bool
) -> Job:
    state = State()
    if settings.init and not resumed:
        model = load_model(settings.init, config.vocab_size, config.dropout)
    elif resumed:
        model = empty_model(config)
    else:
        torch.default_generator.manual_seed(hashed("weights", settings.seed))
        model = GPT(config)
        initialize(model, classic=settings.initial_weights == "classic")
        if settings.initial_weights == "quick":
            started = time.perf_counter()
            start_from_text(model, corpus.train)
            # That was learning too, so it is on the budget's clock.
            state.seconds = runtime.combine([time.perf_counter() - started], "MAX")[0]
    model.to(runtime.device).train()
    model.checkpointing = settings.activation_checkpointing
    optimizers = make_optimizers(model, settings, runtime.dtype)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    if resumed:
        state = read_state(folder)
        load_state(folder, model, optimizers)
        if state.loss_scale:
            scaler.load_state_dict(state.loss_scale)
    elif settings.init and len(corpus.val):  # the model that we start from is the one to beat
        state.owed_row = {"step": 0, "seconds": 0.0, "token_count": 0}
    budget = {name: getattr(settings, name) for name in BUDGET if getattr(settings, name)}
    if budget != state.budget:
        state = replace(state, budget=budget, stretch_step=state.step, stretch_seconds=state.seconds, finished=False)

    best_loss = weights_metadata(folder).get("val_loss") if resumed else None
    schedule = Schedule(settings, state, len(corpus.train), min(settings.eval_tokens, len(corpus.val)))
    return Job(
        *(settings, runtime, corpus, folder, model, _network(model, settings, runtime), optimizers, scaler),
        *(state, schedule, Log(settings, runtime, state, folder), float(best_loss) if best_loss else None),
    )


def _network(model: GPT, settings: Settings, runtime: Runtime) -> Any:
    network: Any = model
    if runtime.world_size > 1:
        group = dist.new_group(backend="nccl" if runtime.device.type == "cuda" else "gloo")
        network = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    # Compiling takes a minute or so, which only a long run wins back.
    long_run = (settings.minutes or 0) >= 10 or (settings.steps or 0) >= 2000
    wanted = runtime.device.type == "cuda" and long_run if settings.compile is None else settings.compile
    if wanted and runtime.combine([can_compile(runtime.device)], "MIN")[0]:
        network = torch.compile(network, dynamic=False)
    return network
