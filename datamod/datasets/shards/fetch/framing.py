"""A decoded block in the cache: a table that finds and checks each record, and then the records.

An entry of the table has a record's start in its upper 40 bits, and its checksum in the lower 24.
The last has the end of the block. Reading a damaged block gives None.
"""

import struct
import zlib
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from datamod.indices import Indices

_SUM_BITS = 24
_SUM_MASK = (1 << _SUM_BITS) - 1
_SEED = 1  # so that an entry of zeros is not that of an empty record
_ENTRIES = struct.Struct("<2Q")


def table_of(lengths: Indices, content: bytes) -> bytes:
    """The table for records of these lengths, which lie end to end in `content`."""
    bounds, view = np.r_[0, lengths.cumsum()], memoryview(content)
    sums = [zlib.crc32(view[start:stop], _SEED) for start, stop in pairwise(bounds.tolist())]
    entries = (bounds + 8 * len(bounds)) << _SUM_BITS | np.array([*sums, 0]) & _SUM_MASK
    return entries.astype("<u8").tobytes()


def read_record(file: BinaryIO, number: int, limit: int) -> bytes | None:
    """`limit` is a size that no block exceeds."""
    file.seek(8 * number)
    if len(entries := file.read(_ENTRIES.size)) < _ENTRIES.size:
        return None
    own, following = _ENTRIES.unpack(entries)
    start, stop = own >> _SUM_BITS, following >> _SUM_BITS
    if not start <= stop <= limit:
        return None
    file.seek(start)
    record = file.read(stop - start)
    return record if zlib.crc32(record, _SEED) & _SUM_MASK == own & _SUM_MASK else None


def read_records(file: BinaryIO, count: int) -> tuple[Indices, bytes] | None:
    """The length of each of the block's `count` records, and all their bytes."""
    whole, size = file.read(), 8 * (count + 1)
    if len(whole) < size:
        return None
    table, content = whole[:size], whole[size:]
    lengths = np.diff((np.frombuffer(table, "<u8") >> _SUM_BITS).astype(np.int64))
    return (lengths, content) if table_of(lengths, content) == table else None
