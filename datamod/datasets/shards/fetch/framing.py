"""The file format of a cached block, in which one record can be read and verified alone.

A table of 64-bit entries precedes the records. An entry has a record's offset in its upper 40 bits,
and its checksum in the lower 24. The last entry has the end of the block.
"""

import os
import struct
import sys
import zlib
from typing import BinaryIO

import numpy as np

_SUM_BITS = 24
_SUM_MASK = (1 << _SUM_BITS) - 1
_SEED = 1  # the CRC's initial value, so that a zeroed entry is no valid empty record
_ENTRIES = struct.Struct("<2Q")


def table_of(records: list[bytes]) -> bytes:
    """The table of a block of these records."""
    sums = [zlib.crc32(record, _SEED) for record in records]
    return table_for(np.cumsum([0, *map(len, records)]), sums)


def table_for(bounds: np.ndarray, sums: list[int]) -> bytes:
    """The table for records that lie end to end between `bounds` and have the checksums `sums`."""
    entries = (bounds - bounds[0] + 8 * len(bounds)) << _SUM_BITS | np.array([*sums, 0]) & _SUM_MASK
    return entries.astype("<u8").tobytes()


def read_at(file: BinaryIO, size: int, start: int) -> bytes:
    """Reads `size` bytes at `start`, in one system call where there is `pread`."""
    if sys.platform != "win32":
        return os.pread(file.fileno(), size, start)
    file.seek(start)
    return file.read(size)


def read_record(file: BinaryIO, number: int, limit: int, seed: int = _SEED) -> bytes | None:
    """One record of a block, or None if it is damaged.

    `limit` is a size that no block exceeds, and `seed` is the checksums' initial value.
    """
    if len(entries := read_at(file, _ENTRIES.size, 8 * number)) < _ENTRIES.size:
        return None
    own, following = _ENTRIES.unpack(entries)
    start, stop = own >> _SUM_BITS, following >> _SUM_BITS
    if not start <= stop <= limit:
        return None
    record = read_at(file, stop - start, start)
    return record if zlib.crc32(record, seed) & _SUM_MASK == own & _SUM_MASK else None
