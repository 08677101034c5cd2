"""Random seeds are hashes of the run's seed and the step. So a resumed run repeats them, with no saved state."""

import hashlib


def hashed(*values: object) -> int:
    """63 well-mixed bits that depend on `values` alone, on every machine and in every version."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
