"""Serialises the cells that a cached block keeps unparsed, such as images, and reads them back."""

import base64
import io
import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import Cell
from datamod.datasets.shards.formats.base import CellColumn
from datamod.datasets.tables.infer.arrow_types import plain, without_extension

_DTYPES = {"integers": np.int64, "floats": np.float32}
_BYTES = "\0bytes"  # the only key of a JSON object that stands for bytes


def cell_bytes(column: CellColumn, kind: str) -> list[bytes | None]:
    """The bytes of each cell of a column, or None for a missing one. `cell_of` reverses it."""
    cells = column if isinstance(column, list) else _python_cells(column, kind)
    return [None if cell is None else _as_bytes(cell, kind) for cell in cells]


def _python_cells(column: pa.ChunkedArray, kind: str) -> list[Cell]:
    if kind == "array" and isinstance(column.type, pa.FixedShapeTensorType):
        return _tensors(column.combine_chunks())
    if kind in ("text", "float"):
        column = plain(without_extension(column))
    column = column.combine_chunks()
    column = getattr(column, "storage", column)
    if kind in ("image", "bytes") and pa.types.is_struct(column.type):
        column = pc.struct_field(column, "bytes")
    if kind == "float":
        column = column.cast(pa.float64(), safe=False)
    if kind == "date":
        column = column.cast(pa.timestamp("us"), safe=False).cast(pa.string())
    return _lists(column) if kind in _DTYPES else column.to_pylist()


def _tensors(column: pa.FixedShapeTensorArray) -> list[np.ndarray | None]:
    shape, axes = column.type.shape, column.type.permutation
    dtype = np.float32 if pa.types.is_floating(column.type.value_type) else np.int64
    cells = _lists(column.storage)
    return [c if c is None else c.reshape(shape).transpose(axes).astype(dtype) for c in cells]


def _lists(column: pa.Array) -> list[np.ndarray | None]:
    """Each list of numbers as an array. None for a missing list, or integers with a null."""
    flat = pc.list_flatten(column)
    values = flat.to_numpy(zero_copy_only=False)
    bounds = np.r_[0, pc.list_value_length(column).fill_null(0).to_numpy().cumsum()].tolist()
    is_there = np.array(column.is_valid())
    if flat.null_count and pa.types.is_integer(flat.type):
        is_there[np.searchsorted(bounds, np.flatnonzero(np.isnan(values)), "right") - 1] = False
    return [values[a:b] if there else None for (a, b), there in zip(pairwise(bounds), is_there)]


def _as_bytes(cell: Cell, kind: str) -> bytes:
    if kind in ("image", "bytes"):
        return cell
    if kind in _DTYPES:
        values = np.asarray(cell)
        is_narrow = kind == "floats" or np.array_equal(values, values.astype(np.int32))
        dtype = np.dtype(np.int32 if kind == "integers" and is_narrow else _DTYPES[kind])
        exact = values.astype(dtype if is_narrow or values.dtype.kind != "f" else np.float64)
        return exact.dtype.char.encode() + exact.tobytes()
    if kind == "text":
        return str(cell).encode(errors="replace")
    if isinstance(cell, np.ndarray):
        np.save(content := io.BytesIO(), cell)
        return content.getvalue()
    return json.dumps(cell, default=_for_json).encode()


def _for_json(value: Cell) -> object:
    return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _from_json(record: dict[str, Cell]) -> Cell:
    return base64.b64decode(record[_BYTES]) if _BYTES in record else record


def cell_of(content: bytes, kind: str) -> Cell:
    if kind in ("image", "bytes"):
        return content
    if kind in _DTYPES:
        return np.frombuffer(content, chr(content[0]), offset=1)
    if kind == "text":
        return content.decode()
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(content))
    return json.loads(content, object_hook=_from_json if kind in ("other", "mixed") else None)
