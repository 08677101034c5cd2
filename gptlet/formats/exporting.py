"""Write a model outside a run, for `gptlet export` and `lm.save`. What is written loads, and nothing else is lost."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from gptlet import receipts
from gptlet.errors import Error, require
from gptlet.files import draft_folder, is_empty, locked_beside, replacing, write_text
from gptlet.flags import read_toml
from gptlet.formats.card import model_card
from gptlet.formats.generation import Generation
from gptlet.formats.hub import is_local
from gptlet.formats.huggingface import StoredModel, open_model
from gptlet.formats.loading import load_model
from gptlet.formats.saving import write_model
from gptlet.formats.tensors import require_utf8
from gptlet.formats.weights import named_weights
from gptlet.model.gpt import GPT
from gptlet.terminal import note, some
from gptlet.tokens.tokenizer import Tokenizer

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
    tokenizer: Tokenizer
    generation: Generation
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
    require_utf8(folder)
    require(not folder.is_file(), f"{folder} is a file, and so holds something else. Choose a new or empty folder.")
    model = _storable(export.model, half)
    with locked_beside(folder), draft_folder(folder.resolve()) as draft:
        if not receipts.is_ours(folder, export.origin):
            _require_force(folder, "holds something else, and no export of this model", force)
        write_model(model, export.tokenizer, export.generation, draft, {}, half)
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


def export_gguf(export: Export, path: Path, half: bool, force: bool) -> None:
    from gptlet.formats.gguf_file import write_gguf

    require(not path.is_dir(), f"{path} is a folder. Choose another --out.")
    if half:
        _require_float16_range(export.model)
    with locked_beside(path):
        if path.exists() and not receipts.is_our_file(path, export.origin):
            _require_force(path, "is there already, and is not an export of this model", force)
        with replacing(path) as draft:
            write_gguf(export.model, export.tokenizer, export.generation, draft, half)
            receipts.record_file(draft, path, export.origin)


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


def _opened_again(folder: Path, tokenizer: Tokenizer) -> StoredModel:
    try:
        stored = open_model(str(folder))
        load_model(stored, tokenizer.vocab_size)
    except Error as error:
        raise Error(
            "this model could not be loaded again, so it is not saved: it computes something else than the code in "
            "model/ does with its weights. Undo the change that was made in memory, or make it in model/."
        ) from error
    return stored
