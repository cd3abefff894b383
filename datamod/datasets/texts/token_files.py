"""Flat files of token ids, cut into windows for a language model."""

import glob
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.arrays.files import open_npy
from datamod.datasets.cache import arrays_of
from datamod.datasets.column_names import parts_are_corrected, rows_by_part
from datamod.datasets.fields.tokens.ids import MAX_ID, require_within
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, RowPlace
from datamod.datasets.regrouping.windows import window_fields
from datamod.datasets.remote.listing import natural
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables.io.files import is_hidden, suffix, table_files
from datamod.datasets.tables.io.origins import short_names, sort_into_parts
from datamod.datasets.texts.reading import is_text_table
from datamod.datasets.texts.token_headers import TokenHeader, index_beside, token_header
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.mapped import Cast, WatchedFile, map_file
from datamod.sources.ragged import row_number
from datamod.system.progress import progress_bar

SUFFIXES = (".bin", ".npy")
DEFAULT_WINDOW = 128
_BLOCK = 1 << 22  # tokens that are scanned at once
_MAX_FOUND_ID = 1 << 24  # above any real vocabulary; catches uint16 files misread as uint32


def token_files(option: TextOptions) -> list[Path]:
    """The .bin and .npy files that `dataset.path` names, or none if it names texts."""
    path = stored_path(option.path or "")
    if not path.is_dir():
        if path.suffix.lower() not in SUFFIXES:
            return []
        is_glob = not path.exists() and glob.escape(str(path)) != str(path)
        return table_files(path) if is_glob else [path]
    if option.tokenizer or option.pack:
        return []
    inside = [file for file in path.rglob("*") if not is_hidden(file.relative_to(path))]
    has_texts = any(is_text_table(file) or suffix(file) in (".txt", ".text") for file in inside)
    if has_texts and not option.dtype:
        return []
    return sorted((f for f in inside if f.suffix.lower() in SUFFIXES and f.is_file()), key=natural)


class TokenFile(NamedTuple):
    file: WatchedFile
    dtype: np.dtype
    offset: int  # in bytes, of its first token
    tokens: int


class FileWindows(Dataset[dict[str, np.ndarray]]):
    """The windows of many files. It keeps none of them open, because there may be thousands."""

    def __init__(self, files: list[TokenFile], firsts: Indices, window: int) -> None:
        self._files, self._firsts, self._window = files, firsts, window

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        number, start = _locate(self._firsts, row_number(index, len(self)), self._window)
        file, dtype, offset, _ = self._files[number]
        tokens = file.read(dtype, self._window + 1, offset + start * dtype.itemsize)
        return {"tokens": tokens[:-1].astype(np.int64), "label": tokens[1:].astype(np.int64)}


class WindowReader(DatasetReader):
    """Reads flat files of ids. Window i starts at token i × window, and its label one later."""

    size: int
    uses_cache = True
    learns_inputs = False
    column_names = ("start", "file")
    settled = ("vocab_size",)

    def __init__(self, option: TextOptions, context: ReadContext, files: list[Path]) -> None:
        self._option, fitted = option, context.fitted or {}
        self._window = window = option.window or fitted.get("window", DEFAULT_WINDOW)
        self._dtype = option.dtype or fitted.get("dtype")
        self.notes = []
        file_parts = sort_into_parts(files, self.notes)
        indexes = (
            () if self._dtype else filter(None, map(index_beside, file_parts))
        )  # an .idx file gives the dtype
        self.files = [*file_parts, *indexes]
        self._names = short_names(list(file_parts))
        self.corrected = parts_are_corrected(short_names(files))
        self._held, highest = [], 0
        stated = fitted.get("vocab_size") or option.vocab_size
        for path in file_parts:
            tokens, header = _open(path, option.dtype, self._dtype)
            self.corrected |= header is not None and header.offset > 0
            offset = path.stat().st_size - tokens.nbytes
            self._held.append(TokenFile(WatchedFile(path), tokens.dtype, offset, len(tokens)))
            highest = max(highest, self._highest(path, tokens, is_stated=bool(stated)))
        self._mapped = tokens if len(file_parts) == 1 else None
        lengths = np.array([each.tokens for each in self._held])
        self._counts = (lengths - 1).clip(0) // window
        self._firsts = np.r_[0, self._counts.cumsum()]
        self._tokens_before = lengths.cumsum() - lengths
        self.size = int(self._firsts[-1])
        self.parts = rows_by_part(list(file_parts.values()), self._counts)
        self._require_windows(list(file_parts.values()), lengths)
        self._vocab_size = stated or highest + 1
        require_within(highest, self._vocab_size, bool(fitted))
        if left := int((lengths - 1).clip(0).sum()) - self.size * window:
            where = f" of the {len(file_parts):,} files" if len(file_parts) > 1 else ""
            self.notes.append(f"The last {left:,} tokens{where} fill no window and are left out.")

    def column(self, key: str, name: str) -> np.ndarray:
        if name == "file":
            return np.array(self._names, object).repeat(self._counts)
        if name == "start":  # among the tokens of all files
            shifts = self._tokens_before - self._firsts[:-1] * self._window
            return np.arange(self.size) * self._window + shifts.repeat(self._counts)
        return super().column(key, name)

    def fit(self, rows: Indices) -> Fitted:
        sizes = {"window": self._window, "vocab_size": self._vocab_size}
        return {"form": "windows", "dtype": self._dtype, **sizes}

    def dataset(self, fitted: Fitted) -> ArrayDataset | FileWindows:
        if self._mapped is None:
            return FileWindows(self._held, self._firsts, self._window)
        tokens, label = (
            self._mapped[shift : shift + self.size * self._window].reshape(self.size, -1)
            for shift in (0, 1)
        )
        return ArrayDataset(tokens=Cast(tokens, np.int64), label=Cast(label, np.int64))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return window_fields(fitted["vocab_size"])

    def readable(self, row: int) -> dict[str, str]:
        number, start = _locate(self._firsts, row, self._window)
        file = {"file": self._names[number]} if self._mapped is None else {}
        return file | {"start": str(start)}

    def places_of(self, rows: Indices) -> list[RowPlace]:
        found = (_locate(self._firsts, row, self._window) for row in rows.tolist())
        return [{"file": self._names[number], "start": start} for number, start in found]

    def _require_windows(self, part_names: list[str], lengths: Indices) -> None:
        for part in dict.fromkeys(part_names):
            longest = int(np.where(np.equal(part_names, part), lengths, -1).argmax())
            if not self._counts[longest]:
                raise ConfigError(
                    f"{self.files[longest]} has {lengths[longest]:,} tokens, and dataset.window="
                    f"{self._window} needs {self._window + 1:,}.\nLower dataset.window."
                )

    def _highest(self, path: Path, tokens: np.ndarray, is_stated: bool) -> int:
        """The file's highest token id. Raises if the ids suggest that the dtype is wrong."""
        settings, scan = {"layout": 2, "dtype": tokens.dtype.str}, partial(_scan, path, tokens)
        found = arrays_of(self._option.cache, "windows", path, [path], settings, scan).meta
        if found["lowest"] < 0 or found["highest"] > (MAX_ID if is_stated else _MAX_FOUND_ID):
            raise ConfigError(
                f"Read as {tokens.dtype}, {path} has ids from {found['lowest']} to "
                f"{found['highest']}.\nCheck dataset.dtype; if they are right, confirm it with "
                "dataset.vocab_size."
            )
        if path.suffix.lower() == ".bin" and _is_read_too_narrow(tokens):
            raise ConfigError(
                f"With dataset.dtype={tokens.dtype}, every second token of {path} is 0, as in a "
                "file of a wider dtype.\nSet the dtype that it was written in, or save it as .npy."
            )
        return int(found["highest"])


def _locate(firsts: Indices, row: int, window: int) -> tuple[int, int]:
    """The number of a window's file, and the place of its first token there."""
    number = int(np.searchsorted(firsts, row, "right")) - 1
    return number, int(row - firsts[number]) * window


def _scan(path: Path, tokens: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    lowest = highest = 0
    with progress_bar(f"Finding the highest token id in {path.name}", len(tokens)) as advance:
        for start in range(0, len(tokens), _BLOCK):
            block = tokens[start : start + _BLOCK]
            lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
            advance(len(block))
    return {}, {"lowest": lowest, "highest": highest}


def _open(path: Path, wish: str | None, dtype: str | None) -> tuple[np.ndarray, TokenHeader | None]:
    """A file's mapped ids and header. `wish` is dataset.dtype; `dtype` may be a checkpoint's."""
    if not path.is_file():
        raise ConfigError(f"dataset.path={path} is not a file.\nGive .bin or .npy files of ids.")
    with path.open("rb") as file:
        is_npy = file.read(6) == b"\x93NUMPY"
    if not is_npy and path.suffix.lower() == ".npy":
        raise ConfigError(
            f"{path} lacks the header of a .npy file.\nIf it holds bare token ids, as tofile() and "
            "numpy.memmap write them, give it a name that ends in .bin, and set dataset.dtype."
        )
    if is_npy:
        tokens = open_npy(path)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ConfigError(
                f"{path} holds {tokens.dtype} of shape {tokens.shape}, not one run of token ids.\n"
                "Save whole numbers in one axis, or use dataset=arrays."
            )
        _require_dtype(path, wish, tokens.dtype.name)
        return tokens, None
    if header := token_header(path):
        _require_dtype(path, wish, dtype := header.dtype)
    if dtype is None:
        raise ConfigError(
            f"{path} does not say what type its token ids have.\nSet dataset.dtype to the one that "
            "it was written in; the usual one is uint16."
        )
    stored = np.dtype(dtype).newbyteorder("<")
    offset = header.offset if header else 0
    count, extra = divmod(path.stat().st_size - offset, stored.itemsize)
    if header and header.tokens not in (None, count):
        raise ConfigError(
            f"{path} has {count:,} tokens, but its header says {header.tokens:,}.\n"
            "Copy or write the whole file again."
        )
    if extra:
        raise ConfigError(
            f"{path} has {path.stat().st_size:,} bytes, which is no whole number of "
            f"dataset.dtype={dtype}.\nCheck the dtype, and that the file is whole."
        )
    return map_file(path, stored, (count,), offset), header


def _require_dtype(path: Path, wish: str | None, own: str) -> None:
    if wish not in (None, own):
        raise ConfigError(f"dataset.dtype={wish}, but {path} holds {own}.\nRemove it.")


def _is_read_too_narrow(tokens: np.ndarray) -> bool:
    start = tokens[:_BLOCK]
    return len(start) >= 64 and bool(start.any()) and not start[1::2].any()
