"""Noticing changes to a dataset that persistent workers will not see."""

from itertools import chain
from typing import Any

from datamod.randomness.object_walk import walk


class Snapshot:
    """A dataset's public attributes, as they were when workers copied it."""

    def __init__(self, dataset: Any, transform: Any) -> None:
        self._values = {
            path: (value, len(value) if isinstance(value, list) else None)
            for path, value in chain(walk(dataset, "dataset"), walk(transform, "batch_transform"))
            if "._" not in path
        }

    def changes(self, later: "Snapshot") -> list[str]:
        return [
            path
            for path, (value, length) in self._values.items()
            if path in later._values and _differs(value, length, *later._values[path])
        ]


def _differs(old: Any, old_length: int | None, new: Any, new_length: int | None) -> bool:
    if old is None and not (callable(new) or isinstance(new, int | float | str)):
        return False  # a file or connection that is opened on first use
    if old is new:
        return old_length != new_length
    return not (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
