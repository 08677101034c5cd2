"""The README.md of an exported model. It has no training text and no local path."""

import re
from pathlib import Path

from gptlet.formats.weights import count_parameters
from gptlet.model.gpt import GPT
from gptlet.settings import DEFAULTS, MODEL_OPTIONS
from gptlet.terminal import printable

TEMPLATE = Path(__file__).with_name("card_template.md")


def model_card(model: GPT, form: str, is_gpt2: bool, title: str, facts: dict[str, object]) -> str:
    """`facts` are about its training. The one called base_model, a hub id, goes into the card's metadata."""
    from huggingface_hub import ModelCard, ModelCardData

    config = model.config
    shape: dict[str, object] = {
        "Parameters": f"{count_parameters(model):,}",
        "Layers": config.n_layer,
        "Heads": config.n_head,
        "Width": config.n_embd,
        "Context": config.context,
        "Vocabulary": config.vocab_size,
    }
    shape |= {name: getattr(config, name) for name in MODEL_OPTIONS if getattr(config, name) != DEFAULTS[name]}
    training = dict(facts)
    base_model = training.pop("base_model", None)
    data = ModelCardData(
        library_name="transformers" if is_gpt2 else None,
        pipeline_tag="text-generation",
        tags=["gptlet"],
        base_model=str(base_model) if base_model else None,
    )
    card = ModelCard.from_template(
        data,
        template_str=TEMPLATE.read_text("utf-8"),
        title=title,
        form=form,
        is_gpt2=is_gpt2,
        tables={"Shape": shape, "Training": training},
        max_new_tokens=max(1, min(50, config.context // 4)),
        as_text=_as_text,
    )
    return str(card).rstrip() + "\n"


def _as_text(value: object) -> str:
    """Neither Markdown nor HTML, whatever a user has called things."""
    return re.sub(r"[^\w ,.-]|_", lambda match: f"&#{ord(match[0])};", printable(str(value)))
