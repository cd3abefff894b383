"""Telling whether data is what a checkpoint was trained on, at a cost that does not grow with it.

Checkpoints hold the result, so what goes into it must never change.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_READ_IN_ALL = 32 << 20
_BLOCK = 16 << 10
_BLOCKS = 256


def spread(total: int, count: int) -> list[int]:
    """Up to `count` numbers below `total`, evenly apart, with the first and the last."""
    count = min(count, total)
    return [place * (total - 1) // max(count - 1, 1) for place in range(count)]


def file_samples(files: Sequence[str | Path]) -> Iterator[bytes]:
    """Each file's size and bytes, or blocks from all over it. Its place and times do not count."""
    share = max(_READ_IN_ALL // max(len(files), 1), _BLOCK)
    for path in files:
        with open(path, "rb") as file:
            yield b"%d:" % (size := os.fstat(file.fileno()).st_size)
            if size <= share:
                yield file.read()
                continue
            for start in spread(size - _BLOCK + 1, min(_BLOCKS, share // _BLOCK)):
                file.seek(start)
                yield file.read(_BLOCK)
