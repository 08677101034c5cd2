"""Whether training has blown up."""

import functools
import math

from gptlet.model.gpt import GPT
from gptlet.run.folder import Row
from gptlet.runtime import Runtime
from gptlet.tokens.corpus import Corpus
from gptlet.training.batches import eval_batches
from gptlet.training.evaluate import evaluate


def is_diverged(loss: float, model: GPT) -> bool:
    """Five times as bad as guessing at random, or not a number."""
    return not loss <= 5 * math.log(model.config.vocab_size)


def plain_loss(model: GPT, corpus: Corpus, context: int, runtime: Runtime) -> float:
    """The cross-entropy of one window of the training text."""
    batches = eval_batches(corpus.train, context, 1, context, runtime)
    return evaluate(model, batches, corpus.tokenizer, runtime).get("val_loss", 0)


def first_diverged(
    rows: list[Row], model: GPT, corpus: Corpus, context: int, runtime: Runtime
) -> tuple[int, float] | None:
    """The index of the first row of metrics that shows a divergence, and its loss."""
    cross_entropy = functools.cache(lambda: plain_loss(model, corpus, context, runtime))
    for index, row in enumerate(rows):
        loss: float = row.get("train_loss", 0)
        if "val_loss" in row:
            loss = row["val_loss"]
        elif not math.isfinite(row.get("grad_norm", 0)):
            was_skipped = runtime.scaler.is_enabled() and runtime.scaler.get_scale() >= 1  # as float16 may do
            loss = 0 if was_skipped else math.nan
        elif math.isfinite(loss) and is_diverged(loss, model):  # an edited loss may simply be large
            loss = cross_entropy()
        if row["step"] and is_diverged(loss, model):
            return index, loss
    return None
