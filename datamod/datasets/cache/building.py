"""Looks up a cache entry by its source files and settings, and builds it once if it is missing."""

import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from datamod.config.urls import is_url
from datamod.datasets.cache.entries import (
    MANIFEST,
    VERSION,
    Build,
    Draft,
    Entry,
    open_entry,
    read_manifest,
)
from datamod.datasets.cache.places import (
    DISK_FULL,
    ID_LENGTH,
    CachePlace,
    cache_folder,
    places,
    show_size,
)
from datamod.errors import ConfigError

Files = Sequence[str | os.PathLike[str]]

_ELSEWHERE = "or set DATAMOD_CACHE to another folder."
_MAKE_ROOM = f"Free some space (`datamod cache clear` may), {_ELSEWHERE}"
_QUIET_WAIT = 2.0  # seconds


class _NoCache(Exception):
    """The cache's folder cannot take the entry."""


def cached(
    kind: str,
    label: str | os.PathLike[str],
    files: Files,
    settings: Mapping[str, object],
    build: Build,
    nbytes: int = 0,
    is_optional: bool = True,
) -> Entry:
    """The entry for these files and settings, which is built if the cache does not have it.

    Args:
        kind: what the entry holds, for `datamod cache` and as a part of its key.
        label: its source, for messages and `datamod cache`.
        files: the files that it is made from. If one changes, it is built again.
        settings: JSON values that differ if the entry would.
        build: writes the arrays to the draft and returns the metadata. It must read the files
            itself, as only a change from this call onwards can be noticed.
        nbytes: about the room that it needs.
        is_optional: whether errors may offer dataset.cache=false as a way out.
    """
    stamp, changed_ns = _stamp(files)
    key = json.dumps([VERSION, kind, stamp, dict(settings)], sort_keys=True)
    place = CachePlace(hashlib.sha256(key.encode()).hexdigest()[:ID_LENGTH])
    if entry := open_entry(place.entry):
        return entry
    with _offering_no_cache(is_optional), ExitStack() as stack:
        with _refusing(label):
            _take_lock(place, label)
            stack.callback(place.lock.release)
            was_there = os.path.lexists(place.entry)  # check first: a valid entry may appear later
            if entry := open_entry(place.entry):  # built while we waited
                return entry
            _drop_abandoned_drafts(place)
            if was_there:
                place.drop_entry()
            folder = stack.enter_context(place.own_draft())
        _require_room(folder, label, nbytes)
        _outwait_clock(changed_ns)
        try:
            draft = Draft(folder)
            meta = build(draft)
            if _stamp(files)[0] != stamp:
                raise ConfigError(
                    f"{label} changed while it was being cached.\n"
                    "Run again once nothing is writing to it."
                )
            draft.seal(kind, str(label) if is_url(label) else os.path.abspath(label), meta)
        except OSError as error:
            if error.errno in DISK_FULL:
                raise _refusal(label, error) from None
            if not folder.exists():
                raise ConfigError(
                    f"The cache was cleared while {label} was being cached.\nRun again."
                ) from None
            raise
        return _publish(folder, place, label)


@contextmanager
def _offering_no_cache(is_optional: bool) -> Iterator[None]:
    try:
        yield
    except _NoCache as error:
        last_resort = " Or use dataset.cache=false." if is_optional else ""
        raise ConfigError(f"{error}{last_resort}") from None


def arrays_of(
    wanted: bool,
    kind: str,
    label: str | os.PathLike[str],
    files: Files,
    settings: Mapping[str, object],
    read: Callable[[], tuple[dict[str, np.ndarray], dict[str, Any]]],
    nbytes: int = 0,
) -> Entry:
    """The arrays and metadata that `read` returns, through the cache only if that is `wanted`."""

    def build(draft: Draft) -> dict[str, object]:
        arrays, meta = read()
        for name, array in arrays.items():
            draft.save(name, array)
        return meta

    return cached(kind, label, files, settings, build, nbytes) if wanted else Entry(*read())


def last_used(kind: str, source: str) -> Entry | None:
    """The most recently used entry of this source, if it is intact."""
    used = {}
    for place in places():
        content = read_manifest(place.entry)
        if content and (content["kind"], content["source"]) == (kind, source):
            with suppress(FileNotFoundError):
                used[place.entry] = (place.entry / MANIFEST).stat().st_mtime_ns
    return open_entry(max(used, key=used.__getitem__)) if used else None


@contextmanager
def scratch_draft(label: str) -> Iterator[Draft]:
    """A temporary draft, for files whose cache key is known only once they are written."""
    place = CachePlace(uuid.uuid4().hex[:ID_LENGTH])
    try:
        with place.own_draft() as folder:
            yield Draft(folder)
    except OSError as error:
        raise ConfigError(str(_refusal(label, error))) from None


def _stamp(files: Files) -> tuple[str, int]:
    """A digest of the files' paths, sizes and times, and their latest ctime."""
    digest, newest = hashlib.sha256(), 0
    resolved = cache(os.path.realpath)  # once for each folder, as there may be millions of files
    for file in files:
        folder, name = os.path.split(file)
        try:
            status, target = os.lstat(file), ""
            if stat.S_ISLNK(status.st_mode):
                status, target = os.stat(file), os.path.realpath(file)
            state: object = (target, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            newest = max(newest, status.st_ctime_ns)
        except OSError as error:  # for `build` to report or skip
            state = error.errno
        digest.update(ascii((resolved(folder), name, state)).encode())
    return digest.hexdigest(), newest


def _outwait_clock(changed_ns: int) -> None:
    """Sleeps until the file system's clock ticks, because a write in the same tick is invisible."""
    tick = 0.02 if changed_ns % 10**9 else 2.0
    if 0 < (left := changed_ns / 1e9 + tick - time.time()) <= 2 * tick:
        time.sleep(left)


def _take_lock(place: CachePlace, label: object) -> None:
    place.folder.mkdir(parents=True, exist_ok=True)
    try:
        place.lock.acquire(timeout=_QUIET_WAIT)
    except Timeout:
        print(f"Waiting for another process that is caching {label}.", file=sys.stderr)
        place.lock.acquire()


def _drop_abandoned_drafts(locked: CachePlace) -> None:
    """Deletes what killed builds have left, of any entry."""
    locked.drop_abandoned_drafts()
    for other in places():
        if other.id != locked.id and other.draft.exists():
            with suppress(OSError), other.if_idle() as is_idle:
                if is_idle:
                    other.drop_abandoned_drafts()


def _require_room(folder: Path, label: object, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise _NoCache(
            f"Caching {label} needs {show_size(nbytes)}, but {cache_folder()} has "
            f"{show_size(free)} free.\n{_MAKE_ROOM}"
        )


def _publish(folder: Path, place: CachePlace, label: object) -> Entry:
    """Renames a finished draft to its entry, and opens that."""
    with _refusing(label):
        try:
            folder.rename(place.entry)
        except OSError:
            if not place.entry.exists():  # otherwise another builder was first
                raise
    if entry := open_entry(place.entry):
        return entry
    raise _NoCache(f"{place.entry} cannot be read back.\nCheck that disk, {_ELSEWHERE}")


@contextmanager
def _refusing(label: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(label, error) from None


def _refusal(label: object, error: OSError) -> _NoCache:
    if error.errno in DISK_FULL:
        way_out = _MAKE_ROOM
    elif error.errno == errno.ENOLCK:
        way_out = f"Mount it with file locks, {_ELSEWHERE}"
    else:
        way_out = f"Make it a writable folder, {_ELSEWHERE}"
    return _NoCache(f"Cannot cache {label} in {cache_folder()}: {error.strerror}.\n{way_out}")
