"""Keys derived from a seed, and control of the global generators.

Every seeded order and draw follows from `derive`. Changing it would change users' runs.
"""

import hashlib
import random

import numpy as np
import torch

from datamod.compat.generators import (
    drop_numpys_spare_draw,
    save_numpy_generator,
    save_python_generator,
)


def derive(*parts: int | str) -> int:
    """A 63-bit key. Hashed, since with seed + epoch, seed 1 would replay seed 0's next epoch."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One seed from `generator` or the global one, drawn just as torch's loader draws it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def seed_globals(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, at a tenth of `manual_seed`'s cost."""
    random.seed(key)
    # Both are Mersenne Twisters that read 32 bits, so equal seeds would give them equal streams.
    np.random.seed(key >> 31 & 0xFFFFFFFF)
    drop_numpys_spare_draw()
    torch.default_generator.manual_seed(key)


class private_globals:
    """Seeds the global generators inside the block, and puts them back as they were after it.

    It runs for each batch, where `contextmanager` would add a tenth to its cost.
    """

    def __init__(self, key: int) -> None:
        self._key = key

    def __enter__(self) -> None:
        self._restore_python, self._restore_numpy = save_python_generator(), save_numpy_generator()
        self._torch = torch.default_generator.get_state()
        seed_globals(self._key)

    def __exit__(self, *_: object) -> None:
        self._restore_python()
        self._restore_numpy()
        torch.default_generator.set_state(self._torch)
