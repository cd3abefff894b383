"""The error for words in columns of numbers or dates, with the settings that would fix it."""

from collections.abc import Sequence
from typing import NamedTuple

from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError

_MAX_COLUMNS = 30  # columns that get a line each in the message
_MAX_WORDS = 50  # the most words that the message offers for dataset.missing


class Stray(NamedTuple):
    """The words in one column of numbers or dates."""

    column: str
    first: str  # the message about the first such word
    words: list[str]
    is_declared: bool  # the settings or a checkpoint have fixed the column's kind
    in_first_row: bool


class StrayWords(ConfigError):
    strays: Sequence[Stray] = ()


def stray_words_error(
    strays: Sequence[Stray], missing: list[str], categorical: list[str]
) -> StrayWords:
    """One error for all `strays`. Its advice extends the current `missing` and `categorical`."""
    lines = [stray.first for stray in strays[:_MAX_COLUMNS]]
    if len(strays) > _MAX_COLUMNS:
        lines.append(f"{len(strays) - _MAX_COLUMNS:,} more columns have such cells.")
    if len(strays) > 1 and all(stray.in_first_row for stray in strays):
        lines.append("If that row is a second header, set dataset.header_rows=2.")
    words = list(dict.fromkeys(word for stray in strays for word in stray.words))
    ways = []
    if len(words) <= _MAX_WORDS and all(word.isprintable() for word in words):
        override = list_override("dataset.missing", [*words, *missing])
        ways.append(f"If these words stand for no value, in any column, add: {override}")
    if not any(stray.is_declared for stray in strays):
        names = [*categorical, *(stray.column for stray in strays)]
        override = list_override("dataset.categorical", names)
        ways.append(f"To read each number or date as a category, add: {override}")
    lines.append("Mend the cells, or use one of these settings." if ways else "Mend the cells.")
    error = StrayWords("\n".join(lines + ways))
    error.strays = strays
    return error
