"""The rows of a table: in files, or in a DataFrame, an Arrow table or a list of dicts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.identity import buffer_checksums, whole_checksums
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.held import HeldRows
from datamod.datasets.tables.io.files import search_root, table_files
from datamod.datasets.tables.io.frames import frame_page
from datamod.datasets.tables.io.origins import sort_into_parts
from datamod.datasets.tables.io.partitions import partition_names
from datamod.datasets.tables.io.read import read_sheet
from datamod.datasets.tables.io.sheet import DECLARING, Sheet

VERSION = 7  # part of the cache key; raise it when cells are read differently
_READING = {key.name for key in fields(TabularOptions)} - {"path", "cache", "fitted", "num_classes"}


class TableRows(HeldRows):
    """A table's files. `keeps_json` is as for `read_sheet`, and `files` replaces the search."""

    def __init__(
        self,
        option: TabularOptions,
        context: ReadContext,
        saved: State | None = None,
        keeps_json: bool = False,
        files: list[Path] | None = None,
    ) -> None:
        self.option, self.context, self._keeps_json = option, context, keeps_json
        self.found = table_files(option.path) if files is None else files
        settings = {
            key: repr(getattr(option, key, None)) for key in {*_READING, *DECLARING, "drop"}
        }
        about = {
            "version": [VERSION, type(self).__name__, keeps_json],
            "partitions": partition_names(self.found, search_root(option.path)),
            "run": [sorted(map(repr, context.reserved)), context.predicts, context.fitted is None],
        }
        source = os.fspath(option.path or "")
        super().__init__("table", source, self.found, settings | about, option.cache, saved)
        self.files = list(sort_into_parts(self.found, []))

    def read_sheet(self) -> Sheet:
        return read_sheet(self.found, self.option, self.context, self._keeps_json)

    def where(self, row: int) -> str:
        return self.origins.where(row)

    def places(self) -> dict[str, Sequence[Cell]]:
        return self.origins.places()

    def fingerprint(self) -> Iterator[bytes]:
        return whole_checksums(self.files, self.option.cache)


class FrameRows(HeldRows):
    """A table that is in memory already. Its rows are counted from 0."""

    def __init__(
        self,
        option: TabularOptions,
        context: ReadContext,
        saved: State | None = None,
        keeps_json: bool = False,
    ) -> None:
        self.option, self.context, self._keeps_json = option, context, keeps_json
        super().__init__("table", "the table", (), {}, False, saved)

    def read_sheet(self) -> Sheet:
        return Sheet([frame_page(self.option.path, self._keeps_json)], self.option, self.context)

    def fingerprint(self) -> Iterator[bytes]:
        """Checksums of the columns, each copied first, so that slicing makes no difference."""
        for name in self.names.names:
            cells = self.sheet.raw(name)
            batch = pa.record_batch({name: cells.take(np.arange(len(cells)))})
            yield name.encode()
            yield from buffer_checksums([batch.serialize()])
