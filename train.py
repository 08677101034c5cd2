"""Train a GPT-2. There is no other copy of this loop: `gptlet train` and `gptlet.train` run this file too.

python train.py                             two minutes on the built-in text
python train.py book.txt --minutes 10       your own text, for longer
python train.py book.txt --init gpt2        fine-tune OpenAI's GPT-2
python train.py --help

`plan_run` turns the flags and the text into settings and tokens, `train` builds the model and loops over `train_step`,
and `main`, at the end, calls those two.
"""

import math
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gptlet import commands, edits, errors, flags, handover, hashing
from gptlet.model.gpt import GPT  # gptlet/model is a link to model/
from gptlet.run import huggingface, weights
from gptlet.run.claim import content_hashes, find_run, settings_for
from gptlet.run.folder import RunFolder
from gptlet.run.plan import Plan, fit_to_device, inherited, make_plan, print_plan, resolve_settings
from gptlet.run.run import Run, open_run
from gptlet.runtime import Runtime, start_processes
from gptlet.settings import Settings
from gptlet.tokens.text import find_text, load_corpus
from gptlet.training import embeddings, lora, recipe, sizing
from gptlet.training.accelerate import accelerate
from gptlet.training.batches import MicroBatch, get_batch
from gptlet.training.evaluate import evaluate
from gptlet.training.optimizer import make_optimizer


def plan_run(given: dict[str, Any], folder: RunFolder, world_size: int) -> Plan:
    """Find the run that the `given` flags ask for, tokenize its text, and choose every setting that was not given."""
    text = find_text(given.get("text", ()), given.get("val", ()))
    hashes = content_hashes(given, text)
    code = edits.trainer_code(__file__)
    claim = find_run(folder, Settings, given, text.name, hashes, code)  # the run folder: one to resume, or a new one
    settings = settings_for(Settings, given, claim)  # a resumed run has its stored settings
    base, tokenizer = inherited(settings, claim)  # the --init model and the --tokenizer. Each may be None

    speed = sizing.measure_speed(settings, train_step, world_size)  # to size the model, if the budget is --minutes
    sizing.require_time_for_a_step(settings, given, speed)
    corpus = load_corpus(text, settings, tokenizer, recipe.max_vocab(settings, speed))  # split and tokenize the text

    if not claim.state:  # a new run
        settings = resolve_settings(settings, given, corpus, base, speed)
    return make_plan(claim, settings, corpus, base, speed)


def initial_model(plan: Plan) -> GPT:
    """Build the model: empty if a checkpoint will fill it, loaded to fine-tune, or with new weights."""
    settings = plan.settings
    if plan.claim.state:  # a resumed run, whose checkpoint has the weights
        return weights.empty_model(plan.config, GPT)
    if settings.init:
        base = huggingface.open_model(settings.init)
        return huggingface.load_to_fine_tune(base, huggingface.read_weights(base), plan.config, GPT)
    model = GPT(plan.config, classic=settings.initial_weights == "classic")
    if settings.initial_weights == "quick":
        embeddings.start_from_text(model, plan.corpus.train)  # the loss starts above ln(vocab), and falls faster
    return model


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: list[MicroBatch],
    lr_scale: float,
    grad_clip: float,
    runtime: Runtime,
) -> dict[str, Tensor | float]:
    """One update of the weights. docs/training-step.md follows a batch through it.

    The batch comes in micro-batches that each fit in memory, and backward() adds their gradients up.
    """
    scaler = runtime.scaler  # loss scaling, for float16 only. Otherwise its calls do nothing
    train_loss = torch.zeros((), device=runtime.device)
    for micro in batch:
        runtime.manual_seed(micro.seed)  # so that a resumed run draws the same dropout masks
        # On several GPUs, DistributedDataParallel (DDP) should all-reduce only after the last micro-batch.
        model.require_backward_grad_sync = micro is batch[-1]  # type: ignore[assignment]
        with runtime.autocast:
            loss = model(micro.inputs, micro.targets, logits_at=micro.scored)
        # Gradient accumulation: weight each loss by its share of the batch, so that their sum is the batch's mean loss.
        loss = loss * micro.fraction
        scaler.scale(loss).backward()
        train_loss += loss.detach()

    scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), grad_clip or math.inf)
    for group in optimizer.param_groups:
        group.setdefault("peak_lr", group["lr"])  # the learning rate that the optimizer was made with
        group["lr"] = lr_scale * group["peak_lr"]
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return {"train_loss": train_loss, "grad_norm": grad_norm}  # any key that you add is logged


def train(run: Run, model: GPT | None = None) -> None:
    """The training loop. `run` has the clock, the folder and the terminal. `runtime` has the device and the dtype."""
    settings, corpus, runtime = run.settings, run.corpus, run.runtime
    torch.default_generator.manual_seed(hashing.hashed("weights", settings.seed))
    model = model or initial_model(run.plan)
    if settings.lora:
        lora.add_adapters(model, settings.lora)
    model.to(runtime.device)
    optimizer = make_optimizer(model, settings, runtime.dtype)  # or any torch optimizer
    run.track(model=model, optimizer=optimizer)  # restore them if resuming, and put them in each checkpoint
    network = accelerate(model, settings, corpus.train, runtime)  # `model`, wrapped by torch.compile or DDP if need be

    run.start()
    if settings.init and run.step == 0:  # a fine-tune first scores the model that it starts from
        run.record_original(evaluate(model, run.val_batches(), corpus.tokenizer, runtime))
        if settings.match_frequencies:
            embeddings.match_frequencies(model, corpus.train, runtime)

    while True:
        if run.evaluation_due():  # up to ten times in a run, and after the last step
            run.record(evaluate(model, run.val_batches(), corpus.tokenizer, runtime))
        if run.is_over():  # the budget is spent, or Ctrl-C
            break
        if run.save_due():
            run.save()
        batch = get_batch(corpus.train, settings, run.step, runtime)
        figures = train_step(network, optimizer, batch, run.lr_scale(), settings.grad_clip, runtime)
        run.end_step(figures)
    run.save()


def main(arguments: flags.Arguments) -> Path:
    """Train or resume a run, and return its folder."""
    try:
        given = handover.parse_training_flags(arguments)
    except errors.NeedsToolbox as reason:  # for a CSV file or a chat, say. A plain text never needs gptlet/toolbox/
        return handover.toolbox_module("commands.train", reason).main(arguments, __file__, train, train_step)

    # Under torchrun several processes run this file. The first, rank 0, makes the plan and sends it to the others.
    with start_processes() as runtime, closing(RunFolder()) as folder:
        plan = runtime.on_rank0(lambda: plan_run(given, folder, runtime.world_size))
        if plan.is_finished:
            return plan.folder.path
        plan, runtime = fit_to_device(plan, runtime, given)
        if plan.settings.dry_run:
            print_plan(plan, runtime)
            return plan.folder.path
        with open_run(plan, runtime) as run:
            train(run)
        return plan.folder.path


if __name__ == "__main__":
    sys.exit(commands.exit_status(main, sys.argv[1:]))
