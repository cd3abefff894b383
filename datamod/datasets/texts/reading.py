"""Finding the texts and the labels in a table, or in files of lines."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import TOKEN_NAMES, Names, choose_label
from datamod.datasets.fields.ids import is_list
from datamod.datasets.fields.ready import LOSS_ROLES, contents, marks_in, role_of
from datamod.datasets.fields.tokenising import TEXT_NAMES, are_filled, refuse_text_pair
from datamod.datasets.reader import ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import Sheet, is_table, read_sheet, table_files
from datamod.datasets.tables.io.files import is_workbook, suffix
from datamod.datasets.tables.io.page import Page
from datamod.datasets.tables.io.read import read_pages
from datamod.datasets.tables.io.runs import line_runs
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices

if TYPE_CHECKING:
    from datamod.config.schema.texts import TextOptions

Lines = tuple[pa.Array, Indices, float]  # some lines, their numbers, and their bytes on the disk
_LABEL_NAMES = ("category", "sentiment")  # beside the usual ones


def text_files(path: object) -> list[Path]:
    """As for tables; and a folder that has no table means the .txt files directly in it."""
    if (folder := stored_path(path)).is_dir():
        inside = sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))
        if not any(map(is_text_table, inside)) and (lines := list(filter(_is_txt, inside))):
            return lines
    return table_files(path)


def is_text_table(path: Path) -> bool:
    """Whether it counts as the data of its folder. A workbook there is more often a codebook."""
    return is_table(path) and not is_workbook(path)


def are_lines(files: list[Path], option: "TextOptions") -> bool:
    return option.delimiter is None and all(map(_is_txt, files))


def _is_txt(path: Path) -> bool:
    return suffix(path) in (".txt", ".text")


def read_texts(files: list[Path], option: "TextOptions", context: ReadContext) -> Sheet:
    if not are_lines(files, option):
        return read_sheet(files, option, context)
    if not (pages := read_pages(files, option.path, lambda file: _lines(file, option))):
        raise ConfigError(f"{option.path} has no text.\nPut one text on each line.")
    return Sheet(pages, option, context)


def _lines(path: Path, option: "TextOptions") -> Page:
    notes: list[str] = []
    runs = list(filled_lines(path, option, notes))
    texts = pa.chunked_array([lines for lines, _, _ in runs], pa.large_string())
    rows = np.concatenate([np.empty(0, np.int64), *(numbers for _, numbers, _ in runs)])
    if len(texts) > 1 and pc.all(pc.match_substring_regex(texts, r"\S *\t *\S")).as_py():
        notes.append(f"{path.name} has a tab in each line. For a table, set dataset.delimiter=tab.")
    name = os.fsencode(path).decode(errors="replace")
    names = pa.DictionaryArray.from_arrays(np.zeros(len(texts), np.int8), [name])
    columns = [texts, pa.chunked_array([names])]
    return Page(path, ["text", "file"], columns, rows, notes)


def filled_lines(file: Path, option: "TextOptions", notes: list[str]) -> Iterator[Lines]:
    """As `wanted_lines`, without the blank ones."""
    blank = 0
    for lines, rows, progress in wanted_lines(file, option, notes):
        is_filled = are_filled(lines)
        blank += len(lines) - int(is_filled.sum())
        yield lines.filter(is_filled), rows[is_filled], progress
    if blank:
        notes.append(f"{file.name}: left out {blank:,} blank lines.")


def wanted_lines(file: Path, option: "TextOptions", notes: list[str]) -> Iterator[Lines]:
    """Those that skip_rows and skip_footer leave, a few megabytes at a time."""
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


def require_no_columns(option: "TextOptions", context: ReadContext) -> None:
    if context.fitted is None and (option.text is not None or option.label not in (None, "none")):
        raise ConfigError(
            f"{option.path} is read as one text a line, so it has no columns.\nRemove "
            "dataset.text and dataset.label, or read it as a table with dataset.delimiter."
        )


def choose_columns(
    files: list[Path], sheet: Sheet, option: "TextOptions", context: ReadContext
) -> tuple[str, str | None]:
    """The names of the text's column, and of the label's if there is one."""
    fitted, is_restored = context.fitted or {}, context.fitted is not None
    if are_lines(files, option):
        require_no_columns(option, context)
        return "text", None
    text = None if option.text is None else sheet.find("dataset.text", option.text)
    label = choose_label(sheet, option.label, context, unless=text, also=_LABEL_NAMES)
    taken = (text, label, sheet.part_column, *sheet.partition_names)
    others = [name for name in sheet.names if name not in taken]
    text = text or Names(others).first(fitted.get("text"), *TEXT_NAMES, *TOKEN_NAMES)
    if option.text is None and not is_restored:
        refuse_text_pair(others, text)
    if text is None and len(others) != 1:
        raise ConfigError(
            f"No column of {option.path} is named like a text.\nName it with dataset.text. "
            f"{suggest('', sheet.names)}"
        )
    text = text or others[0]
    if option.label is None and not is_restored and Names([text]).first(*TOKEN_NAMES):
        marks = marks_in(sheet)
        if label is None or (label in marks and _are_as_long(sheet, text, label)):
            refuse_loss_marks(marks, option)
    if (
        label is None
        and option.label is None
        and not is_restored
        and set(others) - {text, *marks_in(sheet)}
    ):
        raise ConfigError(
            f"No column of {option.path} is named like a label.\nName it with dataset.label, or "
            f"set dataset.label=none. {suggest('', sheet.names)}"
        )
    if text == label:
        raise ConfigError(f"The column {text} is both the text and the label.\nChoose two columns.")
    sheet.require_in_all_parts(text)
    return text, label


def refuse_loss_marks(marks: list[str], option: "TextOptions") -> None:
    if loss := [name for name in marks if role_of(name) in LOSS_ROLES]:
        raise ConfigError(
            f"{option.path} has a column {loss[0]}, but dataset=text trains on every token.\n"
            "Use dataset=chat to obey it, or set dataset.label=none to ignore it."
        )


def _are_as_long(sheet: Sheet, one: str, other: str) -> bool:
    lists = [contents(sheet, name) for name in (one, other)]
    return (
        all(is_list(each.type) for each in lists)
        and pc.all(pc.equal(*map(pc.list_value_length, lists))).as_py()
    )
