"""Byte-level BPE, run by tiktoken. Its merges are OpenAI's, learned from a text, or none at all."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tiktoken
import tokenizers

from gptlet.errors import require
from gptlet.text.template import END_OF_TEXT

# GPT-2's rule for cutting text into words, which merges never cross.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# Tokens do not change if text is cut after this and before a space or a newline.
WORD_END = r"\S(?=[ \n])"
MAX_WORD = 100_000  # tiktoken's pattern overflows its stack on much longer runs of white space

# vocab.json spells each byte as a printable character: itself where it can, else one from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


@dataclass(eq=False, repr=False)
class Tokenizer:
    backend: tokenizers.Tokenizer  # what tokenizer.json holds. It encodes only the texts that have added tokens
    named: dict[str, Any]  # the special tokens by their roles, as tokenizer_config.json has them
    form: str = "text"  # of what its model was trained on: text, lines or pairs
    system: str = ""  # the prompt that all of those pairs began with
    has_turns: bool = False  # whether some of those went on after their first answer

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

        # The ids that stand before and after every text, such as a start token.
        example = self.backend.encode("a")
        own = [place for place, is_added in enumerate(example.special_tokens_mask) if not is_added]
        self.before, self.after = example.ids[: own[0]], example.ids[own[-1] + 1 :]
        if self.form == "lines":
            self.before, self.after = [self.eot], []

        # To tiktoken a token's number is its priority, so it gets its own numbering.
        ranked = list(dict.fromkeys([*BYTE_OF, *(left + right for left, right in self.merges)]))
        ranks = {_unspell(token): rank for rank, token in enumerate(ranked)}
        unused = {END_OF_TEXT: len(ranks)}  # with no special token at all, tiktoken runs at half its speed
        self._bpe = tiktoken.Encoding("gptlet", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=unused)
        self._id_of_rank = np.array([self.vocab[token] for token in ranked], dtype=np.uint32)
        self._any_added = re.compile("|".join(map(re.escape, self.added)))

    def encode(self, text: str) -> list[int]:
        """Token ids, as transformers gives them: a special token that is spelt out in the text is that token."""
        return [*self.before, *self.encode_array(text).tolist(), *self.after]

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(index) for index in ids]
        unknown = [index for index in ids if not 0 <= index < self.vocab_size]
        require(not unknown, f"token ids run from 0 to {self.vocab_size - 1}, not {unknown[:3]}.")
        return b"".join(self.token_bytes[index] for index in ids).decode(errors="replace")

    def encode_array(self, text: str, continues: bool = False, special: bool = True) -> np.ndarray:
        """`continues` marks a piece from the middle of a text. Unless `special`, only new tokens are recognised."""
        if not text.isascii():  # half a surrogate pair becomes U+FFFD
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if self._any_added.search(text):
            backend = self.backend if special else self._backend_for_examples
            backend.encode_special_tokens = bool(self.named.get("split_special_tokens")) or not special
            return np.array(backend.encode(text, add_special_tokens=False).ids, dtype=np.uint32)
        if self.add_prefix_space and text and not continues and not text.startswith(" "):
            text = " " + text
        parts, start = [np.zeros(0, dtype=np.uint32)], 0
        while start < len(text):
            stop = start + MAX_WORD
            if stop < len(text) and (cut := re.search(WORD_END, text[stop : stop + MAX_WORD])):
                stop += cut.end()
            parts.append(self._id_of_rank.take(self._bpe.encode_to_numpy(text[start:stop], disallowed_special=())))
            start = stop
        return np.concatenate(parts)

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

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        for token in tokens:
            require(token.strip() and token.isprintable(), f"--add-token takes printable characters, not {token!r}.")
            require(
                token not in self.vocab and len(self.encode_array(token, continues=True)) > 1,
                f"{token!r} is a token already. Leave --add-token out for it.",
            )
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
        return replace(self, backend=backend)

    @cached_property
    def byte_counts(self) -> np.ndarray:
        """How many bytes of text each token stands for. Special tokens stand for none."""
        counts = np.array([len(piece) for piece in self.token_bytes])
        special = [token["id"] for token in self.added.values() if token["special"]]
        counts[[self.eot, *special]] = 0
        return counts

    def byte_count(self, ids: np.ndarray) -> int:
        return int(self.byte_counts[ids].sum())

    @cached_property
    def hash(self) -> str:
        added = sorted({*self.added, self.end_token})
        meaning = [sorted(self.vocab.items()), self.merges, added, self.add_prefix_space]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def _unspell(token: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in token])
    except KeyError:  # some vocabularies hold plain-text entries that BPE never produces
        return token.encode()


def byte_level(bpe: tokenizers.models.BPE, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(bpe)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def from_merges(merges: Sequence[tuple[str, str]]) -> Tokenizer:
    """Number the tokens as OpenAI did: the 256 bytes, then each merge, then end-of-text."""
    tokens = dict.fromkeys([*BYTE_OF, *(left + right for left, right in merges), END_OF_TEXT])
    backend = byte_level(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend, dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT))


def learn(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens: fewer if the text runs out of pairs that repeat."""
    bpe = byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=list(BYTE_OF), show_progress=False
    )
    # The trainer takes quadratic time in a word's length, so no piece is over 256 characters.
    short = re.compile(rf".{{1,255}}{WORD_END}|.{{1,256}}", re.DOTALL)
    pieces = (p for text in texts for part in text.split(END_OF_TEXT) for p in short.findall(part))
    bpe.train_from_iterator(pieces, trainer)
    return from_merges([(left, right) for left, right in json.loads(bpe.to_str())["model"]["merges"]])
