"""Train a GPT-2. There is no other copy of this loop: `gptlet train` runs this file too.

python train.py                             two minutes on the built-in corpus
python train.py book.txt --minutes 10       your own text, for longer
python train.py book.txt --init gpt2        fine-tune OpenAI's GPT-2
python train.py --help
"""

import math
import sys

from gptlet.commands import main

if __name__ == "__main__" and sys.argv[1:] == ["--help"]:  # print it now, before the slow import of torch
    sys.exit(main(["train", "--help"]))

import torch
from torch import Tensor, nn

from gptlet.model.gpt import GPT  # gptlet/model is a link to model/
from gptlet.run.run import Run
from gptlet.runtime import Runtime
from gptlet.training.accelerate import accelerate
from gptlet.training.batches import MicroBatch, get_batch
from gptlet.training.evaluate import evaluate
from gptlet.training.optimizer import make_optimizer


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
    scaler = runtime.scaler  # it scales the loss in float16, and does nothing otherwise
    train_loss = torch.zeros((), device=runtime.device)
    for micro in batch:
        runtime.manual_seed(micro.seed)  # so that a resumed run has the same dropout
        # On several GPUs, DistributedDataParallel (DDP) should all-reduce only after the last micro-batch.
        model.require_backward_grad_sync = micro is batch[-1]  # type: ignore[assignment]
        with runtime.autocast:
            loss = model(micro.inputs, micro.targets, logits_at=micro.scored)  # of pairs, only answers are scored
        # `loss` is a mean over this micro-batch. Of 4 equal ones each counts 1/4, and their sum is the batch's mean.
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


def fit(run: Run) -> None:
    """The training loop. `run` looks after the clock, the run folder and the terminal."""
    settings, corpus, runtime = run.settings, run.corpus, run.runtime
    model = run.initial_model(GPT)  # weights from initialize() in gpt.py, or from --init
    optimizer = make_optimizer(model, settings, runtime.dtype)  # any of torch's will do
    run.track(model=model, optimizer=optimizer)  # restored now if the run resumes, and saved from here on
    network = accelerate(model, settings, runtime)  # the same model, compiled and under DDP where those apply

    run.start()
    while True:
        if run.evaluation_due():
            run.record(evaluate(model, run.val_batches(), corpus.tokenizer, runtime))
        if run.is_over():  # the budget is spent, or Ctrl-C
            break
        if run.save_due():
            run.save()
        batch = get_batch(corpus.train, settings, run.step, runtime)
        run.end_step(train_step(network, optimizer, batch, run.lr_scale(), settings.grad_clip, runtime))
    run.save()


if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], fit))  # gptlet/run/launch.py makes a Run, and calls fit(run)
