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
from gptlet.text.template import END_OF_TEXT, chat_template
from gptlet.tokens.tokenizer import BYTE_OF, Tokenizer, from_merges


class NoTokenizer(Error):
    """The folder has no tokenizer files at all."""


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    merges = [" ".join(pair) for pair in tokenizer.merges]  # as every version of every reader knows them
    write_json(folder / "vocab.json", tokenizer.vocab)
    write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *merges, ""]))
    model = {"type": "BPE", "vocab": tokenizer.vocab, "merges": merges}
    definition = tokenizer.definition | {"model": model}
    if tokenizer.form == "lines":
        definition["post_processor"] = _end_token_first(tokenizer)
    write_json(folder / "tokenizer.json", definition)
    added = [dict(token) for token in tokenizer.added.values()]
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        **{"bos_token": None, "unk_token": None} | tokenizer.named,
        "add_prefix_space": tokenizer.add_prefix_space,
        "added_tokens_decoder": {token.pop("id"): token for token in added},
        "gptlet_form": tokenizer.form,
    }
    if tokenizer.form == "pairs":
        config |= {"chat_template": chat_template(tokenizer.system), "gptlet_system": tokenizer.system}
        config["gptlet_turns"] = tokenizer.has_turns
    elif tokenizer.form == "lines":
        config |= {"bos_token": tokenizer.end_token, "add_bos_token": True}
    write_json(folder / "tokenizer_config.json", config)


def _end_token_first(tokenizer: Tokenizer) -> dict[str, Any]:
    """Every item that a model of lines has seen began so, and other tools must begin so too."""
    end = tokenizer.end_token
    start = {"SpecialToken": {"id": end, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {end: {"id": end, "ids": [tokenizer.eot], "tokens": [end]}},
    }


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
    if not any((folder / name).exists() for name in ("tokenizer.json", "merges.txt")):
        raise NoTokenizer(f"{model} has no tokenizer files. Add them, or name a model that has: --tokenizer gpt2.")
    try:
        backend, config = _open_ours(folder) or _open_foreign(folder)
        _require_gpt2s_kind(json.loads(backend.to_str()), model)
        named = {key: value for key, value in config.items() if key.endswith(("_token", "_special_tokens")) and value}
        named.pop("add_bos_token", None)  # the backend has it
        named["eos_token"] = _end_token(backend.get_vocab(), named.get("eos_token"), folder, model)
        if config.get("gptlet_form") == "lines":
            backend.post_processor = tokenizers.processors.ByteLevel()  # a model that is trained on from it needs none
            return Tokenizer(backend, named, "lines")
        system = config.get("gptlet_system") or ""
        if config.get("chat_template") == chat_template(system):
            return Tokenizer(backend, named, "pairs", system, bool(config.get("gptlet_turns")))
        return Tokenizer(backend, named)
    except Error:
        raise
    except Exception as error:  # the tokenizers library raises nothing more particular
        raise Error(f"the tokenizer files of {model} are damaged ({brief(error)}). Restore them.") from error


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
    theirs.backend_tokenizer.no_padding()
    theirs.backend_tokenizer.no_truncation()
    return theirs.backend_tokenizer, {
        **theirs.special_tokens_map,
        "extra_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "split_special_tokens": theirs.split_special_tokens,
        "chat_template": theirs.chat_template,
        **{key: theirs.init_kwargs.get(key) for key in ("gptlet_form", "gptlet_system", "gptlet_turns")},
    }


def _require_gpt2s_kind(definition: dict[str, Any], name: str) -> None:
    """tiktoken does the encoding, and knows no other."""
    model, normalizer, words = definition["model"], definition["normalizer"], definition["pre_tokenizer"] or {}
    if len(words.get("pretokenizers", ())) == 1:
        [words] = words["pretokenizers"]
    faults = {
        "its model is not BPE": model["type"] != "BPE" or model["dropout"],
        "it has a normalizer": normalizer and normalizer.get("normalizers") != [],
        "it cuts words by another rule": words.get("type") != "ByteLevel" or not words.get("use_regex", True),
        "it marks parts of words": model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"),
        "it has no token for some bytes": not all(byte in model["vocab"] for byte in BYTE_OF),
    }
    for fault, found in faults.items():
        require(not found, f"the tokenizer of {name} is not GPT-2's kind: {fault}. Choose another model.")

    # A token that two others would make, but that no merge does, shows that merges.txt is cut short.
    made = {*BYTE_OF, *(left + right for left, right in model["merges"])}
    for token in model["vocab"].keys() - made - {added["content"] for added in definition["added_tokens"]}:
        looks_special = re.fullmatch(r"<.+>|\[.+]", token)
        if not looks_special and any(token[:cut] in made and token[cut:] in made for cut in range(len(token))):
            raise ValueError(f"no merge makes {token!r}")


def _end_token(vocab: dict[str, int], eos_token: str | None, folder: Path, name: str) -> str:
    """What stands between documents: the tokenizer's own end token, unless the model has no row for it."""
    model = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    stops, rows = model.get("eos_token_id"), model.get("vocab_size", len(vocab))
    by_config = [token for token, index in vocab.items() if index in (stops if isinstance(stops, list) else [stops])]
    candidates = [token for token in (eos_token, *by_config, END_OF_TEXT, "</s>") if token and token in vocab]
    require(candidates, f"the tokenizer of {name} has no end token. Set eos_token in its tokenizer_config.json.")
    return next((token for token in candidates if vocab[token] < rows), candidates[0])
