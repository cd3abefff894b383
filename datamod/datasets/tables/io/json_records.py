"""Reads JSON Lines, or a JSON array of records, into columns. Nested keys become a.b."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from datamod.aliases import Cell
from datamod.datasets.tables.io.content import MAX_ROW_BYTES, check_row_lengths
from datamod.datasets.tables.io.page import Page, page_of
from datamod.errors import ConfigError

MAX_NESTING = 64
_MAX_SPARSE_CELLS = 50_000_000
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def read_json(data: bytes, path: Path, notes: list[str], keeps_json: bool = False) -> Page:
    """The page of UTF-8 `data`. With `keeps_json`, lists of records stay JSON text."""
    _check_nesting(data, path)
    _check_keys(data, path)
    data = _with_whole_characters(data, path, notes)
    if re.match(rb"\s*\[", data):
        records = _parse(data, path, 1)
        rows = np.arange(1, len(records) + 1)
        return page_of(path, from_records(records, rows, path, keeps_json), rows, is_sparse=True)
    check_row_lengths(data, path)
    lines = data.splitlines()
    rows = np.flatnonzero([bool(line.strip()) for line in lines]) + 1
    table = None if keeps_json else _through_arrow(data, max(map(len, lines), default=0))
    if table is None or len(table) != len(rows):
        table = from_records(
            [_parse(lines[row - 1], path, row) for row in rows.tolist()], rows, path, keeps_json
        )
    if len(table) == 1 and table.num_columns and all(map(pa.types.is_struct, table.schema.types)):
        first = table.schema.types[0]
        if first.num_fields and first[0].name.isdecimal():
            raise ConfigError(
                f"{path} holds one object of columns, not a record for each row.\n"
                'From pandas, save it with orient="records".'
            )
    return page_of(path, table, rows, is_sparse=True)


def _with_whole_characters(data: bytes, path: Path, notes: list[str]) -> bytes:
    """The data with U+FFFD for each lone surrogate, as where a text was cut inside an emoji."""
    escapes = data.replace(b"\\\\", b"  ")  # an escaped backslash starts no escape sequence
    halves = [found.span() for found in _HALF_CHARACTER.finditer(escapes)]
    if not halves:
        return data
    line = data.count(b"\n", 0, halves[0][0]) + 1
    notes.append(
        f"{path.name}: characters that are cut in half are read as U+FFFD: {len(halves):,}, from "
        f"line {line} on."
    )
    mended = bytearray(data)
    for start, end in halves:
        mended[start:end] = rb"\ufffd"
    return bytes(mended)


def _through_arrow(data: bytes, longest: int) -> pa.Table | None:
    """The table, or None where Python must parse: for mixed types, long numbers and faults."""
    if re.search(rb"\n\s{0,8}null", b"\n" + data):  # null in place of a record can crash Arrow
        return None
    reading = pyarrow.json.ReadOptions(block_size=min(max(1 << 22, 2 * longest), 2 * MAX_ROW_BYTES))
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), reading)
        if any(pa.types.is_timestamp(field.type) for field in table.schema):
            schema = pa.schema(  # keeps dates as they are written
                field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field
                for field in table.schema
            )
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    floats = (column for column in table.columns if pa.types.is_floating(column.type))
    may_be_rounded = any((pc.max(pc.abs(column)).as_py() or 0) >= 2**53 for column in floats)
    return None if may_be_rounded else table


def _parse(text: bytes, path: Path, line: int) -> Cell:
    def record(pairs: list[tuple[str, Cell]]) -> dict[str, Cell]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a record has the same key twice")
        return found

    try:
        return json.loads(text.decode(), object_pairs_hook=record, strict=False)
    except ValueError as error:
        raise ConfigError(
            f"{path}, line {line + getattr(error, 'lineno', 1) - 1} is not valid JSON: "
            f"{getattr(error, 'msg', error)}.\nThe file must hold one {{...}} record on each "
            "line, or one array of records."
        ) from None


def from_records(records: list[Cell], rows: np.ndarray, path: Path, keeps_json: bool) -> pa.Table:
    """A table of parsed records. `rows` are their numbers in messages."""
    for row, record in zip(rows, records):
        if not isinstance(record, dict):
            raise ConfigError(
                f"{path}, row {row} is {json.dumps(record)[:40]}, not a record.\n"
                'Write each row as {"column": value, ...}.'
            )
        if keeps_json:
            record |= {k: json.dumps(v) for k, v in record.items() if _lists_records(v)}
    # If both a key "a.b" and a nested a.b exist, the later keeps the name, as checkpoints expect.
    found = list(_columns(records, ""))
    latest = dict(found)
    earlier = [(name, values) for name, values in found if latest[name] is not values]
    columns = [*latest.items(), *earlier]
    return pa.table([values for _, values in columns], [name for name, _ in columns])


def _lists_records(value: Cell) -> bool:
    return isinstance(value, list) and dict in set(map(type, value))


def _columns(records: list[dict[str, Cell]], prefix: str) -> Iterator[tuple[str, pa.Array]]:
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        kinds = {type(value) for value in values if value is not None}
        if kinds == {dict}:
            yield from _columns([value or {} for value in values], f"{prefix}{name}.")
            continue
        try:
            if len(kinds) == 1 or kinds <= {int, float}:
                yield prefix + name, pa.array(values)
                continue
        except (pa.ArrowException, OverflowError):
            pass
        # Mixed types become text, which is then typed as a CSV's cells are.
        yield prefix + name, pa.array(map(_as_text, values), pa.large_string())


def _as_text(value: Cell) -> str | None:
    """A cell of a mixed column as text. Records in memory may also hold dates and decimals."""
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, default=str)
    return None if value is None else str(value)


def _check_nesting(data: bytes, path: Path) -> None:
    """Refuses deep nesting before any parser runs, because it would overflow the stack."""
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    marks = np.frombuffer(bare, np.uint8)
    steps = np.zeros(len(marks), np.int8)
    steps[np.isin(marks, list(b"[{"))] = 1
    steps[np.isin(marks, list(b"]}"))] = -1
    is_quoted = np.logical_xor.accumulate(marks == ord('"'))
    steps[is_quoted] = 0
    if (deep := np.cumsum(steps, dtype=np.int32) > MAX_NESTING).any():
        line = bare.count(b"\n", 0, deep.argmax()) + 1
        raise ConfigError(
            f"{path}, line {line} is nested deeper than the limit of {MAX_NESTING} levels.\n"
            "Flatten the records, or close the brackets and quotes up to there."
        )


def _check_keys(data: bytes, path: Path) -> None:
    """Refuses records that each have their own keys, which would take rows × rows of memory."""
    start = data[: 1 << 20]
    keys = len(set(re.findall(rb'[{,]\s*"([^"\\]{1,200})"\s*:', start)))
    if keys * data.count(b"{") > max(_MAX_SPARSE_CELLS, 64 * len(data)):
        raise ConfigError(
            f"{path} has {keys:,} different keys in its first MiB, and few of them in each "
            "record.\nEach key is a column, so keep values out of the keys."
        )
