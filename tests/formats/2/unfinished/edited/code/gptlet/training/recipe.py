"""The learning rate's curve, and the rules that choose what the user left unset. docs/training.md explains them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gptlet.data.corpus import Corpus
from gptlet.data.examples import Examples
from gptlet.data.tokenizing import LARGEST_VOCAB

from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.settings import Settings
from gptlet.training.embeddings import ROWS, SAMPLE

DECAY = 0.7  # the share of the budget over which the rate falls to zero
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
LEAST_TOKENS = 32
Speed = Callable[[Settings], float]  # the FLOP/s at which this machine trains a shape


def lr_scale(warmed_up: float, progress: float) -> float:
    """A linear warm-up, a plateau, and a linear decay. The arguments are the shares of warm-up and budget done."""
    return max(0, min(1, warmed_up, (1 - progress) / DECAY))


def most_epochs(settings: Settings) -> int:
    """Past this, more passes over the same text no longer make a better model."""
    if settings.init:
        return 15 if settings.form == "pairs" else 5
    return 40


def flops_per_token(config: GPTConfig) -> int:
    """To train GPT-2 of this shape: 6 for each weight in a matrix product, plus attention (PaLM's count)."""
    d = config.n_embd
    return 6 * (12 * config.n_layer * d + config.vocab_size) * d + 12 * config.n_layer * d * config.context


def most_vocab(settings: Settings, flops_per_second: float) -> int:
    """A small budget cannot afford a large head, however long the text is."""
    if not settings.minutes:
        return LARGEST_VOCAB
    return max(2560, _power_of_two(4096 * (flops_per_second * 60 * settings.minutes / 1e13) ** 0.25))


def is_brief(settings: Settings, flops_per_second: float, text_bytes: int) -> bool:
    """Whether the budget is too small for even the smallest model to read half of the text."""
    return bool(settings.minutes) and flops_per_second * 60 * settings.minutes < 7e5 * min(text_bytes, 4 * SAMPLE)


def _power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))


def _fill(settings: Settings, **chosen: object) -> Settings:
    unset = {name: value for name, value in chosen.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[arg-type]


def affordable_tokens(settings: Settings, text_tokens: int, vocab_size: int, flops_per_second: float) -> float:
    """The tokens that the budget pays for. With --steps the text alone decides, so it is repeatable."""
    if not settings.minutes:
        return 2 * text_tokens if settings.init else max(text_tokens, min(4 * text_tokens, 1e8))
    tokens = flops_per_second * 60 * settings.minutes / flops_per_token(settings.model_config(vocab_size))
    return min(tokens, most_epochs(settings) * text_tokens)


def resolve(settings: Settings, corpus: Corpus, base: GPTConfig | None, speed: Speed) -> Settings:
    """Fill in the settings of a new run. `base` is the model to fine-tune, if any."""
    if not (isinstance(corpus.train, Examples) and isinstance(corpus.val, Examples)):
        return _resolve(settings, corpus, base, speed)
    # Examples are sized as a text whose context is their mean length, less the work that padding wastes.
    longest = max(corpus.train.lengths.max(), corpus.val.lengths.max(initial=0))
    context = settings.context or min(16 * math.ceil(longest / 16), base.context if base else 1024)
    fitting = corpus.within(context)
    assert isinstance(fitting.train, Examples)
    require(len(fitting.train), f"no example is left. {corpus.too_long(context)}\nRaise --context, or shorten them.")
    mean, padded = fitting.train.lengths.mean(), np.percentile(fitting.train.lengths, 95)
    if base:
        _shape_of(base, settings)
    as_text = replace(settings, context=max(2, round(mean)) if len(fitting.train.rows) > 1 else 2)
    return replace(_resolve(as_text, fitting, base, lambda shaped: speed(shaped) * mean / padded), context=context)


def _resolve(settings: Settings, corpus: Corpus, base: GPTConfig | None, speed: Speed) -> Settings:
    text_tokens, vocab_size = len(corpus.train), corpus.tokenizer.vocab_size
    require(
        text_tokens >= LEAST_TOKENS,
        f"the text is only {text_tokens} tokens. Training needs "
        f"{LEAST_TOKENS} tokens, about 200 bytes, and good results take 100 kB or more.",
    )
    require(
        (settings.context or 0) < text_tokens,
        f"--context {settings.context} needs more text than these {text_tokens:,} tokens. Lower it.",
    )

    def affordable(shaped: Settings) -> float:
        return affordable_tokens(shaped, text_tokens, vocab_size, speed(shaped))

    if base:
        settings = _shape_of(base, settings)
        roomy = affordable(_fill(settings, context=base.context)) > 2000 * base.context
        settings = _fill(settings, context=min(base.context if roomy else 256, base.context, text_tokens // 8))
    else:
        # The largest shape that gets enough tokens for its weights, and has enough text for them.
        candidates = [_with_shape(settings, *shape, text_tokens) for shape in SHAPES]
        settings = candidates[0]
        for shaped in candidates:
            weights = 12 * shaped.n_layer * shaped.n_embd**2
            enough = min(3 * (weights / 4e5) ** 0.35 * weights, 20 * weights, 8 * text_tokens)
            if weights > 10 * text_tokens or affordable(shaped) < enough:
                break
            settings = shaped

    tokens = affordable(settings)
    least = 512 if settings.n_embd < 128 else 1024  # or Muon's own work would weigh too much
    if base:  # in a given time, a fine-tune gains more from many steps than from large ones
        least = 128 if settings.form == "pairs" else 256 if settings.minutes else 512
    step_tokens = min(max(least, 0.22 * tokens**0.6), 2**19, text_tokens / 4)
    settings = _fill(settings, batch_size=_power_of_two(step_tokens / settings.context))
    if settings.steps:
        tokens = settings.steps * (settings.batch_size * settings.context)
    new_text_model = not base and settings.form in ("auto", "text") and settings.initial_weights == "quick"
    if settings.minutes and new_text_model and vocab_size <= ROWS and tokens < 0.6 * min(text_tokens, SAMPLE / 2):
        settings = _fill(settings, bigram_steps=min(150, int(tokens / 900)))
    settings = _fine_tuning_recipe(settings, tokens, text_tokens) if base else _recipe(settings, tokens, text_tokens)

    # A forward pass costs under a third of a training pass, so 0.15 is at most 5% of the budget.
    # A --val of the user's own is worth more, if that scores all of it.
    whole = settings.val and not base and len(corpus.val) <= 0.8 * tokens
    most = len(corpus.val) if whole else 0.15 * tokens
    if settings.steps:
        most = max(most, 1e13 / flops_per_token(settings.model_config(vocab_size)))
    return _fill(settings, eval_tokens=max(1, min(len(corpus.val), max(int(most), 4 * settings.context))))


def _with_shape(settings: Settings, n_layer: int, n_embd: int, context: int, text_tokens: int) -> Settings:
    if settings.n_head:
        n_embd = math.ceil(n_embd / settings.n_head) * settings.n_head
    n_embd = settings.n_embd or n_embd
    head_size = 32 if n_embd < 256 else 64
    n_head = min((n for n in range(1, n_embd + 1) if n_embd % n == 0), key=lambda n: abs(n_embd / n - head_size))
    return _fill(settings, n_layer=n_layer, n_embd=n_embd, n_head=n_head, context=min(context, text_tokens // 8))


def _shape_of(base: GPTConfig, settings: Settings) -> Settings:
    shape = {name: getattr(base, name) for name in ("n_layer", "n_head", "n_embd")}
    for name, value in shape.items():
        require(
            getattr(settings, name) in (None, value),
            f"{settings.init} has {name} = {value}, and fine-tuning cannot change it. Leave it unset.",
        )
    require(
        (settings.context or 0) <= base.context,
        f"{settings.init} has a context of {base.context}, and --context cannot be longer. Lower it.",
    )
    return _fill(settings, **shape)


def _recipe(settings: Settings, tokens: float, text_tokens: int) -> Settings:
    steps, epochs = tokens / (settings.batch_size * settings.context), tokens / text_tokens
    short, muon = steps < 4000, settings.optimizer != "adamw"
    lr = 0.015 * (64 / settings.n_embd) ** 0.8 if muon else 0.5 / settings.n_embd
    settings = _fill(settings, lr=_rounded(lr / 4 if settings.bigram_steps else lr))  # those have done the coarse work
    if settings.initial_weights == "quick":  # its sinusoids are nearly right already
        settings = _fill(settings, position_lr=_rounded(settings.lr / 5))
    # The more often the text repeats, the more it takes to keep a model from learning it by heart.
    weight_decay = _rounded(min(0.3, max(0.01, 0.025 * epochs))) if muon else 0.1
    if muon and settings.weight_decay is None:
        most = min(3, 2 * epochs / steps / (settings.lr or 1))  # an embedding should last half an epoch at least
        settings = _fill(settings, embedding_decay=max(weight_decay, _rounded(min(most, 0.14 * (epochs - 1)))))
    return _fill(
        settings,
        optimizer="muon",
        muon_lr=0.03 if steps < 600 else 0.02 if steps < 1500 else 0.012,
        muon_momentum=0.85 if steps < 600 else 0.9 if short else 0.95,
        beta1=0.7 if short and muon else 0.9,
        beta2=0.99 if short else 0.95,
        weight_decay=weight_decay,
        dropout=_rounded(min(epochs, 40) / 300) if epochs > 10 else 0.0,
    )


def _fine_tuning_recipe(settings: Settings, tokens: float, text_tokens: int) -> Settings:
    lr, epochs = _rounded(0.08 / settings.n_embd), tokens / text_tokens
    if settings.lr is None and tokens < 1e6:  # too few to move the embeddings, which cost a fifth of a step
        settings = _fill(settings, freeze_embeddings=True)
        if settings.form == "pairs":  # a format is largely a matter of where things stand
            settings = _fill(settings, lr=_rounded(lr / 2), position_lr=20 * lr)
    return _fill(
        settings,
        optimizer="adamw",
        lr=lr,
        muon_lr=5 * lr,
        muon_momentum=0.95,
        beta1=0.9,
        beta2=0.99,
        weight_decay=0.01,
        dropout=0.1 if epochs > 2 else 0.0,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
