"""Calling `set_epoch` on datasets, and on the copies that persistent workers hold."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from datamod.sources.wrappers import outermost

EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")
Told = tuple[int, int | None]  # the argument for set_epoch, and the epoch stored after it


def epoch_aware(dataset: object) -> Iterator[Any]:
    """The outermost datasets in `dataset` that have `set_epoch`."""
    return outermost(dataset, lambda each: callable(getattr(type(each), "set_epoch", None)))


class DatasetEpochs:
    """Calls `set_epoch` on datasets, unless the user has set their epoch since the last pass."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._seen = [_stored_epoch(each) for each in epoch_aware(dataset)]
        self._latest: list[Told | None] = [None] * len(self._seen)

    def user_may_have_set(self) -> bool:
        """Whether `set_epoch` may have been called since the last `advance`."""
        stored = [_stored_epoch(each) for each in epoch_aware(self._dataset)]
        return None in stored or stored != self._seen

    def advance(self, epoch: int | None) -> list[Told | None]:
        """Call `set_epoch(epoch)` on each dataset whose epoch the user has not changed.

        Returns the latest epoch that each dataset was given, for `pass_on_epochs` in the workers.
        """
        for number, dataset in zip(range(len(self._seen)), epoch_aware(self._dataset)):
            stored = _stored_epoch(dataset)
            if stored is not None and stored != self._seen[number]:
                self._latest[number] = stored, stored
            elif epoch is not None:
                dataset.set_epoch(epoch)
                self._latest[number] = epoch, _stored_epoch(dataset)
            self._seen[number] = _stored_epoch(dataset)
        return list(self._latest)


def pass_on_epochs(dataset: object, epochs: Sequence[Told | None]) -> None:
    """In a worker, give its copies of the datasets the epochs from `DatasetEpochs.advance`."""
    for each, told in zip(epoch_aware(dataset), epochs):
        if told is not None:
            epoch, expected = told
            each.set_epoch(epoch)
            stored = _stored_epoch(each)
            if stored is not None and expected is not None and stored != expected:
                each.set_epoch(epoch + expected - stored)  # the dataset adds an offset to the epoch


def _stored_epoch(dataset: object) -> int | None:
    for name in EPOCH_NAMES:
        value: Any = getattr(dataset, name, None)
        with suppress(TypeError):
            return operator.index(getattr(value, "value", value))  # also a shared Value or tensor
    return None
