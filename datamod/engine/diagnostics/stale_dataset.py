"""Naming the attributes of a dataset that have changed since persistent workers copied it.

`WorkerSet` warns of such changes. Only public attributes near the top are compared, to avoid false
alarms. `autotune/holdings.py` must instead miss no change, because that would give stale batches.
"""

from itertools import chain

from datamod.randomness.object_walk import walk


class PublicAttributes:
    """The public attributes of a dataset and a batch transform at one moment."""

    def __init__(self, dataset: object, transform: object) -> None:
        self.by_path = {
            path: (value, len(value) if isinstance(value, list) else None)
            for path, value in chain(walk(dataset, "dataset"), walk(transform, "batch_transform"))
            if "._" not in path
        }

    def changes(self, later: "PublicAttributes") -> list[str]:
        """Return the paths of the attributes that differ in `later`."""
        common = [path for path in self.by_path if path in later.by_path]
        return [path for path in common if _differs(*self.by_path[path], *later.by_path[path])]


def _differs(old: object, old_length: int | None, new: object, new_length: int | None) -> bool:
    if old is None and not (callable(new) or isinstance(new, int | float | str)):
        return False  # a file or connection that is opened on first use
    if old is new:
        return old_length != new_length
    return not (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
