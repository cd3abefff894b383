"""A fast path for serving: parses a request's few cells in Python if they are unambiguous.

Arrow takes about a tenth of a millisecond for a column, and several for one of dates. All other
cells are left to `columns.typed`, and a test checks that both give the same values.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np

from datamod.aliases import Cell
from datamod.datasets.tables.infer.columns import Spelling, codes_for_missing
from datamod.datasets.tables.infer.numbers import MISSING

_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?", re.ASCII)
_WORD = re.compile(r"[!-~]([ -~]*[!-~])?")
_ISO = re.compile(r"[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII)


def store_plain(
    cells: Sequence[Cell], kind: str, spelling: Spelling, has_comma: bool, into: np.ndarray
) -> dict[str, Any] | None:
    """Fills `into` as `FeatureParser` does, and describes the column. None if a cell is not plain.

    `has_comma` says that the column was trained with a decimal comma.
    """
    gaps = MISSING if spelling.missing is None else {"", *spelling.missing}
    cells = [None if type(cell) is str and cell in gaps else cell for cell in cells]
    given = [cell for cell in cells if cell is not None]
    if kind == "categorical":
        is_id = spelling.missing is None and all(type(cell) is int for cell in given)
        if not (is_id or all(type(cell) is str and _WORD.fullmatch(cell) for cell in given)):
            return None
        places = {cell: place for place, cell in enumerate(dict.fromkeys(given))}
        into[:] = [places.get(cell, -1) for cell in cells]
        return {"kind": kind, "words": list(map(str, places))}
    try:
        if kind == "date":
            into.view("datetime64[us]")[:] = [_date(cell, spelling) for cell in cells]
        elif kind == "boolean" and all(type(cell) is bool for cell in given):
            into.view(np.float64)[:] = [np.nan if cell is None else cell for cell in cells]
        elif kind == "numeric":
            takes_text = not has_comma and spelling.decimal != ","
            codes = codes_for_missing(spelling)
            into.view(np.float64)[:] = [_number(cell, takes_text, codes) for cell in cells]
        else:
            return None
    except (ValueError, OverflowError):
        return None
    return {"kind": kind}


def with_comma(cell: Cell) -> Cell:
    """Writes a float with a decimal comma, so that its point is not read as a thousands mark."""
    return str(cell).replace(".", ",") if isinstance(cell, float | Decimal) else cell


def _number(cell: Cell, takes_text: bool, codes: list[float]) -> float:
    if cell is None:
        return np.nan
    if type(cell) in (int, float) or (takes_text and type(cell) is str and _NUMBER.fullmatch(cell)):
        return np.nan if float(cell) in codes else float(cell)
    raise ValueError


def _date(cell: Cell, spelling: Spelling) -> date | None:
    if type(cell) is str and spelling.date_format is None and _ISO.fullmatch(cell):
        cell = datetime.fromisoformat(cell)
    if isinstance(cell, datetime) and cell.tzinfo:
        return cell.astimezone(UTC).replace(tzinfo=None)
    if cell is None or isinstance(cell, date):
        return cell
    raise ValueError
