"""Telling totals and remarks from the rows above them."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.infer.numbers import mask, matches
from datamod.errors import ConfigError

_TOTAL = r"(?i:(?:grand )?totals?|summe|gesamt|totaal|totale):?"
_STATISTIC = r"Sum|SUM|Average|AVERAGE|Mean"  # in a narrow table these are likelier to be data


def find_footer(table: pa.Table, rows: np.ndarray, path: Path, notes: list[str]) -> int:
    """How many of the last rows are no data. `rows` are their numbers in the file."""
    end = len(table)
    while end > max(2, len(table) - 10) and (word := _footer_word(table, rows, end - 1)):
        end -= 1
        notes.append(
            f"{path.name}: left out row {rows[end]}, {word[:40]!r}, as a footer; "
            "dataset.skip_footer=0 keeps it."
        )
    if table.num_columns > 2 and (place := _first_subtotal(table.column(0)[:end])) is not None:
        raise ConfigError(
            f"{path}, row {rows[place]} is a {table.column(0)[place]}, not a sample.\n"
            "Remove such rows, or keep every row with dataset.skip_footer=0."
        )
    return len(table) - end


def _first_subtotal(cells: pa.ChunkedArray) -> int | None:
    """The place of Subtotal or Total, or of North Total below North, as spreadsheets write it."""
    for place in np.flatnonzero(
        matches(cells, r"(.{1,40} |Sub-?|SUB)?(Total|TOTAL):?|Sub-?total:?")
    ):
        group = cells[place].as_py().rpartition(" ")[0]
        if group in ("", "Grand") or (place and group == cells[place - 1].as_py()):
            return int(place)
    return None


def _footer_word(table: pa.Table, rows: np.ndarray, place: int) -> str | None:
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
