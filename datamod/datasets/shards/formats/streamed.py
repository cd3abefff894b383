"""Indexing the formats that must be read through: where each row ends, and its checksum."""

import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.formats import lines, tar
from datamod.datasets.shards.formats.base import (
    PROBED_ROWS,
    READ_AT_ONCE,
    CellKind,
    Scanned,
    unpacked,
)
from datamod.datasets.shards.keys import as_text

STREAMED: dict[str, Any] = {"tar": tar, "jsonl": lines}
_CELLS_AT_ONCE = 1 << 14


def probe(name: str, storage: Storage, file: StoredFile) -> dict[str, CellKind]:
    """The columns of the first rows."""
    raws, size = [], 0
    with unpacked(storage, file, 1 << 20) as stream:
        for raw in STREAMED[name].rows(stream, file.url):
            raws.append(raw)
            if len(raws) == PROBED_ROWS or (size := size + len(raw)) > READ_AT_ONCE // 2:
                break
    return STREAMED[name].kinds(raws)  # type: ignore[no-any-return]


def scan(name: str, storage: Storage, file: StoredFile, names: Sequence[str]) -> Scanned:
    lengths, crcs, bad_row = array("q"), array("I"), None
    cells: dict[str, list[str]] = {name: [] for name in names}
    chunks: dict[str, list[pa.Array]] = {name: [] for name in names}

    def flush() -> None:
        for column, values in cells.items():
            chunks[column].append(pa.array(values, pa.large_string()))
            values.clear()

    with unpacked(storage, file) as stream:
        for raw in STREAMED[name].rows(stream, file.url):
            lengths.append(len(raw))
            crcs.append(zlib.crc32(raw))
            try:
                record = STREAMED[name].parse(raw, names) if names else {}
            except ValueError as error:
                record = {}
                bad_row = bad_row or f"{place(name, file.url, len(crcs) - 1, raw)}: {error}"
            for column, values in cells.items():
                values.append(as_text(record.get(column)))
            if not len(crcs) % _CELLS_AT_ONCE:
                flush()
    flush()
    arrays = {"ends": np.array(lengths, "<i8").cumsum(), "crcs": np.array(crcs, "<u4")}
    columns = {column: pa.concat_arrays(each) for column, each in chunks.items()}
    return Scanned(len(crcs), arrays, columns, bad_row)


def place(name: str, url: str, row: int, raw: bytes | None = None) -> str:
    """A row as the user finds it. `row` counts from the start of its file."""
    if name == "tar" and raw:
        with suppress(ValueError, IndexError):
            return f"sample {tar.parse(raw, ['key'])['key']} of {url}"
    return f"record {row + 1:,} of {url}"
