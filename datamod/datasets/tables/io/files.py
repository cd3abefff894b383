"""Finding a table's files, and getting at their bytes and their text."""

import bz2
import glob
import gzip
import json
import lzma
import os
import re
import zipfile
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.errors import ConfigError

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 64 << 20
MAX_UNPACKED = 16 << 30
MAX_RATIO = 500  # unpacked to packed bytes, for a file that unpacks to more than _ANY_RATIO
_ANY_RATIO = 256 << 20

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BINARY_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES, *BINARY_SUFFIXES)
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
# Bytes that Windows-1252 lacks, a word in another script, or a letter in UTF-8.
_NOT_WESTERN = re.compile(rb"[\x00\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]")


@dataclass
class Page:
    """What one file holds."""

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray  # each row's number, as a spreadsheet or an editor counts it
    notes: list[str] = field(default_factory=list)
    is_sparse: bool = False  # a column that it lacks is empty, as in JSON
    decimals: frozenset[str] = frozenset()  # the decimal marks that the file gives reason to expect
    part: str = ""  # train, val or test, if the files come in parts


def suffix(path: Any) -> str:
    """The extension that tells the format: .csv for a.CSV.gz."""
    path = Path(str(path).lower())
    return Path(path.stem).suffix if path.suffix in _PACKED else path.suffix


def is_table(path: Any) -> bool:
    return suffix(path) in SUFFIXES


def table_files(path: Any) -> list[Path]:
    """One file, the files that a glob matches, or the tables in a folder and below it."""
    given = Path(os.path.expanduser(path))
    if given.is_file():
        return [given]
    if given.is_dir():
        found = [
            file
            for file in given.rglob("*")
            if is_table(file) and file.is_file() and not _is_hidden(file.relative_to(given))
        ]
        # Beside other tables, a .json file describes them.
        found = [file for file in found if suffix(file) != ".json"] or found
        if not found:
            raise ConfigError(
                f"dataset.path={path} is a folder with no table in it.\n"
                f"Name a file, or a folder of {', '.join(SUFFIXES)} files."
            )
    else:
        found = [Path(name) for name in glob.glob(str(given), recursive=True)]
        found = [file for file in found if file.is_file() and not file.name.startswith("~$")]
        if not found:
            raise ConfigError(
                f"dataset.path={path} matches no file.\nRelative paths start at {Path.cwd()}."
            )
    return sorted(found, key=_natural)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX", "_delta_log")) for part in path.parts)


def _natural(path: Path) -> tuple[list[Any], str]:
    """Puts part-2 before part-10."""
    pieces = re.split("([0-9]+)", path.as_posix())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)


def read_bytes(path: Path) -> tuple[bytes, str]:
    """The file's bytes, unpacked, and the suffix of what was packed."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            start, name = file.peek(10)[:10], path.name
            if suffix(path) in _WORKBOOKS or start.startswith(b"\xd0\xcf\x11\xe0"):
                raise _workbook(path)
            if start.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                name = _only_member(archive, path)
                file = archive.open(name)
            elif start.startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            elif start.startswith(b"BZh") and start[4:] == b"1AY&SY":
                file = bz2.BZ2File(file)
            elif start.startswith(b"\xfd7zXZ"):
                file = stack.enter_context(lzma.LZMAFile(file))
            elif start.startswith(b"\x28\xb5\x2f\xfd"):
                file = pa.CompressedInputStream(file, "zstd")
            else:
                return file.read(), suffix(name)
            return _unpack(stack.enter_context(file), path), suffix(name)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as why:
        raise ConfigError(
            f"{path} cannot be read: {why}.\nCheck that it is complete and that you may read it."
        ) from None


def _workbook(path: Path) -> ConfigError:
    return ConfigError(f"{path} is a spreadsheet workbook.\nExport the sheet as CSV.")


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and not _is_hidden(Path(n))]
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise _workbook(path)
    if len(names) != 1:
        raise ConfigError(
            f"{path} holds {len(names)} files, not one: {', '.join(names[:5])}.\n"
            "Unpack it, and name the file or the folder."
        )
    return names[0]


def _unpack(file: Any, path: Path) -> bytes:
    limit = min(MAX_UNPACKED, max(_ANY_RATIO, MAX_RATIO * path.stat().st_size))
    chunks, size = [], 0
    while chunk := file.read(1 << 22):
        chunks.append(chunk)
        if (size := size + len(chunk)) > limit:
            raise ConfigError(
                f"{path} unpacks to more than {limit >> 20:,} MiB, the limit for a packed file of "
                "its size.\nIf that is right, unpack it first."
            )
    return b"".join(chunks)


def as_utf8(data: bytes, path: Path, encoding: str | None, notes: list[str]) -> bytes:
    """Text without a byte-order mark."""
    chosen = encoding or json.detect_encoding(data)  # tells the Unicode encodings apart
    try:
        if chosen == "utf-8" and data.isascii():
            return data
        return data.decode(chosen).removeprefix("\ufeff").encode()
    except LookupError:
        raise ConfigError(
            f"dataset.encoding={encoding} is not an encoding.\nUse a name such as utf-8 or cp1252."
        ) from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
    if not encoding and chosen == "utf-8" and not _NOT_WESTERN.search(data):
        notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252 (dataset.encoding).")
        return data.decode("cp1252").encode()
    raise ConfigError(
        f"{path}, line {line} is not {chosen} text.\nSave the file as UTF-8, or set "
        "dataset.encoding, such as cp1252, cp1251, shift_jis or gbk."
    )


def check_row_lengths(data: bytes, path: Path) -> None:
    start = 0
    while len(data) - start > MAX_ROW_BYTES:
        end = max(data.rfind(mark, start, start + MAX_ROW_BYTES + 1) for mark in (b"\n", b"\r"))
        if end < 0:
            line = data.count(b"\n", 0, start) + 1
            raise ConfigError(
                f"{path}, line {line} is longer than the limit of {MAX_ROW_BYTES >> 20} MiB.\n"
                "Put each row on a line of its own, or use Parquet."
            )
        start = end + 1


def check_width(count: int, path: Path) -> None:
    if count > MAX_COLUMNS:
        raise ConfigError(
            f"{path} has {count:,} columns, more than the limit of {MAX_COLUMNS:,}.\n"
            "Save it as a matrix in a .npy file, and use dataset=arrays."
        )
