"""The data under inspection, and ways to read it without changing its state."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datamod.aliases import Batch, Sample
from datamod.datasets.column_names import LABEL_NAMES
from datamod.datasets.ready.labels import Classes, class_names
from datamod.datasets.ready.scan import Numbered, unchanged
from datamod.engine.loader import DataLoader
from datamod.epoch.splits import PARTS, Parts
from datamod.indices import Indices
from datamod.inspection.findings import CannotTell, Log
from datamod.nested import dotted
from datamod.pipeline.batch_samplers import groups_of
from datamod.pipeline.factory import Factory
from datamod.randomness.object_walk import walk
from datamod.randomness.permutations import permutation
from datamod.randomness.rewinder import Rewinder
from datamod.sources.columns import Column, NotArrays, columns_of, flat_columns

ColumnKey = str | int | ArrayLike | None  # --group or --time: a name, or a value for each row
READ_SAMPLES = 20_000  # the most rows of each split that are read one by one
SCANNED_BYTES = 2 << 30  # the most that one check reads of arrays or files
_BLOCK_BYTES = 1 << 19  # stays in the CPU's cache


class Inspected:
    """What all checks share: the data, the log, and ways to read that restore users' state."""

    def __init__(self, factory: Factory) -> None:
        self.factory, self.data, self.settings = factory, factory.data, factory.settings
        self.log = Log()
        self.not_finite_columns: set[str] = set()  # columns whose NaN or infinity is reported
        self.twins: dict[tuple[str, str], Indices] = {}  # by split pair: the second's copied rows
        self.near_pairs: list[dict[str, int]] = []  # some near copies: the row in each split
        self.splits = [split for split in PARTS if factory.has(split)]
        owners = {"dataset": self.data.dataset}
        for split in self.splits:
            loader = factory.loader(split)
            owners |= {
                f"{split} dataset": loader.dataset,
                f"{split} sampler": None if (plan := loader.plan()) is None else plan.source,
                f"{split} collate": loader.collate_fn,
                f"{split} transform": factory.stages(split),
            }
            if not self.data.is_stream:
                with suppress(TypeError):
                    len(loader)  # cache the length now, so that rewinding keeps it
        self._rewinder = Rewinder(**owners)

    @cached_property
    def rows(self) -> Parts:
        """Each split's row numbers; empty for a stream."""
        splits = [] if self.data.is_stream else self.splits
        return {split: np.asarray(self.factory.rows(split)) for split in splits}

    def rewind(self) -> None:
        """Restores the datasets, samplers, collates and transforms to their first state."""
        self._rewinder.rewind()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """A context in which users' objects may be read. They are rewound at its end."""
        if (path := self._rewinder.obstacle) is not None:
            raise CannotTell(f"{path} is an iterator, which reading would use up")
        try:
            yield
        finally:
            self.rewind()

    @contextmanager
    def loader(self, split: str, tunes: bool = False) -> Iterator[DataLoader[Batch]]:
        """A context with the split's loader. `tunes` lets num_workers=auto start workers."""
        # Otherwise num_workers=auto would start workers just to read a few batches.
        arguments: dict[str, Any] = {} if tunes else {"worker_safe": False}
        with self.borrowed(), self.factory.loader(split, **arguments) as loader:
            yield loader
            if loader.skipped:
                self.log.remark(
                    "samples_skipped",
                    f"loader.on_error=skip left out samples of {split}.",
                    "Run with loader.on_error=raise to see why.",
                )

    def batch_of(self, positions: Indices, split: str = "train") -> Batch:
        """Returns the rows at these positions of the split as one batch, as the model gets it."""
        with self.loader(split) as real:
            loader = DataLoader[Batch](
                real.dataset,
                batch_sampler=[positions.tolist()],
                collate_fn=real.collate_fn,
                batch_transform=real.batch_transform,  # type: ignore[attr-defined]
                on_error=self.settings.loader.on_error,
                seed=self.factory.seed,
            )
            return next(iter(loader), None)

    def samples(
        self, dataset: Any, rows: Indices | None, most: int, seconds: float
    ) -> Iterator[tuple[int, Sample]]:
        """Yields (row, sample) pairs until `most` are read or `seconds` have passed.

        With `rows=None` it reads a stream from its start.
        """
        with self.borrowed():
            loader = DataLoader[Batch](
                dataset if rows is None else Numbered(dataset, unchanged),
                16,
                sampler=None if rows is None else rows[:most].tolist(),
                collate_fn=unchanged,
                on_error=self.settings.loader.on_error,
                seed=self.factory.seed,
                training=False,
            )
            count, deadline = 0, time.monotonic() + seconds
            for batch in loader:
                yield from enumerate(batch[: most - count], count) if rows is None else batch
                if (count := count + len(batch)) >= most or time.monotonic() > deadline:
                    return

    def untransformed(self, split: str) -> tuple[Any, Indices | None]:
        """Returns the dataset without transforms, and the split's rows (None for a stream).

        The rows are shuffled, so that any prefix is a fair sample, and cut to `READ_SAMPLES`.
        """
        if self.data.is_stream:
            return self.data.parts[split], None
        rows = self.rows[split]
        return self.data.dataset, rows[permutation(len(rows), 0)[:READ_SAMPLES]]

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The dataset's columns by dotted name; empty unless the data is arrays."""
        with suppress(NotArrays):
            return {dotted(at): each for at, each in flat_columns(columns_of(self.data.dataset))}
        return {}

    @cached_property
    def label(self) -> str | None:
        """The name of the label's field, if there is one."""
        if self.data.fields:
            return self.data.field_name("target")
        named, fields = self.settings.dataset.label, self.data.samples
        with self.borrowed():
            is_field = isinstance(named, str | int) and fields.has(str(named))
            return str(named) if is_field else fields.label

    @cached_property
    def guesses_label(self) -> bool:
        """Whether the label is only a guess from its position among three or more fields.

        The second field is then often an input, as in (user, item, rating).
        """
        if self.data.fields or self.settings.dataset.label is not None or self.label is None:
            return False
        width = len({name.partition(".")[0] for name in self.data.samples.sample})
        return width > 2 and self.label.lower() not in LABEL_NAMES

    def is_label(self, field: str) -> bool:
        """Returns whether the field is the label or is nested in it."""
        return self.label is not None and f"{field}.".startswith(f"{self.label}.")

    @cached_property
    def classes(self) -> Classes | None:
        """The classes and each row's class, or None if there are none or reading them fails."""
        with self.log.reading("classes"):  # a dataset that does not list its labels is scanned
            try:
                return self.data.source.classes
            finally:
                self.rewind()
        return None

    @cached_property
    def class_names(self) -> list[str]:
        """The classes' names as text; empty without classes."""
        if (classes := self.classes) is None:
            return []
        return [str(name) for name in class_names(self.data.parts["train"], classes)]

    @cached_property
    def batch_groups(self) -> Classes | None:
        """Under batch_sampler=grouped, the group at each position of the training rows."""
        if (option := self.settings.batch_sampler).name != "grouped":
            return None
        return groups_of(option, self.factory.drawn("train"), self.factory.numbers("train"))

    def classes_of(self, rows: Indices) -> Indices | None:
        """Returns the rows' class numbers, or None if any is unknown, as in an unread test part."""
        classes = self.classes
        if classes is None or rows.max(initial=0) >= len(classes.codes):
            return None
        return np.asarray(classes.codes)[rows]

    def class_counts(self, rows: Indices) -> Indices | None:
        """Returns how many of the rows each class has, or None as for `classes_of`."""
        codes = self.classes_of(rows)
        return None if codes is None else np.bincount(codes, minlength=len(self.class_names))

    def name_of(self, row: int) -> str:
        """Returns a row's name for messages: its file if it has one, otherwise its number."""
        if (paths := self.data.reader.row_files()) is None:
            return str(row)
        return repr(self.data.reader.readable(row).get("path", paths[row]))

    def scanned_rows(self, what: str, row_bytes: float) -> Indices:
        """Returns the rows of all splits, or a random subset if they exceed `SCANNED_BYTES`."""
        rows = np.sort(np.concatenate(list(self.rows.values())))
        if (most := max(int(SCANNED_BYTES / max(row_bytes, 1)), 1)) >= len(rows):
            return rows
        limit = f"{SCANNED_BYTES / 2**30:.2g} GiB"
        self.log.gap(what, f"Partial: {most:,} of {len(rows):,} rows fit the limit of {limit}.")
        return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def blocks(rows: Indices, row_bytes: float) -> Iterable[Indices]:
    """Cuts `rows` into blocks whose data fits in the CPU's cache."""
    size = max(int(_BLOCK_BYTES / max(row_bytes, 8)), 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def normalisers(holder: object) -> list[Any]:
    """Returns the transforms named Normalize in `holder`, of datamod or any other library."""
    named = (value for _, value in walk(holder, "") if type(value).__name__ == "Normalize")
    return [s for s in named if all(getattr(s, key, None) is not None for key in ("mean", "std"))]
