"""Wrappers that filter held-out rows out of a user's sampler over the whole dataset."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from datamod import state_codec
from datamod.epoch.sampling import replicas_of
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.randomness.held_generators import HeldGenerators


class TrainingRowsOnly:
    """The training rows among a sampler's draws, as positions in the training view.

    Lightning needs one length for all epochs. It is counted on one pass; an epoch that has more
    training rows is cut short, and one that has fewer is filled up from a further pass.
    """

    def __init__(self, key: str, source: Any, positions: Indices) -> None:
        if replicas_of(source):
            raise ConfigError(
                f"{key} is sharded already, so without the held-out rows the ranks would take "
                "unequal steps.\nGive the unsharded sampler: the DataModule shards it."
            )
        self.key, self.source, self._positions = key, source, positions
        for method in ("set_epoch", "state_dict", "load_state_dict"):
            if hasattr(source, method):
                setattr(self, method, getattr(source, method))

    def __len__(self) -> int:
        if not hasattr(self.source, "__len__"):
            raise TypeError(f"{type(self.source).__name__} has no len()")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if not hasattr(self.source, "__len__") or state_codec.is_stateful(self.source):
            yield from self._one_pass()  # a resumed sampler's pass is short, so do not fill it up
            return
        missing = len(self)
        while missing:
            before, draws = missing, self._one_pass()
            for draw in islice(draws, missing):
                missing -= 1
                yield draw
            next(draws, None)  # lets an exhausted generator run the code after its last yield
            if missing == before:
                return

    @cached_property
    def _length(self) -> int:
        state = self.source.state_dict() if state_codec.is_stateful(self.source) else None
        state = state_codec.encode(state)
        with HeldGenerators(sampler=self.source).seeded(0, restore=True):
            length = sum(1 for _ in self._one_pass())
        if state is not None:
            self.source.load_state_dict(state_codec.decode(state))
        if not length:
            raise ConfigError(f"{self.key} draws no training rows.\nChange it, or the split.")
        return length

    def _one_pass(self) -> Iterator[Any]:
        return self._kept(self.source)

    def _kept(self, rows: Iterable[int]) -> Iterator[int]:
        positions = self._positions
        for row in rows:
            if not 0 <= row < len(positions):
                raise ConfigError(
                    f"{self.key} drew {row}, which is out of range: the dataset has "
                    f"{len(positions)} rows.\nBuild it for this dataset."
                )
            if positions[row] >= 0:
                yield int(positions[row])


class TrainingBatchesOnly(TrainingRowsOnly):
    """`TrainingRowsOnly` for a batch sampler. A batch without training rows is left out."""

    def _one_pass(self) -> Iterator[list[int]]:
        return filter(None, (list(self._kept(batch)) for batch in self.source))
