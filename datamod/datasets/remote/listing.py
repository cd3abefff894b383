"""Expands a file, a folder, a glob or a brace list to its files, on a disk or at a URL."""

import os
import re
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path, PurePath

from datamod.config.schema.base import Location
from datamod.config.urls import decoded, is_url, split_query
from datamod.datasets.remote.clients import StoredFile, forget_files
from datamod.datasets.remote.lakes import live_check
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.datasets.remote.trees import LocalTree, RemoteTree
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

MAX_NAMES = 1_000_000
_THREADS = 32
_WILDCARD = re.compile(r"[*?]|\[[^/:]+\]")  # but not an IPv6 address
_BRACE = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{,}]")


def find_files(
    key: str,
    path: Location,
    storage: Storage,
    wanted: Callable[[str], bool] | None = None,
    dead: list[str] | None = None,
) -> list[StoredFile]:
    """The files that `path`, the value of the setting `key`, names. Refuses a path without any.

    A brace list keeps its order, and the rest is sorted naturally. `wanted` filters a folder's
    files by their names. A folder or a glob leaves out the files that a table's log (as in Delta
    Lake) has deleted, and adds them to `dead`.
    """
    forget_files()
    dead = [] if dead is None else dead

    def named(url: str) -> list[StoredFile]:
        base, query = split_query(url)
        try:
            if _WILDCARD.search(base) and not os.path.exists(base):
                found = _matches(base, query, storage, dead)
            elif file := storage.stat(url):
                return [file]
            else:
                found = _listed(base, query, None, wanted, storage, dead)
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
    """Sleeps until the files are a second old: a rewrite in the same second keeps the version."""
    if 0 < (left := max(file.modified for file in files) + 1 - time.time()) <= 1:
        time.sleep(left)


def _spelled_out(key: str, path: Location) -> list[str]:
    """The absolute paths or URLs that a path stands for once its braces are expanded."""
    from braceexpand import braceexpand

    if isinstance(path, str) and is_url(path) and not path.startswith("file://"):
        base, query = split_query(path)
    else:
        local = stored_path(os.fspath(path).removeprefix("file://"))
        base, query = local.absolute().as_posix(), ""
        # False, and no error, for a brace list too long to be a file name.
        if os.path.exists(local):
            return [base]
    try:
        if _count_names(base) <= MAX_NAMES:
            return [name + query for name in braceexpand(base, escape=False)]
    except ValueError:
        raise ConfigError(f"{key}={path} has a brace without its partner.\nMend it.") from None
    raise ConfigError(f"{key}={path} lists over {MAX_NAMES:,} files.\nUse a glob or a folder.")


def _count_names(pattern: str) -> int:
    """How many names the braces expand to, without building them all as braceexpand does."""
    outer: list[tuple[int, int]] = []
    earlier, current = 0, 1  # of the innermost list: its finished items, and the one being read
    for mark in _BRACE.finditer(pattern):
        if mark[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in mark.group(1, 2))
            current *= abs(last - first) // (int(mark[3] or 1) or 1) + 1
        elif mark[0] == "{":
            outer.append((earlier, current))
            earlier, current = 0, 1
        elif outer and mark[0] == ",":
            earlier, current = earlier + current, 1
        elif outer:
            inner = earlier + current
            earlier, current = outer.pop()
            current *= inner
    if outer:
        raise ValueError("a brace is left open")
    return current


def _matches(pattern: str, query: str, storage: Storage, dead: list[str]) -> list[StoredFile]:
    from fsspec.utils import glob_translate

    rest = pattern[len(root := folder_of(pattern)) :]
    depth = None if "**" in rest else rest.count("/") + 1
    matches = re.compile(glob_translate(decoded(root, rest))).match
    return _listed(root, query, depth, matches, storage, dead)


def _listed(
    folder: str,
    query: str,
    depth: int | None,
    wanted: Callable[[str], object] | None,
    storage: Storage,
    dead: list[str],
) -> list[StoredFile]:
    folder = folder.rstrip("/") + "/"
    found = storage.below(folder + query, depth)
    if is_url(folder):
        tree = RemoteTree(storage, folder + query, found, depth)
        root: PurePath = tree.root
        is_live = live_check(tree, root)
    else:
        root = Path(os.path.abspath(folder))
        is_live = live_check(LocalTree(), root)
    names = []
    for name in sorted(found, key=natural):
        plain = decoded(folder, name)
        if name.endswith("/") or (wanted and (is_hidden(plain) or not wanted(plain))):
            continue
        if is_live(root / plain):
            names.append(name)
        else:
            dead.append(folder + name)

    def described(name: str) -> StoredFile | None:
        url, file = folder + name + query, found[name]
        try:
            return file._replace(url=url) if file else storage.stat(url)
        except FileNotFoundError:
            raise ConfigError(
                f"{url} is listed in its folder, but is missing.\nRestore it, or remove the link."
            ) from None

    needs_requests = not all(found[name] for name in names)
    files = in_parallel(described, names, _THREADS) if needs_requests else map(described, names)
    return list(filter(None, files))


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))


def natural(path: str | Path) -> tuple[list[int | str], str]:
    """A sort key that puts part-2 before part-10."""
    name = path if isinstance(path, str) else path.as_posix()
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
