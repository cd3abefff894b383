"""Reads CSV and TSV into columns of text, without the titles, units and totals around the rows."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.tables.infer.numbers import TEXT, mask
from datamod.datasets.tables.io.content import MAX_ROW_BYTES, check_row_lengths
from datamod.datasets.tables.io.csv import layout
from datamod.datasets.tables.io.csv.footers import find_footer
from datamod.datasets.tables.io.csv.quoting import is_quoted, quotes_pair_up
from datamod.datasets.tables.io.page import Page, check_width
from datamod.errors import ConfigError

_REMARK = re.compile(r"#|```|\x1a|\(\d+ rows?( affected)?\)")


def read_delimited(data: bytes, path: Path, suffix: str, option: TabularOptions) -> Page:
    """The page of UTF-8 `data`. The layout is guessed where `option` does not give it."""
    check_row_lengths(data, path)
    with _long_cells():
        return _CsvReader(data, path, suffix, option).page()


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(2 * MAX_ROW_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


class _CsvReader:
    """One reading of a file. Arrow parses a regular file, and Python's `csv` any other."""

    def __init__(self, data: bytes, path: Path, suffix: str, option: TabularOptions) -> None:
        self.data, self.path, self.option = data, path, option
        self.notes: list[str] = []
        self.guesses_header = option.header is None and option.header_rows is None
        self.corrected = False
        self.empty = 0  # the number of empty rows that were left out
        self.start = option.skip_rows or 0  # the rows above `head`, and later above the data
        head = layout.first_lines(data, self.start)
        self.delimiter = layout.DELIMITERS.get(option.delimiter or "", option.delimiter or "")
        if hint := re.match(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]', head):
            self.delimiter, self.start = self.delimiter or hint[1], max(self.start, 1)
        self.delimiter = self.delimiter or layout.find_delimiter(head, suffix, self.start)
        self.quoted = option.quoted
        if self.quoted is None:
            self.quoted = is_quoted(data, self.delimiter, path)
        self.head = layout.first_rows(head, self.delimiter, self.quoted, self.start)

    def page(self) -> Page:
        names = self._header()
        check_width(len(names), self.path)
        table = self._through_arrow(len(names))
        if table is None:
            table, rows = self._through_python(len(names))
        else:
            rows = np.arange(len(table)) + self.start + 1
        keep = ~_rows_equal(table, [""] * len(names))
        self._note_empty_rows(self.empty + int(np.sum(~keep)))
        if self.option.header is not False and len(names) > 1:
            if (repeats := _rows_equal(table, names)).any():
                self._note(f"left out {repeats.sum()} repeats of the header")
            keep &= ~repeats
        if not keep.all():
            table, rows = table.filter(keep), rows[keep]
        footer = self.option.skip_footer
        if footer is None:
            footer = find_footer(table, rows, self.path, self.notes)
        size = max(0, len(rows) - footer)
        table, rows = table[:size], rows[:size]
        if self.guesses_header and (word := layout.second_header_word(table)):
            raise ConfigError(
                f"{self.path}, row {rows[0]} may be a second header, as only it has "
                f"{word[:40]!r}.\nSet dataset.header_rows to the number of rows in the header, "
                "which is 1 if this row is data."
            )
        marks = layout.decimal_marks(self.head, self.delimiter)
        page = Page(self.path, names, table.columns, rows, self.notes, decimals=marks)
        return replace(page, corrected=self.corrected)

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.path.name}: {text}.")

    def _note_empty_rows(self, count: int) -> None:
        end = self.data[-1000:]
        line_ends = len(end[len(end.rstrip(b"\r\n")) :].splitlines())
        if (count := count - max(line_ends - 1, 0)) > 0:  # blank lines at the end are no rows
            self._note(f"left out {count:,} empty {'row' if count == 1 else 'rows'}")

    def _header(self) -> list[str]:
        """The columns' names. Moves `start` to the row after them."""
        if not any(map(any, self.head)):
            return []
        place = next(place for place, row in enumerate(self.head) if any(row))
        count = self.option.header_rows or 1
        if self.guesses_header and (levels := layout.pandas_header_rows(self.head)):
            count = levels
        elif self.option.skip_rows is None and self.option.header is not False and count == 1:
            place = layout.find_header(self.head)
            if titles := [row for row in self.head[:place] if any(row)]:
                self._note(
                    f"took row {self.start + place + 1} as the header, and left out what is above "
                    f"it, such as {next(filter(None, titles[0]))[:40]!r} (dataset.skip_rows)"
                )
        self.start, self.head = self.start + place, self.head[place:]
        if self.option.header is False:
            return [str(place) for place in range(len(self.head[0]))]
        self.start += count
        if count > 1 and len(self.head) > 1:
            return layout.joined_names(self.head[:count])
        if self.guesses_header:
            layout.require_names(self.head, self.path, self.start)
            has_units = layout.has_units(self.head)
            self.corrected = not has_units and any(map(layout.has_only_dashes, self.head[1:2]))
            if has_units or self.corrected:
                self.start += 1
                self._note(f"left out row {self.start} as units; dataset.header=true keeps it")
        return self.head[0]

    def _through_arrow(self, width: int) -> pa.Table | None:
        """The rows, or None for an irregular file, because Arrow ignores faults in quoting."""
        has_quotes = self.quoted and b'"' in self.data
        if has_quotes and not quotes_pair_up(self.data, self.delimiter, padded=False):
            return None
        if not width or f"{self.delimiter} ".encode() in self.data[:200].partition(b"\n")[0]:
            return None
        lines = max(self.data.count(b"\n"), self.data.count(b"\r"))
        if width * lines > 8 * len(self.data):  # Arrow would give each empty line all its cells
            return None
        breaks = islice(re.finditer(rb"\r\n?|\n", self.data), self.start)
        starts = [0, *(each.end() for each in breaks)]  # of the lines, up to the first with data
        is_open = any(self.data.count(b'"', *line) % 2 for line in pairwise(starts))
        if is_open or len(starts) <= self.start:
            return None  # a line break inside a name
        names = [str(place) for place in range(width)]
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(self.data)[starts[-1] :]),
                pyarrow.csv.ReadOptions(column_names=names, block_size=max(1 << 22, width << 12)),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char='"' if has_quotes else False,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None

    def _through_python(self, width: int) -> tuple[pa.Table, np.ndarray]:
        schema = pa.schema([(str(place), TEXT) for place in range(width)])
        records, tables, numbers = self._even_rows(width), [schema.empty_table()], []
        while width and (chunk := list(islice(records, 200 + 20_000 // width))):
            numbers += [number for number, _ in chunk]
            cells = zip(*(row for _, row in chunk))
            tables.append(pa.table([pa.array(column, TEXT) for column in cells], schema=schema))
        return pa.concat_tables(tables), np.array(numbers, np.int64)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        # Spaces after a closing quote are harmless, but a strict reader would stop at them.
        is_sound = not self.quoted or quotes_pair_up(self.data, self.delimiter, padded=True)
        reader = csv.reader(
            io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=not is_sound,
        )
        number = 0
        try:
            for number, row in enumerate(reader, 1):
                if number > self.start:
                    yield number, row
        except csv.Error:
            raise ConfigError(
                f"{self.path}, row {number + 1} has a quote that opens a cell but does not end it."
                '\nWrite a quote inside a quoted cell as "", or set dataset.quoted=false.'
            ) from None

    def _even_rows(self, width: int) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows of `width` cells. Any other row must be empty or part of the footer."""
        odd: tuple[int, list[str]] | None = None
        is_remark = False  # whether `odd`, the first row of another width, is a remark
        since, last = 0, self.start  # rows from the odd one on; the last row with content
        for number, row in self._records():
            if not "".join(row).strip():
                self.empty += 1
                continue
            is_even = len(row) == width or (len(row) > width and not "".join(row[width:]).strip())
            if odd is None and not is_even:
                odd = number, row
                is_remark = len(row) == 1 and (number > last + 1 or bool(_REMARK.match(row[0])))
            if odd is not None:
                since += 1
                if self.option.skip_footer is None and is_remark and len(row) == 1:
                    continue
                if since > (self.option.skip_footer or 0):
                    raise self._ragged(*odd, width)
            last = number
            yield number, row if len(row) == width else (row + [""] * width)[:width]
        if odd and self.option.skip_footer is None:
            self._note(f"left out the remarks from row {odd[0]} on, such as {odd[1][0][:40]!r}")

    def _ragged(self, number: int, row: list[str], width: int) -> ConfigError:
        return ConfigError(
            f"{self.path}, row {number} has {len(row)} cells where {width} are expected: "
            f"{self.delimiter.join(row)[:80]!r}.\nMend the row, and quote cells that hold "
            f"{self.delimiter!r}; or set dataset.delimiter, dataset.skip_rows for rows above the "
            "header, or dataset.skip_footer for rows below the data."
        )


def _rows_equal(table: pa.Table, cells: list[str]) -> np.ndarray:
    same = np.ones(len(table), bool)
    for column, cell in zip(table.columns, cells):
        if not same.any():
            break
        same &= mask(pc.equal(pc.utf8_trim(column, " \t\r\n\xa0\ufeff"), cell))
    return same
