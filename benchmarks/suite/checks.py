"""That contenders give equivalent batches. Batches are summed up as they come, and never kept."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils import data

from suite.workloads.workload import Workload

# How far a class's mean pixel statistics may be from torch's: decoders and caches differ a little.
_SLACK, _STANDARD_ERRORS = 0.05, 4


class NotEquivalent(Exception):
    pass


class EpochSummary:
    """What one pass delivered."""

    def __init__(self, batches: Iterable[Any], pixels: bool = False) -> None:
        self.layouts: list[list[tuple[torch.dtype, tuple[int, ...]]]] = []
        self.prints: list[np.ndarray] = []  # for each batch, a number for each row's content
        self.labels: list[int] = []
        self.pixels: list[np.ndarray] = []  # for each image, its channels' means and deviations
        for batch in batches:
            fields = fields_of(batch)
            self.layouts.append([(field.dtype, tuple(field.shape)) for field in fields])
            self.prints.append(sum(_fingerprints(field, n) for n, field in enumerate(fields)))
            if pixels:
                sparse = fields[0][..., ::4, ::4].flatten(2).float()
                self.pixels.extend(torch.cat([sparse.mean(2), sparse.std(2)], 1).numpy())
                self.labels.extend(fields[1].tolist())

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *self.prints])


class Checker:
    """Compares an epoch with the one that torch's loader gives in order."""

    def __init__(self, load: Workload) -> None:
        self._load = load
        workers = load.workers if load.is_random else 0
        self._expected = self.read(self._torch(num_workers=workers))
        self._longest: dict[int, int] = {}  # rows that differ in trailing zeros look alike
        if load.collate:
            for key, row in zip(self._expected.rows.tolist(), load.dataset):
                self._longest[key] = max(len(row), self._longest.get(key, 0))

    def read(self, batches: Iterable[Any]) -> EpochSummary:
        return EpochSummary(batches, pixels=self._load.is_random)

    def equivalent(self, found: EpochSummary) -> None:
        """Every row once and shuffled, with the right content, dtype and shape."""
        expected = self._expected
        if self._shapes(found) != self._shapes(expected):
            raise NotEquivalent(f"batches of {self._shapes(found)}, not {self._shapes(expected)}")
        if self._load.is_random:
            self._same_pictures(found)
            return
        if wrong := (Counter(found.rows.tolist()) - Counter(expected.rows.tolist())).total():
            raise NotEquivalent(f"{wrong} rows are repeated or have the wrong content")
        if np.array_equal(found.rows, expected.rows):
            raise NotEquivalent("the rows are not shuffled")
        for layout, keys in zip(found.layouts, found.prints if self._longest else ()):
            if layout[0][1][1] > max(self._longest[key] for key in keys.tolist()):
                raise NotEquivalent("a batch is padded beyond its longest row")

    def follows(self, found: EpochSummary, order: list[int]) -> None:
        if not np.array_equal(found.rows, self._expected.rows[order]):
            raise NotEquivalent("the rows are not in its sampler's order")

    def same_as_torch(self, found: EpochSummary, seed: int) -> None:
        torch.manual_seed(seed)
        identical(
            found, EpochSummary(self._torch(shuffle=True, num_workers=self._load.workers)), "torch"
        )

    def _torch(self, **settings: Any) -> Any:
        load = self._load
        return data.DataLoader(load.dataset, load.batch_size, collate_fn=load.collate, **settings)

    def _shapes(self, epoch: EpochSummary) -> dict[Any, int]:
        axes = 1 if self._load.collate else None  # a padded width depends on the rows
        kinds = (tuple((t, len(s), s[:axes]) for t, s in layout) for layout in epoch.layouts)
        return dict(Counter(kinds))

    def _same_pictures(self, found: EpochSummary) -> None:
        expected = self._expected
        if Counter(found.labels) != Counter(expected.labels):
            raise NotEquivalent("the labels are not those of the files")
        if found.labels == expected.labels and len(set(found.labels)) > 1:
            raise NotEquivalent("the rows are not shuffled")
        # All images together show a small error, and each class shows labels that have slipped.
        common = [[label] for label, count in Counter(found.labels).items() if count >= 10]
        for labels in [list(set(found.labels)), *common]:
            ours, theirs = (
                np.array(e.pixels)[np.isin(e.labels, labels)] for e in (found, expected)
            )
            error = np.sqrt(2 * np.maximum(ours.var(0), theirs.var(0)) / len(ours))
            if not (abs(ours.mean(0) - theirs.mean(0)) <= _SLACK + _STANDARD_ERRORS * error).all():
                raise NotEquivalent(
                    f"the pixels of classes {labels} have the means and deviations "
                    f"{ours.mean(0).round(2)}, and torch's {theirs.mean(0).round(2)}"
                )


def identical(found: EpochSummary, expected: EpochSummary, whose: str) -> None:
    if found.layouts != expected.layouts or not np.array_equal(found.rows, expected.rows):
        raise NotEquivalent(f"the batches are not exactly those of {whose}")


def fields_of(batch: Any) -> list[torch.Tensor]:
    if torch.is_tensor(batch):
        return [batch]
    return list(batch.values() if isinstance(batch, Mapping) else batch)


def _fingerprints(field: torch.Tensor, position: int) -> np.ndarray:
    """A weighted sum of each row's words. Any changed word changes it; padding adds nothing."""
    raw = np.ascontiguousarray(field.numpy()).reshape(len(field), -1).view(np.uint8)
    words = raw.astype(np.uint64) if raw.shape[1] % 8 else raw.view(np.uint64)
    return words @ _weights(position, words.shape[1])


@cache
def _weights(position: int, count: int) -> np.ndarray:
    return np.random.default_rng(position).integers(1 << 64, size=count, dtype=np.uint64) | 1
