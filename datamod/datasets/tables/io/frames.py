"""Tables in memory: a DataFrame, an Arrow table or a list of dicts."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.tables.io.json_records import from_records
from datamod.datasets.tables.io.page import Page, page_of, with_own_names
from datamod.errors import ConfigError

_NAME = Path("the table")


def frame_page(frame: Any, keeps_json: bool) -> Page:
    """The page of a table in memory, with the columns that it would have as a file."""
    if not len(frame):
        raise ConfigError("dataset.path is a table with no rows.\nGive it some.")
    rows = np.arange(len(frame))
    try:
        if isinstance(frame, list | tuple):
            table = from_records([dict(record) for record in frame], rows, _NAME, keeps_json)
        else:
            table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ConfigError(
            f"dataset.path is a table that cannot be read: {error}\n"
            "Give each column values of one type, as with frame.astype({name: str})."
        ) from None
    return with_own_names(page_of(_NAME, table, rows, is_sparse=False))
