"""Random streams are named by what they are for, never by the worker or batch slot that draws from them."""

import hashlib


def derive_key(seed: int, *name: int | str) -> int:
    """A 63-bit key for the stream `name`, the same on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *name))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
