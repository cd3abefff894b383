"""Users' text in files that a spreadsheet may open."""

import re
from collections.abc import Iterable
from typing import Any

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SEPARATOR = re.compile(r'[",;\t\r\n]')  # which of them divides cells depends on the reader


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_live = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if is_live and not NUMBER.fullmatch(cell) else cell


def as_line(cells: Iterable[Any], delimiter: str) -> str:
    """The csv module would leave a carriage return or a semicolon unquoted."""
    # Bare signs are no formula, and classes are often named so.
    texts = (inert(text) if text.strip("+-") else text for text in map(str, cells))
    quoted = ('"' + t.replace('"', '""') + '"' if _SEPARATOR.search(t) else t for t in texts)
    return delimiter.join(quoted) + "\n"
