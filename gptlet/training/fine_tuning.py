"""The default hyperparameters for fine-tuning (--init), which depend on the base model."""

from dataclasses import dataclass, replace
from typing import Any

from gptlet.errors import Error
from gptlet.model.config import GPTConfig
from gptlet.settings import S, Settings, fill

LARGE = 20_000_000  # weights in the blocks, from which a model counts as large. distilgpt2 has twice as many
SHORT = 1_000_000  # a fine-tune on fewer tokens counts as short
RANK = 32  # of LoRA
MAX_EPOCHS = 5


@dataclass(frozen=True)
class Base:
    """What the recipe needs to know of the model that is fine-tuned."""

    config: GPTConfig
    trained_with: dict[str, Any]  # its run.toml, if it is a run
    tokens_seen: int
    has_gpt2_weights: bool  # whether its files and model/ both have just GPT-2's weights
    fits_in_full: bool  # whether there is memory to train all of its weights

    @property
    def is_large(self) -> bool:
        return 12 * self.config.n_layer * self.config.n_embd**2 >= LARGE


def with_shape_of(base: GPTConfig, settings: S) -> S:
    """Give the settings the base model's shape, and refuse flags that contradict it."""
    shape = {name: getattr(base, name) for name in ("n_layer", "n_head", "n_embd")}
    for name, value in shape.items():
        if getattr(settings, name) not in (None, value):
            raise Error(f"{settings.init} has {name} = {value}, and fine-tuning cannot change it. Leave it unset.")
    if (settings.context or 0) > base.context:
        raise Error(f"{settings.init} has a context of {base.context}, and --context cannot be longer. Lower it.")
    return fill(settings, **shape)


def needs_gentleness(base: Base, settings: Settings) -> bool:
    """Whether to use `gentle_recipe`, so a large model keeps what it knows. A small one trains as if new."""
    return base.is_large or bool(settings.lora) or (settings.lr is not None and settings.optimizer != "muon")


def as_a_new_model(settings: S, base: Base) -> S:
    """Take the base's optimizer and drop --init, so that the recipe treats a small base as a new model."""
    if "init" not in base.trained_with:
        settings = fill(settings, optimizer=base.trained_with.get("optimizer"))
    settings = fill(settings, lora=0, match_frequencies=False)
    return replace(settings, init=None)  # type: ignore[arg-type]


def for_training_on(given: S, as_new: S, base: Base, tokens: float) -> S:
    """Lower a small base's learning rates if this run is shorter than its first, so that it forgets less."""
    scale = min(1, (tokens / base.tokens_seen) ** 0.3)  # an empirical rule, for texts like or unlike the base's own
    chosen = [name for name in ("lr", "position_lr", "muon_lr") if getattr(given, name) is None]
    rates: dict[str, Any] = {name: rounded(scale * rate) for name in chosen if (rate := getattr(as_new, name))}
    return replace(as_new, init=given.init, **rates)


def context_for(base: Base, tokens: float) -> int:
    """The context to fine-tune at. A short run gets more steps from short windows; a long one needs all positions."""
    context = base.config.context
    return context if tokens > 2000 * context else min(256, context)


def gentle_recipe(settings: S, base: Base, tokens: float, text_tokens: int) -> S:
    """AdamW at a low learning rate, with LoRA if the run is short or all the weights do not fit in memory."""
    is_ours_to_choose = settings.lr is None and settings.optimizer is None and base.has_gpt2_weights
    is_short = tokens < SHORT
    may_change_head = is_ours_to_choose and settings.freeze_embeddings is None and base.is_large
    settings = fill(settings, match_frequencies=may_change_head and is_short)
    settings = fill(settings, lora=RANK if is_ours_to_choose and (is_short or not base.fits_in_full) else 0)

    lr = rounded(0.08 / settings.n_embd)
    if settings.lora:
        settings = fill(settings, freeze_embeddings=True, lr=rounded(8 * lr))
        if is_short:  # with few steps, less momentum learns faster
            settings = fill(settings, beta1=0.6, position_lr=rounded(settings.lr / 5))
    elif settings.lr is None and is_short:  # embeddings would hardly move, and cost a fifth of a step
        settings = fill(settings, freeze_embeddings=True)
    settings = fill(settings, optimizer="adamw", lr=lr, beta1=0.9, beta2=0.99, muon_lr=5 * lr, muon_momentum=0.95)
    return fill(settings, weight_decay=0.01, dropout=0.1 if tokens > 2 * text_tokens else 0.0)


def rounded(value: float) -> float:
    """Round to two significant digits, as a person would choose a setting."""
    return float(f"{value:.2g}")
