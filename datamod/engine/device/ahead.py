"""Starting on a batch while the consumer works on the one before."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from datamod.engine.messages import Delivery, EpochSetup, Executor
from datamod.epoch.position import Task

Due = Callable[[], Delivery | None]  # finishes what was started, and gives the result


class OneAhead(Executor):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._executor.start(setup, tasks, first_worker)
        self._ahead: Due | None = None

    def next(self) -> Delivery | None:
        due, self._ahead = self._ahead or self._stage(), None
        if (delivery := due()) is not None:
            self._ahead = self._stage()
        return delivery

    def _stage(self) -> Due:
        """An error waits for its turn, so the batch before it is not lost."""
        try:
            delivery = self._read()
            return (lambda: None) if delivery is None else self._begin(delivery)
        except Exception as error:
            return partial(_raise, error)

    def _read(self) -> Delivery | None:
        return self._executor.next()

    def _begin(self, delivery: Delivery) -> Due:
        raise NotImplementedError


def _raise(error: Exception) -> Any:
    raise error
