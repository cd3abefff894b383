"""Fast seeding and restoring of the global generators. Use it through `randomness/seeding.py`.

A seeded loader does both for every batch. Python's and NumPy's own calls to save and restore take
13 and 60 µs, as long as reading a small batch, so the generators' raw memory is copied instead. The
layout of those C structs is checked against the public state before it is relied on.
"""

import ctypes
import functools
import random
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_WORDS = 624 + 1  # a Mersenne Twister's state words, and its position in them
_SPARE = struct.Struct("id")  # whether NumPy has a cached Gaussian draw, and its value
_NO_SPARE = _SPARE.pack(0, 0.0)
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random  # its stubs lack the two functions for the bit generator
_TORCH = torch.default_generator
_seed_python = super(random.Random, _PYTHON).seed  # what `random.seed` calls for an int
_get_bits = _NUMPY.get_bit_generator


def seed_globals(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators, at a tenth of `manual_seed`'s cost."""
    bits = _get_bits()
    _seed(key, bits, _state_memories(bits))


def _seed(key: int, bits: Any, memories: tuple[memoryview, ...] | None) -> None:
    _seed_python(key)
    _PYTHON.gauss_next = None
    _TORCH.manual_seed(key)
    # NumPy and torch both seed a Mersenne Twister from 32 bits, so equal bits give equal streams.
    numpy_key = key >> 31 & 0xFFFFFFFF
    if memories is None:
        _NUMPY.seed(numpy_key)
        _NUMPY.set_bit_generator(bits)  # drops a cached Gaussian draw; `seed` may not
    else:
        bits._legacy_seeding(numpy_key)
        memories[2][:] = _NO_SPARE


class private_globals:
    """Seeds the global generators inside the block, and restores their states afterwards."""

    __slots__ = ("_bits", "_key", "_memories", "_saved", "_torch")

    def __init__(self, key: int) -> None:
        self._key = key

    def __enter__(self) -> None:
        self._bits = bits = _get_bits()
        self._memories = memories = _state_memories(bits)
        self._saved: tuple[Any, ...]
        if memories is None:
            self._saved = random.getstate(), _NUMPY.get_state(legacy=False)
        else:
            python, numpy, spare = memories
            self._saved = python.tobytes(), _PYTHON.gauss_next, numpy.tobytes(), spare.tobytes()
        self._torch = _TORCH.get_state()
        _seed(self._key, bits, memories)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _get_bits() is not self._bits:
            _NUMPY.set_bit_generator(self._bits)
        if self._memories is None:
            random.setstate(self._saved[0])
            _NUMPY.set_state(self._saved[1])
        else:
            python, numpy, spare = self._memories
            python[:], _PYTHON.gauss_next, numpy[:], spare[:] = self._saved
        _TORCH.set_state(self._torch)


@functools.lru_cache(maxsize=1)
def _state_memories(bits: np.random.BitGenerator) -> tuple[memoryview, ...] | None:
    """The memory of Python's and NumPy's Mersenne Twisters and the cached Gaussian, if found."""
    if sys.implementation.name != "cpython" or type(bits) is not np.random.MT19937:
        return None
    if not _seeds_like_numpy(np.random.MT19937(0)):
        return None
    *key, position = random.getstate()[1]
    python = _memory_holding([position, *key], id(_PYTHON) + object.__basicsize__)
    state = bits.state["state"]
    numpy = _memory_holding([*state["key"], state["pos"]], bits.ctypes.state_address)
    spare = _spare_memory()
    return None if python is None or numpy is None or spare is None else (python, numpy, spare)


def _seeds_like_numpy(probe: Any) -> bool:
    """Whether the private `_legacy_seeding` gives the same state as `np.random.seed`."""
    with suppress(AttributeError, TypeError):
        probe._legacy_seeding(7)
        public = np.random.RandomState(7).randint(1 << 30, size=_WORDS)
        return np.array_equal(public, np.random.RandomState(probe).randint(1 << 30, size=_WORDS))
    return False


def _memory_holding(expected: list[int], address: int) -> memoryview | None:
    words = (ctypes.c_uint32 * _WORDS).from_address(address)
    return memoryview(words).cast("B") if words[:] == expected else None


def _spare_memory() -> memoryview | None:
    """Where the global RandomState keeps the second of a pair of normal draws, and its flag."""
    shared = _NUMPY.rand.__self__
    probe, size = type(shared)(0), type(shared).__basicsize__
    twister = probe.get_state()[:3]
    offsets = set()
    for has_spare, spare in (1, 0.123), (0, 4.567):
        probe.set_state((*twister, has_spare, spare))
        offsets.add(ctypes.string_at(id(probe), size).find(_SPARE.pack(has_spare, spare)))
    if len(offsets) > 1 or (offset := offsets.pop()) < 0:
        return None
    return memoryview((ctypes.c_char * _SPARE.size).from_address(id(shared) + offset)).cast("B")
