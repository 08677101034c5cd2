"""The default hyperparameters: model size, batch size, learning rates, weight decay and dropout.

`gptlet train --dry-run` prints them. The rules were fitted on CPU runs of seconds to minutes, and are extrapolated
for GPUs. They fill in only what the user left unset.
"""

import math
from dataclasses import dataclass, replace

from gptlet.errors import Error
from gptlet.model.config import GPTConfig
from gptlet.settings import S, Settings, fill
from gptlet.tokens.corpus import Corpus, Tokens
from gptlet.tokens.tokenizing import MAX_VOCAB
from gptlet.training import fine_tuning
from gptlet.training.fine_tuning import Base, rounded

SHAPES = [  # (n_layer, n_embd, context)
    (1, 64, 32),
    (1, 96, 32),
    (1, 128, 64),
    (1, 160, 64),
    (2, 160, 64),
    (3, 192, 128),
    (4, 256, 128),
    (6, 320, 256),
    (6, 384, 256),
    (8, 512, 512),
    (10, 640, 512),
    (12, 768, 1024),
]
MUON = [(600, 0.03, 0.85), (1500, 0.02, 0.9), (4000, 0.012, 0.9), (math.inf, 0.012, 0.95)]  # (steps, lr, momentum)
MIN_TOKENS = 32
MAX_EPOCHS = 40  # past this, more passes over the same text no longer make a better model
MIN_VAL_TOKENS = 100  # with fewer, the validation loss is too noisy to pick the best model by


@dataclass(frozen=True)
class Speed:
    """How fast this machine trains. sizing.py measures it, to choose a model for --minutes."""

    flops: float = 0  # FLOP/s of all processes on a very wide model. `efficiency` scales that for a narrow one
    # The CPU needs time to launch each GPU operation (kernel), so even a tiny step has a minimum duration.
    launch_seconds: float = 0  # the launch time of the embeddings, the loss and the optimizer
    layer_launch_seconds: float = 0  # the launch time of each layer

    def token_seconds(self, config: GPTConfig) -> float:
        return flops_per_token(config) / (self.flops * efficiency(config.n_embd))

    def shortest_step(self, n_layer: int) -> float:
        return self.launch_seconds + n_layer * self.layer_launch_seconds

    def step_seconds(self, config: GPTConfig, step_tokens: int) -> float:
        return max(step_tokens * self.token_seconds(config), self.shortest_step(config.n_layer))


def step_budget(settings: Settings, train: Tokens) -> int | None:
    """The steps to train: --steps, or the fewest that cover --epochs or --tokens. None for --minutes."""
    tokens = _tokens_asked_for(settings, train.epoch_tokens)
    if not tokens:
        return settings.steps
    steps = tokens / (settings.batch_size * train.row_length(settings.context))
    return max(1, math.ceil(steps - 1e-6))


def planned_tokens(settings: Settings, corpus: Corpus, speed: Speed) -> float:
    """The tokens that a run will train on, once its shape and its batch size are known."""
    if settings.steps:
        return settings.steps * settings.batch_size * settings.context
    return affordable_tokens(settings, corpus.train.epoch_tokens, corpus.tokenizer.vocab_size, speed)


def _tokens_asked_for(settings: Settings, text_tokens: int) -> float | None:
    return settings.epochs * text_tokens if settings.epochs else settings.tokens


def flops_per_token(config: GPTConfig) -> int:
    """The FLOPs to train on one token: 6 for each weight in a matrix product, plus attention (PaLM's count)."""
    d = config.n_embd
    return 6 * (12 * config.n_layer * d + config.vocab_size) * d + 12 * config.n_layer * d * config.context


def efficiency(n_embd: int) -> float:
    """The share of a device's peak FLOP/s that training reaches. Narrow models spend more time outside matmuls."""
    return n_embd / (n_embd + 96)


def max_vocab(settings: Settings, speed: Speed) -> int:
    """The largest vocabulary to learn. A small time budget cannot afford a large head, however long the text is."""
    if not settings.minutes:
        return MAX_VOCAB
    return max(2560, _power_of_two(4096 * (speed.flops * 60 * settings.minutes / 1e13) ** 0.25))


def _power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))


def affordable_tokens(settings: Settings, text_tokens: int, vocab_size: int, speed: Speed) -> float:
    """The training tokens to size a model for. With --steps, that is up to 4 epochs, for any number of steps."""
    if tokens := _tokens_asked_for(settings, text_tokens):
        return tokens
    if not settings.minutes:
        return 2 * text_tokens if settings.init else max(text_tokens, min(4 * text_tokens, 1e8))
    config, seconds = settings.model_config(vocab_size), 60 * settings.minutes
    if settings.batch_size:
        step_tokens = settings.batch_size * settings.context
        tokens = step_tokens * seconds / speed.step_seconds(config, step_tokens)
    else:  # the batch will be made large enough to keep the device busy
        tokens = seconds / speed.token_seconds(config)
    return min(tokens, settings.max_epochs * text_tokens)


def resolve(settings: S, corpus: Corpus, base: Base | None, speed: Speed) -> S:
    """Fill in the settings of a new run: the model's shape, then the batch size, then the optimizer's settings.

    `base` is the model to fine-tune, if any. The settings then have its shape already.
    """
    text_tokens, vocab_size = corpus.train.epoch_tokens, corpus.tokenizer.vocab_size
    if text_tokens < MIN_TOKENS:
        raise Error(f"the text is only {text_tokens} tokens. Training needs {MIN_TOKENS} tokens, about 200 bytes.")
    if (settings.context or 0) >= text_tokens:
        raise Error(f"--context {settings.context} needs more text than these {text_tokens:,} tokens. Lower it.")
    is_gentle = base is not None and fine_tuning.needs_gentleness(base, settings)
    settings = fill(settings, max_epochs=fine_tuning.MAX_EPOCHS if is_gentle else MAX_EPOCHS)
    if base:
        at_full_context = fill(settings, context=base.config.context)
        tokens = affordable_tokens(at_full_context, text_tokens, vocab_size, speed)
        settings = fill(settings, context=min(fine_tuning.context_for(base, tokens), text_tokens // 8))
    else:
        # Chosen as if no depth or width were given, so that such a flag changes nothing else of the shape.
        unshaped = replace(settings, n_layer=None, n_head=None, n_embd=None)  # type: ignore[arg-type]
        usual = _choose_shape(unshaped, text_tokens, vocab_size, speed)
        settings = with_shape(settings, usual.n_layer, usual.n_embd, usual.context)
    before_recipe = settings
    if base and not is_gentle:
        settings = fine_tuning.as_a_new_model(settings, base)

    affordable = affordable_tokens(settings, text_tokens, vocab_size, speed)
    least = _least_step_tokens(settings)
    settings = fill(settings, batch_size=batch_size(settings, least, affordable, text_tokens, speed))
    tokens = planned_tokens(settings, corpus, speed)
    if not base:
        settings = _from_scratch(settings, tokens, text_tokens, muon_follows_lr=True)
    elif is_gentle:
        settings = fine_tuning.gentle_recipe(settings, base, tokens, text_tokens)
    else:
        as_new = _from_scratch(settings, tokens, text_tokens, muon_follows_lr=False)
        settings = fine_tuning.for_training_on(before_recipe, as_new, base, tokens)
    val_tokens = corpus.val.epoch_tokens
    keep = "best" if val_tokens >= MIN_VAL_TOKENS else "last"
    return fill(settings, keep=keep, eval_tokens=_eval_tokens(settings, tokens, val_tokens, vocab_size))


def _choose_shape(settings: S, text_tokens: int, vocab_size: int, speed: Speed) -> S:
    """Choose the largest of SHAPES that the budget can train, and that has enough text for its weights.

    Over many epochs, too small a model costs little, and too large a one overfits. The speed measurement is noisy,
    so --minutes plays safe: it takes 16 epochs, and not 8, to justify a deeper model.
    """
    shapes = [with_shape(settings, layers, width, min(context, text_tokens // 8)) for layers, width, context in SHAPES]
    chosen, passes = shapes[0], 0.0
    for shaped in shapes:
        weights = 12 * shaped.n_layer * shaped.n_embd**2
        tokens_per_weight = min(3 * (weights / 4e5) ** 0.35, 20)
        enough_passes = 16 if settings.minutes and shaped.n_layer > 1 else 8
        enough = min(tokens_per_weight * weights, enough_passes * text_tokens)
        tokens = affordable_tokens(shaped, text_tokens, vocab_size, speed)
        if weights > 10 * text_tokens or tokens < enough:
            break
        chosen, passes = shaped, tokens / text_tokens
    if settings.minutes and not settings.context and chosen.n_layer > 1 and passes > 12:  # it has time for more context
        return replace(chosen, context=max(chosen.context, min(128, text_tokens // 8)))
    return chosen


def with_shape(settings: S, n_layer: int, n_embd: int, context: int) -> S:
    """Fill in the depth, width, heads and context, except those that the user has set."""
    if settings.n_head:
        n_embd = math.ceil(n_embd / settings.n_head) * settings.n_head
    n_embd = settings.n_embd or n_embd
    head_size = 32 if n_embd < 256 else 64
    divisors = [n for n in range(1, n_embd + 1) if n_embd % n == 0]
    n_head = min(divisors, key=lambda n: abs(n_embd / n - head_size))
    return fill(settings, n_layer=n_layer, n_embd=n_embd, n_head=n_head, context=context)


def _least_step_tokens(settings: Settings) -> int:
    if settings.init:  # in a given time, a fine-tune gains more from many steps than from large ones
        return 256 if settings.minutes else 512
    return 512 if settings.n_embd < 128 else 1024  # in smaller steps, Muon would take too much of the time


def batch_size(settings: Settings, min_tokens: int, tokens: float, text_tokens: int, speed: Speed) -> int:
    """Choose the batch size. It grows with the run's `tokens`, and a step has at least `min_tokens`."""
    if settings.minutes:  # a GPU's step has a shortest time, so too many small steps would overrun the budget
        share_of_budget = speed.shortest_step(settings.n_layer) / (60 * settings.minutes)
        min_tokens = max(min_tokens, round(2**0.5 * tokens * share_of_budget))  # rounding to 2**n can lose √2
    step_tokens = min(max(min_tokens, 0.22 * tokens**0.6), 2**19, text_tokens / 4)
    return _power_of_two(step_tokens / settings.context)


def _eval_tokens(settings: Settings, tokens: float, val_tokens: int, vocab_size: int) -> int:
    """How many validation tokens to score at each evaluation."""
    if settings.val and not settings.init and val_tokens <= 0.8 * tokens:  # score all of --val, if that is affordable
        return max(1, val_tokens)
    affordable = 0.15 * tokens  # a forward pass costs under a third of a training pass, so this is 5% of the budget
    if settings.lora:  # LoRA's steps are cheaper, and the base model is evaluated too
        affordable /= 2
    if not settings.minutes:
        affordable = max(affordable, 1e13 / flops_per_token(settings.model_config(vocab_size)))
    return max(1, min(val_tokens, max(int(affordable), 4 * settings.context)))


def _from_scratch(settings: S, tokens: float, text_tokens: int, muon_follows_lr: bool) -> S:
    """Choose the learning rates, weight decay, dropout and momentum of a new model."""
    steps = tokens / (settings.batch_size * settings.context)
    epochs = tokens / text_tokens
    short = steps < 4000
    muon = settings.optimizer != "adamw"
    lr = 0.015 * (64 / settings.n_embd) ** 0.8 if muon else 0.5 / settings.n_embd
    settings = fill(settings, lr=rounded(lr))
    if settings.initial_weights == "quick":  # sinusoidal position embeddings need little training
        settings = fill(settings, position_lr=rounded(settings.lr / 5))
    # Against overfitting, weight decay and dropout grow with the number of epochs.
    weight_decay = rounded(min(0.3, max(0.01, 0.025 * epochs))) if muon else 0.1
    if muon and settings.weight_decay is None:
        max_decay = min(3, 2 * epochs / steps / (settings.lr or 1))  # at this, half an epoch shrinks weights to 1/e
        settings = fill(settings, embedding_decay=max(weight_decay, rounded(min(max_decay, 0.14 * (epochs - 1)))))
    settings = fill(settings, weight_decay=weight_decay, dropout=rounded(min(epochs, 40) / 300) if epochs > 10 else 0.0)
    _, muon_lr, momentum = next(row for row in MUON if steps < row[0])
    if muon and muon_follows_lr:  # Muon trains most of the weights, so --lr would otherwise change almost nothing
        muon_lr = float(f"{muon_lr * settings.lr / rounded(lr):.4g}")
    settings = fill(settings, optimizer="muon", muon_lr=muon_lr, muon_momentum=momentum)
    return fill(settings, beta1=0.7 if short and muon else 0.9, beta2=0.99 if short else 0.95)
