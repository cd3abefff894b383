"""Finds identical samples in different splits, which leak training data into evaluation."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.ready.scan import named_values
from datamod.indices import Indices
from datamod.inspection.checks.duplicates.chance import excuse
from datamod.inspection.checks.duplicates.compared import Compared, compared_fields
from datamod.inspection.checks.overlap import Overlap
from datamod.inspection.findings import CannotTell, abbreviate
from datamod.inspection.hashing import hash_file, hash_rows, hash_value, mix
from datamod.inspection.inspected import READ_SAMPLES, SCANNED_BYTES, Inspected, blocks
from datamod.sources.columns import Column, columns_of, flat_columns

WHAT = "identical samples"
_READ_SECONDS = 3.0
_WAY_OUT = "Remove the copies, or keep them on one side with split=group."


class Hashes(NamedTuple):
    """Row numbers, with two hashes for each row."""

    rows: Indices
    contents: np.ndarray  # the hash of the fields that identify a sample
    values: np.ndarray  # the hash of those fields and the float scalars beside them


def identical_samples(inspected: Inspected) -> list[Overlap]:
    """Returns, for each pair of splits, how many of the second's samples are also in the first."""
    if len(inspected.splits) < 2:
        raise CannotTell("there is only one split")
    reader = inspected.data.reader
    if (paths := reader.row_files()) is not None and not reader.cuts_files:
        compared, parts = None, _by_split(inspected, _of_files(inspected, paths))
    else:
        compared = compared_fields(inspected)
        parts = (_of_arrays if inspected.columns else _of_samples)(inspected, compared)
    found = []
    by = "file contents" if compared is None else ", ".join(compared.fields) or "the sample"
    for first, second in combinations(inspected.splits, 2):
        one, other = parts[first], parts[second]
        twins = _among(other.values, one.values)
        found.append({"of": "samples", "by": by, "between": [first, second], "rows": len(twins)})
        if not len(twins):
            if compared and compared.floats:
                _compare_contents(inspected, compared, parts, first, second)
            continue
        pair = one.rows[np.argmax(one.values == other.values[twins[0]])], other.rows[twins[0]]
        names = list(map(inspected.name_of, pair))
        inspected.twins[first, second] = other.rows[twins]
        total = len(inspected.rows.get(second, other.rows))
        message = (
            f"{len(twins):,} of {second}'s {total:,} samples are identical to one in {first}, such "
            f"as rows {names[1]} and {names[0]}. Compared: {by}."
        )
        share = len(twins) / len(other.rows)
        if reason := compared and excuse(inspected, compared.fields, first, one.values, share):
            inspected.log.remark("equal_samples", f"{message} {reason}")
        else:
            inspected.log.finding("identical_samples", message, _WAY_OUT)
    return found


def _compare_contents(
    inspected: Inspected, compared: Compared, parts: dict[str, Hashes], first: str, second: str
) -> None:
    """Remarks on samples that differ only in a float scalar.

    Only the user knows whether that float is an input, or a time stamp that hides copies.
    """
    one, other = parts[first].contents, parts[second].contents
    count = len(_among(other, one))
    if count and not excuse(inspected, compared.contents, first, one, count / len(other)):
        inspected.log.remark(
            "equal_samples",
            f"{count:,} samples of {second} differ from one in {first} only in "
            f"{abbreviate(compared.floats)}.",
            f"If the model does not read that, they are copies. {_WAY_OUT}",
        )


def _among(hashes: np.ndarray, others: np.ndarray) -> Indices:
    """Returns the indices of the `hashes` that are in `others`. np.isin takes ten times as long."""
    return np.flatnonzero(pc.is_in(pa.array(hashes), pa.array(others)))


def _by_split(inspected: Inspected, hashes: Hashes) -> dict[str, Hashes]:
    inside = {split: np.isin(hashes.rows, rows) for split, rows in inspected.rows.items()}
    return {split: Hashes(*(each[mask] for each in hashes)) for split, mask in inside.items()}


def _of_arrays(inspected: Inspected, compared: Compared) -> dict[str, Hashes]:
    contents = [inspected.columns[name] for name in compared.contents]
    floats = [inspected.columns[name] for name in compared.floats]
    if (raw := inspected.data.reader.raw_inputs()) is not None:
        contents = [column for _, column in flat_columns(columns_of(raw))]
    rows = inspected.scanned_rows(WHAT, sum(column.row_bytes for column in contents + floats))

    def hashes(columns: list[Column]) -> np.ndarray:
        values = np.zeros(len(rows), np.uint64)
        for column in columns:
            hashed = [hash_rows(column.take(block)) for block in blocks(rows, column.row_bytes)]
            values = mix(values) + np.concatenate(hashed)
        return values

    of_contents = hashes(contents)
    return _by_split(inspected, Hashes(rows, of_contents, of_contents + mix(hashes(floats))))


def _of_files(inspected: Inspected, paths: Sequence[str]) -> Hashes:
    """Hashes the files whose size also occurs in another split, as only those can be copies."""
    sizes = np.full(len(paths), -1)
    for row, path in enumerate(paths):
        with suppress(OSError):  # a missing file is reported when it is decoded
            sizes[row] = os.stat(path).st_size
    lengths, splits = np.unique(
        np.concatenate([np.unique(sizes[rows]) for rows in inspected.rows.values()]),
        return_counts=True,
    )
    alike = np.flatnonzero(np.isin(sizes, lengths[(splits > 1) & (lengths > 0)]))
    alike = alike[np.argsort(sizes[alike], kind="stable")]
    rows = alike[(sizes[alike] + 16384).cumsum() <= SCANNED_BYTES]  # an open counts as 16 KiB
    if len(rows) < len(alike):
        inspected.log.gap(
            WHAT,
            f"Partial: {len(rows):,} of the {len(alike):,} files that may be copies were read.",
        )
    hashes = np.array([hash_file(paths[row]) for row in rows], np.uint64)
    return Hashes(rows, hashes, hashes)


def _of_samples(inspected: Inspected, compared: Compared) -> dict[str, Hashes]:
    def hashes(dataset: Any, rows: Indices | None) -> dict[int, list[int]]:
        read = inspected.samples(dataset, rows, READ_SAMPLES, _READ_SECONDS / len(inspected.splits))
        named = ((row, named_values(sample)) for row, sample in read)
        return {row: [hash_value([*map(each.get, of)]) for of in compared] for row, each in named}

    parts = {}
    for split in inspected.splits:
        dataset, rows = inspected.untransformed(split)
        # Random crops hide copies, and make different images equal where they are blank.
        if rows is not None and hashes(dataset, rows[:8]) != hashes(dataset, rows[:8][::-1]):
            raise CannotTell("a row's sample differs from read to read, so copies would too")
        hashed = hashes(dataset, rows)
        contents, floats = np.array([*hashed.values()], np.uint64).reshape(-1, 2).T
        parts[split] = Hashes(np.array([*hashed], int), contents, contents + floats)
    read = sum(len(part.rows) for part in parts.values())
    if inspected.data.is_stream:
        inspected.log.gap(WHAT, f"Partial: the streams' first {read:,} samples were compared.")
    elif read < (total := sum(map(len, inspected.rows.values()))):
        inspected.log.gap(
            WHAT, f"Partial: {read:,} of {total:,} samples were compared, as each has to be read."
        )
    return parts
