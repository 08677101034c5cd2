"""Write a model outside a run, for `gptlet export` and `lm.save`. What is written loads, and nothing else is lost."""

import copy
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from gptlet.errors import Error, require
from gptlet.files import draft_folder, is_empty, locked_beside, replacing, write_json, write_text
from gptlet.flags import read_toml
from gptlet.hub import is_local
from gptlet.model.gpt import GPT
from gptlet.run.huggingface import StoredModel, save_model
from gptlet.run.weights import count_parameters, named_weights
from gptlet.settings import DEFAULTS, MODEL_OPTIONS
from gptlet.terminal import note, printable, some
from gptlet.toolbox import receipts
from gptlet.toolbox.models.huggingface import load_any_model, open_any_model
from gptlet.toolbox.models.tokenizer import FullTokenizer

CARD = "README.md"
EDITABLE = (CARD, "generation_config.json")  # edits to these still suit newer weights
# Other tools write these, and would read them in place of ours.
RIVALS = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.safetensors.index.json", "adapter_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


@dataclass(frozen=True)
class Export:
    model: GPT
    tokenizer: FullTokenizer
    origin: str


def origin_of_model(stored: StoredModel) -> str:
    """A run is the same model however far it has trained, and wherever it has moved."""
    if (stored.path / "run.toml").is_file():
        run = read_toml(stored.path / "run.toml").get("run")
        if isinstance(run, dict) and "wandb_id" in run:
            return receipts.origin_of("run", run["wandb_id"])
    if not is_local(stored.name):
        return receipts.origin_of("hub", stored.name)
    files = [stored.path] if stored.path.is_file() else [*stored.path.glob("*.safetensors"), *stored.path.glob("*.bin")]
    return receipts.origin_of(
        "files", sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    )


def export_folder(
    export: Export, folder: Path, card_facts: dict[str, object] | None = None, half: bool = False, force: bool = False
) -> None:
    """`card_facts` are about its training. With None it gets no card."""
    require(not re.search("[\ud800-\udfff]", str(folder)), f"the path {folder} is not UTF-8. Choose another.")
    require(not folder.is_file(), f"{folder} is a file, and so holds something else. Choose a new or empty folder.")
    model = _storable(export.model, half)
    with locked_beside(folder), draft_folder(folder.resolve()) as draft:
        if not receipts.is_ours(folder, export.origin):
            _require_force(folder, "holds something else, and no export of this model", force)
        write_model(model, export.tokenizer, draft, half)
        stored = _opened_again(draft, export.tokenizer)
        if card_facts is not None:
            title = folder.resolve().name
            write_text(
                draft / CARD, model_card(model, export.tokenizer.form, bool(stored.activation), title, card_facts)
            )

        changed = receipts.changed_files(folder, [*os.listdir(draft), *RIVALS])
        if in_the_way := [name for name in changed if name not in EDITABLE]:
            _require_force(folder, f"has been changed since it was exported ({some(in_the_way, 3)})", force)
        for name in changed:
            if force:
                note(f"{folder / name} was not as gptlet wrote it, and is replaced.")
                (folder / name).unlink()
            else:
                note(f"{folder / name} has been edited, so it stays as it is.")
                (draft / name).unlink()
        receipts.move_in(draft, folder, export.origin)


def write_model(model: GPT, tokenizer: FullTokenizer, folder: Path, half: bool = False) -> None:
    """All of a model's files, into an empty folder."""
    tokenizer.save(folder)
    save_model(model, tokenizer, folder, {}, half)
    token_ids = tokenizer.start_and_end_ids() | {"pad_token_id": tokenizer.eot}
    write_json(folder / "generation_config.json", token_ids | tokenizer.generation.settings)


def export_gguf(export: Export, path: Path, half: bool, force: bool) -> None:
    from gptlet.toolbox.export.gguf_file import write_gguf

    require(not path.is_dir(), f"{path} is a folder. Choose another --out.")
    if half:
        _require_float16_range(export.model)
    with locked_beside(path):
        if path.exists() and not _is_our_file(path, export.origin):
            _require_force(path, "is there already, and is not an export of this model", force)
        with replacing(path) as draft:
            write_gguf(export.model, export.tokenizer, draft, half)
            _record_file(draft, path, export.origin)


def _require_force(path: Path, why: str, force: bool) -> None:
    for folder in (path.resolve(), *path.resolve().parents):
        require(
            is_empty(path) or not (folder / "run.toml").exists(),
            f"{path} is a run, or part of one, and is never written over. Choose another place.",
        )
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
        require(
            not weight.is_floating_point() or weight.half().isinf().equal(weight.isinf()),
            f"{name} has values too large for float16. Add --precision float32.",
        )


def _opened_again(folder: Path, tokenizer: FullTokenizer) -> StoredModel:
    try:
        stored = open_any_model(str(folder))
        load_any_model(stored, tokenizer.vocab_size)
    except Error as error:
        raise Error(
            "this model could not be loaded again, so it is not saved: it computes something else than the code in "
            "model/ does with its weights. Undo the change that was made in memory, or make it in model/."
        ) from error
    return stored


def _is_our_file(path: Path, origin: str) -> bool:
    receipt = receipts.read_receipt(path)
    return receipt.origin == origin and receipts.digest(path) in receipt.digests.get(path.name, ())


def _record_file(draft: Path, path: Path, origin: str) -> None:
    """Call this just before `draft` is renamed to `path`."""
    earlier = [receipts.digest(path)] if path.exists() and _is_our_file(path, origin) else []
    write_json(
        receipts.receipt_path(path), {"origin": origin, "digests": {path.name: [*earlier, receipts.digest(draft)]}}
    )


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
