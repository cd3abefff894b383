"""Fitting to one file: what a field learns from that file's training rows."""

import hashlib
import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import changed
from datamod.datasets.rows.base import Block, FitTally
from datamod.datasets.shards.prepared.outlines import Outliner
from datamod.datasets.shards.prepared.place import key_of
from datamod.datasets.shards.prepared.scanning import ScanJob, WantedColumns


@dataclass(frozen=True)
class TallyJob:
    """`content` is the key of the file's content, and `marks` are its rows' marks, compressed."""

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

        def add(job: ScanJob, first: int, count: int, cells: Mapping[str, Any]) -> Entry:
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
