"""What the builder of a split, a sampler or a batch sampler is given."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from datamod.datasets.ready.labels import Classes, quantity_fault
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.pipeline.data.source import Source


@dataclass
class SplitRows:
    """The rows to split or to draw from.

    A sampler draws positions among them, from 0 to `len(rows) - 1`, so it cannot reach a row of
    another split. Users speak in the source's row numbers.
    """

    numbers: Indices  # the source's row numbers, in ascending order
    key: str  # the option's place in the config, such as "sampler", for messages
    data: Source
    seed: int = 0  # the run's. A split must not follow it, but a key of its own.
    shuffle: bool = True  # false if loader.shuffle is
    view: Any = None  # the dataset of these rows alone
    built: Any = field(default=None, kw_only=True)  # the `SplitData`; None for a split's builder

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: Any, key: str = "by") -> np.ndarray:
        """Each row's value in the column or field that the option's `key` names."""
        return self.data.column(f"{self.key}.{key}", name)[self.numbers]

    def classes(self, by: Any = None) -> Indices:
        """Each row's class number: by the dataset's label, or by the column `by`."""
        return self.all_classes(f"This {self.key}", by).codes[self.numbers]

    def all_classes(self, wish: str, by: Any) -> Classes:
        """Of all the source's rows. `wish` is the setting that needs them."""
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
        """Each source row's position among these, or -1 if it is held out."""
        positions = np.full(self.data.own_size, -1)
        positions[self.numbers] = np.arange(len(self))
        return positions
