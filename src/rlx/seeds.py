"""Seeds that depend on what they are for, never on what ran before. This is what makes a resume exact."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed, the same in every process and on every platform."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
