"""A tokenizer on disk. Which file and key wins is as in transformers 5, so that ids and stopping are the same."""

import re
from pathlib import Path
from typing import Any

from gptlet.data.template import CHAT_TEMPLATE
from gptlet.data.tokenizer import BYTE_OF, END_OF_TEXT, Tokenizer, from_merges
from gptlet.errors import Error, brief, require
from gptlet.files import read_json, write_json, write_text
from gptlet.hub import model_file, nanogpt_file, optional_file

OPTIONS = ("special", "lstrip", "rstrip", "single_word", "normalized")
# In the order in which transformers gives ids to those that the vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")  # these classes take tokenizer.json as it is


class NoTokenizer(Error):
    """The folder has no tokenizer files at all."""


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    merges = [" ".join(pair) for pair in tokenizer.merges]
    write_json(folder / "vocab.json", tokenizer.vocab)
    write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *merges, ""]))
    added = {
        tokenizer.vocab[text]: {"content": text} | {key: how.get(key, False) for key in OPTIONS}
        for text, how in sorted(tokenizer.added.items(), key=lambda item: tokenizer.vocab[item[0]])
    }
    named = {role: text for role, text in tokenizer.named.items() if role != "extra_special_tokens" or text}
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        **{"bos_token": None, "unk_token": None} | named | {"eos_token": tokenizer.end_token},
        "add_prefix_space": tokenizer.add_prefix_space,
        "split_special_tokens": tokenizer.split_special_tokens,
        "added_tokens_decoder": added,
    }
    if tokenizer.form != "text":
        config |= {"chat_template": CHAT_TEMPLATE} if tokenizer.form == "pairs" else {"gptlet_form": tokenizer.form}
    write_json(folder / "tokenizer_config.json", config)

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


def _template(tokenizer: Tokenizer) -> dict[str, Any]:
    spelled = {index: text for text, index in tokenizer.vocab.items() if index in tokenizer.before + tokenizer.after}
    before, after = (
        [{"SpecialToken": {"id": spelled[i], "type_id": 0}} for i in ids] for ids in (tokenizer.before, tokenizer.after)
    )
    a, b = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    special = {text: {"id": text, "ids": [index], "tokens": [text]} for index, text in spelled.items()}
    return {"type": "TemplateProcessing", "single": a, "pair": a + b, "special_tokens": special}


def load_tokenizer(model: str) -> Tokenizer:
    """`model` is "bytes", or any MODEL or folder that has tokenizer files."""
    if model == "bytes":
        return from_merges([])
    if nanogpt_file(model):
        return load_tokenizer("gpt2")
    try:
        return _read(model)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(
            f"the tokenizer files of {model} are damaged or disagree ({brief(error)}). Restore them from a copy."
        ) from error


def _json(model: str, name: str) -> dict[str, Any]:
    path = (optional_file if name in ("special_tokens_map.json", "added_tokens.json") else model_file)(model, name)
    return read_json(path) if path else {}


def _read(model: str) -> Tokenizer:
    config, whole = _json(model, "tokenizer_config.json"), _json(model, "tokenizer.json")
    about_model = _json(model, "config.json")
    kind = (config.get("tokenizer_class") or about_model.get("tokenizer_class") or "GPT2Tokenizer").removesuffix("Fast")
    vocab, merges = _vocab_and_merges(model, whole)
    _refuse_if(model, {f"its class is {kind}": kind not in ("GPT2Tokenizer", *GENERIC)})
    is_generic = kind in GENERIC and bool(whole)

    listed = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    in_file = {token["id"]: token for token in whole.get("added_tokens", [])}
    if "added_tokens_decoder" not in config:  # transformers before 4.34, and from 5, keeps them elsewhere
        config |= _json(model, "special_tokens_map.json")
        listed = {index: {"content": text} for text, index in _json(model, "added_tokens.json").items()} | in_file
    elif is_generic:
        listed = in_file | listed
    named = _named(({} if is_generic else dict.fromkeys(ROLES[:3], END_OF_TEXT)) | config)

    added = {}
    for _, token in sorted(listed.items()):
        added[token["content"]] = _options(token)
    for token in [*(t for role, t in named.items() if role != "extra_special_tokens"), *named["extra_special_tokens"]]:
        first = _options((token if isinstance(token, dict) else {}) | {"special": True})
        added.setdefault(_content(token), first)["special"] = True
    _require_whole(vocab, merges, added)
    for text in added:
        vocab.setdefault(text, len(vocab))

    named = {role: [*map(_content, t)] if isinstance(t, list) else _content(t) for role, t in named.items()}
    if whole:
        before, after = _around(whole.get("post_processor") or {}, model)
    else:
        wanted = [(config.get(f"add_{role}"), named.get(role)) for role in ROLES[:2]]
        before, after = ([vocab[text]] if is_added and text else [] for is_added, text in wanted)
    beside = optional_file(model, "chat_template.jinja")
    template = beside.read_text("utf-8") if beside else config.get("chat_template")
    return Tokenizer(
        vocab,
        merges,
        added,
        _end_token(model, vocab, named, about_model),
        bool((_words(whole) if is_generic else config).get("add_prefix_space")),
        "pairs" if template == CHAT_TEMPLATE else "lines" if config.get("gptlet_form") == "lines" else "text",
        named,
        tuple(before),
        tuple(after),
        bool(config.get("split_special_tokens")),
    )


def _vocab_and_merges(model: str, whole: dict[str, Any]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    if whole:
        bpe, words = whole["model"], _words(whole)
        faults = {
            "its model is not BPE": bpe.get("type", "BPE") != "BPE",
            "it has a normalizer": whole.get("normalizer") and whole["normalizer"].get("normalizers") != [],
            "it cuts words by another rule": words.get("type") != "ByteLevel" or not words.get("use_regex", True),
        }
        options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        _refuse_if(model, faults | {f"it has a {name}": bpe.get(name) for name in options})
        vocab, lines = bpe["vocab"], bpe["merges"]
    else:
        vocab, merges = _json(model, "vocab.json"), model_file(model, "merges.txt")
        if not vocab or not merges:
            raise NoTokenizer(
                f"{model} has no tokenizer files. Add them, or name a model that has, as in --tokenizer gpt2."
            )
        lines = merges.read_text(encoding="utf-8-sig").splitlines()
        lines = [line for line in lines if line and not line.startswith("#version")]
    _refuse_if(model, {"it has no token for some bytes": not BYTE_OF.keys() <= vocab.keys()})
    return vocab, [(left, right) for left, right in (x.split(" ") if isinstance(x, str) else x for x in lines)]


def _words(whole: dict[str, Any]) -> dict[str, Any]:
    words = whole.get("pre_tokenizer") or {}
    return words["pretokenizers"][0] if len(words.get("pretokenizers", ())) == 1 else words


def _refuse_if(model: str, faults: dict[str, Any]) -> None:
    for fault, found in faults.items():
        require(not found, f"the tokenizer of {model} is not GPT-2's kind: {fault}. Choose another model.")


def _require_whole(vocab: dict[str, int], merges: list[tuple[str, str]], added: dict[str, Any]) -> None:
    """A token that two others would make, but that no merge does, shows that the merges are cut short."""
    made = {*BYTE_OF, *(left + right for left, right in merges)}
    for token in vocab.keys() - made - added.keys():
        if not re.fullmatch(r"<.+>|\[.+]", token) and any(
            token[:i] in made and token[i:] in made for i in range(len(token))
        ):
            raise ValueError(f"no merge makes {token!r}")


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _options(token: dict[str, Any]) -> dict[str, bool]:
    return {key: True for key in OPTIONS if ({"normalized": not token.get("special")} | token).get(key)}


def _named(config: dict[str, Any]) -> dict[str, Any]:
    """The special tokens by their roles, and a list of those that have none."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    others = {key: t for key, t in config.items() if key.endswith("_token") and isinstance(t, str | dict)}
    others |= config.get("model_specific_special_tokens") or {}
    if isinstance(extra, dict):
        others, extra = others | extra, config.get("additional_special_tokens") or []
    return {role: others[role] for role in dict.fromkeys([*ROLES, *others]) if others.get(role)} | {
        "extra_special_tokens": extra
    }


def _around(processor: dict[str, Any], model: str) -> tuple[list[int], list[int]]:
    """The ids that a post-processor puts before and after every text."""
    before: list[int] = []
    after: list[int] = []
    kind = processor.get("type", "ByteLevel")
    if kind == "Sequence":
        for its_before, its_after in (_around(each, model) for each in processor["processors"]):
            before, after = its_before + before, after + its_after
    elif kind == "TemplateProcessing":
        side = before
        for piece in processor["single"]:
            if "Sequence" in piece:
                side = after
            else:
                side += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    elif kind in ("RobertaProcessing", "BertProcessing"):
        before, after = [processor["cls"][1]], [processor["sep"][1]]
    else:
        _refuse_if(model, {f"its post_processor is {kind}": kind != "ByteLevel"})
    return before, after


def _end_token(model: str, vocab: dict[str, int], named: dict[str, Any], about_model: dict[str, Any]) -> str:
    """What stands between documents: the tokenizer's own end token, unless the model has no row for it."""
    rows, stops = about_model.get("vocab_size"), about_model.get("eos_token_id")
    by_config = [text for text, index in vocab.items() if index in (stops if isinstance(stops, list) else [stops])]
    candidates = [text for text in (named.get("eos_token"), *by_config, END_OF_TEXT, "</s>") if text in vocab]
    require(candidates, f"the tokenizer of {model} has no end token. Set eos_token in its tokenizer_config.json.")
    return next((text for text in candidates if not isinstance(rows, int) or vocab[text] < rows), candidates[0])
