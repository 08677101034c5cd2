"""Write a model outside a run, for `gptlet export` and `lm.save`. What is written loads, and nothing else is lost."""

import copy
import hashlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gptlet.errors import Error, require
from gptlet.files import (
    draft_folder,
    is_empty,
    locked_beside,
    replacing,
    require_utf8,
    user_path,
    write_json,
    write_text,
)
from gptlet.flags import read_toml
from gptlet.hub import HUB_ID, SHORT_NAMES, is_local
from gptlet.model.gpt import GPT
from gptlet.run.folder import is_run, model_metadata, run_of
from gptlet.run.huggingface import StoredModel, save_model
from gptlet.run.weights import count_parameters, named_weights
from gptlet.terminal import note, some
from gptlet.toolbox.export.receipts import read_receipt, write_receipt
from gptlet.toolbox.models.huggingface import load_any_model, open_any_model, weight_files
from gptlet.toolbox.upgrade.formats import read_any_run

if TYPE_CHECKING:
    from gptlet.toolbox.sampling.language_model import LanguageModel

EDITABLE = ("README.md", "generation_config.json")  # edits to these still suit newer weights
# Other tools write these, and would read them in place of ours.
RIVALS = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.safetensors.index.json", "adapter_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
RECIPE = ("optimizer", "lr", "muon_lr", "batch_size", "weight_decay", "dropout", "schedule", "warmup", "seed")


def origin_of_model(stored: StoredModel) -> str:
    """It gives no path away. A run is the same model however far it has trained, and wherever it has moved."""
    run = read_toml(stored.path / "run.toml").get("run") if is_run(stored.path) else None
    if isinstance(run, dict) and "wandb_id" in run:
        facts = ("run", run["wandb_id"])
    elif not is_local(stored.name):
        facts = ("hub", stored.name)
    else:
        facts = ("files", [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weight_files(stored)])
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def export_folder(lm: "LanguageModel", folder: Path, half: bool, force: bool, card: bool = True) -> None:
    require_utf8(folder)
    require(not folder.is_file(), f"{folder} is a file, and so holds something else. Choose a new or empty folder.")
    model, tokenizer = _storable(lm.model, half), lm.tokenizer
    with locked_beside(folder), draft_folder(folder.resolve()) as draft:
        tokenizer.save(draft)
        is_gpt2 = save_model(model, tokenizer, draft, {}, half)
        token_ids = tokenizer.start_and_end_ids() | {"pad_token_id": tokenizer.eot, "max_length": model.config.context}
        write_json(draft / "generation_config.json", token_ids | tokenizer.generation.settings)
        try:
            load_any_model(open_any_model(str(draft)), tokenizer.vocab_size)
        except Error as error:
            raise Error("this model could not be loaded again, so it is not saved. Make its edit in model/.") from error
        if card:
            write_text(draft / "README.md", model_card(lm.name, model, tokenizer.form, is_gpt2))
        _move_in(draft, folder, lm.origin, force)
    if not is_gpt2:
        note(f"{folder} holds an edited model, but not its code. It opens only with your edit to model/, so keep that.")


def _move_in(draft: Path, folder: Path, origin: str, force: bool) -> None:
    """Put the draft's files in the place of the model's earlier export. Other files, of other names, stay."""
    earlier_origin, ours = read_receipt(folder)
    is_same_model = ours and earlier_origin == origin
    if not (is_same_model or is_empty(folder)):
        _require_force(folder, "holds something else, and no export of this model", force)
    places = [folder / name for name in (*os.listdir(draft), *RIVALS)]
    theirs = [file for file in places if os.path.lexists(file) and file not in ours]
    if in_the_way := [file.name for file in theirs if file.name not in EDITABLE]:
        _require_force(folder, f"has been changed since it was exported ({some(in_the_way, 3)})", force)
    for file in theirs:
        if force:
            file.unlink()
        else:
            note(f"{file} has been edited, so it stays as it is.")
            (draft / file.name).unlink()

    # Nothing opens a model that lacks config.json, so that goes first and comes last.
    new = sorted(draft.iterdir(), key=lambda file: file.name == "config.json")
    outdated = [file for file in ours if file.name == "config.json" or not (draft / file.name).exists()]
    write_receipt(folder, origin, ours + new if is_same_model else new)  # first, so that it outlasts a kill
    folder.mkdir(exist_ok=True)
    for file in outdated:
        file.unlink()
    for file in new:
        shutil.move(file, folder / file.name)


def export_gguf(lm: "LanguageModel", path: Path, half: bool, force: bool) -> None:
    from gptlet.toolbox.export.gguf_file import write_gguf

    if half:
        _require_float16_range(lm.model)
    with locked_beside(path):
        if path.exists() and read_receipt(path) != (lm.origin, [path]):
            _require_force(path, "is there already, and is not an export of this model", force)
        with replacing(path) as draft:
            write_gguf(lm.model, lm.tokenizer, draft, half)
        write_receipt(path, lm.origin, [path])


def _require_force(path: Path, why: str, force: bool) -> None:
    is_in_a_run = any(map(is_run, [path.resolve(), *path.resolve().parents]))
    require(is_empty(path) or not is_in_a_run, f"{path} is a run, or part of one. Choose another place.")
    require(force, f"{path} {why}. Choose another place or, to replace it, add --force (in Python, force=True).")


def _storable(model: GPT, half: bool) -> GPT:
    """Not compiled, and in float32. With `half` its weights are rounded, so that its logits are those of the file."""
    model = getattr(model, "_orig_mod", model)
    if half:
        _require_float16_range(model)
        return copy.deepcopy(model).half().float()
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    return model if is_float32 else copy.deepcopy(model).float()


def _require_float16_range(model: GPT) -> None:
    for name, weight in named_weights(model).items():
        fits = not weight.is_floating_point() or weight.half().isinf().equal(weight.isinf())
        require(fits, f"{name} has values too large for float16. Add --precision float32.")


def model_card(name: str, model: GPT, form: str, is_gpt2: bool) -> str:
    """`name` is the MODEL that is exported. The card names no text and no local path."""
    from huggingface_hub import ModelCard, ModelCardData

    run, kept = run_of(user_path(name)), model_metadata(user_path(name))
    settings = read_any_run(run)[0] if run else {"init": name}
    facts = {"parameters": f"{count_parameters(model):,}"} | vars(model.config)
    facts |= {key: settings[key] for key in RECIPE if key in settings}
    if "step" in kept:
        facts["step"] = kept["step"]
    facts |= {key: f"{float(kept[key]):.3f}" for key in ("val_loss", "val_bits_per_byte") if key in kept}

    library = "transformers" if is_gpt2 else None
    data = ModelCardData(library_name=library, pipeline_tag="text-generation", tags=["gptlet"])
    base = SHORT_NAMES.get(settings.get("init", ""), settings.get("init", ""))
    if HUB_ID.fullmatch(base) and not Path(base).exists():
        data.base_model = base
    template = Path(__file__).with_name("card_template.md").read_text("utf-8")
    return str(ModelCard.from_template(data, template_str=template, form=form, is_gpt2=is_gpt2, facts=facts))
