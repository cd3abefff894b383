"""Row numbers in files: users' index lists, and the splits that we save."""

import io
import json
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from datamod.datasets.remote.mirror import local_path
from datamod.datasets.sizes import require_memory
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, show
from datamod.indices import Indices, as_indices
from datamod.system.atomic_write import write_atomically

SPLIT_VERSION = 1
# Spreadsheets add quotes, ".0" and empty cells. "1.000" might be a thousand, so it does not pass.
_ROW = re.compile(r"""["']?([+-]?\d{1,18})(?:[.,]0{1,2})?["']?""")
# A header line: any words, except those that stand for a missing number.
_HEADER = re.compile(r"""["']?(?!(?:nan?|n/a|null|none|inf|infinity)\b)[^\W\d]\D*""", re.IGNORECASE)
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    RecursionError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def row_numbers(key: str, value: object) -> Indices:
    """The row numbers in a list, or in the .npy, .json or text file that `value` names."""
    listed = value
    if isinstance(value, str | Path):
        path = local_path(key, value)
        try:
            listed = _read(path)
        except _UNREADABLE as error:
            raise ConfigError(f"Cannot read {key}={value}: {error}") from None
    if (rows := as_indices(listed)) is None:
        raise ConfigError(
            f"{key}={show(value)} must be a flat list of whole row numbers.\n"
            "From a mask of booleans, numpy.flatnonzero(mask) gives them."
        )
    return rows


def _read(path: Path) -> object:
    require_memory(path.stat().st_size, "it", "Check that it is the right file.")
    raw = path.read_bytes()
    if raw.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(raw), allow_pickle=False)
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if text.lstrip().startswith("["):
        return json.loads(text)
    cells = (
        (number, line.strip().strip(",;\t ")) for number, line in enumerate(text.splitlines(), 1)
    )
    lines = [(number, line) for number, line in cells if line and not line.startswith("# ")]
    rows = []
    for place, (number, line) in enumerate(lines):
        if match := _ROW.fullmatch(line):
            rows.append(int(match[1]))
        elif place or not _HEADER.fullmatch(line):
            raise ValueError(
                f"line {number} is {line[:40]!r}.\nPut one whole row number on each line, with no "
                "other columns; one line of header above them is fine."
            )
    if not rows:
        raise ValueError("it holds no row numbers.\nUse .npy, a JSON list, or one number a line.")
    return rows


def save_split(path: Path, parts: Parts, total: int) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, version=SPLIT_VERSION, rows=total, **parts)  # type: ignore[arg-type]
    write_atomically(path, content.getvalue())


def load_split(path: str | Path, total: int | None) -> Parts:
    """Reads a split.npz. `total` is the number of rows that it must have been made for."""
    file = local_path("split.path", path)
    try:
        with zipfile.ZipFile(file) as archive, np.load(file) as saved:
            unpacked = sum(member.file_size for member in archive.infolist())
            require_memory(unpacked, "it", "Check that it is the right file.")
            version, rows = int(saved["version"]), int(saved["rows"])
            parts = {part: saved[part] for part in PARTS} if version <= SPLIT_VERSION else {}
    except _UNREADABLE as error:
        raise ConfigError(
            f"Cannot read split.path={path}: {error}\nIt takes a run's split.npz. For index files, "
            "use split.train, split.val and split.test."
        ) from None
    if version > SPLIT_VERSION:
        raise ConfigError(f"split.path={path} has the newer version {version}.\nUpgrade datamod.")
    if total not in (None, rows):
        raise ConfigError(
            f"split.path={path} was made for {rows} rows, but the dataset has {total}.\n"
            "Use the dataset that it was made for, or make a new split."
        )
    return {part: row_numbers("split.path", listed) for part, listed in parts.items()}
