"""Noticing changes to a dataset that persistent workers will not see."""

from itertools import chain
from typing import Any, NamedTuple

from datamod.randomness.object_walk import walk


class _Seen(NamedTuple):
    value: Any
    length: int | None  # of a list


class Snapshot:
    """The public attributes of a dataset and a batch transform at one moment."""

    def __init__(self, dataset: Any, transform: Any) -> None:
        self.by_path = {
            path: _Seen(value, len(value) if isinstance(value, list) else None)
            for path, value in chain(walk(dataset, "dataset"), walk(transform, "batch_transform"))
            if "._" not in path
        }

    def changes(self, later: "Snapshot") -> list[str]:
        """The paths of the attributes that differ in `later`."""
        return [
            path
            for path, seen in self.by_path.items()
            if path in later.by_path and _differs(seen, later.by_path[path])
        ]


def _differs(before: _Seen, after: _Seen) -> bool:
    old, new = before.value, after.value
    if old is None and not (callable(new) or isinstance(new, int | float | str)):
        return False  # a file or connection that is opened on first use
    if old is new:
        return before.length != after.length
    return not (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
