"""The tokenizer: byte-level byte pair encoding (BPE). docs/text-to-batch.md works through three merges.

Hugging Face's `tokenizers` learns the merges, and tiktoken applies them.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tokenizers

from gptlet.errors import Error, brief, require
from gptlet.files import write_json, write_text
from gptlet.hub import model_folder
from gptlet.settings import DrawSettings
from gptlet.tokens.allowed import AllowedTokens, cut_white_space
from gptlet.tokens.continuation import Continuation

END_OF_TEXT = "<|endoftext|>"  # the token that stands before each document
# GPT-2's pre-tokenizer: the pattern that cuts text into words. A merge never crosses from one word to the next.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# Where text can be cut without changing its tokens: after a word, and before a space or a newline.
WORD_END = r"\S(?=[ \n])"
MAX_WORD = 100_000  # tiktoken's pattern overflows its stack on much longer runs of white space

# vocab.json spells each byte as a character. Printable bytes stand for themselves, and the others for U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class Tokenizer:
    """A merge joins two tokens into a new one. The ids are in OpenAI's order: 256 bytes, each merge, end-of-text."""

    def __init__(self, merges: Iterable[Iterable[str]]) -> None:
        self.merges = [(left, right) for left, right in merges]
        tokens = dict.fromkeys([*BYTE_OF, *(left + right for left, right in self.merges)])
        self.ranks = {bytes(BYTE_OF[character] for character in token): rank for rank, token in enumerate(tokens)}
        self.vocab = {token: index for index, token in enumerate([*tokens, END_OF_TEXT])}
        self.vocab_size = len(self.vocab)
        self.eot = self.vocab[END_OF_TEXT]
        self.token_bytes = [*self.ranks, END_OF_TEXT.encode()]  # by id
        self.byte_counts = np.array([*map(len, self.ranks), 0])  # each token's bytes of text. End-of-text has none

    @cached_property
    def bpe(self) -> tiktoken.Encoding:
        special = {END_OF_TEXT: len(self.ranks)}  # with no special token at all, tiktoken runs at half its speed
        return tiktoken.Encoding("gptlet", pat_str=WORDS, mergeable_ranks=self.ranks, special_tokens=special)

    @cached_property
    def allowed(self) -> AllowedTokens:
        return AllowedTokens(self.token_bytes)

    @cached_property
    def hash(self) -> str:
        return hash_tokenizer(self.vocab, self.merges, added=[END_OF_TEXT], add_prefix_space=False)

    def encode(self, text: str) -> list[int]:
        return self.encode_documents(text).tolist()

    def encode_documents(self, text: str) -> np.ndarray:
        """Encode text to ids. Wherever END_OF_TEXT is spelt out in the text, it becomes that one token."""
        first, *documents = text.split(END_OF_TEXT)
        parts = [self.encode_words(first)]
        for document in documents:
            parts.append(np.array([self.eot], dtype=np.uint32))
            parts.append(self.encode_words(document))
        return np.concatenate(parts)

    def encode_words(self, text: str) -> np.ndarray:
        """Encode text to ids by the merges alone, with no special token."""
        text = without_surrogates(text)
        parts, start = [np.zeros(0, dtype=np.uint32)], 0
        while start < len(text):
            stop = start + MAX_WORD
            if stop < len(text) and (cut := re.search(WORD_END, text[stop : stop + MAX_WORD])):
                stop += cut.end()
            parts.append(self.bpe.encode_to_numpy(text[start:stop], disallowed_special=()))
            start = stop
        return np.concatenate(parts)

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(index) for index in ids]
        unknown = [index for index in ids if not 0 <= index < self.vocab_size]
        require(not unknown, f"token ids run from 0 to {self.vocab_size - 1}, not {unknown[:3]}.")
        return b"".join(self.token_bytes[index] for index in ids).decode(errors="replace")

    def continuation(self, prompt: str, settings: DrawSettings, context: int) -> Continuation:
        """Encode a prompt as the start of a sample. An empty prompt is end-of-text, which begins a document."""
        text, owed = cut_white_space(prompt)  # the first drawn tokens must spell `owed`: see allowed.py
        return Continuation(prompt, self.encode(text) or [self.eot], settings, self.allowed, (self.eot,), owed)

    def start_and_end_ids(self) -> dict[str, Any]:
        """The BOS and EOS token ids, for a model's config.json."""
        return {"bos_token_id": self.eot, "eos_token_id": self.eot}

    def json_files(self) -> dict[str, Any]:
        """The content of each Hugging Face tokenizer file, by name, so that other tools can open a run."""
        added = {"content": END_OF_TEXT, "special": True}
        added |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        definition = json.loads(empty_bpe().to_str())
        definition["added_tokens"] = [{"id": self.eot} | added]
        definition["model"] = {"type": "BPE", "vocab": self.vocab, "merges": list(map(" ".join, self.merges))}
        config = {
            "tokenizer_class": "GPT2Tokenizer",
            **dict.fromkeys(("bos_token", "unk_token", "eos_token"), END_OF_TEXT),
            "add_prefix_space": False,
            "added_tokens_decoder": {str(self.eot): added},
            "gptlet_form": "text",
        }
        return {"vocab.json": self.vocab, "tokenizer.json": definition, "tokenizer_config.json": config}

    def save(self, folder: Path) -> None:
        write_text(folder / "merges.txt", "\n".join(["#version: 0.2", *map(" ".join, self.merges), ""]))
        for name, content in self.json_files().items():
            write_json(folder / name, content)


def load_tokenizer(model: str) -> Tokenizer:
    """Load the tokenizer of `model`: a folder, a name like gpt2, or "bytes" for no merges at all."""
    if model == "bytes":
        return Tokenizer([])
    path = model_folder(model, ["merges.txt"]) / "merges.txt"
    try:
        return Tokenizer(line.split(" ") for line in path.read_text("utf-8").splitlines()[1:])
    except (ValueError, KeyError) as error:
        raise Error(f"{path} is damaged ({brief(error)}). Restore it.") from error


def learn_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train BPE on `texts`, up to `vocab_size` tokens. It stops sooner if no pair of tokens repeats."""
    bpe = empty_bpe()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=list(BYTE_OF), show_progress=False
    )
    # The trainer takes quadratic time in a word's length, so no piece is over 256 characters.
    short = re.compile(rf".{{1,255}}{WORD_END}|.{{1,256}}", re.DOTALL)
    pieces = (piece for text in texts for piece in short.findall(text))
    bpe.train_from_iterator(pieces, trainer)
    return Tokenizer(json.loads(bpe.to_str())["model"]["merges"])


def empty_bpe() -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def hash_tokenizer(vocab: dict[str, int], merges: list[Any], added: list[str], add_prefix_space: bool) -> str:
    """A hash that is equal for tokenizers that give the same ids. Prepared folders store it: do not change it."""
    meaning = [sorted(vocab.items()), merges, added, add_prefix_space]
    return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which Python and JSON allow but UTF-8 does not, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
