"""Restoring users' datasets, samplers and transforms to their state before they were read.

Inspecting, tracing and asking a `Plan` use this, so that they leave the run unchanged. A resume
uses it between two tries.
"""

import io
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.object_walk import is_outside, walk

_ARRAY_BYTES = 16 << 20  # enough for an order of rows; larger arrays are taken to be data
_ALL_ARRAYS_BYTES = 128 << 20
_LIVE = ("threading", "queue", "concurrent", "asyncio")  # modules whose objects change on their own


class Rewinder:
    """A record of what `owners` hold now, which `rewind` restores.

    It works in place, since a copy would double the data, and fail on open files.
    """

    def __init__(self, **owners: object) -> None:
        self._generators = HeldGenerators(**owners)
        self._states = self._generators.states()
        self.obstacle: str | None = None  # the path of an object that cannot be restored
        held = {id(v): (path, v) for name, each in owners.items() for path, v in walk(each, name)}
        self._steps: list[Callable[[], object]] = []
        self._kept: set[int] = set()  # the ids of the recorded arrays
        room = _ALL_ARRAYS_BYTES
        for path, value in held.values():
            if _may_be_state(value) and value.nbytes <= room:
                room -= value.nbytes
                self.keep(value)
            self._steps += _ways_back(value)
            if runs_out(value):
                self.obstacle = self.obstacle or path

    def keep(self, array: np.ndarray | torch.Tensor) -> None:
        """Record an array's values too, whatever its size and type."""
        if id(array) in self._kept:
            return
        self._kept.add(id(array))
        saved = array.clone() if isinstance(array, torch.Tensor) else array.copy()
        self._steps.append(partial(_refill_array, array, saved))

    def rewind(self) -> bool:
        """Returns whether an attribute, container or array had changed."""
        changes = [step() for step in self._steps]
        self._generators.restore(self._states)
        return any(changes)


def _ways_back(value: Any) -> Iterator[Callable[[], object]]:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):
            yield partial(_seek, value, value.tell())
    elif kind.__module__ == "multiprocessing.sharedctypes" and hasattr(value, "value"):
        yield partial(setattr, value, "value", value.value)
    elif issubclass(kind, dict):
        yield partial(_refill_mapping, value, dict(value))
    elif issubclass(kind, list | deque | set):
        yield partial(_refill, value, list(value))
    elif not (is_outside(kind.__mro__) or str(kind.__module__).startswith(_LIVE)):
        with suppress(AttributeError):
            held = object.__getattribute__(value, "__dict__")
            if not issubclass(kind, type | ModuleType):
                yield partial(_refill_mapping, held, dict(held))


def runs_out(value: object) -> bool:
    """Whether `value` is a generator or a built-in iterator, which cannot be rewound."""
    if not issubclass(type(value), Iterator) or hasattr(value, "__dict__"):
        return False
    return getattr(value, "gi_frame", True) is not None


def _may_be_state(array: Any) -> bool:
    if not issubclass(type(array), np.ndarray | torch.Tensor):
        return False
    if isinstance(array, torch.Tensor):
        is_plain = array.layout == torch.strided and not (array.is_nested or array.requires_grad)
        is_plain = is_plain and not array.is_meta
    else:
        is_plain = array.flags.writeable and not isinstance(array, np.memmap)
        is_plain = is_plain and array.dtype.kind in "biuf"
    return is_plain and array.nbytes <= _ARRAY_BYTES


def _refill_array(array: Any, saved: Any) -> bool:
    """Restore an array if it has changed. NaN counts as equal to NaN."""
    if array.shape != saved.shape:
        return False
    if isinstance(array, np.ndarray):
        has_changed = array.tobytes() != saved.tobytes()  # objects are compared by identity
    else:
        has_changed = bool(((array != saved) & ((array == array) | (saved == saved))).any())
    if has_changed:
        array[...] = saved
    return has_changed


def _refill_mapping(mapping: dict[object, object], saved: dict[object, object]) -> bool:
    if has_changed := not (_same(mapping, saved) and _same(mapping.values(), saved.values())):
        mapping.clear()
        mapping.update(saved)
    return has_changed


def _refill(container: Any, saved: list[object]) -> bool:
    if has_changed := not _same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
    return has_changed


def _same(now: Collection[object], saved: Collection[object]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _seek(file: io.IOBase, position: int) -> None:
    with suppress(OSError, ValueError):
        if not file.writable():  # a log keeps what was written to it
            file.seek(position)
