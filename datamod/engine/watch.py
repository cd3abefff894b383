"""Following a dataset from epoch to epoch, for the sake of workers that hold an old copy."""

from collections.abc import Iterator
from typing import Any

from datamod.attributes import walk
from datamod.errors import is_integer
from datamod.layout import wrapped


def epoch_aware(dataset: Any) -> Iterator[Any]:
    """The outermost datasets in `dataset` that have `set_epoch`."""
    if callable(getattr(type(dataset), "set_epoch", None)):
        yield dataset
    else:
        for part in wrapped(dataset):
            yield from epoch_aware(part)


class EpochRelay:
    """Gives datasets the loader's epoch, unless the user has given them one since the last pass."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._seen = [_epoch_attributes(each) for each in epoch_aware(dataset)]

    def advance(self, epoch: int | None) -> list[int | None]:
        """The epoch that running workers should set on each of their datasets, if any."""
        datasets, epochs = list(epoch_aware(self._dataset)), []
        for dataset, seen in zip(datasets, self._seen):
            now = _epoch_attributes(dataset)
            users = [value for name, value in now.items() if seen.get(name) != value]
            if not users and epoch is not None:
                dataset.set_epoch(epoch)
            epochs.append(users[0] if users else epoch)
        self._seen = [_epoch_attributes(each) for each in datasets]
        return epochs


def _epoch_attributes(dataset: Any) -> dict[str, int]:
    held = getattr(dataset, "__dict__", {})
    names = [name for name in held if name.lower().endswith("epoch") and is_integer(held[name])]
    return {name: held[name] for name in sorted(names, key=len)}


class Snapshot:
    """A dataset's public attributes, as they were when workers copied it."""

    def __init__(self, dataset: Any) -> None:
        self._values = {
            path: (value, len(value) if isinstance(value, list) else None)
            for path, value in walk(dataset, "dataset")
            if "._" not in path
        }

    def changes(self, later: "Snapshot") -> list[str]:
        return [
            path
            for path, (value, length) in self._values.items()
            if path in later._values and _differs(value, length, *later._values[path])
        ]


def _differs(old: Any, old_length: int | None, new: Any, new_length: int | None) -> bool:
    if old is new:
        return old_length != new_length
    return not (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
