"""The rows of .npy, .npz, safetensors and .pt files, in which each array is a column."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import ConcatDataset

from datamod.aliases import Cell, State
from datamod.config.schema.base import FieldName
from datamod.config.schema.files.arrays import ArraysOptions
from datamod.datasets.arrays.columns import JoinedArrays, common_dtype, has_numbers, in_numpy
from datamod.datasets.arrays.parts import array_files, read_parts, row_count
from datamod.datasets.column_names import (
    Names,
    is_part_column,
    names_parts,
    parts_of_rows,
    rows_by_part,
    rows_of_parts,
)
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.base import Block, Media, Parser
from datamod.datasets.rows.held import HeldRows
from datamod.datasets.samples import MapDataset, SampleColumn, samples_of
from datamod.datasets.tables.infer.numbers import TEXT
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError


class StoredArrays(HeldRows):
    """Rows whose columns are arrays, which stay in their files.

    An array is copied into the sheet (the in-memory table) only if a field asks for its cells. An
    array among `labels` never assigns rows to train, val and test, even if it is named split.
    """

    order: Sequence[str] = ()  # the order of a sample's fields, if it is not the declared order

    def __init__(
        self,
        option: ArraysOptions,
        context: ReadContext,
        saved: State | None,
        labels: list[FieldName],
    ) -> None:
        notes: list[str] = []
        self._by_part, self.unread = read_parts(option, context, notes)
        self._is_declared = option.fields is not None
        self._sizes = [row_count(arrays) for arrays in self._by_part.values()]
        self.size, self.parts = sum(self._sizes), rows_by_part(list(self._by_part), self._sizes)
        self._in_sheet: list[str] = []
        super().__init__("arrays", str(option.path), array_files(option.path), {}, False, saved)
        self.release()
        self.names, self.notes = Names(next(iter(self._by_part.values())), "in the dataset"), notes
        self.all_names = list(dict.fromkeys(n for part in self._by_part.values() for n in part))
        if not context.predicts:
            self._read_part_array(set(map(self.names.get, [*labels, *context.reserved])))

    def arrays(self, name: str) -> list[Cell]:
        """The array of this name in each part that has one."""
        return [arrays[name] for arrays in self._by_part.values() if name in arrays]

    def stored(self, name: str) -> Sequence[Cell]:
        self.require_in_all_parts(name)
        return arrays if has_numbers((arrays := self.arrays(name))[0]) else ()

    def require_in_all_parts(self, name: str) -> None:
        if lacking := [part for part, arrays in self._by_part.items() if name not in arrays]:
            raise ConfigError(
                f"The {lacking[0]} part has no array for {name}.\nAdd one, or set "
                f"dataset.drop={name}."
            )
        self._require_alike(name, self.arrays(name))

    def form(self, name: str) -> State:
        """The dtype and shape of a row."""
        arrays = self.arrays(name)
        dtype = common_dtype(arrays) or arrays[0].dtype
        return {"dtype": str(dtype).removeprefix("torch."), "shape": list(arrays[0].shape[1:])}

    def fit(self) -> State:
        numeric = (name for name in self.names.names if all(map(has_numbers, self.arrays(name))))
        forms = {name: self.form(name) for name in numeric}
        return super().fit() | {"forms": forms, "declared": self._is_declared}

    def read_sheet(self) -> Sheet:
        columns = {name: self._cells(name) for name in self._in_sheet}
        return Sheet.of(pa.table(columns or {"": pa.nulls(self.size)}), parts=self.parts)

    def parsed(self, parser: Parser) -> list[Block]:
        self._add_to_sheet(parser.columns)
        return super().parsed(parser)

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        self._add_to_sheet([name])
        return super().media(name, root)

    def holds_numbers(self, name: str) -> bool:
        if not has_numbers(array := self.arrays(name)[0]) or array.shape[1:] not in ((), (1,)):
            return False
        self._add_to_sheet([name])
        return super().holds_numbers(name)

    def column(self, key: str, name: str) -> np.ndarray:
        pieces = self._values(name := self.names.find(key, name))
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if len(pieces) == len(self._by_part):
            return values
        gap = None if values.dtype.kind == "U" else np.nan  # for a label that a part lacks
        column = np.full((self.size, *values.shape[1:]), gap)
        column[np.repeat([name in each for each in self._by_part.values()], self._sizes)] = values
        return column

    def dataset(self, columns: Mapping[str, SampleColumn]) -> MapDataset:
        """The samples. Parts become a `ConcatDataset`, which the engine reads a batch at a time."""
        columns = {name: columns[name] for name in self.order or columns}
        has_parts = any(isinstance(each, JoinedArrays) for each in columns.values())
        can_be_cut = all(isinstance(each, JoinedArrays | np.ndarray) for each in columns.values())
        if not (has_parts and can_be_cut):
            return samples_of(columns)
        bounds = pairwise(np.cumsum([0, *self._sizes]))
        return ConcatDataset(
            samples_of({name: _cut(column, part, slice(*ends)) for name, column in columns.items()})
            for part, ends in enumerate(bounds)
        )

    def where(self, row: int) -> str:
        return f"Row {row}"

    def readable(self, row: int) -> dict[str, str]:
        for arrays, size in zip(self._by_part.values(), self._sizes):
            if row < size:
                flat = {name: array for name, array in arrays.items() if array.ndim == 1}
                return {name: str(in_numpy(each[row : row + 1])[0]) for name, each in flat.items()}
            row -= size
        raise IndexError(row)

    def _values(self, name: str) -> list[np.ndarray]:
        """The array of each part, read into memory. A column of shape [N, 1] becomes [N]."""
        pieces = map(in_numpy, self.arrays(name))
        return [piece[:, 0] if piece.shape[1:] == (1,) else piece for piece in pieces]

    def _require_alike(self, name: str, pieces: list[Cell]) -> None:
        parts = (part for part, arrays in self._by_part.items() if name in arrays)
        forms = [
            f"{'numbers' if has_numbers(piece) else 'text'} of shape {tuple(piece.shape[1:])}"
            for piece in pieces
        ]
        if len(set(forms)) > 1:
            found = ", ".join(f"{form} in {part}" for form, part in zip(forms, parts))
            raise ConfigError(f"The rows of {name} are {found}.\nSave them alike.")

    def _add_to_sheet(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._in_sheet]:
            self._in_sheet += new
            self.release()

    def _cells(self, name: str) -> pa.ChunkedArray:
        """The array as an Arrow column, with nulls for a part that lacks it."""
        self._require_alike(name, pieces := self._values(name))
        dtype = common_dtype(pieces)
        found = [_as_cells(name, piece.astype(dtype, copy=False)) for piece in pieces]
        kind, chunks = found[0].type, iter(found)
        return pa.chunked_array(
            next(chunks) if name in arrays else pa.nulls(size, kind)
            for arrays, size in zip(self._by_part.values(), self._sizes)
        )

    def _read_part_array(self, taken: set[str | None]) -> None:
        """Takes the parts from an array of texts such as split, unless it has another use."""
        for name in filter(is_part_column, self.names.names):
            if name in taken or any(has_numbers(a) or a.ndim > 1 for a in self.arrays(name)):
                continue
            words, codes = np.unique(self.column("", name).astype(str), return_inverse=True)
            if names_parts(words):
                self.parts = rows_of_parts(parts_of_rows(name, words.tolist(), codes, self.parts))
                self.corrected = True
                self.notes.append(f"The array {name} says which rows are train, val and test.")


def _cut(column: Any, part: int, rows: slice) -> Any:
    return column.pieces[part] if isinstance(column, JoinedArrays) else column[rows]


def _as_cells(name: str, values: np.ndarray) -> pa.Array:
    """The array as Arrow cells, in which each further axis becomes a list of fixed size."""
    if values.dtype.kind == "c" or 0 in values.shape[1:]:
        raise ConfigError(
            f"{name} holds {values.dtype} of shape {values.shape}.\nOnly a field of the kind array "
            "can read that."
        )
    if values.dtype.kind in "Mm":  # Arrow lacks most of NumPy's units
        values = values.astype(f"{values.dtype.kind}8[us]")
    flat = values.ravel()
    is_text = flat.dtype.kind == "U"
    cells = pa.array(flat.astype(object), TEXT, mask=flat == "") if is_text else pa.array(flat)
    for length in reversed(values.shape[1:]):
        cells = pa.FixedSizeListArray.from_arrays(cells, length)
    return cells
