"""The recipe for --init, which depends on what the base model is."""

from dataclasses import dataclass, replace
from typing import Any

from gptlet.errors import require
from gptlet.model.config import GPTConfig
from gptlet.settings import Settings, fill, rounded

LARGE = 20_000_000  # weights in the blocks. distilgpt2 has twice as many
SHORT = 1_000_000  # tokens of training
RANK = 32


@dataclass(frozen=True)
class Base:
    config: GPTConfig
    trained_with: dict[str, Any]  # its run.toml, if it is a run
    tokens_seen: int
    has_gpt2_weights: bool  # both in its files and in this code, so that no matrix starts afresh
    fits_in_full: bool  # whether there is memory to train all of its weights


def with_shape_of(base: GPTConfig, settings: Settings) -> Settings:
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
    return fill(settings, **shape)


def _is_large(base: Base) -> bool:
    return 12 * base.config.n_layer * base.config.n_embd**2 >= LARGE


def needs_gentleness(base: Base, settings: Settings) -> bool:
    """A large model knows more than a new text can teach it. A small one is better off learning as it did before."""
    return _is_large(base) or bool(settings.lora) or (settings.lr is not None and settings.optimizer != "muon")


def as_a_new_model(settings: Settings, base: Base) -> Settings:
    """With its own optimizer, and no --init, so that the rest is chosen as for a new model of its shape."""
    if "init" not in base.trained_with:
        settings = fill(settings, optimizer=base.trained_with.get("optimizer"))
    settings = fill(settings, lora=0, match_frequencies=False, new_token_lr=_new_token_lr(settings))
    return replace(settings, init=None)  # type: ignore[arg-type]


def for_training_on(given: Settings, as_new: Settings, base: Base, tokens: float) -> Settings:
    """A run that is shorter than the base's could not learn again what full learning rates would wipe out."""
    scale = min(1, (tokens / base.tokens_seen) ** 0.3)  # found by trial, on texts like and unlike the base's own
    chosen = [name for name in ("lr", "position_lr", "muon_lr") if getattr(given, name) is None]
    rates: dict[str, Any] = {name: rounded(scale * rate) for name in chosen if (rate := getattr(as_new, name))}
    return replace(as_new, init=given.init, **rates)


def max_epochs(settings: Settings) -> int:
    return 15 if settings.form == "pairs" else 5


def context_for(base: Base, tokens: float) -> int:
    """Short windows make more steps of few tokens. A long fine-tune would forget the later positions."""
    context = base.config.context
    return context if tokens > 2000 * context else min(256, context)


def gentle_recipe(settings: Settings, base: Base, tokens: float, text_tokens: int) -> Settings:
    is_ours_to_choose = settings.lr is None and settings.optimizer is None and base.has_gpt2_weights
    is_short_text = tokens < SHORT and settings.form == "text"
    may_change_head = is_ours_to_choose and settings.freeze_embeddings is None and _is_large(base)
    settings = fill(settings, match_frequencies=may_change_head and is_short_text)
    settings = fill(settings, lora=RANK if is_ours_to_choose and (is_short_text or not base.fits_in_full) else 0)

    lr = rounded(0.08 / settings.n_embd)
    if settings.lora:
        settings = fill(settings, freeze_embeddings=True, lr=rounded(8 * lr))
        if is_short_text:  # its steps are few, and too much momentum wastes them
            settings = fill(settings, beta1=0.6, position_lr=rounded(settings.lr / 5))
    elif settings.lr is None and tokens < SHORT:  # too few to move the embeddings, which cost a fifth of a step
        settings = fill(settings, freeze_embeddings=True)
        if settings.form == "pairs":  # to copy from the question, attention must learn to tell positions apart
            settings = fill(settings, lr=rounded(lr / 2), position_lr=20 * lr)
    return fill(
        settings,
        optimizer="adamw",
        lr=lr,
        new_token_lr=_new_token_lr(settings),
        muon_lr=5 * lr,
        muon_momentum=0.95,
        beta1=0.9,
        beta2=0.99,
        weight_decay=0.01,
        dropout=0.1 if tokens > 2 * text_tokens else 0.0,
    )


def _new_token_lr(settings: Settings) -> float:
    return rounded(2 / settings.n_embd)
