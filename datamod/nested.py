"""Helpers that traverse and rebuild nested samples and batches: dicts, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from types import NoneType
from typing import Any, TypeAlias, TypeVar

from datamod.aliases import Batch, Sample
from datamod.errors import ConfigError, suggest

Key: TypeAlias = Any  # a position, an attribute's name, or any key of a user's mapping
Path = tuple[Key, ...]  # the keys that lead to a field
E = TypeVar("E", bound=BaseException)
_PLAIN = {str, bytes, int, float, bool, NoneType}


def keys_of(container: Sample) -> Sequence[Key] | None:
    """The keys of a mapping, dataclass or sequence, and None for anything else."""
    if isinstance(container, tuple):
        return getattr(container, "_fields", None) or range(len(container))
    if isinstance(container, Mapping):
        return list(container)
    if is_dataclass_instance(container):
        return [field.name for field in dataclasses.fields(container)]
    if isinstance(container, Sequence) and not isinstance(container, str | bytes):
        return range(len(container))
    return None


def part_of(container: Sample, key: Key) -> Sample:
    """The item or attribute for one of the keys that `keys_of` gave."""
    by_name = isinstance(key, str) and not isinstance(container, Mapping)
    return getattr(container, key) if by_name else container[key]


def rebuild(like: Sample, keys: Sequence[Key], parts: list[Sample]) -> Sample:
    """A container of `like`'s type holding `parts`; a dict or list if that cannot be built."""
    kind = type(like)
    if kind is tuple or kind is list:
        return kind(parts)
    if kind is dict:
        return dict(zip(keys, parts))
    if isinstance(like, tuple) and hasattr(like, "_fields"):
        return kind(*parts)
    if is_dataclass_instance(like) and not isinstance(like, Mapping):
        clone = copy.copy(like)  # not __init__, whose checks are meant for a single sample
        for key, part in zip(keys, parts):
            object.__setattr__(clone, key, part)
        return clone
    plain = dict(zip(keys, parts)) if isinstance(like, Mapping) else parts
    try:
        if not isinstance(like, MutableMapping | MutableSequence):
            return kind(plain)
        clone = copy.copy(like)  # keeps a subclass's attributes
        if isinstance(clone, MutableMapping):
            clone.update(plain)
        else:
            for key, part in zip(keys, parts):
                clone[key] = part
        return clone
    except TypeError:
        return plain


def map_leaves(batch: Batch, method: str, change: Callable[[Batch], Batch]) -> Batch:
    """`batch` with its structure kept, and `change` applied to each value that has `method`."""
    if callable(getattr(batch, method, None)):
        return change(batch)
    if (keys := keys_of(batch)) is None:
        return batch
    parts = batch if isinstance(batch, list | tuple) else [part_of(batch, key) for key in keys]
    if set(map(type, parts)) <= _PLAIN:
        return batch
    return rebuild(batch, keys, [map_leaves(part, method, change) for part in parts])


def is_dataclass_instance(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def dotted(path: Path) -> str:
    """The path as users write it, such as "inputs.0"."""
    return ".".join(map(str, path))


def name(path: Path) -> str:
    """The field at `path`, in the words of an error message."""
    return f"field {dotted(path)!r}" if path else "the sample"


def blame(error: E, values: Sequence[Sample], trait: Callable[[Sample], object]) -> E:
    """Return `error`, marked with two samples that differ in `trait`, for the loader to name."""
    if (other := odd_one(values, trait)) is not None:
        error.batch_positions = (0, other)  # type: ignore[attr-defined]
    return error


def odd_one(values: Sequence[Sample], trait: Callable[[Sample], object]) -> int | None:
    """The position of the first value whose `trait` differs from that of `values[0]`, if any."""
    usual = trait(values[0])
    return next((at for at, value in enumerate(values) if trait(value) != usual), None)


def selection(fields: Iterable[str | int] | str | int | None) -> tuple[str, ...] | None:
    """Field names or positions, one or many, as dotted paths."""
    if fields is None:
        return None
    return tuple(map(str, [fields] if isinstance(fields, str | int) else fields))


def require_fields(wanted: Iterable[str], paths: Iterable[Path]) -> None:
    """Raise a `ConfigError` if one of the `wanted` names is not among `paths`."""
    known = [dotted(path) for path in paths]
    for field in wanted:
        if field not in known:
            raise ConfigError(f"The samples have no field {field!r}.\n{suggest(field, known)}")
