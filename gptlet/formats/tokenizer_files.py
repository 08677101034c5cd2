"""A tokenizer on disk. Ours and OpenAI's are read directly, and anyone else's by transformers."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from gptlet.errors import Error, brief, require
from gptlet.files import read_json, write_json, write_text
from gptlet.formats import upgrade
from gptlet.formats.hub import SHORT_NAMES, TOKENIZER, is_local, model_folder, nanogpt_file
from gptlet.text.template import CHAT_TEMPLATE, END_OF_TEXT
from gptlet.tokens.tokenizer import BYTE_OF, Tokenizer, from_merges

OPTIONS = ("special", "lstrip", "rstrip", "single_word", "normalized")  # of an added token


class NoTokenizer(Error):
    """The folder has no tokenizer files at all."""


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    merges = [" ".join(pair) for pair in tokenizer.merges]
    write_json(folder / "vocab.json", tokenizer.vocab)
    write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *merges, ""]))

    added = {}
    for token in sorted(tokenizer.added, key=tokenizer.vocab.__getitem__):
        options = {key: tokenizer.added[token].get(key, False) for key in OPTIONS}
        added[tokenizer.vocab[token]] = {"content": token, **options}
    words = {"type": "ByteLevel", "add_prefix_space": tokenizer.add_prefix_space, "trim_offsets": True}
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": index, **token} for index, token in added.items()],
        "normalizer": None,
        "pre_tokenizer": words,
        "post_processor": _template(tokenizer) if tokenizer.before or tokenizer.after else words,
        "decoder": words,
        "model": {"type": "BPE", "vocab": tokenizer.vocab, "merges": merges},
    }
    write_json(folder / "tokenizer.json", whole)

    config: dict[str, Any] = {"tokenizer_class": "GPT2Tokenizer", "bos_token": None, "unk_token": None}
    config |= tokenizer.named
    config |= {
        "eos_token": tokenizer.end_token,
        "add_prefix_space": tokenizer.add_prefix_space,
        "split_special_tokens": tokenizer.split_special_tokens,
        "added_tokens_decoder": added,
        "gptlet_form": tokenizer.form,
    }
    if tokenizer.form == "pairs":
        config["chat_template"] = CHAT_TEMPLATE
    write_json(folder / "tokenizer_config.json", config)


def _template(tokenizer: Tokenizer) -> dict[str, Any]:
    """The post-processor that puts the tokenizer's start and end tokens around every text."""
    spelled = {index: text for text, index in tokenizer.vocab.items() if index in tokenizer.before + tokenizer.after}
    before = [{"SpecialToken": {"id": spelled[index], "type_id": 0}} for index in tokenizer.before]
    after = [{"SpecialToken": {"id": spelled[index], "type_id": 0}} for index in tokenizer.after]
    first = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    second = [*before, {"Sequence": {"id": "B", "type_id": 0}}, *after]
    special = {text: {"id": text, "ids": [index], "tokens": [text]} for index, text in spelled.items()}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def load_tokenizer(model: str) -> Tokenizer:
    """`model` is "bytes", or any MODEL or folder that has tokenizer files."""
    if model == "bytes":
        return from_merges([])
    if nanogpt_file(model):
        model = "gpt2"
    folder = model_folder(model, TOKENIZER)
    if SHORT_NAMES.get(model, model) in SHORT_NAMES.values() and not is_local(model):
        _, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        return from_merges(merges)
    return read_tokenizer(folder, model)


def read_tokenizer(folder: Path, name: str) -> Tokenizer:
    has_files = (folder / "tokenizer.json").exists() or all((folder / f).exists() for f in ("vocab.json", "merges.txt"))
    if not has_files:
        raise NoTokenizer(f"{name} has no tokenizer files. Add them, or name a model that has, as in --tokenizer gpt2.")
    try:
        backend, config = _open_ours(folder) or _open_foreign(folder)
        return _as_tokenizer(backend, config, folder, name)
    except Error:
        raise
    except Exception as error:  # the tokenizers library raises nothing more particular
        raise Error(
            f"the tokenizer files of {name} are damaged or disagree ({brief(error)}). Restore them from a copy."
        ) from error


def _open_ours(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]] | None:
    config = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    if "added_tokens_decoder" not in config:  # which transformers drops if it saves our tokenizer again
        return None
    if "gptlet_form" in config and (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8")), config
    return upgrade.tokenizer(folder, config)


def _open_foreign(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """With the config that we would write for it."""
    from transformers import AutoTokenizer, GPT2Config

    # With no config of its own, a folder is taken for GPT-2's. So is an edited model, whose type transformers lacks.
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, config=GPT2Config())
    return theirs.backend_tokenizer, {
        **theirs.special_tokens_map,
        "extra_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "split_special_tokens": theirs.split_special_tokens,
        "chat_template": theirs.chat_template,
        "gptlet_form": theirs.init_kwargs.get("gptlet_form"),
    }


def _as_tokenizer(backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path, name: str) -> Tokenizer:
    whole = json.loads(backend.to_str())
    words = whole["pre_tokenizer"] or {}
    if len(words.get("pretokenizers", ())) == 1:
        [words] = words["pretokenizers"]
    _require_gpt2s_kind(whole, words, name)

    added = {token["content"]: {key: True for key in OPTIONS if token[key]} for token in whole["added_tokens"]}
    vocab = whole["model"]["vocab"] | {token["content"]: token["id"] for token in whole["added_tokens"]}
    merges = [(left, right) for left, right in whole["model"]["merges"]]
    _require_all_merges(vocab, merges, added)
    named = {role: token for role, token in config.items() if role.endswith("_token") and isinstance(token, str)}
    if config.get("extra_special_tokens"):
        named["extra_special_tokens"] = config["extra_special_tokens"]
    form = "lines" if config.get("gptlet_form") == "lines" else "text"
    before, after = _ids_around_a_text(backend)
    return Tokenizer(
        vocab,
        merges,
        added,
        end_token=_end_token(vocab, named.get("eos_token"), folder, name),
        add_prefix_space=words["add_prefix_space"],
        form="pairs" if config.get("chat_template") == CHAT_TEMPLATE else form,
        named=named,
        before=before,
        after=after,
        split_special_tokens=bool(config.get("split_special_tokens")),
    )


def _require_gpt2s_kind(whole: dict[str, Any], words: dict[str, Any], name: str) -> None:
    """tiktoken does the encoding, and knows no other."""
    model, normalizer = whole["model"], whole["normalizer"]
    faults = {
        "its model is not BPE": model["type"] != "BPE",
        "it has a normalizer": normalizer and normalizer.get("normalizers") != [],
        "it cuts words by another rule": words.get("type") != "ByteLevel" or not words.get("use_regex", True),
        "it has a dropout": model.get("dropout"),
        "it marks parts of words": model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"),
        "it has no token for some bytes": not all(byte in model["vocab"] for byte in BYTE_OF),
    }
    for fault, found in faults.items():
        require(not found, f"the tokenizer of {name} is not GPT-2's kind: {fault}. Choose another model.")


def _require_all_merges(vocab: dict[str, int], merges: list[tuple[str, str]], added: dict[str, Any]) -> None:
    """A token that two others would make, but that no merge does, shows that merges.txt is cut short."""
    made = {*BYTE_OF, *(left + right for left, right in merges)}
    for token in vocab.keys() - made - added.keys():
        looks_special = re.fullmatch(r"<.+>|\[.+]", token)
        if not looks_special and any(token[:cut] in made and token[cut:] in made for cut in range(len(token))):
            raise ValueError(f"no merge makes {token!r}")


def _ids_around_a_text(backend: tokenizers.Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    backend.no_padding()
    backend.no_truncation()
    encoded = backend.encode("a")
    own = [place for place, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
    return tuple(encoded.ids[: own[0]]), tuple(encoded.ids[own[-1] + 1 :])


def _end_token(vocab: dict[str, int], eos_token: str | None, folder: Path, name: str) -> str:
    """What stands between documents: the tokenizer's own end token, unless the model has no row for it."""
    model = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    stops = model.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    by_config = [token for token, index in vocab.items() if index in stops]
    candidates = [token for token in (eos_token, *by_config, END_OF_TEXT, "</s>") if token and token in vocab]
    require(candidates, f"the tokenizer of {name} has no end token. Set eos_token in its tokenizer_config.json.")
    rows = model.get("vocab_size")
    with_a_row = [token for token in candidates if isinstance(rows, int) and vocab[token] < rows]
    return (with_a_row or candidates)[0]
