"""Byte-level BPE, run by tiktoken. Its merges are OpenAI's, learned from a text, or none at all."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
# tiktoken's pattern overflows its stack on much longer runs of white space.
MAX_WORD = 100_000

# vocab.json spells each byte as a printable character: itself where it can, else one from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


@dataclass(eq=False, repr=False)
class Tokenizer:
    vocab: dict[str, int]
    merges: list[tuple[str, str]]
    # Tokens that are found whole before BPE runs, with their options in Hugging Face's terms.
    added: dict[str, dict[str, bool]] = field(default_factory=lambda: {END_OF_TEXT: {"special": True}})
    end_token: str = END_OF_TEXT
    add_prefix_space: bool = False
    form: str = "text"  # of what its model was trained on: text, lines or pairs
    named: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(("bos_token", "unk_token"), END_OF_TEXT))
    before: tuple[int, ...] = ()  # ids that `encode` puts before every text, such as a start token
    after: tuple[int, ...] = ()
    split_special_tokens: bool = False  # whether a special token in a text is plain text

    def __post_init__(self) -> None:
        self.vocab_size = max(self.vocab.values()) + 1
        self.eot = self.vocab[self.end_token]
        # To tiktoken a token's number is its priority, so it gets its own numbering.
        ranked = list(dict.fromkeys([*BYTE_OF, *(left + right for left, right in self.merges)]))
        ranks = {_unspell(token): rank for rank, token in enumerate(ranked)}
        unused = {END_OF_TEXT: len(ranks)}  # with no special token at all, tiktoken runs at half its speed
        self._bpe = tiktoken.Encoding("gptlet", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=unused)
        self._id_of_rank = np.array([self.vocab[token] for token in ranked], dtype=np.uint32)

        self.token_bytes = [b""] * self.vocab_size
        for token, index in self.vocab.items():
            self.token_bytes[index] = token.encode() if token in self.added else _unspell(token)

    def encode(self, text: str) -> list[int]:
        """Token ids, as transformers gives them: a special token that is spelt out in the text is that token."""
        return [*self.before, *self.encode_array(text).tolist(), *self.after]

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(index) for index in ids]
        unknown = [index for index in ids if not 0 <= index < self.vocab_size]
        require(not unknown, f"token ids run from 0 to {self.vocab_size - 1}, not {unknown[:3]}.")
        return b"".join(self.token_bytes[index] for index in ids).decode(errors="replace")

    def encode_array(self, text: str, continues: bool = False, special: bool = True) -> np.ndarray:
        """`continues` marks a piece from the middle of a text. Unless `special`, special tokens are plain text."""
        parts = [np.zeros(0, dtype=np.uint32)]
        for piece in self._cut_at_added(text, special and not self.split_special_tokens):
            if isinstance(piece, int):
                parts.append(np.array([piece], dtype=np.uint32))
            else:
                parts += self._merge(piece, continues)
            continues = False
        return np.concatenate(parts)

    def encode_documents(self, text: str) -> np.ndarray:
        """A piece of the readers' stream, in which END_OF_TEXT marks a boundary however the end token is spelt."""
        first, *documents = text.split(END_OF_TEXT)
        parts = [self.encode_array(first, continues=True)]
        for document in documents:
            parts.append(np.array([self.eot], dtype=np.uint32))
            parts.append(self.encode_array(document))
        return np.concatenate(parts)

    def _cut_at_added(self, text: str, special: bool) -> Iterator[str | int]:
        """The ids of the added tokens in a text, and the pieces between them."""
        if not self._any_added.search(text):
            yield text
            return
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        finder = self._finders[special]
        found = finder.encode(text)
        for index, (start, stop) in zip(found.ids, found.offsets, strict=True):
            yield self.vocab[str(finder.id_to_token(index))] if index else text[start:stop]

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.added)))

    @cached_property
    def _finders(self) -> dict[bool, tokenizers.Tokenizer]:
        """By whether they find special tokens. They know only the added tokens, and give id 0 to all other text."""
        finders = {}
        for special in (False, True):
            finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
            for token, options in self.added.items():
                finder.add_tokens([tokenizers.AddedToken(token, **{"normalized": False} | options)])
            finder.encode_special_tokens = not special
            finders[special] = finder
        return finders

    def _merge(self, text: str, continues: bool) -> list[np.ndarray]:
        if self.add_prefix_space and text and not continues and not text.startswith(" "):
            text = " " + text
        parts, start = [], 0
        while start < len(text):
            stop = start + MAX_WORD
            if stop < len(text) and (cut := re.search(WORD_END, text[stop : stop + MAX_WORD])):
                stop += cut.end()
            piece = text[start:stop]
            try:
                ranks = self._bpe.encode_to_numpy(piece, disallowed_special=())
            except UnicodeEncodeError:  # a lone surrogate, which this call turns into U+FFFD
                ranks = np.array(self._bpe.encode_ordinary(piece))
            parts.append(self._id_of_rank.take(ranks))
            start = stop
        return parts

    @cached_property
    def byte_counts(self) -> np.ndarray:
        """How many bytes of text each token stands for. Special tokens stand for none."""
        counts = np.array([len(piece) for piece in self.token_bytes])
        special = [self.vocab[token] for token, options in self.added.items() if options.get("special")]
        counts[[self.eot, *special]] = 0
        return counts

    def byte_count(self, ids: np.ndarray) -> int:
        return int(self.byte_counts[ids].sum())

    @cached_property
    def hash(self) -> str:
        meaning = [
            sorted(self.vocab.items()),
            self.merges,
            sorted({*self.added, self.end_token}),
            self.add_prefix_space,
        ]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def _unspell(token: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in token])
    except KeyError:  # some vocabularies hold plain-text entries that BPE never produces
        return token.encode()


def from_merges(merges: Sequence[tuple[str, str]]) -> Tokenizer:
    """Number the tokens as OpenAI did: the 256 bytes, then each merge, then end-of-text."""
    tokens = dict.fromkeys([*BYTE_OF, *(left + right for left, right in merges), END_OF_TEXT])
    return Tokenizer({token: index for index, token in enumerate(tokens)}, list(merges))


def learn(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens: fewer if the text runs out of pairs that repeat."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=list(BYTE_OF), show_progress=False
    )
    # The trainer takes quadratic time in a word's length, so no piece is over 256 characters.
    short = re.compile(rf".{{1,255}}{WORD_END}|.{{1,256}}", re.DOTALL)
    pieces = (p for text in texts for part in text.split(END_OF_TEXT) for p in short.findall(part))
    bpe.train_from_iterator(pieces, trainer)
    return from_merges([(left, right) for left, right in json.loads(bpe.to_str())["model"]["merges"]])
