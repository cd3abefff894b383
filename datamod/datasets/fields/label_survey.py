"""Finding the label's classes in rows that are too many for memory, such as shards.

Each block is reduced to its distinct labels. These are put into one small table, from which
`labels_in` infers the classes as it does for a table in memory. The result is the label's *state*:
its `classes`, or None for regression, and under `several` the details of a multi-label target.
"""

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.rows.base import Rows
from datamod.datasets.tables.infer.numbers import TEXT
from datamod.datasets.tables.io.sheet import Sheet, class_field
from datamod.datasets.tables.labels import labels_in, state_of
from datamod.datasets.tables.several_labels import MAX_TAGS, tags_in
from datamod.errors import ConfigError

_MAX_VALUES = 100_000  # with more distinct numbers, a label is taken for a regression target
_MAX_CLASSES = 1_000_000


class _DistinctCells:
    """A parser that finds a block's distinct labels or tags, or a multi-column label's state."""

    def __init__(self, columns: list[str], keys: LabelKeys) -> None:
        self.columns, self._keys = columns, keys
        self.identity = [1, keys.separator]  # for caches: a version, and what `parse` depends on

    def parse(self, cells: Sheet) -> Entry:
        name = self.columns[0]
        if len(self.columns) > 1 or pa.types.is_fixed_size_list(cells.raw(name).type):
            return Entry({}, {"state": state_of(labels_in(cells, self.columns, self._keys))})
        if self._keys.separator or cells.holds_lists(name):
            tags = tags_in(cells, name, self._keys.separator)[0]
            return Entry({}, {"tags": tags.unique().to_pylist()})
        raw = cells.raw(name)
        if not (pa.types.is_integer(raw.type) or raw.type in (pa.float64(), pa.bool_())):
            raw = cells.text(name)
        encoded = raw.dictionary_encode(null_encoding="encode")
        words = [None if word != word else word for word in encoded.dictionary.to_pylist()]
        meta = {"words": words, "names": cells.class_names.get(name)}
        return Entry({"codes": np.asarray(encoded.indices)}, meta)


def survey(
    rows: Rows, columns: list[str], keys: LabelKeys, saved: State | None
) -> tuple[State, State]:
    """The label's state and number formats (styles), with which any block can be read alone."""
    if saved is not None and (saved["classes"] or saved["several"]):
        return saved, {}
    if saved is not None:  # a saved regression target, of which only the formats are still needed
        keys = LabelKeys(num_classes=0)

    def build(draft: Draft) -> dict[str, object]:
        sheet, state = _distinct(rows, columns, keys)
        if sheet is not None:
            state = state_of(labels_in(sheet, columns, keys, saved))
        styles = sheet.styles() if sheet is not None and not state["classes"] else {}
        return {"state": state, "styles": styles}

    settings = {"columns": columns, "keys": [keys.num_classes, keys.separator, keys.as_written]}
    meta = rows.remember("classes", settings, build).meta
    return saved or meta["state"], meta["styles"]


def _distinct(rows: Rows, columns: list[str], keys: LabelKeys) -> tuple[Sheet | None, State]:
    """A short sheet with each distinct label of the rows; or else None and the label's state."""
    train = None if rows.parts is None else rows.parts["train"]
    in_training: dict[Cell, bool] = {}  # for each distinct cell, whether a training row has it
    state: State = {}
    for block in rows.parsed(_DistinctCells(columns, keys)):
        meta = block.parsed.meta
        if "state" in meta:  # if any block is a regression target, the whole label is
            is_quantity = not meta["state"]["classes"] and not _is_multilabel(meta["state"])
            state = meta["state"] if is_quantity or not state else state
            continue
        words = meta["tags"] if "tags" in meta else meta["words"]
        in_training |= {word: train is None for word in words if word not in in_training}
        if train is not None and "words" in meta:
            for code in np.unique(block.parsed.arrays["codes"][block.among(train)]):
                in_training[words[code]] = True
        if len(in_training) > (MAX_TAGS if "tags" in meta else _MAX_CLASSES):
            break
        if len(in_training) > _MAX_VALUES and not keys.num_classes and _has_numbers(words):
            return None, {"classes": None, "several": None}
    if state:
        return None, state
    if "tags" in meta:
        return Sheet.of(pa.table({columns[0]: [list(in_training)]})), {}
    if len(in_training) > _MAX_CLASSES and keys.num_classes != 0:
        raise ConfigError(
            f"dataset.label={columns[0]} has over {_MAX_CLASSES:,} values, which is too many for "
            "classes.\nChoose another column, or set dataset.num_classes=0 for quantities."
        )
    return _sheet_of(columns[0], in_training, rows.size, meta["names"]), {}


def _is_multilabel(state: State) -> bool:
    return bool(state["several"] and state["several"]["multilabel"])


def _has_numbers(words: list[Cell]) -> bool:
    return any(isinstance(word, int | float) for word in words)


def _sheet_of(
    name: str, in_training: dict[Cell, bool], size: int, names: list[Cell] | None
) -> Sheet:
    """A table of the distinct labels, in which those that training lacks are the test part.

    Each label comes at least twice, as far as `size` allows, because numbers that never repeat are
    taken for a regression target.
    """
    count = min(size, 2 * len(in_training) + 2)
    order = np.resize(np.arange(len(in_training)), count)
    try:
        cells = pa.array(list(in_training)).take(order)
    except pa.ArrowException:  # numbers in some blocks, and text in others
        cells = pa.array([None if c is None else str(c) for c in in_training], TEXT).take(order)
    field = class_field(name, names, cells.type) if names else pa.field(name, cells.type)
    held_out = np.flatnonzero(~np.array(list(in_training.values()))[order])
    table = pa.table([cells], schema=pa.schema([field]))
    return Sheet.of(table, lambda row: "A row", parts={"test": held_out})
