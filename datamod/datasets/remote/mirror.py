"""A copy in the cache of what a URL names, for readers that take local files."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from datamod.config.urls import is_url, split_query
from datamod.datasets.cache import Draft, cached
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.listing import find_files, folder_of, outwait_clock
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.errors import ConfigError
from datamod.system.progress import progress_bar

T = TypeVar("T")
_PATH_KEYS = ("path", "root")
_THREADS = 16


def with_local_files(option: T) -> T:
    """The dataset's option, with a copy in place of each URL."""
    given = {key: getattr(option, key, None) for key in _PATH_KEYS}
    local = {key: _localised(f"dataset.{key}", value) for key, value in given.items()}
    if local != given:
        option = copy.copy(option)
        vars(option).update({key: value for key, value in local.items() if value is not None})
    return option


def _localised(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _localised(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list):
        return [_localised(key, each) for each in value]
    return mirrored(key, value, Storage()) if is_url(value) else value


def mirrored(key: str, url: str, storage: Storage) -> str:
    """A local file, folder or glob with the same names. It is fetched again if it has changed."""
    if url.startswith("file://"):
        return url.removeprefix("file://")
    files, pattern = find_files(key, url, storage), split_query(url)[0].rstrip("/")
    root = folder_of(pattern)
    if root.endswith("://"):  # a whole bucket
        root = pattern[: pattern.index("://") + 3]
    names = [_local_name(file, root) for file in files]

    def build(draft: Draft) -> dict[str, Any]:
        def fetch(pair: tuple[StoredFile, str]) -> int:
            file, target = pair[0], draft.folder / "files" / pair[1]
            target.parent.mkdir(parents=True, exist_ok=True)
            storage.download(file, target)
            return file.size or 0

        outwait_clock(files)
        with progress_bar(f"Downloading {url}", nbytes or None) as advance:
            for size in in_parallel(fetch, zip(files, names), _THREADS):
                advance(size)
        return {}

    nbytes = sum(file.size or 0 for file in files)
    entry = cached("download", url, [], {"files": files, "names": names}, build, nbytes)
    assert entry.folder is not None
    if len(files) == 1 and names[0].count("/") == pattern[len(root) :].count("/"):
        return str(entry.folder / "files" / names[0])
    # Only what matched is there, so a wildcard can stand for a brace list.
    rest = re.sub(r"\{.*\}", "*", pattern[len(root) :])
    return str(entry.folder / "files" / _decoded(url, rest))


def _local_name(file: StoredFile, root: str) -> str:
    name = _decoded(file.url, split_query(file.url)[0][len(root) :])
    if ".." in PurePosixPath(name).parts or "\\" in name or Path(name).anchor:
        raise ConfigError(f"{file.url} has a name that leads out of its folder.\nRename it.")
    return name


def _decoded(url: str, name: str) -> str:
    return unquote(name) if url.startswith(("http://", "https://")) else name
