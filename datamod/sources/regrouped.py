"""Datasets whose rows are each made of several rows of tokens."""

import hashlib

import numpy as np
from torch.utils.data import Dataset

from datamod.indices import Indices
from datamod.sources.wrappers import wrapped


class Regrouped(Dataset[dict[str, np.ndarray]]):
    """The base of packed and chunked datasets. `layout` decides which tokens each row has."""

    def __init__(self, size: int, width: int, *layout: np.ndarray) -> None:
        self._size, self.width = size, width
        digest = hashlib.sha256()
        for numbers in layout:
            digest.update(np.ascontiguousarray(numbers, "<i8").data)
        # Checkpoints store this, because a different split may have the same number of rows.
        self.identity = f"of {width} tokens {digest.hexdigest()[:12]}"

    def __len__(self) -> int:
        return self._size

    @property
    def lengths(self) -> Indices:
        """The rows' lengths with their padding, as batch samplers need them."""
        return np.full(self._size, self.width)

    def members(self, row: int) -> Indices:
        """The numbers of the source's rows that `row` is made of."""
        raise NotImplementedError


def regroupings(dataset: object) -> list[str]:
    """The `identity` of each regrouped dataset inside any wrappers."""
    if isinstance(dataset, Regrouped):
        return [dataset.identity]
    return [identity for inner in wrapped(dataset) for identity in regroupings(inner)]
