"""Detokenizing for a stream: drawn tokens become text, in whole characters and up to a stop string."""

import codecs
from dataclasses import dataclass

import numpy as np

from gptlet.settings import DrawSettings
from gptlet.tokens.allowed import AllowedTokens


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation, without the stop string
    token_ids: list[int]  # the drawn tokens. The first may also hold the prompt's trailing white space
    finish: str  # "length", "stop" or "eot"


@dataclass
class Continuation:
    """One sample's text as it grows."""

    prompt: str
    prompt_ids: list[int]
    settings: DrawSettings
    allowed: AllowedTokens  # from the tokenizer
    end_ids: tuple[int, ...]
    owed: bytes = b""  # the white space at the prompt's end that no token has spelt yet (token healing)

    def __post_init__(self) -> None:
        self.token_ids: list[int] = []
        self.finish = "" if self.settings.max_new_tokens else "length"
        self.pieces: list[str] = []
        self.held = ""  # text that may yet turn out to be the start of a stop string
        # The decoder holds back an unfinished character, so one that the sample's length cuts short is left out.
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def next_mask(self) -> np.ndarray:
        """A (vocab,) mask of the tokens that may be drawn now."""
        unfinished, _ = self.utf8.getstate()
        is_too_short = len(self.token_ids) < self.settings.min_new_tokens and not self.owed
        return self.allowed.mask(unfinished, self.owed, banned=self.end_ids if is_too_short else ())

    def add(self, token: int) -> str:
        """Add a drawn token, and return any new text that is safe to print."""
        data = self.bytes_of(token)
        if self.owed:  # the prompt has those bytes already, so they are no part of the text
            spelt, data = data[: len(self.owed)], data[len(self.owed) :]
            self.utf8.decode(spelt)
            self.owed = self.owed[len(spelt) :]
            if not data:  # the token only spells the prompt's white space, so it does not count as new
                return ""

        self.token_ids.append(token)
        if token in self.end_ids:
            self.finish, data = "eot", b""
        elif len(self.token_ids) == self.settings.max_new_tokens:
            self.finish = "length"
        return self.release(self.held + self.utf8.decode(data))

    def release(self, text: str) -> str:
        """Return `text` up to a stop string, and hold back an end that may be the start of one."""
        stops = self.settings.stop if len(self.token_ids) > self.settings.min_new_tokens else ()
        end = len(text)
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.finish, end = "stop", min(found)
        elif stops and not self.finish:
            possible_starts = (at for at in range(end) if any(stop.startswith(text[at:]) for stop in stops))
            end = next(possible_starts, end)
        self.held = text[end:]
        self.pieces.append(text[:end])
        return text[:end]

    def bytes_of(self, token: int) -> bytes:
        return self.allowed.token_bytes[token]

    def with_prompt(self) -> str:
        return self.prompt + "".join(self.pieces)

    def sample(self) -> Sample:
        return Sample(self.prompt, "".join(self.pieces), self.token_ids, self.finish or "length")
