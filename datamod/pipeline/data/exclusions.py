"""The rows that dataset.exclude lists, checked against the data that the list was made for.

A list names rows by their numbers, which mean other rows once the data has changed. So
`datamod suspects` writes the data's checksum on each line, and any such checksum must match.
"""

import hashlib
import os
import re
from collections.abc import Collection

import numpy as np

from datamod.config.schema.base import Location
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.reader import ReadContext
from datamod.datasets.remote.mirror import local_path
from datamod.epoch.splits import index_faults
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.pipeline.data.data_digest import data_digest
from datamod.pipeline.data.source import ReadySource, Source


def excluded_rows(
    given: list[int] | tuple[int, ...] | Location, sources: Collection[Source]
) -> Indices:
    """Return the sorted row numbers in `given`: a list, or a file with a column `row`.

    `sources` is the dataset, or the parts of a mixture, whose rows are numbered end to end.
    """
    if isinstance(given, list | tuple):
        rows = np.array(given, np.int64)
        _require_in_range(rows, sources)
    else:
        rows = _checked_rows(given, sources)
    return np.unique(rows)


def data_checksum(sources: Collection[Source]) -> str:
    """Return a short checksum of the data. Users' lists store it, so its inputs must not change."""
    digest = hashlib.sha256()
    for source in sources:
        digest.update(data_digest(source.reader).encode())
        # A user's own dataset has no files, so its length and its classes are all that is known.
        if isinstance(source, ReadySource) and source.classes:
            digest.update(source.classes.codes.astype("<i8").tobytes())
    return f"v1-{digest.hexdigest()[:10]}"  # the prefix keeps spreadsheets from making it a number


def _checked_rows(file: Location, sources: Collection[Source]) -> Indices:
    columns = _read_columns(file)
    rows = columns["row"]
    if rows.dtype.kind not in "iuf" or (rows != np.round(rows)).any():
        raise ConfigError(
            f"The column row of dataset.exclude={file} is not all whole numbers.\nMend it."
        )
    rows = rows.astype(np.int64)
    # Lines that were added by hand have no checksum.
    stated = {cell for cell in columns.get("checksum", ()) if str(cell).startswith("v1-")}
    if stated and stated != {data_checksum(sources)}:
        raise ConfigError(
            f"dataset.exclude={file} was written for other data or labels, so its row numbers may "
            "mean other rows now.\nTrain without the list, and run `datamod suspects` again. If "
            "you have only edited cells or added rows at the end, delete its column checksum."
        )
    _require_in_range(rows, sources)
    if "path" in columns:
        _require_same_files(file, rows, columns["path"], sources)
    return rows


def _read_columns(file: Location) -> dict[str, np.ndarray]:
    """Return the file's column `row`, and `path` and `checksum` if it has them."""
    from datamod.datasets.tables.io.read import read_page  # imports pyarrow
    from datamod.datasets.tables.io.sheet import Sheet

    option = TabularOptions(header=True)
    page = read_page(local_path("dataset.exclude", os.fspath(file)), option)
    sheet = Sheet([page], option, ReadContext(predicts=True))
    if sheet.get("row") is None:
        raise ConfigError(
            f"dataset.exclude={file} has no column row.\nPut the numbers of the rows under that "
            "header."
        )
    if not len(sheet):
        return {"row": np.arange(0)}
    names = {wanted: sheet.get(wanted) for wanted in ("row", "path", "checksum")}
    return {wanted: sheet.column("dataset.exclude", name) for wanted, name in names.items() if name}


def _require_in_range(rows: Indices, sources: Collection[Source]) -> None:
    if faults := index_faults("dataset.exclude", rows, sum(each.size for each in sources)):
        raise ConfigError(*faults)


def _require_same_files(
    file: Location, rows: Indices, paths: np.ndarray, sources: Collection[Source]
) -> None:
    """Raise unless each row still is the image or clip that the list names."""
    first = 0
    for source in sources:
        is_own = (rows >= first) & (rows < first + source.size)
        places = source.reader.places_of(rows[is_own] - first)
        for row, path, place in zip(rows[is_own], paths[is_own], places):
            now = str(place.get("path", ""))
            if isinstance(path, str) and not _letters(path).endswith(_letters(now)):
                raise ConfigError(
                    f"dataset.exclude={file} has {path} as row {row}, but that is now {now}.\n"
                    "Files have moved since it was written. Put them back, or train without the "
                    "list and run `datamod suspects` again."
                )
        first += source.size


def _letters(path: str) -> str:
    """Return a path's ASCII letters and digits, which no spreadsheet changes."""
    return re.sub("[^a-zA-Z0-9]", "", path)
