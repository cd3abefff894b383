"""Lists the files that `dataset.path` names as shards, and whether each is train, val or test."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from os.path import commonprefix
from typing import NamedTuple

from datamod.config.schema.base import Location
from datamod.config.schema.files.shards import ShardsOptions
from datamod.config.urls import decoded, is_url, split_query
from datamod.datasets.column_names import listed, parts_are_corrected, parts_of_files
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.listing import find_files, folder_of
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.datasets.shards.formats import lines
from datamod.datasets.shards.formats.base import ShardRecord, codec_of, format_of, unpacked
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables.io.partitions import partition_cells
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError

SHARD = "shard"  # the name of the column that holds each row's file name
_UNREAD_CODECS = (".xz", ".lz4", ".lzma", ".br", ".zip")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_THREADS = 16


class ShardFiles(NamedTuple):
    """The shards. Each list has an item for each file."""

    format: str
    files: list[StoredFile]  # those of train, then val, then test
    names: list[str]  # the paths from the folder that holds them all
    part_names: list[str]  # train, val or test
    partitions: list[ShardRecord]  # the cells that each file's folders give, such as year=2024/
    # Release 0.1 found other files or splits, so its checkpoints restart their epoch.
    corrected: bool
    root: str  # the folder of the first path, before any wildcard

    def path_cells(self, shard: int) -> ShardRecord:
        """The cells that a file's path gives all its rows."""
        return {SHARD: self.names[shard]} | self.partitions[shard]

    @property
    def are_compressed(self) -> list[bool]:
        return [codec_of(file.url) is not None for file in self.files]

    @property
    def are_plain(self) -> bool:
        """Whether a row can be read without its neighbours."""
        return self.format != "parquet" and not any(self.are_compressed)

    @property
    def have_versions(self) -> bool:
        """Whether the storage tells when a file has been written again. Some web servers do not."""
        return all(file.version for file in self.files)

    @property
    def is_remote(self) -> bool:
        return any(is_url(file.url) for file in self.files)


def find_shards(option: ShardsOptions, storage: Storage, notes: list[str]) -> ShardFiles:
    """Lists the shards of `dataset.path`, and adds to `notes` what it leaves out."""
    paths = option.path if isinstance(option.path, Mapping) else {"": option.path}
    files, part_names, partitions, corrected = [], [], [], False
    for part, given in paths.items():
        for path in listed(given):
            found, is_corrected = _files(path, option.format, storage, notes)
            files += found
            part_names += [part] * len(found)
            partitions += _partitions(path, found)
            corrected |= is_corrected
    places = [split_query(file.url)[0] for file in files]
    root = commonprefix(places).rfind("/") + 1  # noqa: RUF071  (they may be URLs)
    names = [place[root:] for place in places]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"dataset.path names {twice[0]} more than once.\nName each file once.")
    if not any(part_names):
        plain = list(map(decoded, places, names))  # a web page may list split=test as split%3Dtest
        part_names = parts_of_files(plain, notes) or ["train"] * len(names)
        corrected |= parts_are_corrected(plain)
    kept = [n for part in PARTS for n, own in enumerate(part_names) if own == part]
    names, part_names = ([each[n] for n in kept] for each in (names, part_names))
    files, partitions = [files[n] for n in kept], [partitions[n] for n in kept]
    if unsized := [file.url for file in files if file.size is None]:
        raise ConfigError(
            f"The server of {unsized[0]} does not say how large it is.\nServe the files as they "
            "are stored, with a Content-Length."
        )
    format, first = option.format or _format(files), listed(next(iter(paths.values())))[0]
    return ShardFiles(format, files, names, part_names, partitions, corrected, _root(first, ""))


def _files(
    path: Location, format: str | None, storage: Storage, notes: list[str]
) -> tuple[list[StoredFile], bool]:
    """The shards that one path names, and whether release 0.1 found others."""
    private: list[str] = []
    in_folder: list[str] = []
    dead: list[str] = []

    def wanted(name: str) -> bool:
        stem, suffix = os.path.splitext(name)
        own = format_of(stem if suffix.lower() in _UNREAD_CODECS else name)
        if own is None or format not in (None, own):
            return False
        if any(piece.startswith("_") and "=" not in piece for piece in name.split("/")):
            private.append(name)
            return False
        in_folder.append(name)
        return True

    files = find_files("dataset.path", path, storage, wanted, dead)
    if dead:
        notes.append(f"Left out {len(dead):,} deleted or unfinished files, such as {dead[0]}.")
    if private := [n for n in private if not n.endswith(".json") and "_delta_log/" not in n]:
        notes.append(f"Left out {len(private):,} files with a leading _, such as {private[0]}.")
    for file in files:
        if split_query(file.url)[0].lower().endswith(_UNREAD_CODECS):
            raise ConfigError(
                f"{file.url} is compressed in a way that shards cannot be.\nUnpack it, or use "
                "gzip, bzip2 or zstd."
            )
    if not in_folder:
        return files, bool(dead)
    files = _without_descriptions(files, storage, notes)
    is_new = any(map(_is_json, files)) or any("/_" in f"/{name}" for name in in_folder)
    return files, is_new or bool(dead)


def _without_descriptions(
    files: list[StoredFile], storage: Storage, notes: list[str]
) -> list[StoredFile]:
    """A folder's files, without the .json files that are only metadata."""
    jsons = list(filter(_is_json, files))
    if any(format_of(file.url) != "jsonl" for file in files):
        return [file for file in files if not _is_json(file)]

    def holds_rows(file: StoredFile) -> bool:
        with unpacked(storage, file, 1 << 16) as stream:
            return lines.holds_rows(stream)

    answers = in_parallel(holds_rows, jsons, _THREADS)
    others = {file.url for file, has_rows in zip(jsons, answers) if not has_rows}
    if not 0 < len(others) < len(files):
        return files
    notes.append(f"Left out {len(others):,} .json files of one value, such as {min(others)}.")
    return [file for file in files if file.url not in others]


def _is_json(file: StoredFile) -> bool:
    return split_query(file.url)[0].endswith(".json")


def _root(path: Location, end: str) -> str:
    """The last folder that the path, with this `end`, names before any wildcard."""
    given = os.fspath(path).removeprefix("file://")
    base = split_query(given)[0] if is_url(given) else stored_path(given).absolute().as_posix()
    return folder_of(base.rstrip("/") + end)


def _partitions(path: Location, files: list[StoredFile]) -> list[ShardRecord]:
    """Each file's name=value folders, below the folder that `path` names or its first wildcard."""
    root = _root(path, "/")
    places = [split_query(file.url)[0] for file in files]
    below = [decoded(at, at[len(root) :]) if at.startswith(root) else "" for at in places]
    return [
        {name: int(v) if v and _WHOLE_NUMBER.fullmatch(v) else v for name, v in cells.items()}
        for cells in map(partition_cells, below)
    ]


def _format(files: list[StoredFile]) -> str:
    examples = {format_of(file.url): file.url for file in reversed(files)}
    if None in examples:
        raise ConfigError(
            f"{examples[None]} is not named as a .tar, .parquet or .jsonl file.\nLeave it out of "
            "dataset.path, or say what it is with dataset.format."
        )
    if len(examples) > 1:
        raise ConfigError(
            f"The shards are of several formats: {' and '.join(examples.values())}.\n"
            "Choose one with a glob, such as *.tar."
        )
    return str(next(iter(examples)))
