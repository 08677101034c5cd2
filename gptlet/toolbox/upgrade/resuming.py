"""Make a run of formats 1 to 3 fit to resume. The trainer then writes it as format 4."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlet.run.checkpoint import to_json
from gptlet.run.claim import Claim
from gptlet.run.folder import CHECKPOINT, RUN_FORMAT, WAY_OUT, open_tensors, relocated
from gptlet.toolbox.models.huggingface import load_any_model, open_any_model
from gptlet.toolbox.models.tokenizer import load_any_tokenizer
from gptlet.toolbox.sources.identity import Sources, Texts, digest_of
from gptlet.toolbox.upgrade.formats import BY_POSITION, read_any_checkpoint_metadata, read_any_run


def upgraded_claim(claim: Claim, texts: Texts) -> Claim:
    if not claim.stored:
        return claim
    folder = claim.folder.path
    claim.checkpoint = read_any_checkpoint_metadata(folder)
    if claim.state and "rest" not in claim.checkpoint:
        claim.checkpoint["rest"] = _optimizer_names(folder)
    if claim.metadata["format_version"] == RUN_FORMAT:
        return claim
    stored, metadata = for_todays_reading(*read_any_run(folder), texts)
    if not claim.state:  # it starts again, with today's split
        metadata.pop("split", None)
    elif (folder / "config.json").exists() and not (model := open_any_model(str(folder))).is_gpt2:
        load_any_model(model, model.config.vocab_size)  # which refuses code that lacks its edit
    if claim.state:
        metadata["tokenizer_hash"] = load_any_tokenizer(str(folder.absolute())).hash
    if "init" in stored and os.path.isabs(metadata.get("init_hash") or stored["init"]):  # the earliest have no hash
        metadata.pop("init_hash", None)
        stored["init"] = relocated(stored["init"], folder)
    metadata.pop("command", None)  # the same command would now hold out other text
    return replace(claim, stored=stored, metadata=metadata)


def _optimizer_names(folder: Path) -> str:
    """As a checkpoint's "rest" has them. Version 0.1 had two optimizers, and did not store their names."""
    weights: dict[str, Any] = {}
    with open_tensors(folder / CHECKPOINT, WAY_OUT) as file:
        for key in file.keys():
            if key.startswith("optimizer/"):
                _, weight, entry = key.split("/")
                weights[weight] = ["Muon" if entry == "momentum" else "AdamW", {}]
    return json.dumps(to_json({"weights": weights, "groups": [], "shared": [], "others": {}}, {}))


def for_todays_reading(
    stored: dict[str, Any], metadata: dict[str, Any], texts: Texts
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run holds no tokens, so it needs its own validation blocks again, unless a prepared folder has them."""
    if metadata["format_version"] == RUN_FORMAT:
        return stored, metadata
    if metadata["format_version"] < 3 and _has_same_files(texts, stored, metadata):
        metadata = metadata | {"text_hash": texts.train.hash, "val_hash": texts.val.hash}
    if not texts.train.is_prepared:
        return stored, metadata | {"split": BY_POSITION, "toolbox": True}
    # That folder was read when it was prepared, whatever the run's own settings say.
    unread = {"encoding", "max_tokens", "allow_overlap", "field", "ignore_other_fields", "split"}
    unread |= {"form"} if stored.get("form") == "text" else set()
    if metadata["format_version"] < 3:
        unread |= {"val_fraction", "vocab_size"}
    return {name: value for name, value in stored.items() if name not in unread}, metadata


def _has_same_files(texts: Texts, settings: dict[str, Any], run: dict[str, Any]) -> bool:
    """Whether these are the run's texts. Versions 0.1 and 0.2 hashed texts in their own ways."""
    is_same_text = run["text_hash"] in _earlier_hashes(texts.train)
    if run["version"] == "0.1.0" and texts.train.is_prepared:
        # It knew a prepared folder by its manifest's bytes, which preparing again changes. Its name is what is left.
        is_same_text = is_same_text or [texts.train.sources[0].path.name] == [Path(p).name for p in settings["text"]]
    return is_same_text and run["val_hash"] in _earlier_hashes(texts.val)


def _earlier_hashes(text: Sources) -> list[str]:
    """0.1 hashed every file, and 0.2 those that hold text. Both knew fewer kinds, and no revisions."""
    kinds = {"notebook": "text", "arrow": "text", "unused": "text"}
    every_file = {source: text.digests.get(source) or digest_of(source) for source in text.sources}
    hashes = [text.hash]
    for digests in (every_file, text.digests):
        digests = {source: digest.removesuffix(source.revision.encode()) for source, digest in digests.items()}
        parts = [kinds.get(source.kind, source.kind).encode() + digest for source, digest in digests.items()]
        hashes.append(hashlib.sha256(b"".join(parts)).hexdigest()[:16])
    return hashes
