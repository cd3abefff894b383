"""`dataset.index`: the index as one file, so that other machines need not scan the shards.

It is a zip archive of index.json and a member of raw bytes for each array.
"""

import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from datamod.config.urls import is_url
from datamod.datasets.cache import Draft
from datamod.datasets.remote.mirror import mirrored
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

VERSION = 1
_DESCRIPTION = "index.json"
_AT_ONCE = 1 << 22
_AGAIN = "Delete it, and a run writes it again."


def shared_index(indexer: Indexer, given: Any, columns: Sequence[str]) -> ShardIndex:
    """From the file if it is there. Otherwise the shards are scanned, and it is written."""
    path = stored_path(
        mirrored("dataset.index", given, indexer.storage) if is_url(given) else given
    )
    if not path.exists():
        index = indexer.index(columns)
        try:
            _export(index, path)
        except OSError as error:
            raise ConfigError(
                f"Cannot write dataset.index={given}: {error.strerror}.\nChoose another place."
            ) from None
        return index
    with _reading(given), zipfile.ZipFile(path) as archive:
        described = json.loads(archive.read(_DESCRIPTION))
        _require_fit(described, indexer, given, columns)
        sums = [member.CRC for member in archive.infolist()]

        def build(draft: Draft) -> dict[str, Any]:
            for number, (name, dtype, shape) in enumerate(described["arrays"]):
                with archive.open(f"{number}.bin") as member:
                    _unpack(member, draft, name, np.dtype(dtype), shape)
            return described["meta"]  # type: ignore[no-any-return]

        return ShardIndex(indexer.shards, indexer.entry("index", {"imported": sums}, build))


def _export(index: ShardIndex, path: Path) -> None:
    shards = index.shards
    described = {
        "version": VERSION,
        "format": shards.format,
        "shards": [[name, file.size] for name, file in zip(shards.names, shards.files)],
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


def _require_fit(described: Any, indexer: Indexer, given: Any, columns: Sequence[str]) -> None:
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
    if lacking := sorted({*columns} - {*described["meta"]["columns"]}):
        raise ConfigError(
            f"dataset.index={given} was written by a run that did not use the column {lacking[0]}."
            f"\n{_AGAIN}"
        )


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
