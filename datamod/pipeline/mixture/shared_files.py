"""Finds files that several datasets ("parts") of a mixture read, so that splits do not leak."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from datamod.config.urls import decoded, is_url, split_query
from datamod.datasets.identity import checksums
from datamod.datasets.reader import DatasetReader
from datamod.datasets.remote.listing import find_files
from datamod.datasets.remote.storage import Storage
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices

_COMPARED = 1 << 16  # leading bytes compared between a URL and a local file


def rows_of_shared_files(readers: Mapping[str, DatasetReader]) -> Iterator[dict[str, Indices]]:
    """Yields, for each shared file, its row numbers in each part, in matching order."""
    paths = {name: reader.row_files() for name, reader in readers.items()}
    yield from _of_row_files({name: own for name, own in paths.items() if own is not None})

    tables = {name: reader for name, reader in readers.items() if paths[name] is None}
    rows_in = {name: cache(partial(_rows_by_file, reader)) for name, reader in tables.items()}
    for files in _shared_tables(tables):
        rows = {name: rows_in[name]().get(file) for name, file in files.items()}
        known = {name: own for name, own in rows.items() if own is not None}
        if len(known) < len(rows) or len(set(map(len, known.values()))) > 1:
            clash = (
                f"the parts {' and '.join(files)} each make other rows of {min(files.values())}, "
                "so one would train on what another holds out"
            )
            raise ConfigError(conflict(clash, "Give the file to one part, and raise its share"))
        yield known


def _of_row_files(paths: Mapping[str, Sequence[str]]) -> Iterator[dict[str, Indices]]:
    """The shared rows of readers that have a file for each row, such as an image."""
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    real_folder = cache(os.path.realpath)
    for name, own in paths.items() if len(paths) > 1 else ():
        for row, path in enumerate(own):
            folder, file = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
            holders[os.path.join(real_folder(folder), file)][name].append(row)
    for held in holders.values():
        if len(held) > 1:
            yield {name: np.array(rows) for name, rows in held.items()}


def _shared_tables(readers: Mapping[str, DatasetReader]) -> Iterator[dict[str, str]]:
    """For each shared file of many rows, its name in each part that reads it.

    Local files are compared by content, since each part has its own copy of what a URL names.
    """
    listed = [(name, str(file)) for name, reader in readers.items() for file in reader.files]
    namesakes = defaultdict(list)
    for file in (file for _, file in listed if not is_url(file)):
        namesakes[os.path.basename(file)].append(file)
    by_size: dict[int | None, list[tuple[str, str, str]]] = defaultdict(list)
    for name, file in listed:
        known_by = _local_copy(file, namesakes) if is_url(file) else file
        by_size[None if is_url(known_by) else os.path.getsize(known_by)].append(
            (name, file, known_by)
        )
    holders: dict[str | bytes, dict[str, str]] = defaultdict(dict)
    for size, alike in by_size.items():
        if size != 0 and len({name for name, *_ in alike}) > 1:
            for name, file, known_by in alike:
                is_far = size is None
                identity = split_query(file)[0] if is_far else b"".join(checksums([known_by]))
                holders[identity][name] = file
    return (files for files in holders.values() if len(files) > 1)


def _local_copy(url: str, namesakes: Mapping[str, list[str]]) -> str:
    """The local file with the same name, size and first bytes as the URL's; or else the URL."""
    for file in namesakes.get(decoded(url, split_query(url)[0].rpartition("/")[2]), ()):
        (stored,) = find_files("dataset.path", url, storage := Storage())
        if stored.size == os.path.getsize(file):
            with open(file, "rb") as local:
                start = local.read(_COMPARED)
            if storage.read(stored, 0, len(start)) == start:
                return file
    return url


def _rows_by_file(reader: DatasetReader) -> dict[str, Indices]:
    """The row numbers of each of the reader's files. Empty if the reader does not tell them."""
    files = list(map(str, reader.files))
    if len(files) == 1:
        return {files[0]: np.arange(reader.size or 0)}
    rows: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(reader.places().get("file", ())):
        rows[name].append(row)
    # The names in `places()` are relative to the files' common folder.
    whole = [split_query(f)[0] if is_url(f) else Path(os.path.abspath(f)).as_posix() for f in files]
    root = os.path.commonprefix(whole).rfind("/") + 1  # noqa: RUF071  (they may be URLs)
    return {f: np.array(rows[name[root:]]) for f, name in zip(files, whole) if name[root:] in rows}
