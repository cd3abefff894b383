"""A breadth-first walk of a user's object, with limits, to find what a dataset or sampler holds.

Random generators are seeded from the paths that it yields, so its order and limits must not change.
"""

import functools
import logging
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_MAX_VALUES = 5000
_MAX_ITEMS = 100  # a longer container is taken to be data, and is not searched
_MAX_DEPTH = 8
_OPAQUE = (type, types.ModuleType, logging.Logger, np.ndarray, torch.Tensor, str, bytes)
# A dataset that points back at its trainer or loader does not own what they hold.
_OUTSIDE = ("lightning.", "pytorch_lightning.", "omegaconf.", "datamod.engine.", "multiprocessing.")


def walk(root: object, name: str) -> Iterator[tuple[str, Any]]:
    """Yield `root` and what it holds, nearest first, with paths such as `dataset.steps[0].rng`."""
    queue, seen = deque([(name, root, 0)]), {}
    for _ in range(_MAX_VALUES):
        if not queue:
            return
        path, value, depth = queue.popleft()
        yield path, value
        if depth < _MAX_DEPTH and id(value) not in seen:
            seen[id(value)] = value  # kept, so that its id is not given to another object
            queue.extend((path + step, part, depth + 1) for step, part in _parts(value))


def _parts(value: object) -> list[tuple[str, object]]:
    if isinstance(value, _OPAQUE) or is_outside(type(value).__mro__):
        return []
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_ITEMS:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(".__self__", value.__self__)]
    try:
        held = object.__getattribute__(value, "__dict__")  # bypasses a user's attribute hooks
    except AttributeError:
        return []
    return [(f".{key}", item) for key, item in list(held.items())]


@functools.lru_cache(maxsize=512)
def is_outside(bases: tuple[type, ...]) -> bool:
    """Whether a class with these bases belongs to a trainer or a loader, and is not looked into."""
    return any(str(base.__module__).startswith(_OUTSIDE) for base in bases)
