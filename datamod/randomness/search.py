"""Finds the random generators inside a user's dataset or collate, so that they can be seeded.

Each worker searches once in each epoch. Reading a Python object changes its reference count, so a
forked worker copies every page that it looks at. The search therefore skips long containers that
look like plain data. One process then calls `missed`, which checks that they hide no generator.
"""

import gc
import logging
import types
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from datamod.randomness.held_parts import ATOMS, CONSTANTS, CONTAINERS, attributes_of, items_of
from datamod.randomness.object_walk import is_outside, walk

_MAX_FOUND = 1000  # each generator costs time in every batch
_MAX_VALUES = 30_000  # objects that one search visits
_MAX_ITEMS = 2000  # visited in one container
_FEW_ITEMS = 100  # a longer container that starts with plain data is taken to be all data
_CHUNK = 1024  # objects that `_all_within` expands at once
_ROW_ITEMS, _ROW_DEPTH = 16, 3  # how long and how deep a small row of data may be
_CODE = (types.FunctionType, types.GeneratorType, types.FrameType, types.ModuleType, type)
_DESCRIPTORS = (types.MethodDescriptorType, types.GetSetDescriptorType)  # of classes written in C
# Types that the search does not look into.
_LEAVES = (*_CODE, *_DESCRIPTORS, *ATOMS, *CONSTANTS, array, torch.Tensor, logging.Logger)


class Search:
    """A search through attributes and containers. `by_path` holds what it has found.

    Args:
        kinds: the types to stop at, such as `random.Random`.
        is_wanted: chooses among the instances of `kinds`.
        owners: the objects to search, by the name that starts their paths, such as "dataset".
    """

    def __init__(
        self,
        kinds: tuple[type, ...],
        is_wanted: Callable[[object], bool],
        owners: Mapping[str, object],
    ) -> None:
        self._kinds, self._is_wanted = kinds, is_wanted
        self._found: dict[int, tuple[str, Any]] = {}
        self._seen: dict[int, object] = {}  # kept, so that no id is given to another object
        self._skipped: list[tuple[str, object]] = []
        # A generator's seed comes from its path. `walk` is shallower but goes first, because its
        # paths must stay the same in every release.
        for path, value in chain(*(walk(owner, name) for name, owner in owners.items())):
            if is_wanted(value):
                self._found.setdefault(id(value), (path, value))
        self._look_further(owners)
        self.by_path = dict(self._found.values())

    def missed(self) -> str | None:
        """Return the path of the first skipped container that hides a wanted object, or None."""
        seen = {*self._seen, *self._found} - {id(value) for _, value in self._skipped}
        for path, value in self._skipped:
            if any(map(self._is_wanted, _all_within(value, self._kinds, seen))):
                return path
        return None

    def _look_further(self, owners: Mapping[str, object]) -> None:
        """Search breadth-first, also through class attributes and longer containers."""
        queue, budget = deque(owners.items()), _MAX_VALUES
        while queue:
            path, value = queue.popleft()
            if id(value) in self._seen or id(value) in self._found or not _is_searched(value):
                continue
            self._seen[id(value)] = value
            if len(self._found) >= _MAX_FOUND:
                self._skipped.append((path, value))
            elif issubclass(type(value), self._kinds):
                if self._is_wanted(value):
                    self._found[id(value)] = path, value
            elif budget <= 0:
                self._skipped.append((path, value))
            else:
                parts = [each for each in self._parts(path, value) if _is_searched(each[1])]
                queue += ((path + step, part) for step, part in parts)
                budget -= len(parts)

    def _parts(self, path: str, value: object) -> Iterator[tuple[str, object]]:
        """Yield what `value` holds, each with its step of the path. Notes what it skips."""
        yield from ((f".{name}", part) for name, part in attributes_of(value).items())
        if type(value) is types.BuiltinMethodType:  # such as a stored `rng.random`
            yield ".__self__", value.__self__
        for base in type(value).__mro__:
            if id(base) not in self._seen and base.__module__ != "builtins":
                self._seen[id(base)] = base
                own = [each for each in list(vars(base).items()) if not each[0].startswith("__")]
                yield from ((f".{base.__name__}.{name}", part) for name, part in own)
        items = list(islice(items_of(value), _FEW_ITEMS + 1))
        if len(items) > _FEW_ITEMS:
            items = [] if _is_data(items[0][1]) else list(islice(items_of(value), _MAX_ITEMS))
            if len(items) < _length(value):
                self._skipped.append((path, value))
        for place, (key, item) in enumerate(items):
            if type(item) not in ATOMS:
                # The repr of an object as a key may hold its address, so its position stands in.
                yield f"[{key!r}]" if type(key) in ATOMS else f"[#{place}]", item


def _length(container: Any) -> int:
    return container.size if isinstance(container, np.ndarray) else len(container)


def _is_data(value: object, depth: int = 3) -> bool:
    """Whether the value looks like plain data, judged by the first items of each container."""
    if type(value) in CONTAINERS:
        head = islice(items_of(value), 10)
        return depth > 0 and all(_is_data(item, depth - 1) for _, item in head)
    return issubclass(type(value), np.ndarray) or not _is_searched(value)


def _is_searched(value: object) -> bool:
    kind: type = type(value)
    return _is_searched_type(kind)


@lru_cache(maxsize=512)
def _is_searched_type(kind: type) -> bool:
    return not (issubclass(kind, _LEAVES) or is_outside(kind.__mro__))


def _all_within(root: Any, kinds: tuple[type, ...], seen: set[int]) -> Iterator[object]:
    """Yield every instance of `kinds` in `root`. It is quick, as it keeps no paths."""
    pending = [iter([root])]
    while pending:
        if not (chunk := list(islice(pending[-1], _CHUNK))):
            pending.pop()
        if not (present := set(filter(_is_searched_type, set(map(type, chunk))))):
            continue
        holders = [v for v in chunk if type(v) in present]
        # Recording visited ids is the main cost, so small rows of data are not recorded. A cycle
        # among them is caught once it passes `_ROW_DEPTH`.
        are_rows = present <= {tuple, list, dict} and max(map(len, holders)) <= _ROW_ITEMS
        if not are_rows or len(pending) > _ROW_DEPTH:
            fresh = {id(v): v for v in holders if id(v) not in seen}
            seen.update(fresh)
            holders = list(fresh.values())
        if any(issubclass(kind, (*kinds, np.ndarray)) for kind in present):
            yield from (v for v in holders if issubclass(type(v), kinds))
            # The garbage collector cannot see into an array of objects.
            pending += (v.flat for v in holders if type(v) is np.ndarray and v.dtype.kind == "O")
            holders = [v for v in holders if not issubclass(type(v), kinds)]
        pending.append(iter(gc.get_referents(*holders)))
