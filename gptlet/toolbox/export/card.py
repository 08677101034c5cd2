"""The model card of an export. It names no text and no local path."""

from pathlib import Path

from gptlet.files import user_path
from gptlet.hub import HUB_ID, SHORT_NAMES
from gptlet.model.gpt import GPT
from gptlet.run.folder import kept_figures, run_of
from gptlet.run.weights import count_parameters
from gptlet.toolbox.upgrade.formats import read_any_run

RECIPE = ("optimizer", "lr", "batch_size", "weight_decay", "schedule", "warmup", "seed")


def model_card(name: str, model: GPT, form: str, is_gpt2: bool) -> str:
    """`name` is the MODEL that is exported."""
    from huggingface_hub import ModelCard, ModelCardData

    run, kept = run_of(user_path(name)), kept_figures(user_path(name))
    settings = read_any_run(run)[0] if run else {"init": name}
    facts = {"parameters": f"{count_parameters(model):,}"} | vars(model.config)
    facts |= {key: settings[key] for key in RECIPE if key in settings}
    if "step" in kept:
        facts["steps"] = kept["step"]
    facts |= {key: f"{float(kept[key]):.3f}" for key in ("val_loss", "val_bits_per_byte") if key in kept}

    library = "transformers" if is_gpt2 else None
    data = ModelCardData(library_name=library, pipeline_tag="text-generation", tags=["gptlet"])
    base = SHORT_NAMES.get(settings.get("init", ""), settings.get("init", ""))
    if HUB_ID.fullmatch(base) and not Path(base).exists():
        data.base_model = base
    template = Path(__file__).with_name("card_template.md").read_text("utf-8")
    return str(ModelCard.from_template(data, template_str=template, form=form, is_gpt2=is_gpt2, facts=facts))
