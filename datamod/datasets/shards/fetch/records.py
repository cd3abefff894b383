"""Rows as the cache keeps them once they are decoded, so that one is read without the others."""

import base64
import io
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.shards.formats.base import CellKind, ShardRecord
from datamod.datasets.tables.infer.arrow_types import plain, without_extension
from datamod.indices import Indices

Cells = Mapping[str, Any]  # a block's columns: Arrow's arrays, or lists
_DTYPES = {"integers": np.int64, "floats": np.float32}
_BYTES = "\0bytes"  # the only key of a JSON object that stands for bytes


class Codec(Protocol):
    @property
    def identity(self) -> Any:
        """JSON values that differ if the bytes would."""

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        """Each row's length, and all their bytes in some buffers."""

    def decode(self, record: bytes) -> ShardRecord: ...


@dataclass(frozen=True)
class CellCodec:
    """The length of each cell, or -1 for a gap, and then the cells."""

    kinds: dict[str, CellKind]

    @property
    def identity(self) -> Any:
        return list(self.kinds.items())

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        head = struct.Struct(f"<{len(self.kinds)}i").pack
        columns = [_encoded(cells[name], kind) for name, kind in self.kinds.items()]
        records = [
            b"".join([head(*[-1 if c is None else len(c) for c in row]), *filter(None, row)])
            for row in zip(*columns)
        ]
        return np.fromiter(map(len, records), np.int64, len(records)), records

    def decode(self, record: bytes) -> ShardRecord:
        cells, at = {}, 4 * len(self.kinds)
        lengths = struct.unpack_from(f"<{len(self.kinds)}i", record)
        for (name, kind), length in zip(self.kinds.items(), lengths):
            cells[name] = None if length < 0 else _decoded(record[at : at + length], kind)
            at += max(length, 0)
        return cells


def _encoded(column: Any, kind: CellKind) -> list[bytes | None]:
    if kind == "array" and isinstance(getattr(column, "type", None), pa.FixedShapeTensorType):
        column = _tensors(column.combine_chunks())
    if not isinstance(column, list):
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
        column = _lists(column) if kind in _DTYPES else column.to_pylist()
    return [None if cell is None else _as_bytes(cell, kind) for cell in column]


def _tensors(column: pa.FixedShapeTensorArray) -> list[np.ndarray | None]:
    shape, axes = column.type.shape, column.type.permutation
    dtype = np.float32 if pa.types.is_floating(column.type.value_type) else np.int64
    cells = _lists(column.storage)
    return [c if c is None else c.reshape(shape).transpose(axes).astype(dtype) for c in cells]


def _lists(column: pa.Array) -> list[Any]:
    """A list that has a gap is one, unless NaN can stand for that."""
    flat = pc.list_flatten(column)
    values = flat.to_numpy(zero_copy_only=False)
    bounds = np.r_[0, pc.list_value_length(column).fill_null(0).to_numpy().cumsum()].tolist()
    is_there = np.array(column.is_valid())
    if flat.null_count and pa.types.is_integer(flat.type):
        is_there[np.searchsorted(bounds, np.flatnonzero(np.isnan(values)), "right") - 1] = False
    return [values[a:b] if there else None for (a, b), there in zip(pairwise(bounds), is_there)]


def _as_bytes(cell: Any, kind: CellKind) -> bytes:
    if kind in ("image", "bytes"):
        return cell  # type: ignore[no-any-return]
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


def _for_json(value: Any) -> Any:
    return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _from_json(record: dict[str, Any]) -> Any:
    return base64.b64decode(record[_BYTES]) if _BYTES in record else record


def _decoded(content: bytes, kind: CellKind) -> Any:
    if kind in ("image", "bytes"):
        return content
    if kind in _DTYPES:
        return np.frombuffer(content, chr(content[0]), offset=1)
    if kind == "text":
        return content.decode()
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(content))
    return json.loads(content, object_hook=_from_json if kind in ("other", "mixed") else None)
