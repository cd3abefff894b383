"""The field `features`: a table's columns as scaled numbers and category codes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamod.aliases import State
from datamod.config.schema.base import FieldName
from datamod.config.schema.files.tables import FeaturesKeys
from datamod.datasets.cache import Entry
from datamod.datasets.column_names import Names, listed
from datamod.datasets.fields.base import FieldContext, ParsedField
from datamod.datasets.fields.feature_sample import sample_of_blocks
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.rows.base import Rows
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables import features
from datamod.datasets.tables.features import Parsed
from datamod.datasets.tables.infer.plain_cells import store_plain, with_comma
from datamod.datasets.tables.io.raw_sheet import abridged
from datamod.datasets.tables.io.sheet import DECLARING, Sheet
from datamod.datasets.tables.select import FeatureParser, Kinds, columns_in
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.sources import ArrayDataset

if TYPE_CHECKING:
    from datamod.datasets.rows.records import RecordRows


class _Training(NamedTuple):
    field: "FeaturesField"
    rows: Indices


class FeaturesField(ParsedField[FeaturesKeys]):
    """Scales numbers and dates, and encodes categories as integers, fitted on the training rows.

    Its state has a fit for each of the `columns`. For rows that are not in memory, it also has the
    `styles`, which say how numbers and dates are written.
    """

    learns_inputs = True

    def __init__(self, options: FeaturesKeys, context: FieldContext) -> None:
        if context.saved is not None:
            _require_columns(context.rows, context.saved)
        super().__init__(options, context)
        self.columns = list(dict.fromkeys(self.columns))
        way_out = None if context.is_preset else f"Remove them from {context.key('columns')}."
        self._parser = FeatureParser(self._declared_kinds(), {}, way_out)
        self._gaps: dict[str, int] = {}  # missing training values by column, if not in memory
        if context.saved is not None:
            self._read_as(context.saved)
        if self.rows.is_held:
            self._parsed()  # so that its faults and notes come before the split
        if self.rows.is_held and context.saved is not None and not self.rows.is_request:
            self.notes += abridged(self._surprises(context.saved))

    def wanted(self) -> list[str]:
        if self.context.saved is None:
            return list(map(self.find, super().wanted()))
        return [fit["name"] for fit in self.context.saved["columns"]]

    def find(self, name: FieldName) -> str:
        return self.rows.names.find(self.context.key("columns"), name)

    def _declared_kinds(self) -> Kinds:
        kinds: Kinds = dict.fromkeys(self.columns)
        for key, kind in DECLARING.items() if self.context.saved is None else ():
            for given in listed(getattr(self.options, key)):
                name = Names(self.columns, "one of its columns").find(self.context.key(key), given)
                if kinds[name] not in (None, kind):
                    clash = f"the column {name} is declared both {kinds[name]} and {kind}"
                    raise ConfigError(conflict(clash, f"Remove it from {self.context.key(key)}"))
                kinds[name] = kind
        return kinds

    def _read_as(self, state: State) -> None:
        kinds = {self.find(fit["name"]): fit["kind"] for fit in state["columns"]}
        self._parser = self._parser.fixed(kinds, state.get("styles", {}))

    def _parsed(self) -> list[Parsed]:
        """The parsed columns. Only for rows that are held in memory."""
        (block,) = self.rows.parsed(self)
        return columns_in(block.parsed)

    @property
    def identity(self) -> object:
        return self._parser.identity

    def parse(self, cells: Sheet) -> Entry:
        return self._parser.parse(cells)

    def parse_records(self, rows: "RecordRows") -> Entry:
        """As `parse`, with a short cut for the columns whose cells are plain."""
        kinds, own = self._parser.kinds, self._parser.styles
        stored, columns = np.empty((len(kinds), rows.size), np.int64), []
        styles = {rows.names.get(name): each for name, each in (rows.fit()["styles"] | own).items()}
        for into, (name, kind) in zip(stored, kinds.items()):
            has_comma = styles.get(name, {}).get("decimal") == ","
            cells = rows.plain.get(name)
            column = cells and store_plain(cells, str(kind), rows.spelling, has_comma, into)
            if not column:
                if cells and kind == "numeric" and (has_comma or rows.spelling.decimal == ","):
                    rows.put(name, list(map(with_comma, cells)))
                parsed = self._parser.fixed({name: kind}, own).parse(rows.sheet_of([name]))
                (into[:],), (column,) = parsed.arrays["cells"], parsed.meta["columns"]
            columns.append({"name": name, **column})
        return Entry({"cells": stored}, {"columns": columns})

    def observe(self, train: Indices) -> _Training:
        return _Training(self, train)

    def training_columns(self, train: Indices, kinds: Kinds | None = None) -> list[Parsed]:
        """Each column with the values to learn from. `kinds` overrules what was inferred."""
        if kinds is not None:
            self._parser = self._parser.fixed(kinds, self._parser.styles)
        if self.rows.is_held:
            return [each._replace(stored=each.stored[train]) for each in self._parsed()]
        columns, self._parser, self._gaps = sample_of_blocks(self.rows, self._parser, train)
        return columns

    def fit(self, observed: Sequence[_Training]) -> State:
        """Fits each column. A column that is categorical in one part of a mixture is so in all."""
        parts = [field.training_columns(train) for field, train in observed]
        words = {column.name for part in parts for column in part if column.kind == "categorical"}
        for number, (field, train) in enumerate(observed):
            kinds: Any = {
                c.name: "categorical" if c.name in words else c.kind for c in parts[number]
            }
            if any(column.kind != kinds[column.name] for column in parts[number]):
                parts[number] = field.training_columns(train, kinds)
        state: State = {"columns": features.fit_together(parts, self.context.key("columns"))}
        styles = {name: each for field, _ in observed for name, each in field.styles.items()}
        return state | ({"styles": styles} if styles else {})

    @property
    def styles(self) -> State:
        return self._parser.styles

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        if not self.rows.is_held:
            self._read_as(state)
        return super().values(state)

    def _paired(self, columns: list[Parsed], state: State) -> list[tuple[Parsed, State]]:
        by_name = {column.name: column for column in columns}
        return [(by_name[self.find(fit["name"])], fit) for fit in state["columns"]]

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        size, fits = parsed.arrays["cells"].shape[1], state["columns"]
        numeric = np.empty((size, sum(map(features.width, fits))), np.float32)
        categorical = np.empty((size, len(_code_counts(state))), np.int64)
        numbers_into, codes_into = iter(numeric.T), iter(categorical.T)
        for column, fit in self._paired(columns_in(parsed), state):
            if column.kind == "categorical":
                codes = self.rows.once(f"{self.name}.{fit['name']}", partial(features.Codes, fit))
                next(codes_into)[:] = codes(column)
            else:
                for feature in features.numbers(column, fit):
                    next(numbers_into)[:] = feature
        return {self.name: ArrayDataset(numeric=numeric, categorical=categorical)}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {self.name: FieldSpec("input", Kind.TABLE, codes=_code_counts(state))}

    def summary(self, state: State, parts: Parts) -> list[dict[str, Any]]:
        lines = [
            {"name": fit["name"], "kind": fit["kind"], "missing": self._gaps.get(fit["name"], 0)}
            | {"unseen": {}, "fitted": features.in_words(fit)}
            for fit in state["columns"]
        ]
        pairs = self._paired(self._parsed(), state) if self.rows.is_held else []
        for line, (column, fit) in zip(lines, pairs):
            line["missing"] = int(column.gaps.sum())
            if column.kind == "categorical":
                is_new = (features.Codes(fit)(column) == 0) & ~column.gaps
                line["unseen"] = {part: int(is_new[rows].sum()) for part, rows in parts.items()}
        return lines

    def _surprises(self, state: State) -> list[str]:
        """Notes on values that are unlike those of a checkpoint's training."""
        size = self.rows.size
        notes = [
            f"The column {line['name']} has a category that training has not seen in {count:,} of "
            f"{size:,} rows ({count / size:.0%})."
            for line in self.summary(state, {"all": np.arange(size)})
            if (count := line["unseen"].get("all"))
        ]
        for column, fit in self._paired(self._parsed(), state):
            notes += features.far_values(column, fit)
        return notes


def _require_columns(rows: Rows, saved: State) -> None:
    names, trained = rows.names, [fit["name"] for fit in saved["columns"]]
    if lacking := [name for name in trained if names.get(name) is None]:
        raise ConfigError(
            f"The checkpoint was trained on the columns {', '.join(lacking[:10])}, which the "
            f"{'request' if rows.is_request else 'file'} lacks.\nAdd them; their cells may be "
            f"empty. It has: {', '.join(names.names[:30])}."
        )
    if len(set(map(names.get, trained))) < len(trained):
        raise ConfigError(
            "The checkpoint was trained on columns whose names differ only in case or spacing.\n"
            f"Write the header as in training: {', '.join(trained[:30])}."
        )


def _code_counts(state: State) -> tuple[int, ...]:
    fits = (fit for fit in state["columns"] if fit["kind"] == "categorical")
    return tuple(len(fit["categories"]) + 1 for fit in fits)
