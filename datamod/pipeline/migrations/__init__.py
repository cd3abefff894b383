"""Reading the dataset's record in a checkpoint of release 0.1, which has version 1.

Version 2 has another digest, which covers every file. An old record is checked by the old digest
where that digest can still be computed, and otherwise by its number of rows.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamod.aliases import State
from datamod.config.registry import built_in_options
from datamod.datasets.images.walking import spelling
from datamod.datasets.reader import DatasetReader
from datamod.indices import spread
from datamod.pipeline.data.data_digest import label_blocks

_OF_WHOLE_FILES = ("table", "text", "chat", "series", "arrays")  # version 1 sampled each file
_PIECE = 16 << 10  # bytes that version 1 hashed at each sampled offset


def is_old(state: object) -> bool:
    """Whether release 0.1 wrote this record or loader state."""
    return isinstance(state, Mapping) and state.get("version") == 1


def in_todays_form(record: State) -> State:
    """The record in version 2's form, which has a state for each field."""
    if not is_old(record) or "fields" in record["fitted"]:
        return record
    from datamod.pipeline.migrations.fitted import MIGRATIONS  # imports the readers

    migrate = MIGRATIONS.get(record["dataset"])
    return {**record, "fitted": migrate(record)} if migrate else record


def has_fit_of_version_1(record: State, now: State) -> bool:
    """Whether the record `now` contains all the fitted state of the old `record`."""
    record = in_todays_form(record)
    is_alike = all(record[key] == now[key] for key in ("dataset", "classes"))
    return is_alike and _holds(now["fitted"], record["fitted"])


def _holds(now: object, then: object) -> bool:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        return all(_holds(now.get(key), value) for key, value in then.items())
    return bool(now == then)


def is_data_of_version_1(record: State, reader: DatasetReader) -> bool:
    """Whether the reader has the data that a record of version 1 was made for."""
    if record["data"]["rows"] != (reader.size or 0):
        return False
    if (pieces := _fingerprint(record["dataset"], reader)) is None:
        return True
    digest = hashlib.sha256(b"%d:" % (reader.size or 0))
    for piece in pieces:
        digest.update(piece)
    for block in label_blocks(reader):
        is_narrow = record["dataset"] == "shards" and block.dtype.kind == "i"
        digest.update(block.astype("<i4" if is_narrow else block.dtype.newbyteorder("<")).tobytes())
    return bool(digest.hexdigest()[:32] == record["data"]["digest"])


def _fingerprint(dataset: str, reader: Any) -> Iterable[bytes] | None:
    """The bytes that version 1 hashed for this dataset, or None if they cannot be reproduced."""
    if dataset == "shards":
        return [reader.rows.first_digest()]
    if dataset in ("image_folder", "audio_folder"):
        return _some_of_the_files(reader.places()["path"], reader.row_files())
    is_registered = dataset not in built_in_options("dataset")
    has_default = type(reader).fingerprint is DatasetReader.fingerprint
    if dataset in _OF_WHOLE_FILES or (is_registered and has_default):
        return _some_of_each_file(reader.files)
    return None


def _some_of_the_files(names: Sequence[str], paths: Sequence[str]) -> Iterator[bytes]:
    yield spelling("\n".join(names)).encode(errors="surrogatepass")
    for row in spread(len(paths), 32):
        with suppress(OSError, ValueError), open(paths[row], "rb") as file:
            yield file.read(_PIECE)


def _some_of_each_file(files: Sequence[str | Path]) -> Iterator[bytes]:
    share = max((32 << 20) // max(len(files), 1), _PIECE)
    for path in files:
        with open(path, "rb") as file:
            yield b"%d:" % (size := os.fstat(file.fileno()).st_size)
            if size <= share:
                yield file.read()
                continue
            for start in spread(size - _PIECE + 1, min(256, share // _PIECE)):
                file.seek(start)
                yield file.read(_PIECE)
