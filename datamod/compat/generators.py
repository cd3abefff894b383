"""Saving Python's and NumPy's global generators as bytes.

Their own ways take 13 and 60 µs, as long as reading a small batch. Both are Mersenne Twisters in C
structs, whose layout is checked against the public state before it is relied on.
"""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_WORDS = 624 + 1  # the key, and the position in it
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random  # its stubs lack the two functions for the bit generator


def save_python_generator() -> Callable[[], None]:
    """The function that puts it back."""
    if (memory := _python_memory()) is None:
        return functools.partial(random.setstate, random.getstate())
    saved, spare = bytes(memory), _PYTHON.gauss_next

    def restore() -> None:
        memory[:], _PYTHON.gauss_next = saved, spare

    return restore


def save_numpy_generator() -> Callable[[], None]:
    """The function that puts it back. Seed it before you draw, since this may move it on."""
    bits = _NUMPY.get_bit_generator()
    if (memory := _numpy_memory(bits)) is None:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    saved = bytes(memory)
    # Normal draws come in pairs. A draw that leaves the bits alone was the second of one.
    spare = np.random.standard_normal()
    has_spare = bytes(memory) == saved

    def restore() -> None:
        _NUMPY.set_bit_generator(bits)  # which drops any spare
        memory[:] = saved
        if has_spare:
            *key, position = memory.cast("I").tolist()
            _NUMPY.set_state(("MT19937", key, position, 1, spare))

    return restore


def drop_numpys_spare_draw() -> None:
    """`np.random.seed` does that only for a Mersenne Twister."""
    _NUMPY.set_bit_generator(_NUMPY.get_bit_generator())


@functools.cache
def _python_memory() -> memoryview | None:
    if sys.implementation.name != "cpython":
        return None
    *key, position = random.getstate()[1]
    return _memory_holding([position, *key], id(_PYTHON) + object.__basicsize__)


@functools.lru_cache(maxsize=1)
def _numpy_memory(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    return _memory_holding([*state["key"], state["pos"]], bits.ctypes.state_address)


def _memory_holding(expected: list[int], address: int) -> memoryview | None:
    words = (ctypes.c_uint32 * _WORDS).from_address(address)
    return memoryview(words).cast("B") if words[:] == expected else None
