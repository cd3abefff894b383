"""The job that collects a field's statistics, such as a vocabulary, from one shard."""

import hashlib
import threading
import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import changed
from datamod.datasets.rows.base import Block, FitTally
from datamod.datasets.shards.formats.base import Cells
from datamod.datasets.shards.prepared.folder import key_of
from datamod.datasets.shards.prepared.outlines import Outliner
from datamod.datasets.shards.prepared.scanning import ScanJob, WantedColumns


@dataclass(frozen=True)
class TallyJob:
    """Collects statistics (a `kind` of tally) from one file, whose digest must be `content`.

    `marks` is zlib-compressed, and has a byte for each row that is 0 unless it is a training row.
    """

    scan: ScanJob
    content: str
    outliner: Outliner
    kind: type[FitTally]
    marks: bytes

    @property
    def file(self) -> StoredFile:
        return self.scan.file

    @cached_property
    def key(self) -> str:
        marks = hashlib.sha256(zlib.decompress(self.marks)).hexdigest()
        return key_of(self.kind.name, self.content, self.outliner.key, self.scan.path_cells, marks)

    def run(self, threads: int) -> Entry:
        tally, lock = self.kind(), threading.Lock()
        marks = np.frombuffer(zlib.decompress(self.marks), np.int8)

        def add(job: ScanJob, first: int, count: int, cells: Cells) -> Entry:
            if first + count > len(marks):
                raise changed(self.file.url)
            if not tally.is_full:
                block = Block(first, first + count, self.outliner.parse(job, first, count, cells))
                with lock:
                    tally.add(block, marks[first : first + count])
            return Entry({}, {})

        scan = replace(self.scan, wanted=WantedColumns()).read(add, threads)
        if scan.meta["content"] != self.content:
            raise changed(self.file.url)
        return tally.entry()
