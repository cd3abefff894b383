"""Indexing the formats that must be read through: where each row ends, and its checksum."""

import zlib
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.formats import lines, tar
from datamod.datasets.shards.formats.base import (
    READ_AT_ONCE,
    Scanned,
    ShardRecord,
    Wanted,
    unpacked,
)
from datamod.datasets.shards.keys import as_text, gaps

STREAMED: dict[str, Any] = {"tar": tar, "jsonl": lines}
_ROWS_AT_ONCE = 1 << 9  # with more, the garbage collector takes longer than the parser


def scan(name: str, storage: Storage, file: StoredFile, wanted: Wanted) -> Scanned:
    reading, lengths, crcs, bad_rows = STREAMED[name], array("q"), array("I"), array("q")
    faults: dict[str, str] = {}
    kinds: dict[str, set[str]] = defaultdict(set)
    chunks: dict[str, list[pa.Array]] = {}
    records: list[ShardRecord] = []

    def flush() -> None:
        for column, found in reading.kinds(records).items():
            if column not in kinds and wanted(column):
                chunks[column] = [gaps(len(crcs) - len(records))]
            kinds[column] |= found
        for column, own in chunks.items():
            own.append(pa.array([_text(each.get(column)) for each in records], pa.large_string()))
        records.clear()

    held = 0  # bytes of the records
    with unpacked(storage, file) as stream:
        for row, raw in enumerate(reading.rows(stream, file.url)):
            lengths.append(len(raw))
            crcs.append(zlib.crc32(raw))
            record, unreadable = reading.survey(raw)
            records.append(record)
            for member in unreadable.keys() - faults.keys() if unreadable else ():
                faults[member] = f"{place(file.url, row, record.get('key'))}: {unreadable[member]}"
            if "" in unreadable:
                bad_rows.append(row)
            held += len(raw)
            if len(records) == _ROWS_AT_ONCE or held > READ_AT_ONCE:
                flush()
                held = 0
    flush()
    checksums = np.array(crcs, "<u4")
    arrays = {
        "ends": np.array(lengths, "<i8").cumsum(),
        "crcs": checksums,
        "bad_rows": np.array(bad_rows, "<i8"),
    }
    columns = {column: pa.concat_arrays(each) for column, each in chunks.items()}
    schema = {column: sorted(found) for column, found in kinds.items()}
    schema = tar.with_one_image(schema) if name == "tar" else schema
    return Scanned(len(crcs), arrays, columns, schema, checksums, {}, faults)


def _text(cell: Any) -> str:
    return "" if isinstance(cell, list | dict | bytes) else as_text(cell)


def place(url: str, row: int, key: str | None) -> str:
    """A row as the user finds it: by its `key` in a tar, or by its number in its file."""
    return f"sample {key} of {url}" if key else f"record {row + 1:,} of {url}"
