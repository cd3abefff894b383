"""A flat file of token ids, cut into windows for a language model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.arrays.files import open_npy
from datamod.datasets.cache import arrays_of
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.texts.ids import MAX_ID, require_within
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.mapped import Cast, map_file
from datamod.system.progress import progress_bar

if TYPE_CHECKING:
    from datamod.config.schema.texts import TextOptions

SUFFIXES = (".bin", ".npy")
DEFAULT_WINDOW = 128
_BLOCK = 1 << 22
_MAX_FOUND_ID = 1 << 24  # far above any tokenizer's; two uint16 read as one uint32 pass it


class WindowReader(DatasetReader):
    """Window i is the tokens from i × window on, and its label the same moved on by one."""

    size: int
    uses_cache = True
    learns_inputs = False
    column_names = ("start",)
    settled = ("vocab_size",)

    def __init__(self, option: "TextOptions", context: ReadContext) -> None:
        path, fitted = stored_path(option.path or ""), context.fitted or {}
        self._window = window = option.window or fitted.get("window", DEFAULT_WINDOW)
        self._dtype = option.dtype or fitted.get("dtype")
        self._tokens = tokens = _open(path, option.dtype, self._dtype)
        self.files = [path]
        self.size = (len(tokens) - 1) // window
        if self.size < 1:
            raise ConfigError(
                f"{path} has {len(tokens):,} tokens, and dataset.window={window} needs "
                f"{window + 1:,}.\nLower dataset.window."
            )
        settings = {"layout": 1, "dtype": tokens.dtype.str}
        found = arrays_of(option.cache, "windows", path, [path], settings, self._scan).meta
        stated = fitted.get("vocab_size") or option.vocab_size
        if found["lowest"] < 0 or found["highest"] > (MAX_ID if stated else _MAX_FOUND_ID):
            raise ConfigError(
                f"Read as {tokens.dtype}, {path} has ids from {found['lowest']} to "
                f"{found['highest']}.\nCheck dataset.dtype; if they are right, confirm it with "
                "dataset.vocab_size."
            )
        self._vocab_size = stated or found["highest"] + 1
        require_within(found["highest"], self._vocab_size, bool(fitted))
        if path.suffix.lower() == ".bin" and _is_read_too_narrow(tokens):
            raise ConfigError(
                f"With dataset.dtype={self._dtype}, every second token of {path} is 0, as in a "
                "file of a wider dtype.\nSet the dtype that it was written in, or save it as .npy."
            )
        if left := len(tokens) - 1 - self.size * window:
            self.notes = [f"The last {left:,} tokens fill no window and are left out."]

    def column(self, key: str, name: str) -> np.ndarray:
        return np.arange(self.size) * self._window if name == "start" else super().column(key, name)

    def fit(self, rows: Indices) -> Fitted:
        sizes = {"window": self._window, "vocab_size": self._vocab_size}
        return {"form": "windows", "dtype": self._dtype, **sizes}

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        tokens, label = (
            self._tokens[shift : shift + self.size * self._window].reshape(self.size, -1)
            for shift in (0, 1)
        )
        return ArrayDataset(tokens=Cast(tokens, np.int64), label=Cast(label, np.int64))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        tokens = FieldSpec("input", "tokens", codes=(fitted["vocab_size"],))
        return {"tokens": tokens, "label": FieldSpec("target", "next_tokens")}

    def readable(self, row: int) -> dict[str, str]:
        return {"start": str(row * self._window)}

    def _scan(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        lowest = highest = 0
        with progress_bar("Finding the highest token id", len(self._tokens)) as advance:
            for start in range(0, len(self._tokens), _BLOCK):
                block = self._tokens[start : start + _BLOCK]
                lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
                advance(len(block))
        return {}, {"lowest": lowest, "highest": highest}


def _open(path: Path, wish: str | None, dtype: str | None) -> np.ndarray:
    if not path.is_file():
        raise ConfigError(f"dataset.path={path} is not a file.\nGive one .bin or .npy of ids.")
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
        if wish not in (None, tokens.dtype.name):
            raise ConfigError(f"dataset.dtype={wish}, but {path} holds {tokens.dtype}.\nRemove it.")
        return tokens
    if dtype is None:
        raise ConfigError(
            f"{path} does not say what type its token ids have.\nSet dataset.dtype to the one that "
            "it was written in; the usual one is uint16."
        )
    stored = np.dtype(dtype).newbyteorder("<")
    count, extra = divmod(path.stat().st_size, stored.itemsize)
    if extra:
        raise ConfigError(
            f"{path} has {path.stat().st_size:,} bytes, which is no whole number of "
            f"dataset.dtype={dtype}.\nCheck the dtype, and that the file is whole."
        )
    return map_file(path, stored, (count,))


def _is_read_too_narrow(tokens: np.ndarray) -> bool:
    start = tokens[:_BLOCK]
    return len(start) >= 64 and bool(start.any()) and not start[1::2].any()
