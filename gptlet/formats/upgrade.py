"""All that is known of earlier formats. Each function turns what they stored into today's format, as it is read.

Format 1 is what gptlet 0.1 wrote. 0.2 wrote format 2 for pairs, lines and several fields, and otherwise went on with 1.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptlet.receipts import Receipt
    from gptlet.tokens.identity import Text, Texts

FORMAT_VERSION = 3
EARLIER_READING = {"ignore_other_fields": True, "allow_overlap": True}


def run_toml(values: dict[str, Any]) -> dict[str, Any]:
    """A file of settings that has no [run] table is a user's own, and stays as it is."""
    run = values.get("run")
    if not isinstance(run, dict) or run.get("format_version") not in (1, 2):
        return values
    settings = {"form": "text", "keep": "best"} | EARLIER_READING | values
    if "init" in settings:
        lacked = {"lora": 0, "new_token_lr": 0.0, "match_frequencies": False}
        settings = lacked | {"max_epochs": 15 if settings["form"] == "pairs" else 5} | settings
    settings = {"max_epochs": 40} | settings
    settings.pop("bigram_steps", None)  # they came before the first step, so the checkpoint has what they taught
    run = {"version": "0.1.0"} | run
    run["init_hash"] = run.get("init_hash") or settings.get("init", "")
    run["wandb_projects"] = [settings["wandb"]] if "wandb" in settings else []  # which have its rows already
    return settings | {"run": run}


def has_same_files(texts: "Texts", settings: dict[str, Any], run: dict[str, Any]) -> bool:
    """Whether an earlier version would have known these texts by the hashes that `run` has."""
    if run["format_version"] == FORMAT_VERSION:
        return False
    is_same_text = run["text_hash"] in _earlier_hashes(texts.train)
    if run["version"] == "0.1.0" and texts.train.is_prepared:
        # It knew a prepared folder by its manifest's bytes, which preparing again changes. Its name is what is left.
        is_same_text = is_same_text or [texts.train.sources[0].path.name] == [Path(p).name for p in settings["text"]]
    return is_same_text and run["val_hash"] in _earlier_hashes(texts.val)


def _earlier_hashes(text: "Text") -> list[str]:
    """0.1 hashed every file, and 0.2 those that hold text. Both knew fewer kinds, and no revisions."""
    from gptlet.tokens.identity import digest_of

    kinds = {"notebook": "text", "arrow": "text", "unused": "text"}
    every_file = {source: text.digests.get(source) or digest_of(source) for source in text.sources}
    hashes = [text.hash]
    for digests in (every_file, text.digests):
        digests = {source: digest.removesuffix(source.revision.encode()) for source, digest in digests.items()}
        parts = [kinds.get(source.kind, source.kind).encode() + digest for source, digest in digests.items()]
        hashes.append(hashlib.sha256(b"".join(parts)).hexdigest()[:16])
    return hashes


def manifest(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    if values["format_version"] == FORMAT_VERSION:
        return values
    from gptlet.tokens.shards import hash_tokens

    values = {"form": "text"} | values
    field = values["options"]["field"] or []
    values["options"] = values["options"] | EARLIER_READING | {"field": [field] if isinstance(field, str) else field}
    values["tokens_hash"] = values.get("tokens_hash") or hash_tokens(folder, values)
    return values


def receipt(folder: Path) -> "Receipt":
    """Tokens had none, but their manifest says what was written, and from which texts."""
    from gptlet.files import read_json
    from gptlet.receipts import CACHE, Receipt, digest, origin_of

    values = read_json(folder / "manifest.json")
    names = [Path(shard["file"]).name for shard in values["train"] + values["val"]]
    names += [f"{role}-{part}.bin" for role in ("train", "val") for part in ("examples", "scored")]
    names += ["manifest.json", "vocab.json", "merges.txt", "tokenizer.json", "tokenizer_config.json"]
    is_cached = folder.parent.name == "tokens" and folder.name.startswith(values["key"])
    digests = {name: [digest(folder / name)] for name in names if (folder / name).is_file()}
    return Receipt(CACHE if is_cached else origin_of(values["text"]), digests)


def tokenizer(folder: Path, config: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """That of a run or a prepared folder, whose config had no mark of ours. 0.1 wrote no tokenizer.json."""
    import tokenizers

    from gptlet.tokens.tokenizer import byte_level

    if not ((folder / "run.toml").exists() or (folder / "manifest.json").exists()):
        return None
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8")), config
    bpe = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend = byte_level(bpe, config["add_prefix_space"])
    for token in config["added_tokens_decoder"].values():
        backend.add_tokens([tokenizers.AddedToken(**token)])
    return backend, config


def checkpoint_metadata(metadata: dict[str, str], tensor_names: Iterable[str]) -> dict[str, str]:
    if "format_version" in metadata:
        return metadata
    renamed = {"stretch_step": "start_step", "stretch_seconds": "start_seconds", "owed_row": "pending_eval"}
    metadata = {renamed.get(key, key): value for key, value in metadata.items()}
    if "rest" in metadata:
        return metadata
    # 0.1 had two optimizers, and did not store their names. This is how checkpoint.py spells dicts and lists.
    weights: dict[str, Any] = {}
    for name in tensor_names:
        if name.startswith("optimizer/"):
            _, weight, entry = name.split("/")
            weights[weight] = {"list": ["Muon" if entry == "momentum" else "AdamW", {"dict": []}]}
    nothing: dict[str, list[Any]] = {"list": []}
    rest = {"weights": _stored_dict(weights), "groups": nothing, "shared": nothing, "others": _stored_dict({})}
    return metadata | {"rest": json.dumps(_stored_dict(rest))}


def _stored_dict(values: dict[str, Any]) -> dict[str, Any]:
    return {"dict": [{"tuple": [key, value]} for key, value in values.items()]}


def weights_metadata(metadata: dict[str, str], context: int, parameter_count: int) -> dict[str, str]:
    """An edited model of 0.2 has the logits of one position, after as many tokens as were quick."""
    if "fingerprint" not in metadata:
        return metadata
    length = min(context, max(16, 2**29 // parameter_count), 1024)
    logits = json.loads(metadata["fingerprint"])["own"]
    return metadata | {"logits": json.dumps({"positions": [length - 1], "logits": [logits]})}
