"""Fitting the field `features` to rows that are too many for memory, from a sample of them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from datamod.aliases import State
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.rows.base import Block, Rows, marks_of
from datamod.datasets.tables.features import Parsed
from datamod.datasets.tables.infer.numbers import TEXT
from datamod.datasets.tables.io.sheet import Sheet
from datamod.datasets.tables.select import (
    MAX_CATEGORIES,
    FeatureParser,
    Kinds,
    columns_in,
    require_few_categories,
)
from datamod.indices import Indices, rows_digest
from datamod.randomness.permutations import uniform

SAMPLED_ROWS = 200_000  # medians and scales come from about this many random training rows
_SAMPLED = 2  # in `marks`, a sampled row; 1 is any other training row, and 0 is held out


@dataclass
class _SeenValues:
    """One column's training rows so far: counts of its texts, or sampled numbers and extremes."""

    name: str
    kinds: set[str] = field(default_factory=set)
    held_out_kinds: set[str] = field(default_factory=set)  # of blocks with no training value
    words: Counter[str] = field(default_factory=Counter)
    samples: dict[int, np.ndarray] = field(default_factory=dict)  # by their blocks' first rows
    extremes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    gaps: int = 0

    @property
    def sample(self) -> np.ndarray:
        return np.concatenate([self.extremes[:0], *map(self.samples.get, sorted(self.samples))])

    def add(self, whole: Parsed, start: int, marks: np.ndarray) -> None:
        column = whole._replace(stored=whole.stored[marks > 0])
        self.gaps += int(column.gaps.sum())
        if column.gaps.all():
            if not whole.gaps.all():
                self.held_out_kinds.add(whole.kind)
            return
        self.kinds.add(column.kind)
        if column.kind == "categorical":
            counts = np.bincount(column.stored[~column.gaps]).tolist()
            self.words.update({word: n for word, n in zip(column.words, counts) if n})
        else:
            self.add_numbers(column.kind, start, whole.stored[marks == _SAMPLED], column.stored)

    def add_numbers(self, kind: str, start: int, sample: np.ndarray, every: np.ndarray) -> None:
        self.samples[start] = sample
        self.extremes = _extremes(Parsed(self.name, kind, np.r_[self.extremes, every]))

    def kind(self, styles: State) -> Any:
        """The column's kind. If its texts are numbers or dates, `styles` gains their format."""
        kinds = self.kinds or self.held_out_kinds
        if len(kinds) != 1:
            return "categorical"
        if not self.words:
            return next(iter(kinds))
        share = min(SAMPLED_ROWS / self.words.total(), 1)
        repeats = np.ceil(np.array([*self.words.values()]) * share).astype(np.int64)
        texts = pa.array(list(self.words), TEXT).take(np.arange(len(repeats)).repeat(repeats))
        sheet = Sheet.of(pa.table({self.name: texts}), lambda row: "A row")
        (column,) = columns_in(FeatureParser({self.name: None}, {}).parse(sheet))
        styles |= sheet.styles()
        return column.kind

    def column(self, kind: str) -> Parsed:
        if kind == "categorical":
            require_few_categories(self.name, len(self.words))
            return Parsed(self.name, kind, np.arange(len(self.words)), words=sorted(self.words))
        column = Parsed(self.name, kind, self.sample)
        # The sample may have missed the few rows in which a column differs.
        if kind == "date" or (kind == "numeric" and len(_extremes(column)) < len(self.extremes)):
            return column._replace(stored=np.r_[column.stored, self.extremes])
        return column


class _SeenColumns(dict[str, _SeenValues]):
    """The `FitTally` of all the features' columns. It is full once one has too many words."""

    name: ClassVar[str] = "features 1"

    def __missing__(self, name: str) -> _SeenValues:
        return self.setdefault(name, _SeenValues(name))

    @property
    def is_full(self) -> bool:
        return any(len(each.words) > MAX_CATEGORIES for each in [*self.values()])

    def add(self, block: Block, marks: np.ndarray) -> None:
        for column in columns_in(block.parsed):
            self[column.name].add(column, block.start, marks)

    def entry(self) -> Entry:
        arrays, meta = dict[str, np.ndarray](), {}
        for name, each in self.items():
            arrays |= {f"sample/{name}": each.sample, f"extremes/{name}": each.extremes}
            kinds = sorted(each.kinds), sorted(each.held_out_kinds)
            meta[name] = [*kinds, dict(sorted(each.words.items())), each.gaps]
        return Entry(arrays, meta)

    def join(self, start: int, entry: Entry) -> None:
        for name, (kinds, held_out_kinds, words, gaps) in entry.meta.items():
            seen = self[name]
            seen.kinds.update(kinds)
            seen.held_out_kinds.update(held_out_kinds)
            seen.words.update(words)
            seen.gaps += gaps
            if len(extremes := entry.arrays[f"extremes/{name}"]):
                kind = next(kind for kind in kinds if kind != "categorical")
                seen.add_numbers(kind, start, entry.arrays[f"sample/{name}"], extremes)


def sample_of_blocks(
    rows: Rows, parser: FeatureParser, train: Indices
) -> tuple[list[Parsed], FeatureParser, dict[str, int]]:
    """Each column's values to fit on, a parser for all blocks, and the missing-value counts.

    Text of no declared kind is first gathered as words. If they spell numbers or dates, the pass
    starts again.
    """

    def marks(start: int, stop: int) -> np.ndarray:
        found = marks_of(train, start, stop)
        own = np.flatnonzero(found)
        found[own[uniform(0, start + own) < SAMPLED_ROWS / max(len(train), 1)]] = _SAMPLED
        return found

    def build(draft: Draft) -> dict[str, object]:
        seen = rows.tallied(replace(parser, keeps_text=True), _SeenColumns, marks)
        styles = dict(parser.styles)
        kinds: Kinds = {n: kind or seen[n].kind(styles) for n, kind in parser.kinds.items()}
        if seen.is_full or any(seen[name].kinds - {kind} for name, kind in kinds.items()):
            for name in (name for name, kind in kinds.items() if kind == "categorical"):
                require_few_categories(name, len(seen[name].words))
            seen = rows.tallied(parser.fixed(kinds, styles), _SeenColumns, marks)
        columns = [seen[name].column(str(kind)) for name, kind in kinds.items()]
        for number, column in enumerate(columns):
            draft.save(str(number), column.stored)
        about = [[each.name, each.kind, each.words, seen[each.name].gaps] for each in columns]
        return {"columns": about, "styles": styles}

    entry = rows.remember("features", {"of": parser.identity, "rows": rows_digest(train)}, build)
    columns, gaps = [], {}
    for number, (name, kind, words, count) in enumerate(entry.meta["columns"]):
        columns.append(Parsed(name, kind, np.asarray(entry.arrays[str(number)]), words=words))
        gaps[name] = count
    fixed: Any = {column.name: column.kind for column in columns}
    return columns, parser.fixed(fixed, entry.meta["styles"]), gaps


def _extremes(column: Parsed) -> np.ndarray:
    numbers = column.numbers
    if np.isnan(numbers).all():
        return column.stored[:0]
    return np.unique(column.stored[[np.nanargmin(numbers), np.nanargmax(numbers)]])
