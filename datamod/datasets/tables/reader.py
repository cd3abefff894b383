"""dataset=table: each row as numeric features, category codes and a label."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.cache import arrays_of
from datamod.datasets.column_names import Names, listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.tables import features, select
from datamod.datasets.tables.features import Parsed
from datamod.datasets.tables.io.files import search_root, table_files
from datamod.datasets.tables.io.lakes.partitions import partition_names
from datamod.datasets.tables.io.read import read_sheet
from datamod.datasets.tables.io.sheet import DECLARING, Sheet, abridged
from datamod.datasets.tables.sheet_reader import SheetReader
from datamod.epoch.splits import Parts
from datamod.indices import Indices
from datamod.sources import ArrayDataset

if TYPE_CHECKING:
    from datamod.config.schema.tables import TableOptions


class TableReader(SheetReader):
    _option: "TableOptions"
    settled = ("columns", "drop", *DECLARING)

    def __init__(self, option: "TableOptions", context: ReadContext) -> None:
        self._option, self._context = option, context
        self._files = table_files(option.path)
        entry = arrays_of(
            option.cache,
            "table",
            option.path or "",
            self._files,
            _cache_key(option, context, self._files),
            lambda: select.parse(self._sheet, option, context),
        )
        self._adopt(entry, self._files)
        self._cells = entry.arrays["cells"]
        if context.fitted:
            self.notes += abridged(self._unseen(context.fitted) + self._far(context.fitted))

    def _read_sheet(self) -> Sheet:
        return read_sheet(self._files, self._option, self._context)

    @property
    def _columns(self) -> list[Parsed]:
        pairs = zip(self._meta["columns"], np.asarray(self._cells))
        return [Parsed(stored=stored, **column) for column, stored in pairs]

    def column(self, key: str, name: str) -> np.ndarray:
        name = Names(self.column_names).find(key, name)
        # A feature is at hand, so that a cached table is not read again for split.by.
        column = next((column for column in self._columns if column.name == name), None)
        if column is None or column.kind == "boolean":
            return self._sheet.column(key, name)
        if column.kind == "categorical":
            if column.words and all(word.isdecimal() for word in column.words):
                return self._sheet.column(key, name)  # long numbers keep their order
            return np.array([*column.words, None], object)[column.stored]
        if column.kind == "date":
            return np.array(column.stored.view("datetime64[us]"))
        values = column.stored.view(np.float64)
        if column.is_whole and (np.abs(values) >= 2**53).any():
            return self._sheet.column(key, name)
        return values.astype(np.int64 if column.is_whole and not column.gaps.any() else float)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        inputs = [column["name"] for column in self._meta["columns"]]
        return ColumnUse.of(self.column_names, inputs, listed(self._meta["label"]))

    def training_columns(self, train: Indices) -> list[Parsed]:
        """Each feature, with only the values that `fit` learns from."""
        return [column._replace(stored=column.stored[train]) for column in self._columns]

    def fit(self, rows: Indices) -> Fitted:
        columns = [features.fit(column, rows) for column in self._columns]
        return {"label": self._meta["label"], "columns": columns, "styles": self._meta["styles"]}

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        self.release()  # the split is made, and the text is larger than the arrays
        fits = fitted["columns"]
        numeric = np.empty((self.size, sum(map(features.width, fits))), np.float32)
        categorical = np.empty((self.size, len(_code_counts(fitted))), np.int64)
        numbers_into, codes_into = iter(numeric.T), iter(categorical.T)
        for column, fit in zip(self._columns, fits, strict=True):
            if column.kind == "categorical":
                next(codes_into)[:] = features.codes(column, fit)
            else:
                for feature in features.numbers(column, fit):
                    next(numbers_into)[:] = feature
        label = {"label": self.labels.values} if self.labels else {}
        return ArrayDataset(
            features=ArrayDataset(numeric=numeric, categorical=categorical), **label
        )

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        spec = FieldSpec("input", "table", codes=_code_counts(fitted))
        return input_and_label("features", spec, self.label)

    def readable(self, row: int) -> dict[str, str]:
        return {name: self._sheet.cell(name, row) for name in self.column_names}

    def _unseen(self, fitted: Fitted) -> list[str]:
        return [
            f"The column {line['name']} has a category that training has not seen in {count:,} of "
            f"{self.size:,} rows ({count / self.size:.0%})."
            for line in self.summary(fitted, {"all": np.arange(self.size)})
            if (count := line["unseen"].get("all"))
        ]

    def _far(self, fitted: Fitted) -> list[str]:
        pairs = zip(self._columns, fitted["columns"])
        return [note for column, fit in pairs for note in features.far_values(column, fit)]

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        lines = []
        for column, fit in zip(self._columns, fitted["columns"]):
            gaps, unseen = column.gaps, {}
            if column.kind == "categorical":
                is_new = (features.codes(column, fit) == 0) & ~gaps
                unseen = {part: int(is_new[rows].sum()) for part, rows in parts.items()}
            line = {"name": column.name, "kind": column.kind, "missing": int(gaps.sum())}
            lines.append(line | {"unseen": unseen, "fitted": features.in_words(fit)})
        return lines


def _code_counts(fitted: Fitted) -> tuple[int, ...]:
    fits = (fit for fit in fitted["columns"] if fit["kind"] == "categorical")
    return tuple(len(fit["categories"]) + 1 for fit in fits)


def _cache_key(option: "TableOptions", context: ReadContext, files: list[Path]) -> dict[str, Any]:
    keys = {field.name for field in dataclasses.fields(option)} - {"path", "cache", "fitted"}
    fitted = context.fitted
    several = {"several": context.several} if context.several else {}
    return {key: repr(getattr(option, key)) for key in keys} | {
        **several,
        "version": select.VERSION,
        "partitions": partition_names(files, search_root(option.path)),
        "reserved": sorted(map(repr, context.reserved)),
        "predicts": context.predicts,
        "styles": fitted and fitted["styles"],
        "classes": context.classes,
        "fitted": fitted and [fitted["label"], [(c["name"], c["kind"]) for c in fitted["columns"]]],
    }
