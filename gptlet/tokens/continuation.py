"""From drawn tokens to text: whole characters, and no part of a stop string."""

import codecs
from dataclasses import dataclass

from gptlet.settings import DrawSettings


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation, without the stop string
    token_ids: list[int]  # all that were drawn
    finish: str  # "length", "stop" or "eot"


@dataclass
class Continuation:
    """One sample's text as it grows."""

    prompt: str
    prompt_ids: list[int]
    settings: DrawSettings
    token_bytes: list[bytes]  # by id, from the tokenizer
    end_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        self.token_ids: list[int] = []
        self.finish = ""
        self.pieces: list[str] = []
        self.held = ""  # may yet turn out to be the start of a stop string
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token can end in the middle of a character

    def add(self, token: int) -> str:
        """Take a token, and return the text that is now certain."""
        self.token_ids.append(token)
        if token in self.end_ids:
            self.finish, data = "eot", b""
        else:
            self.finish = "length" if len(self.token_ids) == self.settings.max_new_tokens else ""
            data = self.newest_bytes()
        stops = self.settings.stop if len(self.token_ids) > self.settings.min_new_tokens else ()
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

    def newest_bytes(self) -> bytes:
        return self.token_bytes[self.token_ids[-1]]

    def with_prompt(self) -> str:
        return self.prompt + "".join(self.pieces)

    def sample(self) -> Sample:
        return Sample(self.prompt, "".join(self.pieces), self.token_ids, self.finish or "length")
