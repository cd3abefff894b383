"""The folder that stores an index: the one that `dataset.index` names, or else one in the cache.

It has each shard's job results under files/, and the summaries of all shards under merged/. Each
result is named by a digest of what it was made from, so none is ever out of date.
"""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, TypeVar

import numpy as np

from datamod.config.schema.base import Location
from datamod.config.urls import is_url, is_web, split_query
from datamod.datasets.cache import Build, Draft, Entry, cached
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import DeniedError, Storage, in_parallel
from datamod.datasets.shards.fetch.framing import read_at
from datamod.datasets.shards.prepared import archive
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tasks import run_tasks
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.system.atomic_write import replacing
from datamod.system.cpus import usable_cpus

T = TypeVar("T")
Item = TypeVar("Item")
AnyJob = TypeVar("AnyJob", bound="FileJob")

VERSION = 1  # of the folder's layout
_MARKER = "datamod-index.json"
_THREADS = 16


def key_of(*settings: object) -> str:
    """A digest of some JSON values."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


class FileJob(Protocol):
    """Work on one file that gives an `Entry`. Jobs with the same `key` give the same result."""

    @property
    def file(self) -> StoredFile: ...

    @property
    def key(self) -> str: ...

    def run(self, threads: int) -> Entry: ...


@dataclass(frozen=True)
class JobTask:
    """A job as a `FileTask` for an engine: it saves its result to `output`."""

    job: FileJob
    output: str
    storage: Storage
    threads: int

    @property
    def name(self) -> str:
        return self.job.file.url

    @property
    def size(self) -> int:
        return self.job.file.size or 0

    def __call__(self) -> Entry:
        archive.save(result := self.job.run(self.threads), self.output, self.storage)
        return result


class _Unprepared(Exception):
    """Aborts a build that lacks these jobs' results, and frees its lock so other ranks can help."""

    def __init__(self, title: str, jobs: Sequence[FileJob]) -> None:
        self.title, self.jobs = title, jobs


class IndexFolder:
    """Stores and finds the results of jobs, at the path or URL that is `given` if there is one.

    `local` is a folder in the cache, shared by all shards below one `root`. It holds copies of
    remote results, and any results that cannot be written to the given folder. `label` is what
    messages call the shards.
    """

    def __init__(
        self, given: Location | None, label: str, root: str, storage: Storage, notes: list[str]
    ) -> None:
        self.label, self.storage, self._notes, self._given = label, storage, notes, given
        self.url: str | None = None
        self._id = ""  # random; it changes if the folder is deleted and made again
        self._attempted: set[str] = set()
        if given is not None:
            path = os.fspath(given).removeprefix("file://")
            self.url = path if is_url(path) else stored_path(path).absolute().as_posix()
            self._open()
        entry = cached("files", label, [], {"root": root, "place": self._id}, lambda draft: {})
        self.local = str(entry.folder)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out what grows with the number of files, as tasks are pickled with the folder."""
        return vars(self) | {"_attempted": set()}

    def entry(self, kind: str, key: str, build: Build, files: Sequence[str] = ()) -> Entry:
        """The merged entry that `build` makes: from the cache, else from the folder, else built.

        `build` may call `run`. `files` are the local files that must not change during the build.
        """
        name, attempted = f"merged/{kind}-{key}", set[str]()
        is_sound = True

        def fetch_or_build(draft: Draft) -> dict[str, object]:
            nonlocal is_sound
            with TemporaryDirectory() as folder:
                if path := self._fetched(name, Path(folder, "copy")):
                    is_sound = archive.unpack(path, lambda name, piece: None) is not None
                    if is_sound and (meta := archive.unpack(path, draft.append)) is not None:
                        return meta
            return build(draft)

        try:
            while True:
                try:
                    settings = {"key": key, "place": self._id}
                    entry = cached(kind, self.label, files, settings, fetch_or_build, 0, False)
                    break
                except _Unprepared as missing:
                    title, jobs = missing.title, missing.jobs
                tasks = [self._task(job, usable_cpus() // len(jobs)) for job in jobs]
                is_remote = any(is_url(task.name) for task in tasks)
                run_tasks(title, tasks, max(usable_cpus(), _THREADS if is_remote else 4))
                attempted |= {job.key for job in jobs}
                self._attempted |= attempted
        finally:
            self._attempted -= attempted
        if self.url and not (is_sound and self._stat(name)):
            self.share(name, entry)
        return entry

    def share(self, name: str, entry: Entry) -> None:
        """Saves an entry to the folder, if that is writable."""
        if self._is_writable:
            archive.save(entry, self._address(name), self.storage)

    def has(self, name: str) -> bool:
        """Whether a result is stored. A local copy counts only if the folder is read-only."""
        if self._stat(name):
            return True
        return os.path.exists(f"{self.local}/{name}") and not self._is_writable

    def missing(self, jobs: Iterable[AnyJob]) -> list[AnyJob]:
        """The jobs whose results are not stored, one for each key."""
        distinct = {job.key: job for job in jobs if job.key not in self._attempted}
        found = self.map(self.has, (f"files/{key}" for key in distinct))
        return [job for job, is_there in zip(distinct.values(), found) if not is_there]

    def run(self, title: str, jobs: Sequence[FileJob]) -> None:
        """Aborts the calling build, so that `entry` runs these jobs as tasks and restarts it."""
        if jobs:
            raise _Unprepared(f"{title} {self.label}", jobs)

    def result(self, job: FileJob) -> Entry:
        """A job's stored result. The job is run here if that is missing or damaged."""
        return self.read(f"files/{job.key}") or self._task(job, 1)()

    def read(self, name: str) -> Entry | None:
        """A stored entry, or None if it is missing or damaged."""
        copy = Path(self.local, name)
        if entry := archive.load(copy):
            return entry
        if name.startswith("files/") and os.path.isdir(self.local):  # not on a cluster's worker
            return archive.load(self._fetched(name, copy) or copy)
        with TemporaryDirectory() as folder:
            return archive.load(self._fetched(name, Path(folder, "copy")) or copy)

    def map(self, work: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """Like the built-in `map`, but on threads if the folder is remote."""
        return in_parallel(work, items, _THREADS) if is_url(self.url) else map(work, items)

    def numbers(self, key: str, make: Callable[[], Indices], start: int, stop: int) -> Indices:
        """`make()[start:stop]`, read from an uncompressed file that the first call writes.

        Any process can thus look up any row with one read, and holds no offsets in memory.
        """
        path, size = f"{self.local}/unpacked/{key}", 8 * (stop - start)
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            _require_intact(path)
            if len(content := read_at(file, size, 8 * start)) == size:
                return np.frombuffer(content, "<i8")
        numbers = make().astype("<i8")
        with suppress(OSError), replacing(path) as draft:
            draft.write_bytes(numbers.tobytes() + zlib.crc32(numbers.data).to_bytes(4))
        return numbers[start:stop]

    def _open(self) -> None:
        """Reads the folder's marker, or writes one.

        Sets `url` to None if the folder is unusable.
        """
        assert self.url is not None
        if self._stat(_MARKER):
            try:
                marker = json.loads(self.storage.read_whole(self._address(_MARKER), 1 << 16))
                self._id, is_newer = str(marker["id"]), marker["version"] > VERSION
            except (ValueError, KeyError, TypeError):
                raise self._fault("is damaged.\nDelete its " + _MARKER) from None
            if is_newer:
                raise self._fault("is of a newer release.\nUpgrade datamod")
        elif (file := self._stat("")) and self._is_old_index(file):
            self._notes.append(
                f"dataset.index={self._given} is not used, as an earlier release wrote it. Delete "
                "it, and a run writes it again."
            )
            self.url = None
        else:
            self._id = uuid.uuid4().hex
            if not self._is_writable:
                self.url, self._id = None, ""

    def _is_old_index(self, file: StoredFile) -> bool:
        """Whether the file is release 0.1's index, a zip archive. Refuses any other file."""
        with suppress(ConfigError):
            if self.storage.read(file, 0, 2) == b"PK":
                return True
        if is_web(file.url):  # a server may answer with the folder's page
            return False
        raise self._fault("is a file, and no index.\nName a folder, which need not be there yet")

    def _fault(self, what: str) -> ConfigError:
        return ConfigError(f"dataset.index={self._given} {what}.")

    @cached_property
    def _is_writable(self) -> bool:
        """Whether writing the marker succeeds. It is tried once there is something to write."""
        if self.url is None:
            return False
        try:
            with TemporaryDirectory() as folder:
                marker = Path(folder, _MARKER)
                marker.write_text(json.dumps({"version": VERSION, "id": self._id}))
                self.storage.upload(marker, self._address(_MARKER))
        except DeniedError as error:
            self._notes.append(
                f"{str(error).splitlines()[0]} So what dataset.index lacks is prepared for this "
                "machine alone."
            )
            return False
        return True

    def _task(self, job: FileJob, threads: int) -> JobTask:
        name = f"files/{job.key}"
        output = self._address(name) if self._is_writable else f"{self.local}/{name}"
        return JobTask(job, output, self.storage, max(threads, 1))

    def _address(self, name: str) -> str:
        base, query = split_query(self.url or "")
        return (f"{base.rstrip('/')}/{name}" if name else base) + query

    def _stat(self, name: str) -> StoredFile | None:
        """The folder's file, or None. Without list rights, a missing file gives 'access denied'."""
        with suppress(FileNotFoundError, DeniedError):
            return self.storage.stat(self._address(name)) if self.url else None
        return None

    def _fetched(self, name: str, copy: Path) -> Path | None:
        """The local path of the folder's file, or None. A remote one is downloaded to `copy`."""
        if (file := self._stat(name)) is None or not is_url(file.url):
            return file and Path(file.url)
        with replacing(copy) as draft:
            self.storage.download(file, draft)
        return copy


@lru_cache(1 << 17)
def _require_intact(path: str) -> None:
    content = Path(path).read_bytes()
    if zlib.crc32(memoryview(content)[:-4]).to_bytes(4) != content[-4:]:
        raise OSError(f"{path} is damaged")
