"""The records that a model from `datamod.load` is given, as `Rows`: dicts of values and images."""

import io
import os
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.column_names import Names, folded
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.base import Block, Made, Media, NamedBytes
from datamod.datasets.rows.held import Contents, HeldRows
from datamod.datasets.tables.io.json_records import from_records
from datamod.datasets.tables.io.sheet import Sheet, spelling_of
from datamod.errors import ConfigError

_AS_THEY_ARE = (str, int, float, bytes, date, Decimal, type(None))


class RecordRows(HeldRows):
    """One request's records. `kept` outlasts the request, and holds what `once` has made."""

    is_request = True

    def __init__(
        self,
        records: Sequence[Mapping[Cell, Cell]],
        option: TabularOptions,
        context: ReadContext,
        saved: State | None,
        kept: dict[str, Any],
        keeps_json: bool = False,
    ) -> None:
        self._records = records = _spelt_alike(records)
        self._kept, self._keeps_json = kept, keeps_json
        self._option, self._context = option, context
        self.spelling = self.once("spelling", lambda: spelling_of(option))
        self.arrays: dict[str, np.ndarray] = {}  # the columns that `stored` returns
        keys = dict.fromkeys(key for each in records for key in each)
        self.plain = {
            str(key): [as_cell(each.get(key), keeps_json) for each in records] for key in keys
        }
        super().__init__("table", "the records", (), {}, False, saved)

    def _index(self) -> Contents:
        """As in the base class, but it builds a sheet only if a record is nested."""
        is_nested = any(type(cell) is dict for cells in self.plain.values() for cell in cells)
        names = self.sheet.names if is_nested else list(self.plain)
        meta = {"names": names, "files": [["", "", len(self._records)]], "notes": []}
        meta |= {"corrected": False, "part_column": None, "partition_names": []}
        return {"rows": np.arange(len(self._records))}, meta

    def read_sheet(self) -> Sheet:
        return self.sheet_of(list(self.plain))

    def sheet_of(self, names: Sequence[str]) -> Sheet:
        """A sheet that has at least these columns."""
        plain = self.plain
        columns = {name: plain[name] for name in names} if {*names} <= {*plain} else plain
        records = [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        try:
            table = from_records(records, np.arange(len(records)), Path(), self._keeps_json)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"Cannot read {', '.join(columns)} in the records: {error}.\nGive JSON's values."
            ) from None
        sheet = Sheet.of(table, self.where, self._option, self._context)
        sheet.use_styles({name: own for name, own in self._styles.items() if sheet.get(name)})
        return sheet

    def parsed(self, parser: Any) -> list[Block]:
        if (key := f"{parser.name} {parser.identity}") not in self._parsed:
            own = getattr(parser, "parse_records", None)
            self._parsed[key] = own(self) if own else parser.parse(self.sheet_of(parser.columns))
        return [Block(0, self.size, self._parsed[key])]

    def once(self, key: str, make: Callable[[], Made]) -> Made:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]

    def cells(self, name: str) -> list[Cell]:
        """A column as it was given. Empty for a column flattened from a nested record."""
        keys = (key for each in self._records for key in each if self.names.get(str(key)) == name)
        return [] if (key := next(keys, None)) is None else [r.get(key) for r in self._records]

    def put(self, name: str, cells: list[Cell]) -> None:
        """Add or replace a column."""
        self.plain[name], self.names = cells, Names(dict.fromkeys([*self.names.names, name]))
        self.release()

    def stored(self, name: str) -> Sequence[Cell]:
        return [self.arrays[name]] if name in self.arrays else ()

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        if name not in self.plain:  # it is part of a nested record
            return super().media(name, root)
        start = os.path.expanduser(root or "")
        return [
            _file(cell, f"{name} of record {row}", start)
            for row, cell in enumerate(self.cells(name))
        ]

    def where(self, row: int) -> str:
        return f"record {row}"


def _spelt_alike(records: Sequence[Mapping[Cell, Cell]]) -> Sequence[Mapping[Cell, Cell]]:
    """The records with one spelling for keys such as Size and size, unless a record has both."""
    forms = dict.fromkeys(map(tuple, records))
    if len(forms) < 2:
        return records
    apart = {name for keys in forms for name, n in Counter(map(folded, keys)).items() if n > 1}
    names = {key: folded(key) for keys in forms for key in keys}
    usual = {name: key for key, name in reversed(names.items()) if name not in apart}
    return [{usual.get(names[key], key): cell for key, cell in each.items()} for each in records]


def as_cell(value: Cell, in_chat: bool = False) -> Cell:
    """The value as a JSON or Parquet file would hold it. Only a chat's images go into cells."""
    if type(value) in (str, int):  # the common case
        return value
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim < 2:
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_cell(item, in_chat) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is float else as_cell(item, in_chat) for item in value]
    is_pixels = isinstance(value, Image.Image | np.ndarray | torch.Tensor)
    if in_chat and (is_pixels or isinstance(value, bytes)):
        return "data:;base64," + b64encode(_content(value, "image")).decode()
    if isinstance(value, _AS_THEY_ARE):
        return value if value == value else None  # NaN and NaT are missing values
    if is_pixels:
        return f"<{type(value).__name__}>"
    return None if type(value).__name__ == "NAType" else str(value)


def _file(cell: Cell, name: str, root: str) -> Media:
    if isinstance(cell, str | os.PathLike) and (path := os.fspath(cell).strip()):
        return os.path.join(root, os.path.expanduser(path))
    return NamedBytes(_content(cell, name), f"given as the {name}")


def _content(cell: Cell, name: str) -> bytes:
    """A file's bytes. Pixels are saved losslessly, so that they are decoded as in training."""
    if isinstance(cell, np.ndarray | torch.Tensor):
        cell = _picture(np.asarray(cell), name)
    if isinstance(cell, Image.Image):
        form = "PNG" if "transparency" in cell.info else "TIFF"
        ImageOps.exif_transpose(cell).save(content := io.BytesIO(), form, compression=None)
        return content.getvalue()
    if not isinstance(given := cell.read() if hasattr(cell, "read") else cell, bytes | bytearray):
        raise ConfigError(f"The {name} is {cell!r:.60}.\nGive a path, or a file's bytes.")
    return bytes(given)


def _picture(pixels: np.ndarray, name: str) -> Image.Image:
    """The image of an array of shape [H, W], [H, W, C] or [C, H, W]."""
    shape = pixels.shape
    if pixels.ndim == 3 and shape[0] <= 4 < shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype == np.int64 and pixels.size and 0 <= pixels.min() <= pixels.max() <= 255:
        pixels = pixels.astype(np.uint8)  # masks and Python lists arrive as int64
    try:
        if pixels.ndim > 1 and pixels.size:
            return Image.fromarray(pixels)
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"The {name} is an array of {pixels.dtype} with the shape {shape}.\nGive an image as "
        "uint8 pixels that are not yet scaled, and a clip as its path or its file's bytes."
    )
