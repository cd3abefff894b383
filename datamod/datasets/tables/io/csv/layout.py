"""Guesses the layout of a CSV file from its first rows: delimiter, header and decimal mark."""

import csv
import io
import re
from collections import Counter
from itertools import accumulate, islice, pairwise, zip_longest
from pathlib import Path

import pyarrow as pa

from datamod.datasets.tables.infer.numbers import NO_VALUE, TEXT, among, trimmed
from datamod.errors import ConfigError

CellRows = list[list[str]]
DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
_HEAD_ROWS = 200
_MAX_LEVELS = 6  # rows of a multi-level pandas header
_MIN_ROWS = 6  # in fewer rows, a category that occurs only once is no sign of a header
_FIGURE = re.compile(r"[+-]?[.,]?\d[\d.,:/T Z+-]*([eE][+-]?\d+)?")  # a "figure": a number or a date


def first_lines(data: bytes, skip: int) -> str:
    """Whole lines from the start: enough to show the layout."""
    end = 0
    for count, line in enumerate(re.finditer(rb"\r\n?|\n|\Z", data)):
        end = line.end()
        if count > skip + 400 or (count > skip + 5 and end > 1 << 20):
            break
    return data[:end].decode()


def first_rows(head: str, delimiter: str, quoted: bool | None, skip: int = 0) -> CellRows:
    """The first rows of the text `head` as stripped cells, after `skip` rows."""
    lines, quote = io.StringIO(head, newline=""), None if quoted is False else '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in islice(reader, skip, skip + _HEAD_ROWS)]


def find_delimiter(head: str, suffix: str, skip: int) -> str:
    """The delimiter that cuts the most rows into the same number of cells."""

    def evenness(delimiter: str) -> float:
        widths = [len(row) for row in first_rows(head, delimiter, None, skip) if any(row)]
        if not (counts := Counter(width for width in widths if width > 1)):
            return 0
        count, width = max((count, width) for width, count in counts.items())
        doubt = 0.0
        # A header with fewer cells suggests that the character is just text inside the cells.
        if widths[0] < width:
            doubt += 0.3
        if _splits_quotes(head, delimiter):
            doubt += 0.1
        return count / len(widths) - doubt

    usual = "\t" if suffix in (".tsv", ".tab") else ","
    scores = {delimiter: evenness(delimiter) for delimiter in "\t;,|"}
    best = max(scores, key=scores.__getitem__)  # in a tie, commas are the likelier to be in cells
    is_one_tsv_column = usual == "\t" and not scores[usual]
    needed = 0.7 if is_one_tsv_column else 0.2
    return best if scores[best] > needed else usual


def _splits_quotes(head: str, delimiter: str) -> bool:
    """Whether more text follows a quoted cell, as it does with the wrong delimiter."""
    try:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, strict=True)
        list(islice(rows, _HEAD_ROWS))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def find_header(rows: CellRows) -> int:
    """The index of the header: the first row that is not a title."""
    filled = [sum(map(bool, row)) for row in rows]
    body = [row for row in rows if any(row)]
    if not body:
        return 0
    width = Counter(map(len, body)).most_common(1)[0][0]
    usual = sorted(count for count in filled if count)[len(body) // 2]
    figures = _figure_columns(body)

    def is_full(row: list[str], count: int) -> bool:
        # A row with no first cell may be a header with pandas' index; titles start at the left.
        with_index = count if row[0] else count + 1
        return with_index > usual / 2 and (len(row) >= width - 1 or count >= usual)

    first = next(
        place for place, count in enumerate(filled) if count and is_full(rows[place], count)
    )
    for place in range(first + 1, min(first + 12, len(rows))):
        row = rows[place]
        is_apart = not filled[place - 1] and filled[place] >= filled[first] and row != rows[first]
        is_fuller = place == first + 1 and filled[place] > filled[first]
        if (is_apart or is_fuller) and figures and _has_names(row, figures):
            return place
    return first


def _figure_columns(rows: CellRows) -> list[int]:
    """The columns that hold numbers or dates."""
    late = rows[len(rows) // 2 :][-20:]
    votes: Counter[int] = Counter()
    for row in late:
        for place, cell in enumerate(row):
            if cell.lower() not in NO_VALUE:
                votes[place] += 1 if _FIGURE.fullmatch(cell) else -1
    return sorted(place for place, vote in votes.items() if vote > 0)


def _has_names(row: list[str], figures: list[int]) -> bool:
    """Whether the row has words in all the columns of `figures`, as a header does."""
    cells = [row[place] if place < len(row) else "" for place in figures if place or row[0]]
    return bool(cells) and not any(c.lower() in NO_VALUE or _FIGURE.fullmatch(c) for c in cells)


def require_names(rows: CellRows, path: Path, number: int) -> None:
    """Refuses a header row that looks like data."""
    header, body = rows[0], [row for row in rows[1:] if any(row)]
    cells = [header[place] for place in _figure_columns(body) if place < len(header)]
    cells = [cell for cell in cells if cell.lower() not in NO_VALUE]
    if not cells or not all(map(_FIGURE.fullmatch, cells)):
        return
    counts_up = all(c.isdecimal() and len(c) < 9 for c in cells) and all(
        int(b) - int(a) == 1 for a, b in pairwise(cells)
    )
    if not (counts_up and len(cells) > 2):  # years, or pandas' 0, 1, 2
        raise ConfigError(
            f"{path}, row {number} should name the columns, but holds values such as {cells[0]}.\n"
            "Set dataset.header=false if the file has no header, dataset.header=true if these are "
            "the names, or dataset.skip_rows to the number of rows above the header."
        )


def pandas_header_rows(rows: CellRows) -> int | None:
    """The row count of a pandas multi-level header, whose last row has only the index's name."""
    first = next(place for place, row in enumerate(rows) if any(row))
    for place, row in enumerate(rows[first : first + _MAX_LEVELS], first):
        if not any(row) or _FIGURE.fullmatch(row[0]):
            break
        if not any(row[1:]):
            index = [each[0] for each in rows[place + 1 : place + 6] if any(each)]
            is_name = len(row) > 1 and row[0].lower() not in NO_VALUE
            if is_name and place > first + 1 and index and all(map(_FIGURE.fullmatch, index)):
                return place + 1 - first
            break
    return None


def joined_names(rows: CellRows) -> list[str]:
    """A name for each column of a header of several rows.

    The first row gives them if it tells all columns apart. Otherwise a column's cells are joined.
    """
    *levels, last = map(list, zip(*zip_longest(*rows, fillvalue="")))
    index_name = last[0] if len(levels) > 1 and not any(last[1:]) else ""
    names = [index_name or levels[0][0], *levels[0][1:]]
    if all(names[1:]) and len(set(names)) == len(names):
        return names
    # A group's name stands only above the first of its columns.
    levels = [list(accumulate(row, lambda left, cell: cell or left)) for row in levels]
    names = [" ".join(dict.fromkeys(filter(None, cells))) for cells in zip(*levels, last)]
    return [index_name or names[0], *names[1:]]


def has_only_dashes(row: list[str]) -> bool:
    """Whether the row has only dashes, as a row of units does for columns without a unit."""
    return len(row) > 1 and any(row) and not "".join(row).strip("-–—")


def has_units(rows: CellRows) -> bool:
    """Whether the second row holds units: words in numeric columns, and nothing elsewhere."""
    figures = set(_figure_columns([row for row in rows[2:] if any(row)]))
    units = {place: cell for place, cell in enumerate(rows[1] if figures else ()) if cell}
    return len(units) > 1 and all(
        cell == "-"
        or (place in figures and cell.lower() not in NO_VALUE and not re.search(r"\b\d", cell))
        for place, cell in units.items()
    )


def second_header_word(table: pa.Table) -> str | None:
    """A word that shows the first row to be a second header; or None.

    Such a row has no numbers or dates, and none of the categories that occur below it.
    """
    if len(table) <= _MIN_ROWS:
        return None
    head = [column[:_HEAD_ROWS].to_pylist() for column in table.columns]
    rows = [[cell.strip() for cell in row] for row in zip(*head)]
    figures = set(_figure_columns(rows[1:]))
    words = []
    for place, cell in enumerate(rows[0]):
        if cell.lower() in NO_VALUE:
            continue
        if _FIGURE.fullmatch(cell):
            return None
        has_categories = 2 * len({row[place] for row in rows[1:]}) < len(rows)
        if has_categories and place not in figures:
            below = trimmed(table.column(place)[1:].unique().cast(TEXT))
            if among(below, trimmed(pa.array([cell], TEXT)).to_pylist()).any():
                return None
            words.append(cell)
    return words[0] if words else None


def decimal_marks(rows: CellRows, delimiter: str) -> frozenset[str]:
    """The decimal marks of unambiguous cells; or else both, if the delimiter is a semicolon."""
    cells = "\n".join(cell for row in rows for cell in row[:1000] if len(cell) < 30)
    seen = frozenset(
        mark
        for mark, other in (".,", ",.")
        if re.search(
            rf"(?m)^[+-]?(\d[\d{other}]*[{mark}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{mark}]\d+)$", cells
        )
    )
    return seen or frozenset(".," if delimiter == ";" else "")
