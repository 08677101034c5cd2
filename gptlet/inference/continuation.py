"""From drawn tokens to text: whole characters, and no part of a stop string."""

import codecs
from dataclasses import dataclass, field

from gptlet.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation, without the stop string
    token_ids: list[int]  # all that were drawn
    finish: str  # "length", "stop" or "eot"


@dataclass
class Continuation:
    """One row's text as it grows."""

    prompt: str
    prompt_ids: list[int]
    stops: tuple[str, ...]
    end_ids: tuple[int, ...]
    max_tokens: int
    min_tokens: int = 0  # within which a stop string does not count
    is_answer: bool = False  # whose first space belongs to the template
    token_ids: list[int] = field(default_factory=list)
    finish: str = ""
    pieces: list[str] = field(default_factory=list)
    held: str = ""  # may yet turn out to be the start of a stop string
    # A token can end in the middle of a character.
    utf8: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def add(self, token: int, tokenizer: Tokenizer) -> str:
        """Take a token, and return the text that is now certain."""
        self.token_ids.append(token)
        if token in self.end_ids:
            self.finish, data = "eot", b""
        else:
            self.finish = "length" if len(self.token_ids) == self.max_tokens else ""
            data = tokenizer.token_bytes[token]
        if self.is_answer and len(self.token_ids) == 1:
            data = data.removeprefix(b" ")
        stops = self.stops if len(self.token_ids) > self.min_tokens else ()
        text = self.held + self.utf8.decode(data, final=bool(self.finish))
        end = len(text)
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.finish, end = "stop", min(found)
        elif not self.finish:
            possible_starts = (at for at in range(end) if any(stop.startswith(text[at:]) for stop in stops))
            end = next(possible_starts, end)
        self.held = text[end:]
        self.pieces.append(text[:end])
        return text[:end]

    def sample(self) -> Sample:
        return Sample(self.prompt, "".join(self.pieces), self.token_ids, self.finish or "length")
