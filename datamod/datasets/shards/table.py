"""Rows as a table's features, as dataset=table gives them, fitted in one pass of bounded memory."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.shards.fetch.records import Cells
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import ShardRecord
from datamod.datasets.shards.keys import as_text, column_as_text
from datamod.datasets.tables import features
from datamod.datasets.tables.features import ColumnFit, Parsed
from datamod.datasets.tables.infer.arrow_types import plain
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.select import MAX_CATEGORIES
from datamod.errors import ConfigError
from datamod.indices import Indices, RowSet, count_below
from datamod.randomness.permutations import uniform

FEATURE_KINDS = {
    "integer": "numeric",
    "float": "numeric",
    "boolean": "boolean",
    "date": "date",
    "text": "categorical",
}
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[-+\d.,/: eETZ]*|.*\b[A-Z][a-z]{2}.*\b\d{4}\b.*")
SAMPLED_ROWS = 200_000  # a median and a scale are those of this many, from all over the data


def parsed(name: str, kind: str, column: Any) -> Parsed:
    try:
        if kind == "categorical":
            is_list = isinstance(column, list)
            texts = pa.array(map(as_text, column)) if is_list else column_as_text(column)
            encoded = texts.dictionary_encode()
            words = encoded.dictionary.to_pylist()
            codes = encoded.indices.to_numpy().astype(np.int64)
            if "" in words:
                codes[codes == words.index("")] = -1
            return Parsed(name, kind, codes, words=words)
        values = plain(pa.chunked_array([column]) if isinstance(column, list) else column)
        values = values.cast(pa.timestamp("us") if kind == "date" else pa.float64(), safe=False)
    except pa.ArrowException as error:
        raise ConfigError(
            f"the column {name} is not all {kind} ({error}).\nMend it, or read it as categories "
            f"with {list_override('dataset.categorical', [name])}"
        ) from None
    return Parsed(name, kind, values.to_numpy().view(np.int64))


def fit_table(
    store: ShardStore, kinds: Mapping[str, str], train: Indices | RowSet
) -> dict[str, Any]:
    """The `columns` and their `gaps`. Categories and extremes are of all the training rows."""
    bounds = store.blocks.bounds
    firsts, share = count_below(train, bounds), SAMPLED_ROWS / len(train)

    def look(block: int) -> Iterator[tuple[Any, Any, int]]:
        cells, rows = store.cells(block), train[firsts[block] : firsts[block + 1]]
        own, is_sampled = rows - bounds[block], uniform(0, rows) < share
        for name, kind in kinds.items():
            column = parsed(name, kind, cells[name])
            column = column._replace(stored=column.stored[own])
            if kind == "categorical":
                values: set[Any] = {column.words[n] for n in np.unique(column.stored) if n >= 0}
            else:
                values = _extremes(column)
            yield column.stored[is_sampled], values, int(column.gaps.sum())

    sampled: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
    seen: dict[str, Any] = {name: set() for name in kinds}
    gaps = dict.fromkeys(kinds, 0)
    blocks = np.flatnonzero(np.diff(firsts)).tolist()
    for found in store.pass_over("Fitting the columns", lambda block: list(look(block)), blocks):
        for (name, kind), (sample, values, count) in zip(kinds.items(), found):
            gaps[name] += count
            seen[name] |= values
            if kind != "categorical":
                sampled[name].append(sample)
                seen[name] = _extremes(Parsed(name, kind, np.array([*seen[name]], np.int64)))
            elif len(seen[name]) > MAX_CATEGORIES:
                raise ConfigError(
                    f"The column {name} has over {MAX_CATEGORIES:,} categories, which is the limit."
                    f"\nLeave it out with {list_override('dataset.drop', [name])}"
                )
    columns = [_fit(name, kind, sampled[name], seen[name]) for name, kind in kinds.items()]
    return {"columns": columns, "gaps": list(gaps.values())}


def category_notes(fits: list[ColumnFit], kinds: Mapping[str, str]) -> list[str]:
    """`kinds` are as stored. Text is not parsed here, as dataset=table would."""
    notes = []
    for fit in (fit for fit in fits if fit.get("categories") and kinds[fit["name"]] == "text"):
        words = fit["categories"][:1000]
        if 2 * len(alike := list(filter(_NUMBER_OR_DATE.fullmatch, words))) >= len(words):
            notes.append(
                f"The column {fit['name']} has text such as {alike[0]!r}, and is used as "
                f"{len(fit['categories']):,} categories. If it holds numbers or dates, store them "
                "as numbers or ISO dates, with null for a gap."
            )
    return notes


def _extremes(column: Parsed) -> set[int]:
    numbers = column.numbers
    if np.isnan(numbers).all():
        return set()
    return set(column.stored[[np.nanargmin(numbers), np.nanargmax(numbers)]].tolist())


def _fit(name: str, kind: str, sampled: list[np.ndarray], seen: set[Any]) -> ColumnFit:
    if kind == "categorical":
        column = Parsed(name, kind, np.arange(len(seen)), words=sorted(seen))
    else:
        column = Parsed(name, kind, np.concatenate(sampled))
        # The sample may have missed the few rows in which a column differs.
        if kind == "date" or (kind == "numeric" and len(_extremes(column)) < len(seen)):
            column = column._replace(stored=np.r_[column.stored, np.array(sorted(seen), np.int64)])
    return features.fit(column, np.arange(len(column.stored)))


@dataclass(frozen=True)
class TableCodec:
    """A row is its categories' codes and then its numbers."""

    fits: list[ColumnFit]

    @property
    def identity(self) -> Any:
        return json.dumps(self.fits)

    @cached_property
    def code_counts(self) -> tuple[int, ...]:
        return tuple(len(f["categories"]) + 1 for f in self.fits if f["kind"] == "categorical")

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        width = len(self.code_counts) + sum(map(features.width, self.fits))
        rows = np.empty((len(cells[self.fits[0]["name"]]), width), np.int32)
        codes = iter(rows.T)
        numbers = iter(rows.view(np.float32).T[len(self.code_counts) :])
        for fit in self.fits:
            column = parsed(fit["name"], fit["kind"], cells[fit["name"]])
            if column.kind == "categorical":
                next(codes)[:] = features.codes(column, fit)
            else:
                for feature in features.numbers(column, fit):
                    next(numbers)[:] = feature
        return np.full(len(rows), 4 * width), [rows.reshape(-1).view(np.uint8).data]

    def decode(self, record: bytes) -> ShardRecord:
        count = len(self.code_counts)
        numeric = np.frombuffer(record, np.float32, offset=4 * count).copy()
        categorical = np.frombuffer(record, np.int32, count).astype(np.int64)
        return {"features": {"numeric": numeric, "categorical": categorical}}
