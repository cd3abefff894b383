"""Keys (seeds derived from the user's seed), and control of the global generators.

Every seeded order and draw follows from `derive`. Changing it would change users' runs.
"""

import hashlib
from collections.abc import Callable

import torch

from datamod.compat.generators import private_globals, seed_globals

__all__ = ["derive", "derive_each", "draw_seed", "private_globals", "seed_globals"]


def derive(*parts: int | str) -> int:
    """A 63-bit hash of `parts`. With seed + epoch instead, seed 1 would replay seed 0's epoch 1."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def derive_each(*parts: int | str) -> Callable[[int], int]:
    """The function from a number to `derive(*parts, number)`, four times as fast as `derive`."""
    begun = hashlib.blake2b("".join(f"{part}/" for part in parts).encode(), digest_size=8)

    def key(number: int) -> int:
        digest = begun.copy()
        digest.update(b"%d" % number)
        return int.from_bytes(digest.digest(), "little") >> 1

    return key


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One seed from `generator` or the global one, drawn just as torch's loader draws it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
