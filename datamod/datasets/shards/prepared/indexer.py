"""From the files of shards to their index, by a scan of each file that has had none."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.config.schema.files.shards import as_bytes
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
from datamod.datasets.shards.prepared.place import IndexPlace, key_of
from datamod.datasets.shards.prepared.scanning import Outlining, ScanJob, WantedColumns, WrongGuess
from datamod.errors import ConfigError, show

if TYPE_CHECKING:
    from datamod.config.schema.files.shards import ShardsOptions

VERSION = 3  # of the merged index
_SPARE_BYTES = 4  # of ids, about the most for each byte of a file


class Indexer:
    """`wanted` are the columns that a scan keeps."""

    def __init__(
        self,
        option: "ShardsOptions",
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
        self.place = place = IndexPlace(given, label, shards.root, storage, notes)
        self.shards, self._wanted = shards, wanted
        self._stamps = [_stamp(file, place.url is not None) for file in shards.files]
        total = sum(file.size or 0 for file in shards.files)
        self._sums_all = shards.format == "parquet" and total <= parquet.SUMMED_IN_ALL
        self._key = key_of(VERSION, shards.format, self._stamps)
        self._has_room = _SPARE_BYTES * total <= as_bytes(option.cache_limit)

    def index(self, foresee: Callable[[], Outlining | None]) -> ShardIndex:
        """`foresee` tells what else the scans should do. It is called only if they are needed."""
        if index := self._of_the_original():
            return index

        @cache
        def guessed() -> list[ScanJob]:
            return [replace(job, is_guess=True) for job in self.jobs(foresee())]

        try:
            index = self._merged(self._key, guessed)
        except WrongGuess:  # the true field reads those files again, and names any fault
            failed = {job.key for job in self.place.missing(guessed())}
            jobs = [self.job(n) if job.key in failed else job for n, job in enumerate(guessed())]
            index = self._merged(self._key, lambda: jobs)
        if guessed.cache_info().currsize and self._may_be_copied:
            self.place.share(self._name_of_copies, Entry({}, self._origin))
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
            raise changed(self.place.label)
        return other

    def jobs(self, outlining: Outlining | None) -> list[ScanJob]:
        return [self.job(shard, outlining) for shard in range(len(self._stamps))]

    def job(self, shard: int, outlining: Outlining | None = None) -> ScanJob:
        shards, names = self.shards, outlining.from_paths if outlining else ()
        cells = {name: shards.path_cells(shard).get(name) for name in names}
        return ScanJob(
            *(shards.files[shard], self._stamps[shard], shards.format, self.place.storage),
            *(self._sums_all, self._wanted, False, outlining, cells),
        )

    def scans(self, title: str, jobs: list[ScanJob]) -> Iterator[Entry]:
        """Their results, for a build of the place."""
        self.require(title, jobs)
        return self.place.map(self.place.result, jobs)

    def require(self, title: str, jobs: list[ScanJob]) -> None:
        if missing := self.place.missing(jobs):
            outwait_clock(self.shards.files)
            if spare := jobs[0].outlining and jobs[0].outlining.spare:
                spare.mkdir(parents=True, exist_ok=True)
            self.place.run(title, missing)

    def spare(self, parser: Any) -> Path | None:
        """The folder where scans may leave the ids that they count, if the data is that small."""
        if self._has_room and getattr(parser, "form", None) == "pretrained":
            return Path(self.place.folder, f"spare-{self._key}")
        return None

    def folder_of_blocks(self) -> Path:
        shards, label = self.shards, self.place.label
        settings = {"shards": key_of(self._key, shards.names, shards.partitions)}
        # The stamps of a shared index hold on any machine, so they miss a time that was set back.
        files = self._local_files if self.place.url else []
        return cached("blocks", label, files, settings, lambda draft: {}).folder or Path()

    def _merged(self, key: str, jobs: Callable[[], list[ScanJob]]) -> ShardIndex:
        def build(draft: Draft) -> dict[str, Any]:
            writer, every = IndexWriter(draft), jobs()
            for job, result in zip(every, self.scans("Indexing", every)):
                writer.add(job.file, result)
            draft.save("scans", np.array([job.key for job in every], "S"))
            return writer.finish(self.place.label)

        entry = self.place.entry("index", key, build, self._local_files)
        return ShardIndex(self.shards, entry, self.place, self.job)

    def _of_the_original(self) -> ShardIndex | None:
        """The index of files with these names and sizes that lie elsewhere, if there is one."""
        found = self._may_be_copied and self.place.read(self._name_of_copies)
        if not found or found.meta["urls"] == self._origin["urls"]:
            return None
        if self.place.has(f"merged/index-{self._key}"):
            return None
        if not self.place.has(f"merged/index-{found.meta['key']}"):
            return None
        return self._merged(found.meta["key"], self._no_jobs)

    def _no_jobs(self) -> list[ScanJob]:
        raise ConfigError("dataset.index is damaged.\nDelete it, and a run writes it again.")

    @property
    def _local_files(self) -> list[str]:
        return [file.url for file in self.shards.files if not is_url(file.url)]

    @property
    def _may_be_copied(self) -> bool:
        """A row of tar or JSON Lines is checked when it is read. Parquet's labels are not."""
        return self.place.url is not None and self.shards.format != "parquet"

    @cached_property
    def _name_of_copies(self) -> str:
        sizes = [file.size for file in self.shards.files]
        return f"merged/copies-{key_of(VERSION, self.shards.format, self.shards.names, sizes)}"

    @cached_property
    def _origin(self) -> dict[str, str]:
        return {"key": self._key, "urls": key_of([file.url for file in self.shards.files])}


def _stamp(file: StoredFile, is_shared: bool) -> str:
    """A file's identity. Without a version, only a new scan can tell whether it has changed."""
    if is_shared or is_url(file.url):
        return f"{file.url} {file.size} {file.version or uuid.uuid4().hex}"
    status = os.stat(file.url)  # which also shows a write whose time was set back
    return f"{file.url} {file.size} {file.version} {status.st_ino} {status.st_ctime_ns}"
