"""`dataset.index`: the index as one file, so that other machines need not scan the shards.

It is a zip archive of index.json and a member of raw bytes for each array.
"""

import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from datamod.config.urls import is_url
from datamod.datasets.cache import Draft
from datamod.datasets.remote.mirror import mirrored
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

VERSION = 2
_DESCRIPTION = "index.json"
_AT_ONCE = 1 << 22
_AGAIN = "Delete it, and a run writes it again."


def read_index(indexer: Indexer, given: Any, notes: list[str]) -> ShardIndex | None:
    """None if the file is not there, or cannot vouch for the shards as they are now."""
    path = stored_path(
        mirrored("dataset.index", given, indexer.storage) if is_url(given) else given
    )
    if not path.exists():
        return None
    with _reading(given), zipfile.ZipFile(path) as archive:
        described = json.loads(archive.read(_DESCRIPTION))
        _require_fit(described, indexer, given)
        if doubt := _doubt(described, indexer.shards):
            notes.append(f"dataset.index={given} is not used, as {doubt}. {_AGAIN}")
            return None
        sums = [member.CRC for member in archive.infolist()]

        def build(draft: Draft) -> dict[str, Any]:
            for number, (name, dtype, shape) in enumerate(described["arrays"]):
                with archive.open(f"{number}.bin") as member:
                    _unpack(member, draft, name, np.dtype(dtype), shape)
            return {**described["meta"], "is_imported": True}

        return ShardIndex(indexer.shards, indexer.entry("index", {"imported": sums}, build))


def share_index(index: ShardIndex, given: Any) -> None:
    """Writes the file, unless it is there."""
    if is_url(given) or stored_path(given).exists():
        return
    try:
        _export(index, stored_path(given))
    except OSError as error:
        raise ConfigError(
            f"Cannot write dataset.index={given}: {error.strerror}.\nChoose another place."
        ) from None


def _doubt(described: Any, shards: ShardFiles) -> str | None:
    """Why the shards must be scanned after all.

    A row of tar or JSON Lines is checked when it is read. Parquet's labels are not read again, so
    its files must be the very ones that were indexed.
    """
    if described["version"] < VERSION:
        return "an earlier release wrote it, which took the columns from the first rows"
    if not shards.have_versions:
        return "the server does not say when the shards were written"
    if shards.format == "parquet":
        for name, file, version in zip(shards.names, shards.files, described["versions"]):
            if file.version != version:
                return f"{name} may have been written again since"
    return None


def _export(index: ShardIndex, path: Path) -> None:
    shards = index.shards
    described = {
        "version": VERSION,
        "format": shards.format,
        "shards": [[name, file.size] for name, file in zip(shards.names, shards.files)],
        "versions": [file.version for file in shards.files],
        "arrays": [[name, array.dtype.str, array.shape] for name, array in index.arrays.items()],
        "meta": index.meta,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_DESCRIPTION, json.dumps(described))
                for number, array in enumerate(index.arrays.values()):
                    content = np.asarray(array).reshape(-1).view(np.uint8)
                    with archive.open(f"{number}.bin", "w", force_zip64=True) as member:
                        for start in range(0, len(content), _AT_ONCE):
                            member.write(content[start : start + _AT_ONCE].data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _unpack(member: Any, draft: Draft, name: str, dtype: np.dtype, shape: list[int]) -> None:
    row_bytes = dtype.itemsize * math.prod(shape[1:])
    step = max(_AT_ONCE // row_bytes, 1)
    for start in range(0, max(shape[0], 1), step):
        count = min(step, shape[0] - start)
        draft.append(
            name, np.frombuffer(member.read(count * row_bytes), dtype).reshape(count, *shape[1:])
        )


def _require_fit(described: Any, indexer: Indexer, given: Any) -> None:
    if described["version"] > VERSION:
        raise ConfigError(f"dataset.index={given} is of a newer release.\nUpgrade datamod.")
    shards, then = indexer.shards, dict(described["shards"])
    now = {name: file.size for name, file in zip(shards.names, shards.files)}
    for name in then | now:
        if name not in now or name not in then:
            fault = "is missing from dataset.path" if name in then else "is not in it"
        elif now[name] != then[name]:
            fault = f"had {then[name]:,} bytes, and has {now[name]:,} now"
        else:
            continue
        raise ConfigError(f"dataset.index={given} is of other shards: {name} {fault}.\n{_AGAIN}")
    if list(now) != list(then) or described["format"] != shards.format:
        raise ConfigError(f"dataset.index={given} has the shards in another order.\n{_AGAIN}")


@contextmanager
def _reading(given: Any) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"dataset.index={given} is damaged, or no index: {error}.\nName a file that is not "
            "there yet, and a run writes it."
        ) from None
