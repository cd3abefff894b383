"""Builds the `ShardIndex`: scans the files that have no stored scan, and merges all scans."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from datamod.config.schema.files.shards import ShardsOptions, as_bytes
from datamod.config.urls import is_url
from datamod.datasets.cache import Draft, Entry, cached
from datamod.datasets.column_names import folded
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.listing import outwait_clock
from datamod.datasets.remote.storage import Storage, changed
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import parquet
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.shards.index_writer import IndexWriter
from datamod.datasets.shards.prepared.folder import IndexFolder, key_of
from datamod.datasets.shards.prepared.scanning import Outlining, ScanJob, WantedColumns, WrongGuess
from datamod.errors import show

VERSION = 3  # of the merged index
_SPARE_BYTES = 4  # roughly the most bytes of token ids that one byte of a file gives


class Indexer:
    """Makes and runs the scan jobs of some shards. A scan keeps the cells of `wanted` columns."""

    def __init__(
        self,
        option: ShardsOptions,
        shards: ShardFiles,
        storage: Storage,
        wanted: WantedColumns,
        notes: list[str],
    ) -> None:
        label = str(option.path) if isinstance(option.path, str) else show(option.path)
        given = option.index if shards.have_versions else None
        if given != option.index:
            notes.append(
                f"dataset.index={option.index} is not used, as the server does not say when the "
                "shards were written."
            )
        self.folder = IndexFolder(given, label, shards.root, storage, notes)
        self.shards, self._wanted = shards, wanted
        self._stamps = [_stamp(file, self.folder.url is not None) for file in shards.files]
        total = sum(file.size or 0 for file in shards.files)
        self._sums_all = shards.format == "parquet" and total <= parquet.SUMMED_IN_ALL
        self._key = key_of(VERSION, shards.format, self._stamps)
        self._has_room = _SPARE_BYTES * total <= as_bytes(option.cache_limit)

    def index(self, foresee: Callable[[], Outlining | None]) -> ShardIndex:
        """The index, which is built if it is not stored.

        `foresee` guesses the token field, so that the scans tokenise in the same pass. It is called
        only if the index must be built.
        """
        copies = self._name_of_copies()

        @cache
        def guessed() -> list[ScanJob]:
            jobs = [replace(job, is_guess=True) for job in self.jobs(foresee())]
            # Copied files must be scanned to be recognised. Their token counts are then found by
            # their content, so the scan does not tokenise.
            return self._plain_if_missing(jobs) if copies and self.folder.has(copies) else jobs

        try:
            index = self._merged(self._key, guessed)
        except WrongGuess:  # the real field reads those files again, and reports any fault
            jobs = self._plain_if_missing(guessed())
            index = self._merged(self._key, lambda: jobs)
        if copies and guessed.cache_info().currsize:
            self.folder.share(copies, Entry({}, {}))
        return index

    def with_columns(self, index: ShardIndex, columns: Sequence[str]) -> ShardIndex:
        """`index` if it has these columns. Otherwise the shards are scanned for them."""
        if not index.lacking(columns):
            return index
        wanted = WantedColumns(frozenset(map(folded, columns)))
        other = self._merged(
            key_of(self._key, sorted(columns)),
            lambda: [replace(job, wanted=wanted, are_required=True) for job in self.jobs(None)],
        )
        if other.meta["identity"] != index.meta["identity"]:
            raise changed(self.folder.label)
        return other

    def jobs(self, outlining: Outlining | None) -> list[ScanJob]:
        return [self.job(shard, outlining) for shard in range(len(self._stamps))]

    def job(self, shard: int, outlining: Outlining | None = None) -> ScanJob:
        """The job that scans one file, and tokenises it if there is an `outlining`."""
        shards, names = self.shards, outlining.from_paths if outlining else ()
        cells = {name: shards.path_cells(shard).get(name) for name in names}
        return ScanJob(
            file=shards.files[shard],
            stamp=self._stamps[shard],
            format=shards.format,
            storage=self.folder.storage,
            sums_all=self._sums_all,
            wanted=self._wanted,
            are_required=False,
            outlining=outlining,
            path_cells=cells,
        )

    def scans(self, title: str, jobs: list[ScanJob]) -> Iterator[Entry]:
        """The jobs' results, in order. Call it inside a build of `IndexFolder.entry`."""
        self.require(title, jobs)
        return self.folder.map(self.folder.result, jobs)

    def require(self, title: str, jobs: list[ScanJob]) -> None:
        """Runs the jobs that have no result. Call it inside a build of `IndexFolder.entry`."""
        if missing := self.folder.missing(jobs):
            outwait_clock(self.shards.files)
            if spare := jobs[0].outlining and jobs[0].outlining.spare:
                spare.mkdir(parents=True, exist_ok=True)
            self.folder.run(title, missing)

    def spare(self, parser: object) -> Path | None:
        """The folder where scans leave token ids for reuse; None if they may exceed the cache."""
        if self._has_room and getattr(parser, "form", None) == "pretrained":
            return Path(self.folder.local, f"spare-{self._key}")
        return None

    def folder_of_blocks(self) -> Path:
        """The folder in the cache for these shards' fetched blocks."""
        settings = {"shards": key_of(self._key, self.shards.names, self.shards.partitions)}
        return cached("blocks", self.folder.label, [], settings, lambda draft: {}).folder or Path()

    def _merged(self, key: str, jobs: Callable[[], list[ScanJob]]) -> ShardIndex:
        def build(draft: Draft) -> dict[str, object]:
            writer, every = IndexWriter(draft), jobs()
            for job, result in zip(every, self.scans("Indexing", every)):
                writer.add(job.file, result)
            draft.save("scans", np.array([job.key for job in every], "S"))
            return writer.finish(self.folder.label)

        local = [file.url for file in self.shards.files if not is_url(file.url)]
        entry = self.folder.entry("index", key, build, local)
        return ShardIndex(self.shards, entry, self.folder, self.job)

    def _plain_if_missing(self, jobs: list[ScanJob]) -> list[ScanJob]:
        """These jobs, with each that has no stored result replaced by a scan without tokenising."""
        missing = {job.key for job in self.folder.missing(jobs)}
        return [self.job(n) if job.key in missing else job for n, job in enumerate(jobs)]

    def _name_of_copies(self) -> str | None:
        """The name of a marker that says the folder has seen files of these names and sizes."""
        shards = self.shards
        if self.folder.url is None or shards.format == "parquet":  # whose checksums are partial
            return None
        sizes = [file.size for file in shards.files]
        return f"merged/copies-{key_of(VERSION, shards.format, shards.names, sizes)}"


def _stamp(file: StoredFile, is_shared: bool) -> str:
    """A file's identity. Without a version, only a new scan can tell whether it has changed."""
    stamp = f"{file.url} {file.size} {file.version or uuid.uuid4().hex}"
    if is_url(file.url):
        return stamp
    # Unlike mtime, ctime cannot be set back. Inodes may differ from machine to machine.
    status = os.stat(file.url)
    return f"{stamp} {'' if is_shared else status.st_ino} {status.st_ctime_ns}"
