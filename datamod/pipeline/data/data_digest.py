"""The digest by which a checkpoint recognises the data that it was trained on."""

import hashlib
from collections.abc import Iterator

import numpy as np

from datamod.datasets.reader import DatasetReader

_AT_ONCE = 1 << 18  # label values hashed at a time


def data_digest(reader: DatasetReader) -> str:
    """A hash of the row count, the files' checksums and all labels. Copies of data hash alike."""
    digest = hashlib.sha256(b"%d:" % (reader.size or 0))
    for piece in reader.fingerprint():
        digest.update(piece)
    for block in label_blocks(reader):
        digest.update(np.ascontiguousarray(block, "<f8").data)
    return digest.hexdigest()[:32]


def label_blocks(reader: DatasetReader) -> Iterator[np.ndarray]:
    """Yields the labels in chunks, because they may be memory-mapped from a large file."""
    if reader.labels is not None:
        values = reader.labels.values
        step = max(_AT_ONCE // max(values[:1].size, 1), 1)
        yield from (values[start : start + step] for start in range(0, len(values), step))
