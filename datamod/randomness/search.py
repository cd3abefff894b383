"""Finding objects of some kinds among all that a user's objects hold.

Each worker searches in each epoch, and a forked one gets a copy of every page that it reads. So
the search passes over what looks like data, and `missed` lets one process check that it was.
"""

import gc
import logging
import types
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
_MAX_VALUES = 30_000
_MAX_ITEMS = 2000  # of one container
_FEW_ITEMS = 100  # a longer one that starts with plain data is taken to be all data
_CHUNK = 1024
_ROW_ITEMS, _ROW_DEPTH = 16, 3
_CODE = (types.FunctionType, types.GeneratorType, types.FrameType, types.ModuleType, type)
_DESCRIPTORS = (types.MethodDescriptorType, types.GetSetDescriptorType)  # of classes written in C
_CLOSED = (*_CODE, *_DESCRIPTORS, *ATOMS, *CONSTANTS, torch.Tensor, logging.Logger)


class Search:
    """A search of `owners` for the objects that `is_wanted` accepts, which end up in `by_path`.

    All of those must be instances of `kinds`, which are not looked into.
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
        self._passed_over: list[tuple[str, object]] = []
        # Something that is held twice keeps the path that the short walk gives it.
        for path, value in chain(*(walk(owner, name) for name, owner in owners.items())):
            if is_wanted(value):
                self._found.setdefault(id(value), (path, value))
        self._look_further(owners)
        self.by_path = dict(self._found.values())

    def missed(self) -> str | None:
        """Return the path of something that was passed over although it holds a wanted object."""
        seen = {*self._seen, *self._found} - {id(value) for _, value in self._passed_over}
        for path, value in self._passed_over:
            if any(map(self._is_wanted, _all_within(value, self._kinds, seen))):
                return path
        return None

    def _look_further(self, owners: Mapping[str, object]) -> None:
        queue, room = deque(owners.items()), _MAX_VALUES
        while queue:
            path, value = queue.popleft()
            if id(value) in self._seen or id(value) in self._found or not _may_hold(value):
                continue
            self._seen[id(value)] = value
            is_sought = issubclass(type(value), self._kinds)
            if len(self._found) >= _MAX_FOUND or not (is_sought or room > 0):
                self._passed_over.append((path, value))
            elif not is_sought:
                parts = [each for each in self._parts(path, value) if _may_hold(each[1])]
                queue += ((path + step, part) for step, part in parts)
                room -= len(parts)
            elif self._is_wanted(value):
                self._found[id(value)] = path, value

    def _parts(self, path: str, value: object) -> Iterator[tuple[str, object]]:
        yield from ((f".{name}", part) for name, part in attributes_of(value).items())
        if type(value) is types.BuiltinMethodType:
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
                self._passed_over.append((path, value))
        for place, (key, item) in enumerate(items):
            if type(item) not in ATOMS:  # another key's repr may differ between processes
                yield f"[{key!r}]" if type(key) in ATOMS else f"[#{place}]", item


def _length(container: Any) -> int:
    return container.size if isinstance(container, np.ndarray) else len(container)


def _is_data(value: object, depth: int = 3) -> bool:
    if type(value) in CONTAINERS:
        head = islice(items_of(value), 10)
        return depth > 0 and all(_is_data(item, depth - 1) for _, item in head)
    return issubclass(type(value), np.ndarray) or not _may_hold(value)


def _may_hold(value: object) -> bool:
    kind: type = type(value)
    return _is_open(kind)


@lru_cache(maxsize=512)
def _is_open(kind: type) -> bool:
    return not (issubclass(kind, _CLOSED) or is_outside(kind.__mro__))


def _all_within(root: Any, kinds: tuple[type, ...], seen: set[int]) -> Iterator[object]:
    """Yield the instances of `kinds` in `root`. The garbage collector lists parts fastest."""
    pending = [iter([root])]
    while pending:
        if not (chunk := list(islice(pending[-1], _CHUNK))):
            pending.pop()
        if not (present := set(filter(_is_open, set(map(type, chunk))))):
            continue
        holders = [v for v in chunk if type(v) in present]
        # Remembering is most of the work. Small rows can do without: a cycle soon gets too deep.
        are_rows = present <= {tuple, list, dict} and max(map(len, holders)) <= _ROW_ITEMS
        if not are_rows or len(pending) > _ROW_DEPTH:
            fresh = {id(v): v for v in holders if id(v) not in seen}
            seen.update(fresh)
            holders = list(fresh.values())
        if any(issubclass(kind, (*kinds, np.ndarray)) for kind in present):
            yield from (v for v in holders if issubclass(type(v), kinds))
            pending += (v.flat for v in holders if type(v) is np.ndarray and v.dtype.kind == "O")
            holders = [v for v in holders if not issubclass(type(v), kinds)]
        pending.append(iter(gc.get_referents(*holders)))
