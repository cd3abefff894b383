"""Seeding the three global generators, and putting them back. Use `randomness/seeding.py`.

This happens for every batch. Python's and NumPy's own ways to save and restore take 13 and 60 µs,
as long as reading a small batch, so their bytes are copied instead. Both are Mersenne Twisters in C
structs, whose layout is checked against the public state before it is relied on.
"""

import ctypes
import functools
import random
import sys
from typing import Any

import numpy as np
import torch

_WORDS = 624 + 1  # the key, and the position in it
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random  # its stubs lack the two functions for the bit generator
_TORCH = torch.default_generator
_seed_python = super(random.Random, _PYTHON).seed  # what `random.seed` calls for an int
_get_bits, _set_bits = _NUMPY.get_bit_generator, _NUMPY.set_bit_generator


def seed_globals(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, at a tenth of `manual_seed`'s cost."""
    _seed_python(key)
    _PYTHON.gauss_next = None
    # NumPy and torch both seed a Mersenne Twister from 32 bits, so equal bits give equal streams.
    _NUMPY.seed(key >> 31 & 0xFFFFFFFF)
    _set_bits(_get_bits())  # drops a spare normal draw, which `seed` does only for an MT19937
    _TORCH.manual_seed(key)


class private_globals:
    """Seeds the global generators inside the block, and puts them back as they were after it."""

    __slots__ = ("_copied", "_key", "_states", "_torch")

    def __init__(self, key: int) -> None:
        self._key = key

    def __enter__(self) -> None:
        bits = _get_bits()
        python, numpy = _python_memory(), _numpy_memory(bits)
        if python is None or numpy is None:
            self._copied = None
            self._states = random.getstate(), _NUMPY.get_state(legacy=False)
        else:
            numpy_bytes, spare = numpy.tobytes(), _NUMPY.standard_normal()
            # Normal draws come in pairs. One that leaves the bits alone was the spare of a pair.
            if numpy.tobytes() != numpy_bytes:
                spare = None
            python_copy = python, python.tobytes(), _PYTHON.gauss_next
            self._copied = python_copy, (numpy, numpy_bytes, spare), bits
        self._torch = _TORCH.get_state()
        seed_globals(self._key)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _TORCH.set_state(self._torch)
        if self._copied is None:
            random.setstate(self._states[0])
            _NUMPY.set_state(self._states[1])
            return
        (python, python_bytes, python_spare), (numpy, numpy_bytes, spare), bits = self._copied
        python[:], _PYTHON.gauss_next = python_bytes, python_spare
        _set_bits(bits)  # which drops any spare
        numpy[:] = numpy_bytes
        if spare is not None:
            *key, position = numpy.cast("I").tolist()
            _NUMPY.set_state(("MT19937", key, position, 1, spare))


@functools.cache
def _python_memory() -> memoryview | None:
    if sys.implementation.name != "cpython":
        return None
    *key, position = random.getstate()[1]
    return _memory_holding([position, *key], id(_PYTHON) + object.__basicsize__)


@functools.lru_cache(maxsize=1)
def _numpy_memory(bits: np.random.BitGenerator) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    return _memory_holding([*state["key"], state["pos"]], bits.ctypes.state_address)


def _memory_holding(expected: list[int], address: int) -> memoryview | None:
    words = (ctypes.c_uint32 * _WORDS).from_address(address)
    return memoryview(words).cast("B") if words[:] == expected else None
