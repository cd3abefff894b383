"""Listing the attributes and items of any object, for the code that searches users' objects."""

import enum
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from types import CellType, FunctionType, MemberDescriptorType, MethodType, NoneType
from typing import Any

import numpy as np
import torch

CONTAINERS = (list, tuple, set, frozenset, dict, deque)
ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, slice})
CONSTANTS = (enum.Enum, PurePath, np.generic, np.dtype, torch.dtype, torch.device)
_SCALAR_TYPES = frozenset(np.sctypeDict.values())
_ALBUMENTATIONS_NOTES = ("params", "processors")  # attributes that only record the latest call


def is_constant(value: object) -> bool:
    """Whether `value` is plain data that cannot change."""
    kind = type(value)
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    if kind is type:  # such as np.uint8, given as a dtype
        return value in _SCALAR_TYPES
    return kind in ATOMS or issubclass(kind, CONSTANTS)


def parts_of(value: object) -> Iterable[tuple[object, object]]:
    """Return the attributes and items of `value`, each with its name or key."""
    return chain(attributes_of(value).items(), items_of(value))


def items_of(value: Any) -> Iterable[tuple[object, object]]:
    """Return the keys and items of a container or an object array, and none for other values."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return enumerate(value.flat) if value.dtype.hasobject else ()
    if issubclass(kind, dict):
        return value.items()  # type: ignore[no-any-return]
    return enumerate(value) if issubclass(kind, CONTAINERS) else ()


def attributes_of(value: Any) -> dict[str, object]:
    """Return what `value` holds in its `__dict__`, its slots or its closure, by name."""
    kind, parts = type(value), {}
    if kind in CONTAINERS or issubclass(kind, type | np.ndarray):
        return {}
    if kind is MethodType:
        return {"__func__": value.__func__, "__self__": value.__self__}
    with suppress(AttributeError):
        parts = dict(object.__getattribute__(value, "__dict__"))  # bypasses user hooks
    for slot in _slots(kind.__mro__):
        with suppress(AttributeError):  # the slot is not set
            parts[slot.__name__] = slot.__get__(value)
    if issubclass(kind, partial):
        parts |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif kind is FunctionType and value.__closure__:
        cells = zip(value.__code__.co_freevars, value.__closure__)
        parts |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    elif issubclass(kind, defaultdict):
        parts["default_factory"] = value.default_factory
    elif str(kind.__module__).startswith("albumentations."):
        parts = {name: part for name, part in parts.items() if name not in _ALBUMENTATIONS_NOTES}
    return parts


@lru_cache(maxsize=512)
def _slots(bases: tuple[type, ...]) -> list[MemberDescriptorType]:
    slotted = (vars(base).values() for base in bases if "__slots__" in vars(base))
    return [each for each in chain(*slotted) if type(each) is MemberDescriptorType]
