"""The format of parsed rows in a cached block: a header, then one record of bytes for each row.

So a worker can read one row without decoding the others.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from datamod.aliases import Sample
from datamod.datasets.samples import SampleColumn
from datamod.datasets.shards.fetch.cells import cell_bytes, cell_of
from datamod.datasets.shards.formats.base import CellKind, Cells, ShardRecord
from datamod.sources import ArrayDataset, Ragged

VALUES = ""  # a record's key for the parsed fields' values; no column has an empty name


class Part(NamedTuple):
    """One array or cell of each record in a block."""

    outer: str | None  # the field's name, if the field gives a dict of arrays
    name: str
    size: int | None  # in bytes; None if it varies
    kind: Any  # a cell's `CellKind`, or an array's dtype
    stored: Any = None  # the array's dtype in the block, which may be narrower; None for a cell
    shape: Sequence[int] = ()


class BlockHeader(NamedTuple):
    """The layout of a block's records. Each starts with its variable sizes, -1 for a null cell."""

    parts: list[Part]
    sizes: struct.Struct

    def decode(self, record: bytes) -> ShardRecord:
        """A record's cells by their columns, and its fields' values under the key `VALUES`."""
        values: dict[str, Sample] = {}
        found: ShardRecord = {VALUES: values}
        sizes, at = iter(self.sizes.unpack_from(record)), self.sizes.size
        for outer, name, size, kind, stored, shape in self.parts:
            size = next(sizes) if size is None else size
            if stored is None:
                found[name] = None if size < 0 else cell_of(record[at : at + size], kind)
            else:
                value = np.frombuffer(record[at : at + size], stored).astype(kind)
                home = values.setdefault(outer, {}) if outer else values
                home[name] = value if len(shape) == 1 else value.reshape(shape)[()]
            at += size if size > 0 else 0
        return found


@lru_cache(1024)
def header_of(content: bytes) -> BlockHeader:
    """Parses the first record of a block."""
    parts = [Part(*each) for each in json.loads(content)]
    for place, part in enumerate(parts):
        if part.stored is not None:  # or NumPy would parse the dtypes' names for every row
            parts[place] = part._replace(kind=np.dtype(part.kind), stored=np.dtype(part.stored))
    return BlockHeader(parts, struct.Struct(f"<{sum(part.size is None for part in parts)}i"))


@dataclass(frozen=True)
class RowCodec:
    """Makes a block's records from its cells.

    Attributes:
        kept: the columns whose cells are stored as they are.
        parse: gives the values of the parsed fields, from the cells and their first row's number.
        identity: JSON values that differ if the records would.
    """

    kept: Mapping[str, CellKind]
    parse: Callable[[Cells, int], Mapping[str, SampleColumn]]
    identity: object

    def encode(self, cells: Cells, values: Mapping[str, SampleColumn]) -> list[bytes]:
        """The header, and then a record for each row. `values` are what `parse` gives."""
        pieces = list(_arrays(None, values))
        for name, kind in self.kept.items():
            pieces.append((Part(None, name, None, kind), cell_bytes(cells[name], kind)))
        header = json.dumps([part for part, _ in pieces]).encode()
        pack = header_of(header).sizes.pack
        varying = [place for place, (part, _) in enumerate(pieces) if part.size is None]
        records = [header]
        for row in zip(*(column for _, column in pieces), strict=True):
            sizes = [-1 if row[place] is None else len(row[place]) for place in varying]
            records.append(b"".join([pack(*sizes), *filter(None, row)]))
        return records


def _arrays(
    outer: str | None, columns: Mapping[str, Any]
) -> Iterator[tuple[Part, Sequence[bytes | None]]]:
    """Each array's description, and its bytes in each row."""
    for name, column in columns.items():
        if isinstance(column, ArrayDataset):
            assert isinstance(column.columns, dict)
            yield from _arrays(name, column.columns)
            continue
        is_ragged = isinstance(column, Ragged)
        values = np.asarray(column.values if is_ragged else column[:])
        stored = values
        if values.dtype == np.int64 and np.array_equal(values, narrow := values.astype(np.int32)):
            stored = narrow
        step, content = stored.itemsize * math.prod(stored.shape[1:]), stored.tobytes()
        bounds = step * (column.offsets if is_ragged else np.arange(len(values) + 1))
        shape = [-1] * is_ragged + [*values.shape[1:]]
        part = Part(
            outer, name, None if is_ragged else step, values.dtype.str, stored.dtype.str, shape
        )
        yield part, [content[start:stop] for start, stop in pairwise(bounds.tolist())]
