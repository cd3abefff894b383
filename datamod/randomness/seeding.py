"""Keys derived from a seed, and control of the global generators.

Every seeded order and draw follows from `derive`. Changing it would change users' runs.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
    torch.default_generator.manual_seed(key)


@contextmanager
def private_globals(key: int) -> Iterator[None]:
    """Seed the global generators inside the block, and put them back as they were after it."""
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    seed_globals(key)
    try:
        yield
    finally:
        random.setstate(python)
        # NumPy reads the key one item at a time, which is far quicker from a list.
        if isinstance(words := numpy["state"].get("key"), np.ndarray):
            numpy["state"]["key"] = words.tolist()
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
