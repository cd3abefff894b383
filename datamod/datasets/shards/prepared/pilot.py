"""Guesses the token field from the first rows, so that one pass can both index and tokenise.

Fields are chosen by the columns of all files, which only the scans can tell. So the fields are
first opened on a few rows, as a trial. Where that guess is wrong, the files are read a second time.
"""

from typing import Any

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import parquet, streamed
from datamod.datasets.shards.formats.base import Schema
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.shards.prepared.outlines import Outliner


class Foreseen(Exception):
    """Ends the trial when a field asks for all rows. `outliner` is set if it wants tokens."""

    def __init__(self, outliner: Outliner | None) -> None:
        self.outliner = outliner


def first_index(shards: ShardFiles, storage: Storage) -> ShardIndex | None:
    """A stand-in index that knows only the columns of the first rows. None if there are none."""
    for number, file in enumerate(shards.files):
        if not file.size:
            continue
        if shards.format == "parquet":
            schema, classes = parquet.columns_of(storage, file)
        else:
            schema, classes = streamed.first_rows(shards.format, storage, file).schema, {}
        if any(schema.values()):
            return _index_of(shards, number, schema, classes)
    return None


def _index_of(
    shards: ShardFiles, number: int, schema: Schema, classes: dict[str, list[str]]
) -> ShardIndex:
    own = slice(number, number + 1)
    first = shards._replace(
        files=shards.files[own],
        names=shards.names[own],
        part_names=shards.part_names[own],
        partitions=shards.partitions[own],
    )
    arrays = {"counts": np.ones(1, int)} | dict.fromkeys(
        ("schemas", "sizes", "contents"), np.zeros(1, int)
    )
    meta = {"schemas": [schema], "classes": classes, "renumbered": {}, "columns": [], "partial": []}
    unused: Any = None
    return ShardIndex(first, Entry(arrays, meta), unused, unused)
