"""Checks each column for missing values, and for values that training has not seen."""

import numpy as np

from datamod.indices import Indices
from datamod.inspection.checks.batches import FILL_IN, holds_not_finite, is_not_finite, leaves
from datamod.inspection.findings import CannotTell, Facts, override
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected, blocks
from datamod.sources.columns import Column
from datamod.sources.ragged import Flat

# Shares of unseen values: above the first they are a fault, and above the second a remark.
_MOSTLY, _NOTABLY = 0.5, 0.05
_GAPPY = 0.2  # the share of missing values above which a column gets a remark
_TRIED_ROWS = 8  # the size of the batch in which NaN is traced through the transforms


def describe_columns(inspected: Inspected) -> list[Facts]:
    """Returns a summary of each column.

    `unseen` is each held-out split's share of rows, or for text of tokens, with a value that was
    not seen when the column's encoding was fitted.
    """
    data = inspected.data
    if not (lines := data.reader.summary(data.fitted, inspected.rows)):
        return _array_columns(inspected)
    for line in lines:
        line["unseen"] = {
            split: amount if line["kind"] == "text" else amount / len(inspected.rows[split])
            for split, amount in line["unseen"].items()
            if split != "train" or data.is_restored
        }
        _judge(inspected, line, data.size, is_alone=len(lines) == 1)
    return lines


def _judge(inspected: Inspected, line: Facts, size: int, is_alone: bool) -> None:
    name, is_text = line["name"], line["kind"] == "text"
    drop = f"Leave it out with {override('dataset.drop', name)}."
    if is_alone and line["kind"] == "categorical":
        drop = "It is the only feature. If it holds text, use dataset=text."
    if line["missing"] > _GAPPY * size:
        message = f"{name!r} is empty in {line['missing']:,} of {size:,} rows."
        inspected.log.remark("missing_values", message, "" if is_text else drop)
    for split, share in line["unseen"].items():
        what = f"{share:.0%} of {split}'s {'tokens' if is_text else 'rows'}"
        message = f"In {name!r}, {what} have a value that was not fitted, and are read as unknown."
        way_out = "Raise dataset.vocab_size, or use a dataset.tokenizer." if is_text else drop
        if share > _MOSTLY:
            inspected.log.finding("mostly_unseen", message, way_out)
        elif share > _NOTABLY:
            inspected.log.remark("unseen_values", message, way_out)


def _array_columns(inspected: Inspected) -> list[Facts]:
    if not inspected.columns:
        data = inspected.data
        if data.reader.row_files() is not None and data.input.kind in ("image", "audio"):
            return []
        raise CannotTell("the samples are not arrays, so only the first batches were searched")
    floats = {
        name: each for name, each in inspected.columns.items() if "float" in str(each.kind[0])
    }
    rows = inspected.scanned_rows("missing values", sum(each.row_bytes for each in floats.values()))
    lines = []
    for name, column in inspected.columns.items():
        bad = _not_finite(name, column, rows) if name in floats else rows[:0]
        kind = str(column.kind[0]).removeprefix("torch.")
        lines.append({"name": name, "kind": kind, "missing": len(bad), "unseen": {}, "fitted": ""})
        if len(bad):
            message = (
                f"{name or 'The sample'!r} holds NaN or infinity in {len(bad):,} rows, such as "
                f"row {bad[0]}."
            )
            if not any(_reaches_model(inspected, split, name, bad) for split in inspected.splits):
                inspected.log.remark(
                    "missing_values", message, "See that a transform fills them in."
                )
            else:
                inspected.log.finding("not_finite", message, FILL_IN)
                inspected.not_finite_columns.add(name)
    return lines


def _reaches_model(inspected: Inspected, split: str, name: str, bad: Indices) -> bool:
    """Returns whether the `bad` rows' NaN or infinity survives the transforms and the collate."""
    if not len(positions := np.flatnonzero(np.isin(inspected.rows[split], bad))):
        return False
    if not any(inspected.factory.stages(split)) and inspected.settings.collate.name != "custom":
        return True
    with inspected.log.reading("missing values"):
        # Repeat rows to fill the batch: a transform that mixes rows may refuse a single row.
        batch = inspected.batch_of(np.resize(positions, _TRIED_ROWS), split)
        return holds_not_finite(name, dict(leaves(batch)).get(name, batch))
    return False


def _not_finite(name: str, column: Column, rows: Indices) -> Indices:
    found = [rows[:0]]
    for block in blocks(rows, column.row_bytes):
        taken = column.take(block)
        is_ragged = isinstance(taken, Flat)
        if (bad := is_not_finite(name, as_array(taken.values if is_ragged else taken))).any():
            owners = block.repeat(taken.lengths) if is_ragged else block
            found.append(np.unique(owners[bad.reshape(len(owners), -1).any(axis=1)]))
    return np.concatenate(found)
