"""The argument `rows` that the builder of a split, a sampler or a batch sampler is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datamod.config.schema.base import ColumnRef
from datamod.datasets.ready.labels import Classes, quantity_fault
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.source import Source


@dataclass
class SplitRows:
    """The rows that a split divides, or that a sampler draws from.

    A sampler draws positions among them, from 0 to `len(rows) - 1`, so it cannot reach a row of
    another split. Settings always use the dataset's own row numbers.

    Attributes:
        numbers: the rows' numbers in the dataset, in ascending order.
        key: the option's place in the config, such as "sampler", for error messages.
        data: the open dataset, for datamod's own use.
        seed: the run's seed. A split must use a seed among its own keys instead.
        shuffle: False if loader.shuffle=false.
        view: for samplers, the dataset of these rows alone.
    """

    numbers: Indices
    key: str
    data: Source
    seed: int = 0
    shuffle: bool = True
    view: Any = None

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: ColumnRef, key: str = "by") -> np.ndarray:
        """Each row's value in a column.

        Args:
            name: a column of the files, a field of the samples, or the values themselves.
            key: the option's key that gave `name`, for error messages.
        """
        return self.data.column(f"{self.key}.{key}", name)[self.numbers]

    def classes(self, by: ColumnRef | None = None) -> Indices:
        """Each row's class number.

        Args:
            by: a column whose values are the classes. By default the dataset's label is used.
        """
        return self.all_classes(f"This {self.key}", by).codes[self.numbers]

    def all_classes(self, wish: str, by: ColumnRef | None) -> Classes:
        """The classes of the whole dataset. Errors name `wish` as the setting that needs them."""
        if by is not None:
            return Classes.of(f"{self.key}.by", self.data.column(f"{self.key}.by", by))
        if (labels := self.data.multilabel) and labels.several:
            return Classes(labels.rarest(self.numbers), [*labels.several.names, None])
        if self.data.is_quantity:
            raise quantity_fault(wish, f"Name a column of classes with {self.key}.by")
        if self.data.classes is None:
            raise ConfigError(
                f"{wish} needs class labels, and none were found: the label must be a whole number "
                "or text that rows share, in a tuple's second field or under the key label.\n"
                f"Name the field with dataset.label or {self.key}.by."
            )
        return self.data.classes

    @cached_property
    def positions(self) -> Indices:
        """For each row of the dataset, its position among these rows, or -1 if it is held out."""
        positions = np.full(self.data.own_size, -1)
        positions[self.numbers] = np.arange(len(self))
        return positions


@dataclass(kw_only=True)
class SamplerRows(SplitRows):
    """The rows that a sampler draws from, with `built`, the data after its samples are built."""

    built: SplitData
