"""The digest by which a checkpoint knows its data."""

import hashlib
from collections.abc import Iterator

import numpy as np

from datamod.datasets.reader import DatasetReader

_AT_ONCE = 1 << 18  # values


def data_digest(reader: DatasetReader) -> str:
    """Of the number of rows, the files' identity and all labels. It is the same for a copy."""
    digest = hashlib.sha256(b"%d:" % (reader.size or 0))
    for piece in reader.fingerprint():
        digest.update(piece)
    for block in label_blocks(reader):
        digest.update(np.ascontiguousarray(block, "<f8").data)
    return digest.hexdigest()[:32]


def label_blocks(reader: DatasetReader) -> Iterator[np.ndarray]:
    """The labels, which may be mapped from a large file, a stretch of rows at a time."""
    if reader.labels is not None:
        values = reader.labels.values
        step = max(_AT_ONCE // max(values[:1].size, 1), 1)
        yield from (values[start : start + step] for start in range(0, len(values), step))
