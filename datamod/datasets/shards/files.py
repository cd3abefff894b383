"""Which files are the shards, and which part of the data each belongs to."""

from collections import Counter
from collections.abc import Mapping
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from datamod.config.urls import is_url, split_query
from datamod.datasets.column_names import listed, split_part
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.listing import find_files
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.formats.base import codec_of, format_of
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_LAKES = ("_delta_log", ".hoodie")


class ShardFiles(NamedTuple):
    format: str
    files: list[StoredFile]  # part after part
    names: list[str]  # from the folder that holds them all
    homes: list[str]  # each one's part

    @property
    def are_compressed(self) -> list[bool]:
        return [codec_of(file.url) is not None for file in self.files]

    @property
    def is_remote(self) -> bool:
        return any(is_url(file.url) for file in self.files)


def find_shards(option: "ShardsOptions", storage: Storage, notes: list[str]) -> ShardFiles:
    paths = option.path if isinstance(option.path, Mapping) else {"": option.path}
    found = [
        (part, file)
        for part, given in paths.items()
        for path in listed(given)
        for file in _files(path, option.format, storage, notes)
    ]
    homes, files = map(list, zip(*found))
    places = [split_query(file.url)[0] for file in files]
    root = commonprefix(places).rfind("/") + 1  # noqa: RUF071  (they may be URLs)
    names = [place[root:] for place in places]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"dataset.path names {twice[0]} more than once.\nName each file once.")
    homes = homes if any(homes) else _named_parts(names, notes)
    kept = [n for part in PARTS for n, home in enumerate(homes) if home == part]
    files, names, homes = ([each[n] for n in kept] for each in (files, names, homes))
    if unsized := [file.url for file in files if file.size is None]:
        raise ConfigError(
            f"The server of {unsized[0]} does not say how large it is.\nServe the files as they "
            "are stored, with a Content-Length."
        )
    return ShardFiles(option.format or _format(files), files, names, homes)


def _files(
    path: object, format: str | None, storage: Storage, notes: list[str]
) -> list[StoredFile]:
    private: list[str] = []

    def wanted(name: str) -> bool:
        if any(lake in name.split("/") for lake in _LAKES) or name.endswith(".metadata.json"):
            raise ConfigError(
                f"dataset.path={path} is a Delta, Iceberg or Hudi table, whose folder also holds "
                "deleted rows.\nList its live files, or use dataset=table."
            )
        if format_of(name) is None or format not in (None, format_of(name)):
            return False
        if any(piece.startswith("_") for piece in name.split("/")):
            private.append(name)
            return False
        return not name.endswith(".json")  # such a file describes the others

    files = find_files("dataset.path", path, storage, wanted)
    if private := [name for name in private if not name.endswith(".json")]:
        notes.append(f"Left out {len(private):,} files with a leading _, such as {private[0]}.")
    return files


def _named_parts(names: list[str], notes: list[str]) -> list[str]:
    """All are to be split, unless the names have train and another part."""
    homes = [
        next(filter(None, (split_part(piece)[0] for piece in name.split("/"))), "")
        for name in names
    ]
    named = set(homes) - {""}
    if "train" not in named or len(named) == 1:
        if named - {"train"} and len(set(homes)) > 1:
            notes.append("No file is named train, so all are joined, and split together.")
        return ["train"] * len(names)
    if others := [name for name, home in zip(names, homes) if not home]:
        notes.append(f"Left out, as they are not train, val or test: {', '.join(others[:10])}.")
    return homes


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
