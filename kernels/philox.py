"""The keys and streams of the noise that every backend draws, which is Philox4x32-10."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Stream:
    """Row i draws from stream `first_row + i * row_stride` (48 bits) under a 64-bit key.

    A stride of 0 gives every row the same noise. A shard of a table sets `first_row`.
    """

    key: int
    first_row: int = 0
    row_stride: int = 1


def derive_key(seed: int, purpose: str, member: int = 0) -> int:
    """A 64-bit key, unrelated to that of any other seed, purpose or member."""
    digest = hashlib.blake2b(f"{seed}/{member}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
