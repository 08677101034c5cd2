"""Any byte-level BPE tokenizer: with its own numbering, added tokens, a start token, or a template."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers.processors import TemplateProcessing

from gptlet.errors import Error, brief, require
from gptlet.files import read_json
from gptlet.hub import SHORT_NAMES, is_local, model_folder
from gptlet.model.gpt import GPT
from gptlet.run.folder import is_run
from gptlet.settings import DrawSettings
from gptlet.tokens.allowed import cut_white_space
from gptlet.tokens.continuation import Continuation
from gptlet.tokens.corpus import is_prepared
from gptlet.tokens.tokenizer import BYTE_OF, END_OF_TEXT, Tokenizer, hash_tokenizer, load_tokenizer, without_surrogates
from gptlet.toolbox.chat.template import Answer, answer_settings, ask, chat_template
from gptlet.toolbox.models.generation import Generation
from gptlet.toolbox.models.pickles import nanogpt_file
from gptlet.toolbox.settings import DrawFlags


@dataclass(eq=False, repr=False)
class FullTokenizer(Tokenizer):
    backend: tokenizers.Tokenizer  # what tokenizer.json holds. It encodes only the texts that have added tokens
    named: dict[str, Any]  # the special tokens by their roles, as tokenizer_config.json has them
    form: str = "text"  # of what its model was trained on: text, lines or pairs
    system: str = ""  # the prompt that all of those pairs began with
    has_turns: bool = False  # whether some of those went on after their first answer
    generation: Generation = field(default_factory=Generation)  # where its model starts and stops

    def __post_init__(self) -> None:
        self.definition = json.loads(self.backend.to_str())
        self.added = {token["content"]: token for token in self.definition["added_tokens"]}
        self.vocab = self.definition["model"]["vocab"] | {text: token["id"] for text, token in self.added.items()}
        self.merges = self.definition["model"]["merges"]
        self.vocab_size = max(self.vocab.values()) + 1
        self.end_token = self.named["eos_token"]
        self.eot = self.vocab[self.end_token]
        self.add_prefix_space = self.backend.pre_tokenizer.pre_tokenize_str("a")[0][0] != "a"
        self.token_bytes = [b""] * self.vocab_size
        for token, index in self.vocab.items():
            self.token_bytes[index] = token.encode() if token in self.added else _unspell(token)
        self.byte_counts = np.array([len(piece) for piece in self.token_bytes])
        self.byte_counts[[self.eot, *(token["id"] for token in self.added.values() if token["special"])]] = 0

        # The ids that stand before and after every text, such as a start token.
        example = self.backend.encode("a")
        own = [place for place, is_added in enumerate(example.special_tokens_mask) if not is_added]
        self.before, self.after = example.ids[: own[0]], example.ids[own[-1] + 1 :]
        if self.form == "lines":
            self.before, self.after = [self.eot], []

        # To tiktoken a token's number is its priority, so it gets its own numbering.
        ranked = list(dict.fromkeys([*BYTE_OF, *(left + right for left, right in self.merges)]))
        self.ranks = {_unspell(token): rank for rank, token in enumerate(ranked)}
        self._id_of_rank = np.array([self.vocab[token] for token in ranked], dtype=np.uint32)
        self._any_added = re.compile("|".join(map(re.escape, self.added)))

    def encode(self, text: str) -> list[int]:
        """Token ids, as transformers gives them: a special token that is spelt out in the text is that token."""
        return [*self.before, *self.encode_array(text).tolist(), *self.after]

    def encode_array(self, text: str, continues: bool = False, special: bool = True) -> np.ndarray:
        """`continues` marks a piece from the middle of a text. Unless `special`, only new tokens are recognised."""
        text = without_surrogates(text)
        if self._any_added.search(text):
            backend = self.backend if special else self._backend_for_examples
            backend.encode_special_tokens = bool(self.named.get("split_special_tokens")) or not special
            return np.array(backend.encode(text, add_special_tokens=False).ids, dtype=np.uint32)
        if self.add_prefix_space and text and not continues and not text.startswith(" "):
            text = " " + text
        return self._id_of_rank.take(self.encode_words(text))

    def encode_documents(self, text: str) -> np.ndarray:
        """A piece of the readers' stream, in which END_OF_TEXT marks a boundary however the end token is spelt."""
        first, *documents = text.split(END_OF_TEXT)
        parts = [self.encode_array(first, continues=True)]
        for document in documents:
            parts.append(np.array([self.eot], dtype=np.uint32))
            parts.append(self.encode_array(document))
        return np.concatenate(parts)

    @cached_property
    def new_tokens(self) -> dict[str, int]:
        """Those that were added after the merges were learned, and so perhaps after the model was trained."""
        last_merged = int(self._id_of_rank.max())
        return {text: self.vocab[text] for text in self.added if self.vocab[text] > last_merged and text != END_OF_TEXT}

    @cached_property
    def _backend_for_examples(self) -> tokenizers.Tokenizer:
        """Someone adds a token in order to use it. Only one that ends an answer must never come from a user's words."""
        usable = set() if self.named.get("split_special_tokens") else self.new_tokens.keys() - {self.end_token}
        added = [token | {"special": False} if text in usable else token for text, token in self.added.items()]
        return tokenizers.Tokenizer.from_str(json.dumps(self.definition | {"added_tokens": added}))

    def with_tokens(self, tokens: Sequence[str]) -> "FullTokenizer":
        for token in tokens:
            require(token.strip() and token.isprintable(), f"--add-token takes printable characters, not {token!r}.")
            is_new = token not in self.vocab and len(self.encode_array(token, continues=True)) > 1
            require(is_new, f"{token!r} is a token already. Leave --add-token out for it.")
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
        return replace(self, backend=backend)

    @cached_property
    def hash(self) -> str:
        return hash_tokenizer(self.vocab, self.merges, sorted({*self.added, self.end_token}), self.add_prefix_space)

    def fits(self, rows: int) -> bool:
        """A model with this many embeddings. People add a padding token and leave the model as it is."""
        without_rows = {token for token, index in self.vocab.items() if index >= rows}
        return without_rows <= self.added.keys() and self.eot < rows

    def is_plain(self) -> bool:
        """Whether the trainer's own tokenizer of these merges is the same."""
        with suppress(KeyError):  # a merge of something other than bytes
            return self.json_files() == Tokenizer(self.merges).json_files()
        return False

    def start_and_end_ids(self) -> dict[str, Any]:
        start = self.eot if self.generation.start is None or self.form == "lines" else self.generation.start
        stops = list(self.end_ids())
        return {"bos_token_id": start, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}

    def start_ids(self) -> list[int]:
        """What the model's texts begin with."""
        return self.before or [self.start_and_end_ids()["bos_token_id"]]

    def end_ids(self) -> tuple[int, ...]:
        return (self.eot,) if self.generation.stops is None else self.generation.stops

    def continuation(self, prompt: str, settings: DrawSettings, context: int) -> Continuation:
        """The prompt is put as the model's training text had it."""
        flags = settings if isinstance(settings, DrawFlags) else DrawFlags()
        if self.form == "pairs" and not flags.raw:
            question = ask(prompt, self.system if flags.system is None else flags.system)
            ids = self.encode_array(question, special=False).tolist()
            return Answer(prompt, ids, answer_settings(settings, ids, context), self.allowed, self.end_ids())
        text, owed = cut_white_space(prompt)
        ids = self.encode(text) if self.form == "text" else self.encode_array(text).tolist()
        if self.form == "lines" and ids[:1] != [self.eot]:  # every item began so
            ids.insert(0, self.eot)
        return Continuation(prompt, ids or self.start_ids(), settings, self.allowed, self.end_ids(), owed)

    def json_files(self) -> dict[str, Any]:
        merges = [" ".join(pair) for pair in self.merges]  # as every version of every reader knows them
        definition = self.definition | {"model": {"type": "BPE", "vocab": self.vocab, "merges": merges}}
        added = [dict(token) for token in self.added.values()]
        config = {
            "tokenizer_class": "GPT2Tokenizer",
            **{"bos_token": None, "unk_token": None} | self.named,
            "add_prefix_space": self.add_prefix_space,
            "added_tokens_decoder": {str(token.pop("id")): token for token in added},
            "gptlet_form": self.form,
        }
        if self.form == "pairs":
            config |= {"chat_template": chat_template(self.system), "gptlet_system": self.system}
            config["gptlet_turns"] = self.has_turns
        elif self.form == "lines":  # Every item that the model has seen began so, and other tools must begin so too.
            end = self.end_token
            template = TemplateProcessing([end, "$A"], [end, "$A", end, "$B:0"], [(end, self.eot)])
            definition["post_processor"] = json.loads(template.__getstate__())
            config |= {"bos_token": end, "add_bos_token": True}
        return {"vocab.json": self.vocab, "tokenizer.json": definition, "tokenizer_config.json": config}


def _unspell(token: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in token])
    except KeyError:  # some vocabularies hold plain-text entries that BPE never produces
        return token.encode()


def from_merges(merges: Iterable[Iterable[str]]) -> FullTokenizer:
    """The same as the trainer's own tokenizer of these merges."""
    backend = tokenizers.Tokenizer.from_str(json.dumps(Tokenizer(merges).json_files()["tokenizer.json"]))
    return FullTokenizer(backend, dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT))


def require_embeddings(model: GPT, tokenizer: Tokenizer, ids: Iterable[int]) -> None:
    """A token can be added to a tokenizer and not to its model."""
    if (largest := max(ids, default=0)) >= model.config.vocab_size:
        raise Error(f"the text holds {tokenizer.decode([largest])}, a token that the model has no embedding for.")


class NoTokenizer(Error):
    """The folder has no tokenizer files at all."""


def load_any_tokenizer(model: str) -> FullTokenizer:
    """`model` is "bytes", or any MODEL or folder that has tokenizer files."""
    if model == "bytes":
        return from_merges([])
    if nanogpt_file(model):
        model = "gpt2"
    folder = model_folder(model, ["tokenizer.json", "vocab.json"])
    if SHORT_NAMES.get(model, model) in SHORT_NAMES.values() and not is_local(model):
        return from_merges(load_tokenizer(model).merges)
    if not any((folder / name).exists() for name in ("tokenizer.json", "merges.txt")):
        raise NoTokenizer(f"{model} has no tokenizer files. Add them, or name a model that has: --tokenizer gpt2.")
    try:
        backend, config = _open_ours(folder) or _open_foreign(folder)
    except Exception as error:  # the tokenizers library raises nothing more particular
        raise Error(f"the tokenizer files of {model} are damaged ({brief(error)}). Restore them.") from error
    require(_is_gpt2s_kind(backend), f"the tokenizer of {model} is not GPT-2's kind of BPE. Choose another model.")
    named = {key: value for key, value in config.items() if key.endswith(("_token", "_special_tokens")) and value}
    named.pop("add_bos_token", None)  # the backend has it
    named["eos_token"] = _end_token(backend.get_vocab(), named.get("eos_token"), folder, model)
    if config.get("gptlet_form") == "lines":
        backend.post_processor = tokenizers.processors.ByteLevel()  # a model that is trained on from it needs none
        return FullTokenizer(backend, named, "lines")
    system = config.get("gptlet_system") or ""
    if config.get("chat_template") == chat_template(system):
        return FullTokenizer(backend, named, "pairs", system, bool(config.get("gptlet_turns")))
    return FullTokenizer(backend, named)


def _open_ours(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]] | None:
    """Without importing transformers, which is slow. If that saves our tokenizer again, it drops this key."""
    config = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    is_ours = "added_tokens_decoder" in config and ("gptlet_form" in config or is_run(folder) or is_prepared(folder))
    if is_ours and (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8")), config
    return None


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


def _is_gpt2s_kind(backend: tokenizers.Tokenizer) -> bool:
    """tiktoken does the encoding, and knows no other."""
    definition = json.loads(backend.to_str())
    model, normalizer, words = definition["model"], definition["normalizer"], definition["pre_tokenizer"] or {}
    if len(words.get("pretokenizers", ())) == 1:
        [words] = words["pretokenizers"]
    is_byte_bpe = model["type"] == "BPE" and all(byte in model["vocab"] for byte in BYTE_OF)
    has_options = any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
    has_normalizer = normalizer and normalizer.get("normalizers") != []
    cuts_words_alike = words.get("type") == "ByteLevel" and words.get("use_regex", True)
    return is_byte_bpe and cuts_words_alike and not has_options and not has_normalizer


def _end_token(vocab: dict[str, int], eos_token: str | None, folder: Path, name: str) -> str:
    """What stands between documents: the tokenizer's own end token, unless the model has no row for it."""
    model = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    stops, rows = model.get("eos_token_id"), model.get("vocab_size", len(vocab))
    by_config = [token for token, index in vocab.items() if index in (stops if isinstance(stops, list) else [stops])]
    candidates = [token for token in (eos_token, *by_config, END_OF_TEXT, "</s>") if token and token in vocab]
    require(candidates, f"the tokenizer of {name} has no end token. Set eos_token in its tokenizer_config.json.")
    return next((token for token in candidates if vocab[token] < rows), candidates[0])
