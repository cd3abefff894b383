"""JSON Lines: an object on each line."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa

from datamod.datasets.shards.formats.base import MAX_ROW_BYTES, CellKind, ShardRecord, damaged
from datamod.errors import ConfigError

_KINDS: dict[type, CellKind] = {str: "text", bool: "boolean", int: "integer", float: "float"}
_SPACE = b" \t\r\n\x1a"


def rows(stream: BinaryIO, url: str) -> Iterator[bytes]:
    """Each row's stretch of the file. Blank lines belong to the row after them."""
    blank, line, number = b"", b"", 0
    while line := stream.readline(MAX_ROW_BYTES):
        if not number:
            _require_lines(line, url)
        number += 1
        if len(line) == MAX_ROW_BYTES:
            raise damaged(url, f"line {number:,} is past the limit of {MAX_ROW_BYTES:,} bytes")
        if not line.removeprefix(codecs.BOM_UTF8).strip(_SPACE):
            blank += line
            continue
        if not line.endswith(b"\n"):
            try:
                parse(line, ())
            except ValueError as error:
                raise damaged(url, f"in its last line, {number:,}, {error}") from None
        yield blank + line
        blank = b""


def parse(raw: bytes, names: Iterable[str]) -> ShardRecord:
    record = _record(raw)
    return {name: record.get(name) for name in names}


def kinds(raws: Sequence[bytes]) -> dict[str, CellKind]:
    records = []
    for raw in raws:
        with suppress(ValueError):  # it is reported when that row is read
            records.append(_record(raw))
    return kinds_of(records)


def kinds_of(records: Sequence[ShardRecord]) -> dict[str, CellKind]:
    names = dict.fromkeys(name for record in records for name in record)
    cells = {name: [r[name] for r in records if r.get(name) is not None] for name in names}
    return {name: _kind(values) for name, values in cells.items()}


def _kind(values: list[Any]) -> CellKind:
    types = set(map(type, values))
    if types == {list}:
        inner = {type(item) for value in values for item in value}
        return "integers" if inner <= {int} else "floats" if inner <= {int, float} else "other"
    if types == {str}:
        with suppress(ValueError):
            pa.array(values).cast(pa.timestamp("us"))
            return "date"
    if len(types) == 1:
        return _KINDS.get(types.pop(), "other")
    return "other" if types - {*_KINDS} else "float" if types == {int, float} else "text"


def _record(raw: bytes) -> ShardRecord:
    try:
        record = json.loads(raw.decode("utf-8-sig").strip(" \t\r\n\x1a\ufeff"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict):
        raise ValueError(f"it holds a {type(record).__name__}, not an object")
    return record


def _require_lines(first: bytes, url: str) -> None:
    start = first.removeprefix(codecs.BOM_UTF8).strip(_SPACE)
    if json.detect_encoding(first) not in ("utf-8", "utf-8-sig"):
        cause = "it is UTF-16 or UTF-32, not UTF-8"
    elif start.startswith(b"[") or start == b"{":
        cause = "it is one JSON value, not an object on each line"
    elif b"}\r{" in start:
        cause = "its lines end with carriage returns alone"
    else:
        return
    raise ConfigError(
        f"{url} cannot be read as JSON Lines: {cause}.\nSave it so, or use dataset=table or "
        "dataset=text, which read a whole file."
    )
