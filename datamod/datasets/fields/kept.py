"""Choosing the kind of field for a column in dataset.keep."""

import numpy as np

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.rows.base import Rows
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError

LONG_NUMBERS = {"kind": "raw", "numeric": True}
_EXACT_IN_FLOAT32 = 2**24


class _Numbers:
    """A parser that tells whether a block has only numbers, and any that float32 would round."""

    identity = 1

    def __init__(self, name: str) -> None:
        self.columns = [name]

    def parse(self, cells: Sheet) -> Entry:
        try:
            values = cells.values(self.columns[0])
        except ConfigError:  # words among the numbers
            return Entry({}, {"found": "other"})
        if values.null_count == len(values):
            return Entry({}, {"found": "gaps"})
        if kind_of(values) not in ("numeric", "boolean"):
            return Entry({}, {"found": "other"})
        sizes = np.abs(values.cast("float64", safe=False).to_numpy(zero_copy_only=False))
        is_long = (sizes[np.isfinite(sizes)] > _EXACT_IN_FLOAT32).any()
        return Entry({}, {"found": "long" if is_long else "short"})


def kept_keys(rows: Rows, name: str) -> dict[str, object]:
    """The keys of a `number` field, or of a `raw` one for text or ids that float32 would round."""

    def look(_: Draft) -> dict[str, object]:
        found = set()
        for block in rows.parsed(_Numbers(name)):
            found.add(block.parsed.meta["found"])
            if "other" in found:
                return {"kind": "raw"}
        return LONG_NUMBERS if "long" in found else {"kind": "number"}

    if not rows.holds_numbers(name):
        return {"kind": "raw"}
    meta = rows.remember("kept", {"column": name}, look).meta
    return {key: meta[key] for key in LONG_NUMBERS if key in meta}
