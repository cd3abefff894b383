"""A corpus as a stream of documents, read a few megabytes at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.column_names import Names, listed
from datamod.datasets.fields.tokens.ids import is_list
from datamod.datasets.fields.tokens.ready import Tokens, contents, marks_in, sheet_tokens
from datamod.datasets.presets.text_columns import (
    choose_columns,
    refuse_loss_marks,
    require_no_columns,
)
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables import Sheet
from datamod.datasets.tables.io.content import MAX_ROW_BYTES
from datamod.datasets.tables.io.files import search_root
from datamod.datasets.tables.io.page import Page
from datamod.datasets.tables.io.partitions import add_partition_columns
from datamod.datasets.tables.io.runs import page_runs
from datamod.datasets.texts.reading import are_lines, filled_lines, wanted_lines
from datamod.errors import ConfigError
from datamod.indices import Indices


class DocumentRun(NamedTuple):
    documents: pa.Array | Tokens  # texts, or stored token ids
    rows: Indices  # each document's row or line number in its file
    progress: float  # their bytes on the disk, for the progress bar


class Documents:
    """Iterates over the documents of some files: their texts if `as_text`, or else their ids.

    Its public attributes are complete only once it has been iterated over.
    """

    def __init__(
        self,
        file_parts: dict[Path, str],
        option: TextOptions,
        context: ReadContext,
        as_text: bool,
    ) -> None:
        self._file_parts, self._files = file_parts, list(file_parts)
        self._context, self._as_text = context, as_text
        self._option = replace(option, label="none")
        self._ignores_labels = option.label == "none"
        self._are_lines = are_lines(self._files, option)
        self.text: str | None = "text" if self._are_lines else None  # the text column's name
        self.names: dict[str, None] = {}  # all column names, as an ordered set
        self.marks: dict[str, None] = {}  # the columns that mark padding and packed samples
        self.counts: Counter[Path] = Counter()
        self.notes: list[str] = []
        self.corrected = False

    def __iter__(self) -> Iterator[DocumentRun]:
        if self._are_lines:
            require_no_columns(self._option, self._context)
            read = self._whole if self._option.document == "file" else self._lines
        elif self._option.document == "file":
            raise ConfigError(
                "dataset.document=file has no effect on a table, where each row is a document.\n"
                "Remove it."
            )
        else:
            read = self._rows
        if self._are_lines and not self._as_text:
            raise self._needs_tokenizer()
        for file in self._files:
            for run in read(file):
                self.counts[file] += len(run.rows)
                yield run

    def sheet_of(self, name: str) -> Sheet:
        """One column of a table. The files are read again, and only this column is kept."""
        pages = []
        for file, part in self._file_parts.items():
            for page, _ in page_runs(file, self._option):
                found = Names(page.names).get(name)
                kept = [] if found is None else [page.columns[page.names.index(found)]]
                names = [name] * len(kept)
                pages.append(replace(page, names=names, columns=kept, is_sparse=True, part=part))
        add_partition_columns(pages, search_root(self._option.path))
        named = self._option.categorical  # may name columns that were not kept
        option = replace(self._option, categorical=name if _is_among(name, named) else None)
        return Sheet(pages, option, self._context)

    def _lines(self, file: Path) -> Iterator[DocumentRun]:
        return starmap(DocumentRun, filled_lines(file, self._option, self.notes))

    def _whole(self, file: Path) -> Iterator[DocumentRun]:
        lines, size = [], 0
        for texts, _, _ in wanted_lines(file, self._option, self.notes):
            lines += texts.to_pylist()
            # `nbytes` counts an 8-byte offset for each line, where the text has a 1-byte newline.
            if (size := size + texts.nbytes - 7 * len(texts)) > MAX_ROW_BYTES:
                raise ConfigError(
                    f"{file} is longer than the limit of {MAX_ROW_BYTES >> 20} MiB for one "
                    "document.\nCut it into several files, or remove dataset.document=file."
                )
        text = pa.array(["\n".join(lines)], pa.large_string())
        yield DocumentRun(text, np.ones(1, np.int64), file.stat().st_size)

    def _rows(self, file: Path) -> Iterator[DocumentRun]:
        is_found = None
        for page, progress in page_runs(file, self._option):
            self.notes += page.notes
            self.corrected |= page.corrected
            if not len(page.rows):
                continue
            add_partition_columns([page], search_root(self._option.path))
            sheet = Sheet([page], replace(self._option, categorical=None), self._context)
            self.names |= dict.fromkeys(sheet.names)
            if not self.text:
                self.text = choose_columns(self._files, sheet, self._option, self._context)[0]
            name = sheet.get(self.text)
            is_found = is_found or name is not None
            yield DocumentRun(self._contents(sheet, page, name), page.rows, progress)
        if is_found is False:
            raise ConfigError(
                f"{file} lacks the column {self.text}.\nGive all files the same columns, or narrow "
                "dataset.path."
            )

    def _contents(self, sheet: Sheet, page: Page, name: str | None) -> pa.Array | Tokens:
        if name is None or page.columns[page.names.index(name)].null_count == len(sheet):
            if self._as_text:
                return pa.nulls(len(sheet), pa.large_string())
            lengths = np.zeros(len(sheet), np.int64)
            return Tokens(np.empty(0, np.int32), lengths, None, np.empty(0, bool))
        if self._as_text:
            if is_list(page.columns[page.names.index(name)].type):
                raise ConfigError(
                    f"dataset.tokenizer cuts texts, but the column {name} holds lists.\nFor token "
                    "ids, remove dataset.tokenizer; for conversations, use dataset=chat."
                )
            return sheet.text(name)
        if not is_list(contents(sheet, name).type):
            raise self._needs_tokenizer()
        if not self._ignores_labels:
            refuse_loss_marks(marks_in(sheet), self._option)
        marks = marks_in(sheet, with_loss=False)
        self.marks |= dict.fromkeys(marks)
        return sheet_tokens(sheet, name, marks)

    def _needs_tokenizer(self) -> ConfigError:
        key = "pack" if self._option.pack else "window"
        return ConfigError(
            f"dataset.{key}={getattr(self._option, key)} has no effect on texts that are cut into "
            "words.\nName a tokenizer with dataset.tokenizer, or remove it."
        )


def _is_among(name: str, setting: object) -> bool:
    return Names(map(str, listed(setting))).get(name) is not None
