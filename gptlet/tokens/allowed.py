"""Token masks for sampling: which tokens may come next, given the sample's bytes so far. There are two rules.

Valid UTF-8: a token can end in the middle of a character, and the next token must then continue that character.

Token healing: a token carries its space in front, so "Hello world" is "Hello" and " world". A model has hardly ever
seen the tokens of "Hello ", which end in a lone space. So white space is taken off the end of a prompt, and called
`owed`. Only tokens that agree with it may be drawn, until they have spelt it out.
"""

import numpy as np

MAX_OWED = 256  # characters. No token is longer, and each may cost a step of decoding


class AllowedTokens:
    def __init__(self, token_bytes: list[bytes]) -> None:
        self.token_bytes = token_bytes  # by id
        # In UTF-8 these bytes only ever go on with a character, and never begin one.
        self.mid_character_ids = [index for index, token in enumerate(token_bytes) if b"\x80" <= token < b"\xc0"]
        self.masks: dict[tuple[bytes, bytes, tuple[int, ...]], np.ndarray] = {}  # a cache of `mask`

    def mask(self, unfinished: bytes, owed: bytes, banned: tuple[int, ...]) -> np.ndarray:
        """A (vocab,) mask of the tokens that may follow a character's `unfinished` bytes, and agree with `owed`."""
        key = (unfinished, owed, banned)
        if key not in self.masks:
            mask = np.zeros(len(self.token_bytes), dtype=bool)
            for index in self.mid_character_ids if unfinished else range(len(mask)):
                token = self.token_bytes[index]
                agrees = token.startswith(owed) or (token != b"" and owed.startswith(token))
                mask[index] = agrees and can_become_utf8(unfinished + token) and index not in banned
            self.masks[key] = mask
        return self.masks[key]


def can_become_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return True


def cut_white_space(prompt: str) -> tuple[str, bytes]:
    """Split a prompt into the part to encode, and its trailing white space (for token healing)."""
    end = max(len(prompt.rstrip()), len(prompt) - MAX_OWED)
    return prompt[:end], prompt[end:].encode()
