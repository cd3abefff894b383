"""A read-only view of local or remote folders, in which `lakes` looks for a data lake's log."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import Protocol
from urllib.parse import quote

from datamod.config.urls import decoded, is_web, split_query
from datamod.datasets.remote.storage import DeniedError, Storage


class FileTree(Protocol):
    def names(self, folder: PurePath) -> set[str]:
        """The names in a folder, which is listed once. Empty if it is absent or forbidden."""

    def read(self, file: PurePath) -> bytes: ...

    def address(self, path: PurePath) -> str:
        """The local path or the URL."""


class LocalTree:
    def __init__(self) -> None:
        self._names: dict[PurePath, set[str]] = {}

    def names(self, folder: PurePath) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = set(os.listdir(folder))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                self._names[folder] = set()
        return self._names[folder]

    def read(self, file: PurePath) -> bytes:
        return Path(file).read_bytes()

    def address(self, path: PurePath) -> str:
        return str(path)


class RemoteTree:
    """The tree of a bucket or a host. `listed` is what the folder `url` holds, to `depth`."""

    def __init__(
        self, storage: Storage, url: str, listed: Iterable[str], depth: int | None
    ) -> None:
        base, self._query = split_query(url)
        scheme, _, rest = base.partition("://")
        host, _, folder = rest.partition("/")
        self._storage, self._origin = storage, f"{scheme}://{host}"
        self.root = PurePosixPath("/", decoded(url, folder))
        below: dict[tuple[str, ...], set[str]] = {}
        for name in listed:
            parts = decoded(url, name).rstrip("/").split("/")
            for level, part in enumerate(parts[:depth]):
                below.setdefault(tuple(parts[:level]), set()).add(part)
        self._names: dict[PurePath, set[str]] = {
            self.root.joinpath(*parts): names for parts, names in below.items()
        }

    def names(self, folder: PurePath) -> set[str]:
        if folder not in self._names:
            url = self.address(folder).rstrip("/") + "/" + self._query
            try:
                listed = self._storage.below(url, 1)
            except (FileNotFoundError, DeniedError):
                listed = {}
            self._names[folder] = {decoded(url, name).partition("/")[0] for name in listed}
        return self._names[folder]

    def read(self, file: PurePath) -> bytes:
        return self._storage.read_whole(self.address(file) + self._query)

    def address(self, path: PurePath) -> str:
        return self._origin + (quote(str(path), "/=") if is_web(self._origin) else str(path))
