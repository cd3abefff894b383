"""dataset=series: a row is a window of one series, and its label is what comes next."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datamod.aliases import Cell
from datamod.config.schema.files.tables import SeriesOptions, is_frame
from datamod.datasets.column_names import listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.file_labels import Labels
from datamod.datasets.identity import whole_checksums
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.series.steps import order_steps
from datamod.datasets.series.times import time_columns
from datamod.datasets.tables import Sheet, features, read_sheet, table_files
from datamod.datasets.tables.features import Parsed
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.io.frames import frame_page
from datamod.datasets.tables.io.origins import sort_into_parts
from datamod.datasets.tables.io.page import UNNAMED
from datamod.datasets.tables.several_labels import require_float32_labels
from datamod.epoch.margins import Timeline
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, abbreviate
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.sliding import Sliding


class SeriesReader(DatasetReader):
    """Cuts a table of series into windows, numbered by series and then by time.

    A sample has `past`, the scaled columns of `window` steps, and `label`, the targets of the next
    `horizon` steps. The windows at the end of a series, or before a hole (missing steps), have no
    label, and serve only to predict.
    """

    size: int
    timeline: Timeline
    settled = ("window", "horizon", "columns", "drop")
    guesses_classes = False

    def __init__(self, option: SeriesOptions, context: ReadContext) -> None:
        files, fitted = [] if is_frame(option.path) else table_files(option.path), context.fitted
        if files:
            self._sheet = sheet = read_sheet(files, option, context)
        else:  # the records of a request
            self._sheet = sheet = Sheet([frame_page(option.path, False)], option, context)
        self.files, self.column_names = files and list(sort_into_parts(files, [])), sheet.names
        self.notes: list[str] = sheet.notes
        self._time, self._time_name = time_columns(sheet, option.time), option.time_column()
        self._by = [sheet.find("dataset.by", name) for name in listed(option.by)]
        self._window = (fitted or vars(option))["window"]
        self._horizon = (fitted or vars(option))["horizon"]

        wished = listed(fitted["label"] if fitted else option.label)
        self._targets = list(dict.fromkeys(sheet.find("dataset.label", name) for name in wished))
        self._columns = [
            Parsed(name, "numeric", sheet.numbers("dataset.columns", name))
            for name in self._inputs(option, context)
        ]
        for column in (predicted := self._columns[: len(self._targets)]):
            require_float32_labels(sheet, column.name, column.stored)
        targets = np.stack([column.stored for column in predicted], 1, dtype=np.float32)
        self._steps = order_steps(sheet, option, np.asarray(~np.isnan(targets).any(1)), fitted)
        targets = targets if targets.shape[1] > 1 else targets[:, 0]
        self._targets_by_step = targets[self._steps.rows]
        self.corrected = sheet.corrected
        self._cut(context)
        if parts := sheet.origins().parts():
            self.parts = {p: np.flatnonzero(np.isin(self._rows, r)) for p, r in parts.items()}

    def _inputs(self, option: SeriesOptions, context: ReadContext) -> list[str]:
        """The names of the columns of `past`: the labels, and then the others."""
        sheet = self._sheet
        if context.fitted:
            names = [column["name"] for column in context.fitted["columns"]]
            if lacking := [name for name in names if sheet.get(name) is None]:
                raise ConfigError(
                    f"The checkpoint was trained on the columns {abbreviate(lacking)}, which the "
                    f"file lacks.\nAdd them. It has: {abbreviate(sheet.names)}."
                )
            return [sheet.find("dataset.columns", name) for name in names]
        dropped = {sheet.find("dataset.drop", name) for name in listed(option.drop)}
        if option.columns is not None:
            others = [sheet.find("dataset.columns", name) for name in listed(option.columns)]
        else:
            taken = {*self._time, *self._by, *self._targets, *map(sheet.get, context.reserved)}
            taken.add(sheet.part_column)
            free = [
                n for n in sheet.names if n not in taken | dropped and not n.startswith(UNNAMED)
            ]
            others = [n for n in free if kind_of(sheet.values(n)) in ("numeric", "boolean")]
            if left := [name for name in free if name not in others]:
                self.notes.append(f"Left out columns that are not numbers: {abbreviate(left)}.")
        return list(dict.fromkeys([*self._targets, *(n for n in others if n not in dropped)]))

    def _cut(self, context: ReadContext) -> None:
        """Finds the windows that cross no hole, and sets `size`, `timeline` and `dropped`."""
        steps, window, horizon = self._steps, self._window, self._horizon
        need = window if context.predicts else window + horizon
        if (longest := int(steps.behind.max(initial=-1)) + 1) < need:
            raise ConfigError(
                f"A window needs {need:,} steps without a hole, and the longest stretch has "
                f"{longest:,}. {steps.in_words()}\nLower dataset.window or dataset.horizon, fill "
                "the holes in, or allow longer steps with dataset.max_step."
            )
        places = np.flatnonzero(steps.behind >= window - 1) + 1
        first, last = (np.minimum(places + n, len(steps.rows) - 1) for n in (0, horizon - 1))
        self._has_label = steps.behind[last] == steps.behind[places - 1] + horizon
        self.size, self.dropped = len(places), np.flatnonzero(~self._has_label)
        self._rows = steps.rows[first]  # the table row of each window's first target
        times = steps.times[first], steps.times[last]
        self.timeline = Timeline(places, window, horizon, *times, steps.step)
        numbers, firsts = np.unique(steps.series, return_index=True)
        if len(short := firsts[~np.isin(numbers, steps.series[places - 1])]):
            self.notes.append(
                f"{len(short):,} series have no {window:,} steps without a hole and are left out, "
                f"such as that of {self._sheet.where(steps.rows[short[0]])}."
            )
        if steps.holes:
            self.notes.append(
                f"{steps.in_words()} No window crosses one, so {len(self._sheet):,} rows give "
                f"{self._has_label.sum():,} windows. dataset.max_step allows longer steps."
            )

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        """Each window's targets, as a view in which neighbouring windows overlap."""
        places = np.pad(self.timeline.places, (0, self._horizon - 1), "edge")
        firsts = self._padded_targets()[places]
        values = np.moveaxis(sliding_window_view(firsts, self._horizon, axis=0), -1, 1)
        return Labels(values, None, np.asarray(self.dropped))

    def _padded_targets(self) -> np.ndarray:
        """The targets by step, with zeros at the end for the windows that have no label."""
        targets = self._targets_by_step
        return np.concatenate([targets, np.zeros((self._horizon, *targets.shape[1:]), np.float32)])

    def column(self, key: str, name: str) -> np.ndarray:
        """A column's value at each window's first target."""
        if name == self._time_name or [self._sheet.get(name)] == self._time:
            return self.timeline.starts
        return self._sheet.column(key, name)[self._rows]

    def fingerprint(self) -> Iterator[bytes]:
        return whole_checksums(self.files, caches=False)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        inputs = [column.name for column in self._columns]
        return ColumnUse.of(self.column_names, inputs, self._targets)

    def training_columns(self, train: Indices) -> list[Parsed]:
        """Each column of `past`, with only the steps that the training windows cover."""
        places, count = self.timeline.places[train], len(self._steps.rows) + 1
        opened = np.bincount(places - self._window, minlength=count)
        closed = np.bincount(places + self._horizon, minlength=count)
        rows = self._steps.rows[(opened - closed).cumsum()[:-1] > 0]
        return [column._replace(stored=column.stored[rows]) for column in self._columns]

    def fit(self, train: Indices) -> Fitted:
        return self.fit_together([(self, train)])[0]

    @staticmethod
    def fit_together(parts: Sequence[tuple["SeriesReader", Indices]]) -> list[Fitted]:
        """The fitted state of each series dataset in a mixture. All share one scaling."""
        if len({tuple(reader.column_use({}).targets) for reader, _ in parts}) > 1:
            raise ConfigError("The parts forecast other columns.\nGive all the same dataset.label.")
        columns = [reader.training_columns(train) for reader, train in parts]
        fits = features.fit_together(columns, "dataset.columns")
        return [reader.fitted_with(fits) for reader, _ in parts]

    def fitted_with(self, fits: list[features.ColumnFit]) -> Fitted:
        return {
            "label": self._targets,
            "window": self._window,
            "horizon": self._horizon,
            "dates": self._steps.has_dates,
            "spacing": self._steps.spacing,
            "columns": fits,
            "styles": self._sheet.styles(),
        }

    def _paired(self, fitted: Fitted) -> list[tuple[Parsed, features.ColumnFit]]:
        """Each column with its fit, in the fitted order. A mixture uses its first part's order."""
        by_name = {column.name: column for column in self._columns}
        return [(by_name[self._sheet.find("", fit["name"])], fit) for fit in fitted["columns"]]

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        rows, places = self._steps.rows, self.timeline.places
        past = np.empty((len(rows), len(self._columns)), np.float32)
        for into, (column, fit) in zip(past.T, self._paired(fitted), strict=True):
            into[:] = features.numbers(column, fit)[0][rows]
        starts = np.where(self._has_label, places, len(rows))
        return ArrayDataset(
            past=Sliding(past, places - self._window, self._window),
            label=Sliding(self._padded_targets(), starts, self._horizon),
        )

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return {
            "past": FieldSpec("input", "series", (self._window, len(self._columns))),
            "label": FieldSpec("target", "label"),
        }

    def places(self) -> dict[str, Sequence[Cell]]:
        """Each window's last row, series and time. Its forecast is for the steps after that."""
        rows, sheet = self._steps.rows[self.timeline.places - 1], self._sheet
        in_files = sheet.origins().places() if self.files else {}
        found = {name: np.array(each, object)[rows] for name, each in in_files.items()}
        for place, names in (("series", self._by), ("after", self._time)):
            if names:
                texts = (sheet.text(name).take(rows).to_pylist() for name in names)
                found[place] = np.array([" ".join(each) for each in zip(*texts)], object)
        return {name: each.tolist() for name, each in found.items()}

    def readable(self, row: int) -> dict[str, str]:
        last = self._steps.rows[self.timeline.places[row] - 1]
        names = [*self._by, *self._time]
        return {name: self._sheet.cell(name, last) for name in names}

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        return [
            {"name": column.name, "kind": column.kind, "missing": int(column.gaps.sum())}
            | {"unseen": {}, "fitted": features.in_words(fit)}
            for column, fit in self._paired(fitted)
        ]
