"""Finding an entry by its files and settings, and building it once if there is none."""

import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from filelock import Timeout

from datamod.datasets.cache.entries import VERSION, Draft, Entry, open_entry
from datamod.datasets.cache.places import ID_LENGTH, Place, cache_folder, places, show_size
from datamod.errors import ConfigError

Files = Sequence[str | os.PathLike[str]]
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ELSEWHERE = "set DATAMOD_CACHE to another folder, or use dataset.cache=false."
_MAKE_ROOM = f"Free some space (`datamod cache clear` may), {_ELSEWHERE}"
_QUIET_WAIT = 2.0  # seconds


def cached(
    kind: str,
    label: str | os.PathLike[str],
    files: Files,
    settings: Mapping[str, Any],
    build: Callable[[Draft], dict[str, Any]],
    nbytes: int = 0,
) -> Entry:
    """The entry for these files and settings. `label` is its source in listings.

    `build` must read the files itself: only a change from this call onwards can be noticed.
    `nbytes` is about the room that it needs.
    """
    stamp, changed_ns = _stamp(files)
    key = json.dumps([VERSION, kind, stamp, dict(settings)], sort_keys=True)
    place = Place(hashlib.sha256(key.encode()).hexdigest()[:ID_LENGTH])
    if entry := open_entry(place.entry):
        return entry
    _take_lock(place, label)
    try:
        if entry := open_entry(place.entry):  # built while we waited
            return entry
        _prepare(place, label, nbytes)
        _outwait_clock(changed_ns)
        meta = build(draft := Draft(place.draft))
        if _stamp(files)[0] != stamp:
            raise ConfigError(
                f"{label} changed while it was being cached.\n"
                "Run again once nothing is writing to it."
            )
        draft.seal(kind, os.path.abspath(label), meta)
        place.draft.rename(place.entry)
        if entry := open_entry(place.entry):
            return entry
        raise ConfigError(f"{place.entry} cannot be read back.\nCheck that disk, {_ELSEWHERE}")
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise _refusal(label, error) from None
    finally:
        with suppress(OSError):
            place.drop_draft()
        place.lock.release()


def arrays_of(
    wanted: bool,
    kind: str,
    label: str | os.PathLike[str],
    files: Files,
    settings: Mapping[str, Any],
    read: Callable[[], tuple[dict[str, np.ndarray], dict[str, Any]]],
    nbytes: int = 0,
) -> Entry:
    """The arrays and metadata that `read` makes in memory: through the cache, if it is `wanted`."""

    def build(draft: Draft) -> dict[str, Any]:
        arrays, meta = read()
        for name, array in arrays.items():
            draft.save(name, array)
        return meta

    return cached(kind, label, files, settings, build, nbytes) if wanted else Entry(*read())


def _stamp(files: Files) -> tuple[str, int]:
    """A digest of the files' places, sizes and times, and when the last of them changed."""
    digest, newest = hashlib.sha256(), 0
    resolved = cache(os.path.realpath)  # once for each folder, as there may be millions of files
    for file in files:
        folder, name = os.path.split(file)
        try:
            status, target = os.lstat(file), ""
            if stat.S_ISLNK(status.st_mode):
                status, target = os.stat(file), os.path.realpath(file)
            state: Any = (target, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            newest = max(newest, status.st_ctime_ns)
        except OSError as error:  # for `build` to report or skip
            state = error.errno
        digest.update(ascii((resolved(folder), name, state)).encode())
    return digest.hexdigest(), newest


def _outwait_clock(changed_ns: int) -> None:
    """File times move in ticks. A write within the tick of the last one would leave no trace."""
    tick = 0.02 if changed_ns % 10**9 else 2.0
    if 0 < (left := changed_ns / 1e9 + tick - time.time()) <= 2 * tick:
        time.sleep(left)


def _take_lock(place: Place, label: object) -> None:
    try:
        place.folder.mkdir(parents=True, exist_ok=True)
        try:
            place.lock.acquire(timeout=_QUIET_WAIT)
        except Timeout:
            print(f"Waiting for another process that is caching {label}.", file=sys.stderr)
            place.lock.acquire()
    except OSError as error:
        raise _refusal(label, error) from None


def _prepare(place: Place, label: object, nbytes: int) -> None:
    """Make an empty draft, on a disk that has room for it."""
    for other in places():  # what killed builds have left
        if other.id != place.id and other.draft.exists():
            with suppress(OSError), other.if_idle() as idle:
                if idle:
                    other.drop_draft()
    try:
        place.empty()
        place.draft.mkdir()
    except OSError as error:
        raise _refusal(label, error) from None
    if (free := shutil.disk_usage(place.folder).free) < nbytes:
        raise ConfigError(
            f"Caching {label} needs {show_size(nbytes)}, but {cache_folder()} has "
            f"{show_size(free)} free.\n{_MAKE_ROOM}"
        )


def _refusal(label: object, error: OSError) -> ConfigError:
    way_out = _MAKE_ROOM if error.errno in _FULL else f"Make it a writable folder, {_ELSEWHERE}"
    return ConfigError(f"Cannot cache {label} in {cache_folder()}: {error.strerror}.\n{way_out}")
