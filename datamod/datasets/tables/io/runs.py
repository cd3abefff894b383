"""Reads a large file a few megabytes (a run) at a time, for corpora that do not fit in memory."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.tables.io import binary, content, files
from datamod.datasets.tables.io.json_records import read_json
from datamod.datasets.tables.io.page import Page, page_of, with_own_names
from datamod.datasets.tables.io.read import read_page
from datamod.errors import ConfigError

RUN_BYTES = 1 << 21
Parsed = TypeVar("Parsed")


class LineRun(NamedTuple):
    data: bytes  # whole lines, which end in \n alone
    before: int  # the number of earlier lines in the file
    progress: float  # its share of the file, in bytes on the disk

    def read(self, parse: Callable[[bytes], Parsed]) -> Parsed:
        """`parse(data)`, with the line numbers in errors counted from the start of the file."""
        try:
            return parse(self.data)
        except ConfigError:
            parse(b"\n" * self.before + self.data)
            raise


def line_runs(path: Path, encoding: str | None, notes: list[str]) -> Iterator[LineRun]:
    """Yields a file's lines in runs of UTF-8. UTF-16 and UTF-32 are decoded whole first."""
    if not _has_plain_line_ends(encoding or json.detect_encoding(_start(path)[0])):
        data = content.as_utf8(content.read_bytes(path)[0], path, encoding, notes)
        scale, text = path.stat().st_size / max(len(data), 1), io.BytesIO(data)
        yield from _runs(text.read, lambda: text.tell() * scale, path)
        return
    with content.opened(path) as (file, _, raw):
        for run in _runs(file.read, raw.tell, path):
            decode = partial(content.as_utf8, path=path, encoding=encoding, notes=notes)
            yield run._replace(data=run.read(decode))


def page_runs(path: Path, option: TabularOptions) -> Iterator[tuple[Page, float]]:
    """Yields a table in pieces, each with its size on disk. CSV and JSON arrays come whole."""
    start, suffix = _start(path)
    size, is_packed = path.stat().st_size, suffix != path.suffix.lower()
    is_json = suffix in files.JSON_SUFFIXES or re.match(rb'\s*\{\s*"', start)
    if start.startswith(binary.STARTS) and size > RUN_BYTES and not is_packed:
        yield from _binary_runs(path)
    elif is_json and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        yield from _json_runs(path, option)
    else:
        yield with_own_names(read_page(path, option)), size


def _json_runs(path: Path, option: TabularOptions) -> Iterator[tuple[Page, float]]:
    notes: list[str] = []
    for run in line_runs(path, option.encoding, notes):
        own: list[str] = []
        page = run.read(partial(read_json, path=path, notes=own))
        below = f" That counts the lines from line {run.before + 1:,}." if run.before else ""
        page = replace(page, rows=page.rows + run.before, notes=notes + [n + below for n in own])
        yield with_own_names(page), run.progress
        notes.clear()


def _binary_runs(path: Path) -> Iterator[tuple[Page, float]]:
    before = 0
    for table, progress in binary.read_in_batches(path, RUN_BYTES):
        rows = np.arange(before, before := before + len(table)) + 1
        yield with_own_names(page_of(path, table, rows, is_sparse=False)), progress


def _start(path: Path) -> tuple[bytes, str]:
    """A file's first bytes, decompressed, and the suffix that tells their format."""
    with content.opened(path) as (file, name, _):
        return file.read(4096), files.suffix(name)


def _has_plain_line_ends(encoding: str) -> bool:
    with suppress(UnicodeError, LookupError):
        return b"\r\n".decode(encoding) == "\r\n"
    return False


def _runs(read: Callable[[int], bytes], tell: Callable[[], float], path: Path) -> Iterator[LineRun]:
    rest, before, done = b"", 0, 0.0
    while (block := read(RUN_BYTES)) or rest:
        data = rest + block
        LineRun(data, before, 0).read(partial(content.check_row_lengths, path=path))
        # A \r at the very end may be the first half of \r\n.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if block else len(data)
        data, rest = data[:end], data[end:]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if data:
            yield LineRun(data, before, tell() - done)
            before, done = before + data.count(b"\n"), tell()
