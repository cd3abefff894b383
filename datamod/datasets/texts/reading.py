"""Finds the files of `dataset=text`, and reads those with one text on each line."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.config.schema.base import Location
from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.fields.tokens.tokenising import are_filled
from datamod.datasets.reader import ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import Sheet, is_table, read_sheet, table_files
from datamod.datasets.tables.io.files import is_workbook, suffix
from datamod.datasets.tables.io.page import Page
from datamod.datasets.tables.io.partitions import repeated
from datamod.datasets.tables.io.read import read_pages
from datamod.datasets.tables.io.runs import line_runs
from datamod.errors import ConfigError
from datamod.indices import Indices

Lines = tuple[pa.Array, Indices, float]  # some lines, their numbers, and their bytes on the disk


def text_files(path: Location | None) -> list[Path]:
    """The table's files; or the .txt files directly in a folder that has no table."""
    if (folder := stored_path(path)).is_dir():
        inside = sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))
        if not any(map(is_text_table, inside)) and (lines := list(filter(_is_txt, inside))):
            return lines
    return table_files(path)


def is_text_table(path: Path) -> bool:
    """Whether a file counts as its folder's data. A spreadsheet there is more often a codebook."""
    return is_table(path) and not is_workbook(path)


def are_lines(files: list[Path], option: TextOptions) -> bool:
    """Whether the files hold a text on each line, and are not tables."""
    return option.delimiter is None and all(map(_is_txt, files))


def _is_txt(path: Path) -> bool:
    return suffix(path) in (".txt", ".text")


def read_texts(files: list[Path], option: TextOptions, context: ReadContext) -> Sheet:
    """The files as a sheet. Files of lines give the columns `text` and `file`."""
    if not are_lines(files, option):
        return read_sheet(files, option, context)
    if not (pages := read_pages(files, option.path, lambda file: _lines(file, option))):
        raise ConfigError(f"{option.path} has no text.\nPut one text on each line.")
    return Sheet(pages, option, context)


def _lines(path: Path, option: TextOptions) -> Page:
    notes: list[str] = []
    runs = list(filled_lines(path, option, notes))
    texts = pa.chunked_array([lines for lines, _, _ in runs], pa.large_string())
    rows = np.concatenate([np.empty(0, np.int64), *(numbers for _, numbers, _ in runs)])
    if len(texts) > 1 and pc.all(pc.match_substring_regex(texts, r"\S *\t *\S")).as_py():
        notes.append(f"{path.name} has a tab in each line. For a table, set dataset.delimiter=tab.")
    names = repeated(os.fsencode(path).decode(errors="replace"), len(texts))
    return Page(path, ["text", "file"], [texts, names], rows, notes)


def filled_lines(file: Path, option: TextOptions, notes: list[str]) -> Iterator[Lines]:
    """As `wanted_lines`, without the blank ones."""
    blank = 0
    for lines, rows, progress in wanted_lines(file, option, notes):
        is_filled = are_filled(lines)
        blank += len(lines) - int(is_filled.sum())
        yield lines.filter(is_filled), rows[is_filled], progress
    if blank:
        notes.append(f"{file.name}: left out {blank:,} blank lines.")


def wanted_lines(file: Path, option: TextOptions, notes: list[str]) -> Iterator[Lines]:
    """Yields the lines that skip_rows and skip_footer leave, a few megabytes at a time."""
    held, before = pa.array([], pa.large_string()), 0
    for run in line_runs(file, option.encoding, notes):
        lines = pa.concat_arrays([held, run.read(partial(_split_lines, path=file))])
        stop = max(len(lines) - (option.skip_footer or 0), 0)  # the rest may be the footer
        start = min(max((option.skip_rows or 0) - before, 0), stop)
        yield lines[start:stop], before + np.arange(start, stop) + 1, run.progress
        held, before = lines[stop:], before + stop


def _split_lines(data: bytes, path: Path) -> pa.Array:
    if b"\0" in data:
        raise ConfigError(
            f"{path} holds zero bytes, which no text has.\nSet dataset.encoding if it is text; a "
            "flat file of token ids must end in .bin."
        )
    return pc.split_pattern(pa.array([data.removesuffix(b"\n")], pa.large_string()), "\n").flatten()
