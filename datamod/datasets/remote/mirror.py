"""Downloads what a URL names into the cache, for dataset readers that need local files."""

import copy
import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from braceexpand import braceexpand

from datamod.config.schema.files.tables import is_frame
from datamod.config.urls import decoded, is_url, split_query, without_secrets
from datamod.datasets.cache import Draft, Entry, cached, last_used, scratch_draft
from datamod.datasets.remote.clients import StoredFile, s3_endpoint
from datamod.datasets.remote.listing import find_files, folder_of, is_hidden, outwait_clock
from datamod.datasets.remote.storage import BusyError, Storage, UnreachableError, in_parallel
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError
from datamod.system.progress import progress_bar

log = logging.getLogger("datamod")

T = TypeVar("T")
_PATH_KEYS = ("path", "root")
_THREADS = 16
_FEW_RETRIES = 2  # before the cached copy is used in place of an unreachable server


class _ChangedMeanwhile(Exception):
    """The files' versions after a download are not those from before it."""


def with_local_files(option: T, corrected: list[str]) -> T:
    """The dataset's option, with a copy in place of each URL.

    `corrected` receives the URLs that release 0.1 expanded to other files.
    """

    def localised(key: str, value: object) -> object:
        if is_frame(value):  # URLs in its cells are data
            return value
        if isinstance(value, Mapping):
            return {name: localised(f"{key}.{name}", each) for name, each in value.items()}
        if isinstance(value, list):
            return [localised(key, each) for each in value]
        return mirrored(key, str(value), Storage(), corrected) if is_url(value) else value

    given = {key: getattr(option, key, None) for key in _PATH_KEYS}
    local = {key: localised(f"dataset.{key}", value) for key, value in given.items()}
    if local != given:
        option = copy.copy(option)
        vars(option).update({key: value for key, value in local.items() if value is not None})
    return option


def local_path(key: str, given: str | Path) -> Path:
    """The local path of a setting's file or folder. For a URL, that is its cached copy."""
    return stored_path(mirrored(key, str(given), Storage()) if is_url(given) else given)


def mirrored(key: str, url: str, storage: Storage, corrected: list[str] | None = None) -> str:
    """The local copy of a URL: a file, folder or glob. It is fetched again if it has changed."""
    if url.startswith("file://"):
        return url.removeprefix("file://")
    files = None
    dead: list[str] = []
    try:
        files = find_files(key, url, replace(storage, retries=_FEW_RETRIES), dead=dead)
    except UnreachableError as error:
        entry = last_used("download", url)
        if entry and entry.meta.get("store") == _store_of(url):
            cause = str(error).partition("\n")[0]
            log.warning("%s\nUsing the copy in the cache, as it was at its last use.", cause)
            return _path_in(entry)
    except BusyError:
        pass
    files = files or find_files(key, url, storage, dead=dead)
    if corrected is not None and _was_misread(split_query(url)[0], files, dead):
        corrected.append(url)
    return _path_in(_copy(key, url, files, storage))


def _was_misread(pattern: str, files: list[StoredFile], dead: list[str]) -> bool:
    """Whether release 0.1 read a glob's deleted files, or missed a brace list's deeper files."""
    depths = {split_query(file.url)[0].count("/") for file in files}
    return ("*" in pattern and bool(dead)) or ("{" in pattern and len(depths) > 1)


def _copy(key: str, url: str, files: list[StoredFile], storage: Storage) -> Entry:
    """The cache entry with these files, keyed by their versions, or else by their digests."""
    pattern = split_query(url)[0].rstrip("/")
    root = folder_of(pattern)
    names = [_local_name(file, root) for file in files]
    meta: dict[str, object] = {
        "path": _local_pattern(key, url, pattern[len(root) :], names),
        "store": _store_of(url),
    }
    settings = {"names": names, **meta}
    nbytes = sum(file.size or 0 for file in files)

    def download(draft: Draft) -> list[Path]:
        targets = [_new_file(draft, url, name) for name in names]
        fetches = in_parallel(lambda pair: storage.download(*pair), zip(files, targets), _THREADS)
        with progress_bar(f"Downloading {url}", nbytes or None) as advance:
            for _, file in zip(fetches, files):
                advance(file.size or 0)
        return targets

    def build(draft: Draft) -> dict[str, object]:
        outwait_clock(files)
        download(draft)
        if not set(files) <= set(find_files(key, url, storage)):
            raise _ChangedMeanwhile
        return meta

    if all(file.version for file in files):
        with suppress(_ChangedMeanwhile):
            return cached("download", url, [], settings | {"files": files}, build, nbytes, False)
    with scratch_draft(url) as scratch:
        fetched = download(scratch)

        def move(draft: Draft) -> dict[str, object]:
            for path, name in zip(fetched, names):
                path.replace(_new_file(draft, url, name))
            return meta

        digests = {"digests": [_digest(path) for path in fetched]}
        return cached("download", url, [], settings | digests, move, is_optional=False)


def _store_of(url: str) -> str:
    """The S3 endpoint, which tells apart buckets of one name."""
    endpoint = s3_endpoint() if url.startswith("s3://") else None
    return without_secrets(endpoint or "")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _new_file(draft: Draft, url: str, name: str) -> Path:
    try:
        return draft.file(f"files/{name}")
    except FileExistsError:
        raise ConfigError(
            f"{url} has two files that would both be {name} on this disk.\nName only one of them."
        ) from None


def _local_name(file: StoredFile, root: str) -> str:
    name = decoded(file.url, split_query(file.url)[0][len(root) :])
    if ".." in PurePosixPath(name).parts or "\\" in name or Path(name).anchor:
        raise ConfigError(f"{file.url} has a name that leads out of its folder.\nRename it.")
    return name


def _local_pattern(key: str, url: str, pattern: str, names: list[str]) -> str:
    """The file, folder or glob that names all of the copy. `pattern` is the end of the URL."""
    if len(names) == 1 and names[0].count("/") == pattern.count("/"):
        return names[0]
    if "{" not in pattern:
        return decoded(url, pattern)
    # Readers take no brace lists. The copy has only the matched files, so a wider glob will do.
    last = ("*" + decoded(url, pattern).rpartition("}")[2]).rpartition("/")[2]
    listed = {decoded(url, each) for each in braceexpand(pattern, escape=False)}
    if any(str(folder) in listed for name in names for folder in PurePosixPath(name).parents):
        return ""
    for name in names:
        is_private = "/_" in f"/{name}" and name.endswith(".parquet")
        if name in listed and (is_hidden(name) or is_private):  # a glob would pass over it
            raise ConfigError(
                f"{key}={url} lists {name}, whose name marks it as hidden or private.\n"
                "Rename it, or leave it out."
            )
    return f"**/{last}"


def _path_in(entry: Entry) -> str:
    assert entry.folder is not None
    return str(entry.folder / "files" / entry.meta["path"])
