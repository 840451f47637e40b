"""Random streams are named by what they are for, never by the worker or batch slot that draws from them."""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import RandomState


def derive_key(seed: int, *name: int | str) -> int:
    """A 63-bit key for the stream `name`, the same on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *name))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def stream(seed: int, *name: int | str) -> "RandomState":
    """NumPy promises that this generator's stream will never change. Torch's would keep only 32 bits of the key."""
    from numpy.random import RandomState  # not at the top: reading a recipe must not wait for NumPy

    return RandomState(divmod(derive_key(seed, *name), 2**32))
