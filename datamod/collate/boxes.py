"""Batching images that each have their own number of boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from datamod.collate import leaves
from datamod.collate.stacking import AsList, Field
from datamod.nested import dotted


class ListedBoxes(AsList):
    """Keeps `fields` as lists of tensors, and likewise images that differ in size."""

    def combine(self, fields: list[Field]) -> list[Any]:
        return [
            [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in values]
            if dotted(path).rpartition(".")[2] in (self.fields or ()) or _differ(values)
            else leaves.stack(values, path)
            for path, values in fields
        ]


def _differ(values: Sequence[Any]) -> bool:
    return len({tuple(getattr(value, "shape", ())) for value in values}) > 1
