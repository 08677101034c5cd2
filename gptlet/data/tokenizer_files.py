"""A tokenizer on disk, in the files that transformers reads and writes."""

from pathlib import Path
from typing import Any

from gptlet.data.template import CHAT_TEMPLATE
from gptlet.data.tokenizer import BYTE_OF, END_OF_TEXT, Tokenizer, from_merges
from gptlet.errors import Error, brief, require
from gptlet.files import read_json, write_json, write_text
from gptlet.hub import model_file, optional_file

OPTIONS = ("special", "lstrip", "rstrip", "single_word")


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    write_json(folder / "vocab.json", tokenizer.vocab)
    lines = ["#version: 0.2", *(" ".join(pair) for pair in tokenizer.merges), ""]
    write_text(folder / "merges.txt", "\n".join(lines))
    added = {tokenizer.vocab[text]: {"content": text, **how} for text, how in tokenizer.added.items()}
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        **dict.fromkeys(("bos_token", "eos_token", "unk_token"), tokenizer.end_token),
        "add_prefix_space": tokenizer.add_prefix_space,
        "added_tokens_decoder": added,
    }
    if tokenizer.form != "text":
        config |= {"chat_template": CHAT_TEMPLATE} if tokenizer.form == "pairs" else {"gptlet_form": tokenizer.form}
    write_json(folder / "tokenizer_config.json", config)


def load_tokenizer(model: str) -> Tokenizer:
    """`model` is "bytes", or any MODEL or folder that has tokenizer files."""
    if model == "bytes":
        return from_merges([])
    try:
        return _read(model)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(
            f"the tokenizer files of {model} are damaged or disagree ({brief(error)}). Restore them from a copy."
        ) from error


def _read(model: str) -> Tokenizer:
    def read(name: str) -> dict[str, Any]:
        path = model_file(model, name)
        return read_json(path) if path else {}

    config, whole = read("tokenizer_config.json"), read("tokenizer.json")
    listed = [{"id": int(i), **token} for i, token in config.get("added_tokens_decoder", {}).items()]
    if whole:
        _require_byte_level(model, whole)
        vocab, lines = whole["model"]["vocab"], whole["model"]["merges"]
        listed += whole.get("added_tokens", [])
    else:
        vocab, merges = read("vocab.json"), model_file(model, "merges.txt")
        if not vocab or not merges:
            raise Error(f"{model} has no tokenizer. Add vocab.json and merges.txt, or tokenizer.json.")
        lines = merges.read_text(encoding="utf-8-sig").splitlines()
        lines = [line for line in lines if line and not line.startswith("#version")]
    if not listed:  # transformers before 4.34 kept these in files of their own
        listed = [{"id": i, "content": text} for text, i in read("added_tokens.json").items()]
        config |= read("special_tokens_map.json")

    vocab |= {token["content"]: token["id"] for token in listed}
    added = {t["content"]: {key: True for key in OPTIONS if t.get(key)} for t in listed}
    end_token = _content(config.get("eos_token") or END_OF_TEXT)
    named = [value for key, value in config.items() if key.endswith("_token")]
    named += [*(config.get("additional_special_tokens") or []), *(config.get("extra_special_tokens") or [])]
    for text in map(_content, [end_token, END_OF_TEXT, *named]):
        if text in vocab:
            added.setdefault(text, {})["special"] = True

    unfit = f"the tokenizer of {model} is not GPT-2's kind: it has no"
    require(BYTE_OF.keys() <= vocab.keys(), f"{unfit} token for some bytes. Choose another model.")
    require(end_token in vocab, f"{unfit} {end_token}. Set eos_token in its tokenizer_config.json.")
    pairs = (line.split(" ") if isinstance(line, str) else line for line in lines)
    merged = [(left, right) for left, right in pairs]
    made = {*BYTE_OF, *(left + right for left, right in merged)}
    for token in vocab.keys() - made - added.keys():
        if any(token[:i] in made and token[i:] in made for i in range(1, len(token))):
            raise ValueError(f"no merge makes {token!r}")
    beside = optional_file(model, "chat_template.jinja")
    template = beside.read_text("utf-8") if beside else config.get("chat_template")  # transformers moves it there
    form = "pairs" if template == CHAT_TEMPLATE else "lines" if config.get("gptlet_form") == "lines" else "text"
    return Tokenizer(vocab, merged, added, end_token, bool(config.get("add_prefix_space")), form)


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _require_byte_level(model: str, whole: dict[str, Any]) -> None:
    words = whole.get("pre_tokenizer") or {}
    faults = {
        "its model is not BPE": whole["model"].get("type", "BPE") != "BPE",
        "it has a normalizer": whole.get("normalizer"),
        "it cuts words by another rule": words.get("type") != "ByteLevel" or not words.get("use_regex", True),
    }
    for fault, found in faults.items():
        require(not found, f"the tokenizer of {model} is not GPT-2's kind: {fault}. Choose another model.")
