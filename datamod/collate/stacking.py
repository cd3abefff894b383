"""`Collate`, the base class that splits samples into fields, and the collates that only stack."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import NoneType

import numpy as np
import torch

from datamod.aliases import Batch, Sample
from datamod.collate import leaves
from datamod.compat.torch import COLLATE_REGISTRY
from datamod.errors import ConfigError, annotate
from datamod.nested import (
    Key,
    Path,
    blame,
    dotted,
    is_dataclass_instance,
    keys_of,
    name,
    odd_one,
    part_of,
    rebuild,
    require_fields,
    selection,
)

FieldValues = tuple[Path, Sample]  # a field, and its value in each sample
Assemble = Callable[[Iterator[Batch]], Batch]  # nests the combined fields as the samples were


class Collate:
    """The base of collates: it takes samples apart into fields, and puts the containers back.

    A subclass overrides `combine`, which turns each field into its part of the batch.

    Set `takes_gathered` if `combine` also accepts a field as one tensor with a row for each
    sample. Array-backed data is then read a batch at a time, and goes straight to `combine`.
    The flag is never inherited, so that this shortcut cannot skip the code of a subclass.
    """

    takes_gathered = False
    tuple_type: type = list  # the type of the batch when samples are plain tuples
    _like_torch = False  # silently drop extra keys, and refuse dataclasses and None
    # The pipeline sets these from what a dataset declares. Such fields never reach `combine`.
    listed: Collection[str] = ()  # the fields that stay lists, such as boxes and raw cells
    lists_uneven: Collection[str] = ()  # fields that stay lists only if their shapes differ

    def combine(self, fields: list[FieldValues]) -> list[Batch]:
        """One result for each field, in the same order. The base class stacks each field.

        Args:
            fields: pairs of `(path, values)`. `path` holds the keys that lead to the field, such as
                `("image",)` or `(0,)`, and `values` has an entry for each sample.
        """
        return [self._stack(values, path) for path, values in fields]

    def chooses(self, path: Path) -> bool:
        """Whether `combine` takes this field as sequences: a `Flat` for array-backed data."""
        return False

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        cls.takes_gathered = vars(cls).get("takes_gathered", False)

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        fields: list[FieldValues] = []
        assemble = self._take_apart(samples, (), fields)
        results = list(self.combine(fields))
        if len(results) != len(fields):
            raise ConfigError(
                f"{type(self).__name__}.combine returned {len(results)} results for "
                f"{len(fields)} fields.\nReturn one for each field, in the same order."
            )
        return assemble(iter(results))

    def _is_whole(self, path: Path, values: Sequence[Sample]) -> bool:
        """Whether this field is combined as it is, although it may be a container."""
        return False

    def _stack(self, values: Sequence[Sample], path: Path) -> Batch:
        if not self._like_torch and NoneType in map(type, values):
            if all(value is None for value in values):
                return None
            error = TypeError(
                f"Cannot batch {name(path)}: it is None in some samples only.\nFill it in, keep "
                "it as a list with collate=list, or leave out None samples with on_error=skip."
            )
            raise blame(error, values, lambda value: value is None)
        return leaves.stack(values, path)

    def _take_apart(
        self, values: Sequence[Sample], path: Path, fields: list[FieldValues]
    ) -> Assemble:
        """Append the fields under `path` to `fields`, and return the function that nests them."""
        if (self.listed or self.lists_uneven) and self._stays_a_list(dotted(path), values):
            items = [torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values]
            return lambda combined: items
        first = values[0]
        keys = None if leaves.stacker(type(first)) else keys_of(first)
        if self._like_torch and is_dataclass_instance(first) and not isinstance(first, Mapping):
            keys = None
        if keys is None or self._is_whole(path, values):
            fields.append((path, values))
            return next
        parts = [
            self._take_apart(column, (*path, key), fields)
            for key, column in zip(keys, self._columns(values, keys, path))
        ]
        if isinstance(first, tuple) and not hasattr(first, "_fields"):
            return lambda combined: self.tuple_type([part(combined) for part in parts])
        return lambda combined: rebuild(first, keys, [part(combined) for part in parts])

    def _stays_a_list(self, field: str, values: Sequence[Sample]) -> bool:
        if field in self.lists_uneven:
            return len({tuple(getattr(value, "shape", ())) for value in values}) > 1
        return field in self.listed

    def _columns(
        self, values: Sequence[Sample], keys: Sequence[Key], path: Path
    ) -> Sequence[Sample]:
        """For each key of a container, its value in every sample."""
        first = values[0]
        try:
            if isinstance(first, Mapping):
                if not self._like_torch and len(set(map(len, values))) > 1:
                    raise KeyError
                return [[value[key] for value in values] for key in keys]
            if is_dataclass_instance(first):
                return [[part_of(value, key) for value in values] for key in keys]
            if len(set(map(len, values))) == 1:
                return list(zip(*values))
        except KeyError:
            other = values[odd_one(values, set) or 0]
            error = KeyError(
                f"The keys of {name(path)} differ: only some samples have "
                f"{sorted(set(first) ^ set(other), key=str)}. Give every sample the same keys."
            )
            raise blame(error, values, set) from None
        except (TypeError, AttributeError) as error:
            annotate(error, f"Raised while batching {name(path)}, whose type varies.")
            raise blame(error, values, type)  # noqa: B904  (it is the same error)
        raise leaves.mismatch(values, path, odd_one(values, len) or 0, len)


class _LikeTorch(Collate):
    _like_torch = True


_DEFAULT, _AUTO = _LikeTorch(), Collate()


def _stack_quickly(samples: Sequence[Sample], collate: Collate) -> Batch:
    """What `collate` returns, in half the time, but with errors that name no field."""
    first = samples[0]
    kind = type(first)
    registered = COLLATE_REGISTRY.get(kind)
    if ours := leaves.OURS.get(registered):
        return ours(samples)
    if registered is None and (kind is tuple or kind is list):
        batch = []
        for values in zip(*samples, strict=True):  # a loop, to spare each plain field a call
            ours = leaves.OURS.get(COLLATE_REGISTRY.get(type(values[0])))
            batch.append(ours(values) if ours else _stack_quickly(values, collate))
        return batch
    if registered is None and kind is dict and len(set(map(len, samples))) == 1:
        return {key: _stack_quickly([each[key] for each in samples], collate) for key in first}
    if leaves.stacker(kind) is None or NoneType in map(type, samples):
        return collate(samples)
    return leaves.stack(samples, ())


def _collate(samples: Sequence[Sample], collate: Collate) -> Batch:
    try:
        return _stack_quickly(samples, collate)
    except Exception:
        pass  # the slow way names the field and the samples at fault
    return collate(samples)


def default(samples: Sequence[Sample]) -> Batch:
    """What `torch.utils.data.default_collate` returns, with errors that name the field.

    Args:
        samples: the samples of one batch.
    """
    return _collate(samples, _DEFAULT)


def auto(samples: Sequence[Sample]) -> Batch:
    """Like `default`, but it also batches dataclasses and None, and refuses differing keys.

    Args:
        samples: the samples of one batch.
    """
    return _collate(samples, _AUTO)


class AsList(Collate):
    """A collate that keeps `fields` as lists with one entry for each sample, and stacks the others.

    Args:
        fields: the names or positions of those fields. By default, every top-level field.
    """

    tuple_type = tuple

    def __init__(self, fields: Sequence[str | int] | str | int | None = None) -> None:
        self.fields = selection(fields)

    def _is_whole(self, path: Path, values: Sequence[Sample]) -> bool:
        if self.fields is None:
            return bool(path) or isinstance(values[0], list)
        return dotted(path) in self.fields

    def combine(self, fields: list[FieldValues]) -> list[Batch]:
        require_fields(self.fields or (), (path for path, _ in fields))
        return [
            list(values)
            if self.fields is None or dotted(path) in self.fields
            else self._stack(values, path)
            for path, values in fields
        ]
