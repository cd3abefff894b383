"""Opens a file that may be compressed, within limits on its size, and decodes its text."""

import bz2
import gzip
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.io.files import is_hidden, suffix
from datamod.errors import ConfigError

MAX_ROW_BYTES = 64 << 20
MAX_UNPACKED = 16 << 30
MAX_RATIO = 500  # the highest compression ratio of a file that unpacks to over _ANY_RATIO bytes
_ANY_RATIO = 256 << 20
_USUAL_RATIO = 20  # above this ratio, the unpacked size is checked before reading on
_BLOCK = 1 << 22
FEWER_ROWS = "Save fewer rows or columns; a table is read into memory."
UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
# Bytes that Windows-1252 lacks, a word in another script, or a letter in UTF-8.
_NOT_WESTERN = re.compile(rb"[\x00\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]")


def read_bytes(path: Path) -> tuple[bytes, str]:
    """The file's bytes, unpacked, and the suffix of what was packed."""
    with opened(path) as (file, name, raw):
        require_memory(size := path.stat().st_size, path, FEWER_ROWS)
        if file is raw:
            return file.read(), suffix(name)
        usual = min(_USUAL_RATIO * size + _BLOCK, MAX_UNPACKED)
        blocks, count = [], 0
        while count <= usual and (block := file.read(_BLOCK)):
            blocks.append(block)
            count += len(block)
        if count > usual:
            _measure(path)
            blocks.extend(iter(lambda: file.read(_BLOCK), b""))
        return b"".join(blocks), suffix(name)


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, str, BinaryIO]]:
    """A stream of the unpacked content, the name that tells its format, and the file itself."""
    try:
        with path.open("rb") as raw, _unpacked(raw, path) as (file, name):
            yield file, name, raw
    except UNREADABLE as why:
        raise ConfigError(
            f"{path} cannot be read: {why}.\nCheck that it is complete and that you may read it."
        ) from None


@contextmanager
def _unpacked(file: Any, path: Path) -> Iterator[tuple[BinaryIO, str]]:
    """A stream of the content, and the name that tells its format."""
    with ExitStack() as stack:
        start, name = file.peek(10)[:10], path.name
        if suffix(path) in (".xlsb", ".numbers"):
            raise ConfigError(f"{path} is a workbook that cannot be read.\nSave it as .xlsx.")
        if start.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            if {"[Content_Types].xml", "content.xml"}.intersection(archive.namelist()):
                file.seek(0)  # a workbook, which is read as it is
            else:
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
        yield stack.enter_context(file), name


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and not is_hidden(Path(n))]
    if len(names) != 1:
        raise ConfigError(
            f"{path} holds {len(names)} files, not one: {', '.join(names[:5])}.\n"
            "Unpack it, and name the file or the folder."
        )
    return names[0]


def _measure(path: Path) -> None:
    """Unpacks a file without keeping it, and refuses one that is too large."""
    size = 0
    with path.open("rb") as raw, _unpacked(raw, path) as (file, _):
        while block := file.read(_BLOCK):
            size += len(block)
            check_unpacked_size(size, raw.tell(), path)
    require_memory(size, path, FEWER_ROWS)


def check_unpacked_size(size: int, packed: int, path: Path) -> None:
    """Refuses a file whose `packed` bytes unpack to an implausible `size`."""
    limit = min(MAX_UNPACKED, max(_ANY_RATIO, MAX_RATIO * packed))
    if size > limit:
        raise ConfigError(
            f"{path} unpacks to more than {limit >> 20:,} MiB, the limit for its first "
            f"{packed:,} packed bytes.\nIf that is right, save it as a file that is not packed."
        )


def as_utf8(data: bytes, path: Path, encoding: str | None, notes: list[str]) -> bytes:
    """The text as UTF-8 without a byte-order mark. Western text may be in Windows-1252."""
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
        start = getattr(error, "start", 0)
        line = data.count(b"\n", 0, start) + 1
    if not encoding and chosen == "utf-8" and not _NOT_WESTERN.search(data):
        notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252 (dataset.encoding).")
        return data.decode("cp1252").encode()
    raise ConfigError(
        f"{path}, line {line} is not {chosen} text: it has the bytes "
        f"{data[start : start + 4].hex(' ')}.\nSave the file as UTF-8, or set dataset.encoding, "
        "such as cp1252, cp1251, shift_jis or gbk. If it is UTF-8 in which some emoji or letters "
        "are cut short, this removes them: iconv -c -f UTF-8 -t UTF-8"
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
