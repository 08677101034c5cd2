"""The recipe for examples. It is the trainer's, for a text whose context is their mean length, with changes."""

import math
from dataclasses import replace

import numpy as np

from gptlet.errors import require
from gptlet.settings import fill
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.chat.examples import examples_in, too_long, within
from gptlet.toolbox.settings import TrainFlags
from gptlet.training import fine_tuning, recipe
from gptlet.training.fine_tuning import Base, rounded
from gptlet.training.recipe import Speed

# Fewer validation examples than this, with fewer scored tokens too, are too noisy a judge to choose a model.
MIN_VAL_EXAMPLES, MIN_SCORED_TOKENS = 100, 2000
PAIR_EPOCHS = 15  # in a fine-tune
PAIR_STEP_TOKENS = 128  # likewise


def resolve_for_examples(given: TrainFlags, corpus: Corpus, base: Base | None, speed: Speed) -> TrainFlags:
    longest = max(part.lengths.max(initial=0) for part in examples_in(corpus))
    context = given.context or min(16 * math.ceil(longest / 16), base.config.context if base else 1024)
    fitting = within(corpus, context)
    train, val = examples_in(fitting)
    require(len(train.rows), f"no example is left. {too_long(corpus, context)}\nRaise --context, or shorten them.")
    can_judge = len(val.rows) >= MIN_VAL_EXAMPLES or val.rows["scored"].sum() >= MIN_SCORED_TOKENS

    mean, padded = train.lengths.mean(), np.percentile(train.lengths, 95)
    speed = replace(speed, flops=speed.flops * mean / padded)  # less the work that padding wastes
    settings = replace(given, context=max(2, round(mean)) if len(train.rows) > 1 else 2)
    settings = fill(settings, keep="best" if can_judge else "last")
    if base and fine_tuning.needs_gentleness(base, settings):
        settings = _fine_tune(settings, fitting, base, speed)
    else:
        settings = recipe.resolve(settings, fitting, base, speed)
    if given.form == "pairs":  # a question's words get little gradient until the model attends to them, and would fade
        settings = replace(settings, embedding_decay=given.embedding_decay)
    return replace(settings, context=context)


def _fine_tune(given: TrainFlags, corpus: Corpus, base: Base, speed: Speed) -> TrainFlags:
    """What suits a short fine-tune on a text, LoRA and a head that is fitted first, does not suit examples."""
    settings = fill(given, match_frequencies=False, lora=0 if base.fits_in_full else None)
    if given.form == "pairs":
        settings = fill(settings, max_epochs=PAIR_EPOCHS)
        text_tokens = corpus.train.epoch_tokens
        tokens = recipe.affordable_tokens(settings, text_tokens, corpus.tokenizer.vocab_size, speed)
        settings = fill(settings, batch_size=recipe.batch_size(settings, PAIR_STEP_TOKENS, tokens, text_tokens, speed))
    chosen = recipe.resolve(settings, corpus, base, speed)

    if chosen.lora:
        return fill(replace(chosen, beta1=given.beta1, position_lr=given.position_lr), beta1=0.9)
    is_short = recipe.planned_tokens(chosen, corpus, speed) < fine_tuning.SHORT
    if given.form == "pairs" and given.lr is None and is_short:
        # To copy from the question, attention must learn to tell positions apart.
        return fill(replace(chosen, lr=rounded(chosen.lr / 2)), position_lr=20 * chosen.lr)
    return chosen
