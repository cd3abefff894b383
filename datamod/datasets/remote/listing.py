"""From a file, a folder, a glob or a brace list to its files, on a disk or at a URL."""

import os
import re
import time
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

from datamod.config.urls import is_url, split_query
from datamod.datasets.remote.clients import StoredFile, forget_open_files
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

MAX_NAMES = 1_000_000
_THREADS = 32
_WILDCARD = re.compile(r"[*?]|\[[^/:]+\]")  # but not an IPv6 address


def find_files(
    key: str, path: Any, storage: Storage, wanted: Callable[[str], bool] | None = None
) -> list[StoredFile]:
    """A list keeps its order, and the rest is sorted. `wanted` narrows a folder's files."""
    forget_open_files()

    def named(url: str) -> list[StoredFile]:
        base, query = split_query(url)
        try:
            if _WILDCARD.search(base) and not os.path.exists(base):
                found = _matches(base, query, storage)
            elif file := storage.stat(url):
                return [file]
            else:
                found = _listed(base, query, None, wanted, storage)
        except FileNotFoundError:
            found = []
        if not found:
            where = "" if is_url(url) else f" Relative paths start at {os.getcwd()}."
            has_list = len(urls) > 1
            fault = f"names {url}, which is missing" if has_list else "matches no file to read"
            raise ConfigError(f"{key}={path} {fault}.\nCheck its spelling.{where}")
        return found

    urls = _spelled_out(key, path)
    return list(chain.from_iterable(in_parallel(named, urls, min(len(urls), _THREADS))))


def folder_of(pattern: str) -> str:
    """The folder before the first wildcard or brace, with its slash."""
    fixed = _WILDCARD.split(pattern.partition("{")[0], maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def outwait_clock(files: list[StoredFile]) -> None:
    """A store's times move by seconds. A second write within one would leave no trace."""
    if 0 < (left := max(file.modified for file in files) + 1 - time.time()) <= 1:
        time.sleep(left)


def _spelled_out(key: str, path: Any) -> list[str]:
    from braceexpand import braceexpand

    if is_url(path) and not path.startswith("file://"):
        base, query = split_query(path)
    else:
        local = stored_path(os.fspath(path).removeprefix("file://"))
        base, query = local.absolute().as_posix(), ""
        if local.exists():
            return [base]
    try:
        names = list(islice(braceexpand(base, escape=False), MAX_NAMES + 1))
    except ValueError:
        raise ConfigError(f"{key}={path} has a brace without its partner.\nMend it.") from None
    if len(names) > MAX_NAMES:
        raise ConfigError(f"{key}={path} lists over {MAX_NAMES:,} files.\nUse a glob or a folder.")
    return [name + query for name in names]


def _matches(pattern: str, query: str, storage: Storage) -> list[StoredFile]:
    from fsspec.utils import glob_translate

    rest = pattern[len(root := folder_of(pattern)) :]
    depth = None if "**" in rest else rest.count("/") + 1
    return _listed(root, query, depth, re.compile(glob_translate(rest)).match, storage)


def _listed(
    folder: str,
    query: str,
    depth: int | None,
    wanted: Callable[[str], Any] | None,
    storage: Storage,
) -> list[StoredFile]:
    folder = folder.rstrip("/") + "/"
    found = {
        each if isinstance(each, str) else each.url: each
        for each in storage.below(folder + query, depth)
    }
    chosen = (name for name in found if not wanted or (wanted(name) and not _is_hidden(name)))
    names = sorted(chosen, key=_natural)

    def described(name: str) -> StoredFile | None:
        url, each = folder + name + query, found[name]
        return storage.stat(url) if isinstance(each, str) else each._replace(url=url)

    needs_requests = any(isinstance(each, str) for each in found.values())
    files = in_parallel(described, names, _THREADS) if needs_requests else map(described, names)
    return list(filter(None, files))


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))


def _natural(name: str) -> tuple[list[Any], str]:
    """Puts part-2 before part-10."""
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
