"""Finds the totals and remarks that spreadsheets put below or among the rows of a CSV file."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.infer.numbers import mask, matches
from datamod.errors import ConfigError

_TOTAL = r"(?i:(?:grand )?totals?|summe|gesamt|totaal|totale):?"
_SUBTOTAL = r"(.{1,40} |Sub-?|SUB)?(Total|TOTAL):?|Sub-?total:?"
_STATISTIC = r"Sum|SUM|Average|AVERAGE|Mean"  # in a narrow table these are likelier to be data


def find_footer(table: pa.Table, rows: np.ndarray, path: Path, notes: list[str]) -> int:
    """How many of the last rows are a footer. `rows` are the rows' numbers in the file."""
    end = len(table)
    while end > max(2, len(table) - 10) and (word := _footer_word(table, rows, end - 1)):
        end -= 1
        notes.append(
            f"{path.name}: left out row {rows[end]}, {word[:40]!r}, as a footer; "
            "dataset.skip_footer=0 keeps it."
        )
    if table.num_columns > 2 and (place := _first_subtotal(table[:end])) is not None:
        raise ConfigError(
            f"{path}, row {rows[place]} looks like a {table.column(0)[place]}, not a sample.\n"
            "Remove such rows, or keep every row with dataset.skip_footer=0."
        )
    return len(table) - end


def _first_subtotal(table: pa.Table) -> int | None:
    """The index of the first subtotal row: Subtotal, North Total below North, or a bare Total."""
    cells = table.column(0)
    for place in np.flatnonzero(matches(cells, _SUBTOTAL)).tolist():
        word, above = cells[place].as_py(), cells[place - 1].as_py() if place else None
        group = word.rpartition(" ")[0]
        if group in ("Grand", above) or (not group and word.lower().startswith("sub")):
            return place
        if not group and _has_only_figures(table, place):
            return place
    return None


def _has_only_figures(table: pa.Table, place: int) -> bool:
    """Whether a row lacks words after its first cell, unlike the row above, or holds the sums."""
    above, own = (
        any(re.search(r"[^\W\d]", column[row].as_py()) for column in table.columns[1:])
        for row in (max(place - 1, 0), place)
    )
    return not own and (above or _is_sum(table, place))


def _is_sum(table: pa.Table, place: int) -> bool:
    """Whether each number in the row at `place` is the sum of the numbers above it."""
    with suppress(pa.ArrowInvalid):
        columns = [np.array(each[: place + 1].cast(pa.float64())) for each in table.columns[1:]]
        return place > 1 and all(np.isclose(each[:-1].sum(), each[-1], 1e-3) for each in columns)
    return False


def _footer_word(table: pa.Table, rows: np.ndarray, place: int) -> str | None:
    """The first cell of the row at `place`, if that row is a total or a remark."""
    cells = [column[place].as_py().strip() for column in table.columns]
    at, word = next(((at, cell) for at, cell in enumerate(cells) if cell), (0, ""))
    rest, is_wide = list(filter(None, cells[at + 1 :])), len(cells) > 2
    is_total = (
        (re.fullmatch(_TOTAL, word) or (is_wide and re.fullmatch(_STATISTIC, word)))
        and (rest or is_wide)
        and all(re.search(r"\d", cell) for cell in rest)
        and mask(pc.equal(table.column(at), table.column(at)[place])).sum() == 1
    )
    # Spreadsheets fill a remark's row up with empty cells.
    is_remark = is_wide and at == 0 and not rest and " " in word and not word[0].isdigit()
    is_apart = rows[place] > rows[place - 1] + 1
    return word if is_total or (is_remark and is_apart) else None
