"""Scans the formats that have no footer, tar and JSON Lines, for each row's size and checksum."""

import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell
from datamod.datasets.cache import Entry
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.datasets.shards.formats import lines, tar
from datamod.datasets.shards.formats.base import (
    Parsing,
    Scanned,
    ShardRecord,
    Wanted,
    unpacked,
)
from datamod.datasets.shards.keys import as_text, gaps
from datamod.errors import StorageError

STREAMED = {"tar": tar, "jsonl": lines}  # each has rows(), parse(), survey() and kinds()
_ROWS_AT_ONCE = 1 << 9  # with more, the garbage collector takes longer than the parser
_BYTES_AT_ONCE, _FIRST_BYTES = 4 << 20, 16 << 10


def scan(
    name: str, storage: Storage, file: StoredFile, wanted: Wanted, parsing: Parsing | None
) -> Scanned:
    """Reads a file of the format `name` once, in bounded memory."""
    reading, survey = STREAMED[name], _Survey(name, file.url, wanted)
    parsed = []
    with unpacked(storage, file) as stream:
        stretches = map(survey.add, _stretches(reading.rows(stream, file.url)))
        if parsing is None:
            deque(stretches, 0)
        else:
            work = partial(_parsed, name, file.url, parsing)
            parsed = list(in_parallel(work, stretches, parsing.threads))
    return survey.scanned(parsed)


def first_rows(name: str, storage: Storage, file: StoredFile) -> Scanned:
    """The scan of a file's first few kB."""
    survey = _Survey(name, file.url, lambda column: False)
    with unpacked(storage, file, _FIRST_BYTES) as stream:
        survey.add(next(_stretches(STREAMED[name].rows(stream, file.url), _FIRST_BYTES // 2), []))
    return survey.scanned([])


class _SurveyedRows(NamedTuple):
    first: int  # the first row's number in its file
    raws: list[bytes]
    records: list[ShardRecord]


class _Survey:
    """Collects the sizes, checksums, kinds and wanted cells of a file's rows as they are read."""

    def __init__(self, format: str, url: str, wanted: Wanted) -> None:
        self._format, self._url, self._wanted = format, url, wanted
        self._lengths, self._crcs, self._bad_rows = array("I"), array("I"), array("q")
        self._faults: dict[str, str] = {}
        self._kinds: dict[str, set[str]] = defaultdict(set)
        self._chunks: dict[str, list[pa.Array]] = {}

    def add(self, raws: list[bytes]) -> _SurveyedRows:
        reading, first, records = STREAMED[self._format], len(self._crcs), []
        self._lengths.extend(map(len, raws))
        self._crcs.extend(map(zlib.crc32, raws))
        for row, (record, unreadable) in enumerate(map(reading.survey, raws), first):
            records.append(record)
            for member in unreadable.keys() - self._faults.keys() if unreadable else ():
                where = place(self._url, row, record.get("key"))
                self._faults[member] = f"{where}: {unreadable[member]}"
            if "" in unreadable:
                self._bad_rows.append(row)
        for column, found in reading.kinds(records).items():
            if column not in self._kinds and self._wanted(column):
                self._chunks[column] = [gaps(first)]
            self._kinds[column] |= found
        for column, own in self._chunks.items():
            own.append(pa.array([_text(each.get(column)) for each in records], pa.large_string()))
        return _SurveyedRows(first, raws, records)

    def scanned(self, parsed: list[Entry]) -> Scanned:
        lengths, bad_rows = np.array(self._lengths, "<u4"), np.array(self._bad_rows, "<i8")
        arrays, checksums = {"lengths": lengths, "bad_rows": bad_rows}, np.array(self._crcs, "<u4")
        columns = {column: pa.concat_arrays(each) for column, each in self._chunks.items()}
        schema = {column: sorted(found) for column, found in self._kinds.items()}
        schema = tar.with_one_image(schema) if self._format == "tar" else schema
        return Scanned(len(lengths), arrays, columns, schema, checksums, {}, self._faults, parsed)


def _stretches(rows: Iterator[bytes], most_bytes: int = _BYTES_AT_ONCE) -> Iterator[list[bytes]]:
    """The rows in lists that are small enough to parse at once."""
    raws, size = [], 0
    for raw in rows:
        raws.append(raw)
        if (size := size + len(raw)) > most_bytes or len(raws) == _ROWS_AT_ONCE:
            yield raws
            raws, size = [], 0
    if raws:
        yield raws


def _parsed(format: str, url: str, parsing: Parsing, stretch: _SurveyedRows) -> Entry:
    """Passes some rows to `parsing`. Tar rows are decoded again, because `survey` skips arrays."""
    first, raws, records = stretch
    for number, raw in enumerate(raws if format == "tar" else ()):
        try:
            records[number] = tar.parse(raw, parsing.names)
        except ValueError as error:
            if not tar.survey(raw)[1]:
                where = place(url, first + number, records[number]["key"])
                raise StorageError(f"Cannot read {where}: {error}.\nMend it.") from None
            records[number] = {}
    cells = {name: [record.get(name) for record in records] for name in parsing.names}
    return parsing.parse(first, len(records), cells)


def _text(cell: Cell) -> str:
    return "" if isinstance(cell, list | dict | bytes) else as_text(cell)


def place(url: str, row: int, key: str | None) -> str:
    """A row's name in messages: its `key` in a tar, or else its number in its file."""
    return f"sample {key} of {url}" if key else f"record {row + 1:,} of {url}"
