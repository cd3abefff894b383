"""Batches as tuples, for code that unpacks them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class AsTuple:
    """Gives some fields of the dict that `step` makes, which is a collate or a batch transform.

    A field that the batch lacks, such as the label of rows to predict, is None.
    """

    def __init__(self, names: Sequence[str], step: Callable[[Any], Any] | None = None) -> None:
        self.names, self.step = tuple(names), step

    def __call__(self, given: Any) -> tuple[Any, ...]:
        return self.pick(given if self.step is None else self.step(given))

    def pick(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(map(batch.get, self.names))
