"""Writes users' text to CSV files safely, so that a spreadsheet never runs it as a formula."""

import re
from collections.abc import Iterable

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SEPARATOR = re.compile(r'[",;\t\r\n]')  # the delimiter depends on the program that reads the file


def inert(cell: object) -> object:
    """Returns the cell, with a quote before text that a spreadsheet would run as a formula."""
    is_live = isinstance(cell, str) and _FORMULA.match(cell) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_live else cell


def as_line(cells: Iterable[object], delimiter: str) -> str:
    """Returns a safe CSV line. The csv module leaves carriage returns and semicolons unquoted."""
    # A bare "+" or "-" is no formula, and is a common class name.
    texts = (str(inert(text)) if text.strip("+-") else text for text in map(str, cells))
    quoted = ('"' + t.replace('"', '""') + '"' if _SEPARATOR.search(t) else t for t in texts)
    return delimiter.join(quoted) + "\n"
