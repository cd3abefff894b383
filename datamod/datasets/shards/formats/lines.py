"""JSON Lines as a format of shards: each line is a JSON object, and one row."""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

import pyarrow as pa

from datamod.aliases import Cell
from datamod.datasets.shards.formats.base import MAX_ROW_BYTES, CellKind, ShardRecord, damaged
from datamod.errors import ConfigError

_KINDS: dict[type, CellKind] = {bool: "boolean", int: "integer", float: "float"}
_LONGEST_DATE = 40
_SPACE = b" \t\r\n\x1a"


def rows(stream: BinaryIO, url: str) -> Iterator[bytes]:
    """The bytes of each row, with any blank lines before it."""
    blank, number = bytearray(), 0
    while line := stream.readline(MAX_ROW_BYTES):
        if not number:
            _require_lines(line, url)
        number += 1
        if len(line) == MAX_ROW_BYTES:
            raise damaged(url, f"line {number:,} is past the limit of {MAX_ROW_BYTES:,} bytes")
        if not line.removeprefix(codecs.BOM_UTF8).strip(_SPACE):
            blank += line
            if len(blank) > MAX_ROW_BYTES:
                raise damaged(url, f"it has over {MAX_ROW_BYTES:,} bytes of blank lines in a row")
            continue
        if not line.endswith(b"\n"):
            try:
                parse(line, ())
            except ValueError as error:
                raise damaged(url, f"in its last line, {number:,}, {error}") from None
        yield bytes(blank) + line
        blank.clear()


def parse(raw: bytes, names: Sequence[str]) -> ShardRecord:
    """The named cells of one row. Raises ValueError if it is not a JSON object."""
    record = _record(raw)
    return {name: record.get(name) for name in names}


def survey(raw: bytes) -> tuple[ShardRecord, dict[str, str]]:
    """All of a row's cells, and a dict that has its parse error, if any, under the empty key."""
    try:
        return _record(raw), {}
    except ValueError as error:
        return {}, {"": str(error)}


def kinds(records: Sequence[ShardRecord]) -> dict[str, set[str]]:
    """The kinds of each column's values."""
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            columns[name].append(value)
    return {name: _kinds(values) for name, values in columns.items()}


def _kinds(values: list[Cell]) -> set[str]:
    types = set(map(type, values)) - {type(None)}
    found: set[str] = {_KINDS.get(each, "other") for each in types - {list, str}}
    if list in types:
        items = chain.from_iterable(value for value in values if type(value) is list)
        inner = set(map(type, items)) - {type(None)}
        numbers = "floats" if float in inner else "integers" if inner else "list"
        found.add(numbers if inner <= {int, float} else "other")
    if str in types:
        found.add("date" if _are_dates([each for each in values if type(each) is str]) else "text")
    return found


def _are_dates(texts: list[str]) -> bool:
    if len(texts[0]) <= _LONGEST_DATE:
        with suppress(ValueError):
            pa.array(texts).cast(pa.timestamp("us"))
            return True
    return False


def holds_rows(stream: BinaryIO) -> bool:
    """Whether a .json file has records, as lines or a list. A single object is metadata."""
    lines = iter(lambda: stream.readline(MAX_ROW_BYTES), b"")
    filled = filter(None, (line.removeprefix(codecs.BOM_UTF8).strip(_SPACE) for line in lines))
    first, second = next(filled, b""), next(filled, b"")
    if first.startswith(b"["):
        return (first[1:].lstrip() or second).startswith(b"{")
    return first.startswith(b"{") and first.endswith(b"}") and second.startswith(b"{")


def _record(raw: bytes) -> ShardRecord:
    try:
        record = json.loads(raw.decode().strip(" \t\r\n\x1a\ufeff"))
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
