"""Where seeds and other chance choices come from, so that they can be made again and need no saving."""

import hashlib


def hashed(*values: object) -> int:
    """63 well-mixed bits that depend on `values` alone, on every machine and in every version."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
