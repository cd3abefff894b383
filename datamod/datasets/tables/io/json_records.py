"""The formats that carry types of their own: JSON, Parquet and Arrow."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from datamod.datasets.tables.io.files import MAX_ROW_BYTES, Page, check_row_lengths, check_width
from datamod.errors import ConfigError

MAX_NESTING = 64
_MAX_SPARSE_CELLS = 50_000_000
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
BINARY_STARTS = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")


def read_binary(data: bytes, path: Path) -> Page:
    from pyarrow import parquet

    try:
        if data.startswith(b"ARROW1"):
            table = pa.ipc.open_file(data).read_all()
        elif data.startswith(b"\xff\xff\xff\xff"):
            table = pa.ipc.open_stream(data).read_all()
        else:
            table = parquet.ParquetFile(pa.BufferReader(data)).read()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(
            f"{path} is not a whole Parquet or Arrow file: {str(error).strip()}\n"
            "Copy or export it again."
        ) from None
    return _page(path, table, np.arange(1, len(table) + 1), is_sparse=False)


def read_json(data: bytes, path: Path) -> Page:
    """JSON Lines, or an array of records."""
    _check_nesting(data, path)
    _check_keys(data, path)
    if re.match(rb"\s*\[", data):
        records = _parse(data, path, 1)
        rows = np.arange(1, len(records) + 1)
        return _page(path, _from_records(records, rows, path), rows)
    check_row_lengths(data, path)
    lines = data.splitlines()
    rows = np.flatnonzero([bool(line.strip()) for line in lines]) + 1
    table = _through_arrow(data, max(map(len, lines), default=0))
    if table is None or len(table) != len(rows):
        table = _from_records(
            [_parse(lines[row - 1], path, row) for row in rows.tolist()], rows, path
        )
    if len(table) == 1 and table.num_columns and all(map(pa.types.is_struct, table.schema.types)):
        first = table.schema.types[0]
        if first.num_fields and first[0].name.isdecimal():
            raise ConfigError(
                f"{path} holds one object of columns, not a record for each row.\n"
                'From pandas, save it with orient="records".'
            )
    return _page(path, table, rows)


def _through_arrow(data: bytes, longest: int) -> pa.Table | None:
    """None where Python has to look: at mixed types, very long numbers and faults."""
    if re.search(rb"(?m)^\s{0,8}null", data):  # in place of a record, this can crash Arrow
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


def _parse(text: bytes, path: Path, line: int) -> Any:
    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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


def _from_records(records: list[Any], rows: np.ndarray, path: Path) -> pa.Table:
    for row, record in zip(rows, records):
        if not isinstance(record, dict):
            raise ConfigError(
                f"{path}, row {row} is {json.dumps(record)[:40]}, not a record.\n"
                'Write each row as {"column": value, ...}.'
            )
    try:
        # Of a key "a.b" and a nested a.b, checkpoints know the later one by that name.
        found = list(_columns(records, ""))
        latest = dict(found)
        earlier = [(name, values) for name, values in found if latest[name] is not values]
        columns = [*latest.items(), *earlier]
        return pa.table([values for _, values in columns], [name for name, _ in columns])
    except UnicodeError as error:
        raise ConfigError(
            f"{path} holds half of a character: {error}.\nRemove that \\u escape."
        ) from None


def _columns(records: list[dict[str, Any]], prefix: str) -> Iterator[tuple[str, pa.Array]]:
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
        texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        yield prefix + name, pa.array(texts, pa.large_string())


def _check_nesting(data: bytes, path: Path) -> None:
    """Before any parser runs, as deep nesting overflows their stacks."""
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
    """Records that each bring keys of their own would take rows × rows of memory."""
    start = data[: 1 << 20]
    keys = len(set(re.findall(rb'[{,]\s*"([^"\\]{1,200})"\s*:', start)))
    if keys * data.count(b"{") > max(_MAX_SPARSE_CELLS, 64 * len(data)):
        raise ConfigError(
            f"{path} has {keys:,} different keys in its first MiB, and few of them in each "
            "record.\nEach key is a column, so keep values out of the keys."
        )


def _page(path: Path, table: pa.Table, rows: np.ndarray, is_sparse: bool = True) -> Page:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    check_width(table.num_columns, path)
    return Page(path, table.column_names, table.columns, rows, is_sparse=is_sparse)
