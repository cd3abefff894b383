"""Rows as a table's features, as dataset=table gives them, fitted in one pass of bounded memory."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.shards.fetch.records import Cells
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import ShardRecord
from datamod.datasets.shards.keys import as_text, column_as_text
from datamod.datasets.tables import features
from datamod.datasets.tables.features import ColumnFit, Parsed
from datamod.datasets.tables.infer.arrow_types import plain
from datamod.datasets.tables.infer.columns import Spelling, kind_of, typed
from datamod.datasets.tables.infer.numbers import TEXT, Style, Unclear
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.select import MAX_CATEGORIES, is_id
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
SAMPLED_ROWS = 200_000  # a median and a scale are those of this many, from all over the data


def read_spelled(texts: pa.Array, kind: Any, style: Style) -> pa.Array:
    """Text as dataset=table reads it: as `kind`, or else as what it looks like."""
    return typed(texts.cast(TEXT), kind, Spelling(None, None, frozenset(), None), style)


def parsed(name: str, kind: str, column: Any, style: Mapping[str, Any] | None) -> Parsed:
    """`style` says how the column is written, if it holds numbers or dates as text."""
    try:
        if style is not None and _has_text(column):
            texts = _texts(column)
            column = pa.chunked_array([read_spelled(texts, kind, Style(**style))])
        if kind == "categorical":
            encoded = _texts(column).dictionary_encode()
            words = encoded.dictionary.to_pylist()
            codes = encoded.indices.to_numpy().astype(np.int64)
            if "" in words:
                codes[codes == words.index("")] = -1
            return Parsed(name, kind, codes, words=words)
        values = plain(pa.chunked_array([column]) if isinstance(column, list) else column)
        values = values.cast(pa.timestamp("us") if kind == "date" else pa.float64(), safe=False)
    except Unclear as error:
        raise _unclear(name, texts, error) from None
    except pa.ArrowException as error:
        raise ConfigError(
            f"the column {name} is not all {kind} ({error}).\nMend it, or read it as categories "
            f"with {list_override('dataset.categorical', [name])}"
        ) from None
    return Parsed(name, kind, values.to_numpy().view(np.int64))


def _texts(column: Any) -> pa.Array:
    is_list = isinstance(column, list)
    return pa.array(map(as_text, column), TEXT) if is_list else column_as_text(column)


def _has_text(column: Any) -> bool:
    return str in map(type, column) if isinstance(column, list) else plain(column[:0]).type == TEXT


def _unclear(name: str, texts: pa.Array, error: Unclear) -> ConfigError:
    return ConfigError(
        f"{texts[error.place].as_py()[:60]!r} in the column {name} {error.fault}.\nMend it, or "
        f"read the column as categories with {list_override('dataset.categorical', [name])}"
    )


def fit_table(
    store: ShardStore,
    kinds: Mapping[str, str],
    undecided: Collection[str],
    may_be_ids: Collection[str],
    train: Indices | RowSet,
    draft: Draft,
) -> dict[str, Any]:
    """The fitted `columns`, their `gaps` and `styles`. The draft gets the values that were fitted.

    Categories and extremes are of all the training rows. The `undecided` columns hold text, and
    are categories unless that spells numbers or dates. Then the pass starts again. Those that
    `may_be_ids` are left out if they are ids.
    """
    kinds, styles = dict(kinds), dict[str, Any]()
    while True:
        sampled, seen, gaps = _gather(store, kinds, styles, train)
        is_whole = max(map(len, seen.values())) <= MAX_CATEGORIES
        ids = [n for n in may_be_ids if n in kinds and is_id(n, _values(sampled[n], seen[n]))]
        kinds = {name: kind for name, kind in kinds.items() if name not in ids}
        if not kinds:
            raise ConfigError(
                f"The shards have only ids to learn from: {', '.join(ids)}.\n"
                "Check dataset.drop, or name them in dataset.columns."
            )
        still_text = (name for name in undecided if name in kinds and name not in styles)
        spelled = {name: found for name in still_text if (found := _spelling(name, seen[name]))}
        for name, (kind, style) in spelled.items():
            kinds[name], styles[name] = kind, asdict(style)
        if not spelled and (is_whole or not ids):
            break
    for name in kinds:
        if len(seen[name]) > MAX_CATEGORIES:
            raise ConfigError(
                f"The column {name} has over {MAX_CATEGORIES:,} categories, which is the limit."
                f"\nLeave it out with {list_override('dataset.drop', [name])}"
            )
    fits = []
    for number, (name, kind) in enumerate(kinds.items()):
        column = _to_fit(name, kind, sampled[name], seen[name])
        draft.save(str(number), column.stored)
        fits.append(features.fit(column, np.arange(len(column.stored))))
    return {"columns": fits, "gaps": [gaps[name] for name in kinds], "styles": styles}


def fitted_values(entry: Entry) -> list[Parsed]:
    """Each column with the values from which `fit_table` has learnt."""
    columns = []
    for number, fit in enumerate(entry.meta["columns"]):
        words, stored = fit.get("categories", []), np.asarray(entry.arrays[str(number)])
        stored = np.arange(len(words)) if fit["kind"] == "categorical" else stored
        columns.append(Parsed(fit["name"], fit["kind"], stored, words=words))
    return columns


def _gather(
    store: ShardStore, kinds: Mapping[str, str], styles: Mapping[str, Any], train: Indices | RowSet
) -> tuple[dict[str, list[np.ndarray]], dict[str, Any], dict[str, int]]:
    """Of each column: a sample, its extremes or the count of each word, and its number of gaps.

    It ends early once a column has too many words.
    """
    bounds = store.blocks.bounds
    firsts, share = count_below(train, bounds), SAMPLED_ROWS / len(train)

    def look(block: int) -> Iterator[tuple[Any, Any, int]]:
        cells, rows = store.cells(block), train[firsts[block] : firsts[block + 1]]
        own, is_sampled = rows - bounds[block], uniform(0, rows) < share
        for name, kind in kinds.items():
            column = parsed(name, kind, cells[name], styles.get(name))
            column = column._replace(stored=column.stored[own])
            if kind == "categorical":
                counts = np.bincount(column.stored[~column.gaps]).tolist()
                values: Any = {word: n for word, n in zip(column.words, counts) if n}
            else:
                values = _extremes(column)
            yield column.stored[is_sampled], values, int(column.gaps.sum())

    sampled: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
    seen: dict[str, Any] = {n: Counter() if k == "categorical" else set() for n, k in kinds.items()}
    gaps = dict.fromkeys(kinds, 0)
    blocks = np.flatnonzero(np.diff(firsts)).tolist()
    for found in store.pass_over("Fitting the columns", lambda block: list(look(block)), blocks):
        for (name, kind), (sample, values, count) in zip(kinds.items(), found):
            gaps[name] += count
            seen[name].update(values)
            if kind != "categorical":
                sampled[name].append(sample)
                seen[name] = _extremes(Parsed(name, kind, np.array([*seen[name]], np.int64)))
        if max(map(len, seen.values())) > MAX_CATEGORIES:
            break
    return sampled, seen, gaps


def _values(sampled: list[np.ndarray], seen: Any) -> pa.Array:
    """Enough of a column to tell whether its values are whole, and whether any comes twice."""
    if isinstance(seen, Counter):
        return pa.array([*seen, *(word for word, count in seen.most_common(1) if count > 1)], TEXT)
    numbers = pa.array(np.concatenate(sampled).view(np.float64), from_pandas=True)
    with suppress(pa.ArrowInvalid):
        return numbers.cast(pa.int64())
    return numbers


def _spelling(name: str, words: Counter[str]) -> tuple[str, Style] | None:
    """The kind that the words spell and how they are written, if they are numbers or dates."""
    repeats = np.ceil(np.array([*words.values()]) * min(SAMPLED_ROWS / max(words.total(), 1), 1))
    texts = pa.array(list(words), TEXT).take(np.arange(len(words)).repeat(repeats.astype(np.int64)))
    try:
        kind = kind_of(read_spelled(texts, None, style := Style()))
    except Unclear as error:
        raise _unclear(name, texts, error) from None
    return (kind, style) if kind in ("numeric", "date") else None


def _extremes(column: Parsed) -> set[int]:
    numbers = column.numbers
    if np.isnan(numbers).all():
        return set()
    return set(column.stored[[np.nanargmin(numbers), np.nanargmax(numbers)]].tolist())


def _to_fit(name: str, kind: str, sampled: list[np.ndarray], seen: Any) -> Parsed:
    if kind == "categorical":
        column = Parsed(name, kind, np.arange(len(seen)), words=sorted(seen))
    else:
        column = Parsed(name, kind, np.concatenate(sampled))
        # The sample may have missed the few rows in which a column differs.
        if kind == "date" or (kind == "numeric" and len(_extremes(column)) < len(seen)):
            column = column._replace(stored=np.r_[column.stored, np.array(sorted(seen), np.int64)])
    return column


@dataclass(frozen=True)
class TableCodec:
    """A row is its categories' codes and then its numbers."""

    fits: list[ColumnFit]
    styles: Mapping[str, Any]  # of the columns that hold numbers or dates as text

    @property
    def identity(self) -> Any:
        return json.dumps([self.fits, self.styles])

    @cached_property
    def code_counts(self) -> tuple[int, ...]:
        return tuple(len(f["categories"]) + 1 for f in self.fits if f["kind"] == "categorical")

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        width = len(self.code_counts) + sum(map(features.width, self.fits))
        rows = np.empty((len(cells[self.fits[0]["name"]]), width), np.int32)
        codes = iter(rows.T)
        numbers = iter(rows.view(np.float32).T[len(self.code_counts) :])
        for fit in self.fits:
            name = fit["name"]
            column = parsed(name, fit["kind"], cells[name], self.styles.get(name))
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
