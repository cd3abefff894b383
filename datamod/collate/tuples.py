"""Batches as tuples, for code that unpacks them."""

from collections.abc import Callable, Mapping, Sequence

from datamod.aliases import Batch, Sample


class AsTuple:
    """A collate or batch transform that returns some fields of the dict that `step` makes.

    A field that the batch lacks, such as the label of rows to predict, is None.
    """

    def __init__(self, names: Sequence[str], step: Callable[[Sample], Batch] | None = None) -> None:
        self.names, self.step = tuple(names), step

    def __call__(self, given: Sample) -> tuple[Batch, ...]:
        return self.pick(given if self.step is None else self.step(given))

    def pick(self, batch: Mapping[str, Batch]) -> tuple[Batch, ...]:
        return tuple(map(batch.get, self.names))
