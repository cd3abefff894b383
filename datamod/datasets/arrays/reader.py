"""A dataset whose fields are arrays in files."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from datamod.datasets.arrays.parts import array_files, read_parts, row_count
from datamod.datasets.column_names import (
    INPUT_NAMES,
    Names,
    choose_label,
    is_part_column,
    names_parts,
    parts_of_rows,
    rows_by_part,
    rows_of_parts,
)
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.file_labels import Labels
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.mapped import Cast

if TYPE_CHECKING:
    from datamod.config.schema.arrays import ArraysOptions

_MAX_LABEL_WIDTH = 1000  # wider labels, such as masks, stay in their files


class ArraysReader(DatasetReader):
    size: int
    uses_cache = True
    learns_inputs = False
    input: str
    label: str | None

    def __init__(self, option: "ArraysOptions", context: ReadContext) -> None:
        self.notes: list[str] = []
        self._parts, unread = read_parts(option, context, self.notes)
        self.files = array_files(option.path)
        self._sizes = [row_count(fields) for fields in self._parts.values()]
        self.size, self.column_names = sum(self._sizes), list(next(iter(self._parts.values())))
        self.parts = rows_by_part(list(self._parts), self._sizes)
        self.label = None
        names = [*self.column_names, *unread]
        unnamed = ("arr_1", "1") if len(self.column_names) == 2 else ()
        label = choose_label(self._names, option.label, context, option.input, unnamed)
        if not context.predicts:
            self._read_part_array({label, *map(self._names.get, context.reserved)})
        if label:
            with context.reading_labels(self.notes):
                count = context.class_count(option.num_classes)
                self.labels, self.label = self._read_labels(label, count, context.classes), label
            if self.label is None:
                self._rename({label: None})
        for name in dict.fromkeys(name for fields in self._parts.values() for name in fields):
            if name != self.label or self.labels is None:
                self._require_in_all_parts(name)
        self.input = self._choose_input(option, context)
        self._column_use = ColumnUse.of(names, [self.input], [self.label])
        if context.fitted is not None:
            self._match(context.fitted, context.resizes)
        elif self.label is None and option.label is None and len(self.column_names) > 1:
            self.notes.append("No array is named like a label; dataset.label would choose one.")

    @property
    def _names(self) -> Names:
        return Names(self.column_names, "in the dataset")

    def column(self, key: str, name: str) -> np.ndarray:
        name = self._names.find(key, name)
        pieces = [_values(fields[name]) for fields in self._parts.values() if name in fields]
        if len(pieces) == len(self._parts):
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        values = np.concatenate(pieces)  # a label that a part lacks
        is_text = values.dtype.kind == "U"
        column = np.full((self.size, *values.shape[1:]), None if is_text else np.nan)
        column[self._has(name)] = values
        return column

    def column_use(self, fitted: Fitted) -> ColumnUse:
        return self._column_use

    def fit(self, rows: Indices) -> Fitted:
        return {"input": self.input, "label": self.label, **self._form()}

    def dataset(self, fitted: Fitted) -> Any:
        pieces, start = [], 0
        for fields, size in zip(self._parts.values(), self._sizes):
            columns = {}
            for name in self.column_names:
                if name == self.label and self.labels is not None:
                    columns[name] = self.labels.values[start : start + size]
                elif _holds_numbers(fields[name]):
                    columns[name] = _as_column(name, fields[name], self._arrays(name))
            pieces.append(ArrayDataset(**columns))
            start += size
        return pieces[0] if len(pieces) == 1 else ConcatDataset(pieces)

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return input_and_label(self.input, FieldSpec("input"), self.label)

    def readable(self, row: int) -> dict[str, str]:
        for fields, size in zip(self._parts.values(), self._sizes):
            if row < size:
                flat = {name: array for name, array in fields.items() if array.ndim == 1}
                return {name: str(_values(array[row : row + 1])[0]) for name, array in flat.items()}
            row -= size
        raise IndexError(row)

    def _read_part_array(self, taken: set[str | None]) -> None:
        """Takes the parts from an array of texts such as split, unless it has another use."""
        for name in filter(is_part_column, self.column_names):
            if name in taken or any(_holds_numbers(a) or a.ndim > 1 for a in self._arrays(name)):
                continue
            words, codes = np.unique(self.column("", name).astype(str), return_inverse=True)
            if names_parts(words):
                self.parts = rows_of_parts(parts_of_rows(name, words.tolist(), codes, self.parts))
                self.corrected = True
                self.notes.append(f"The array {name} says which rows are train, val and test.")

    def _arrays(self, name: str) -> list[Any]:
        return [fields[name] for fields in self._parts.values() if name in fields]

    def _has(self, name: str) -> np.ndarray:
        return np.repeat([name in fields for fields in self._parts.values()], self._sizes)

    def _require_in_all_parts(self, name: str) -> None:
        shapes = {
            part: (tuple(fields[name].shape[1:]), _holds_numbers(fields[name]))
            for part, fields in self._parts.items()
            if name in fields
        }
        if lacking := [part for part in self._parts if part not in shapes]:
            raise ConfigError(
                f"The {lacking[0]} part has no array for {name}.\nAdd one, or set "
                f"dataset.drop={name}."
            )
        if len(set(shapes.values())) > 1:
            found = (
                f"{'numbers' if numbers else 'text'} of shape {shape} in {part}"
                for part, (shape, numbers) in shapes.items()
            )
            raise ConfigError(f"The rows of {name} are {', '.join(found)}.\nSave them alike.")

    def _form(self) -> dict[str, Any]:
        arrays = self._arrays(self.input)
        is_torch = any(isinstance(each, torch.Tensor) for each in arrays)
        dtype = arrays[0].dtype if is_torch else np.result_type(*(a.dtype for a in arrays)).name
        return {"dtype": str(dtype).removeprefix("torch."), "shape": list(arrays[0].shape[1:])}

    def _match(self, fitted: Fitted, resizes: bool) -> None:
        """Checks the input against the checkpoint's, and gives the fields the names they had."""
        now = self._form()
        is_resized = resizes and len(now["shape"]) == len(fitted["shape"])
        has_shape = is_resized or now["shape"] == fitted["shape"]
        if not has_shape or _meaning(now["dtype"]) != _meaning(fitted["dtype"]):
            found, trained = (f"{f['dtype']} of shape {tuple(f['shape'])}" for f in (now, fitted))
            raise ConfigError(
                f"The rows of {self.input} are {found}, but the checkpoint was trained on "
                f"{trained}.\nSave them alike and on the same scale, with the rows on the first "
                "axis."
            )
        names = {self.input: fitted["input"]}
        if self.label:
            names[self.label] = fitted["label"]
        displaced = dict.fromkeys(names.values())  # other arrays that have those names now
        self._rename(displaced | names)
        self.input, self.label = fitted["input"], self.label and fitted["label"]

    def _rename(self, names: dict[str, Any]) -> None:
        """An array whose new name is None is left out."""
        for part, fields in self._parts.items():
            renamed = ((names.get(name, name), array) for name, array in fields.items())
            self._parts[part] = {name: array for name, array in renamed if name is not None}
        self.column_names = list(next(iter(self._parts.values())))

    def _choose_input(self, option: "ArraysOptions", context: ReadContext) -> str:
        first = next(iter(self._parts.values()))
        numeric = [name for name in first if name != self.label and _holds_numbers(first[name])]
        if option.input is not None:
            name = self._names.find("dataset.input", option.input)
            if name in numeric:
                return name
            fault = "is the label" if name == self.label else f"holds {first[name].dtype}"
            raise ConfigError(f"dataset.input={name} {fault}.\nName another array of numbers.")
        reserved = set() if context.predicts else set(map(self._names.get, context.reserved))
        free = [name for name in numeric if name not in reserved]
        wide = [name for name in free if first[name].ndim > 1] or free
        known = (context.fitted or {}).get("input")
        if found := Names(free).first(known, *INPUT_NAMES, "arr_0", "0"):
            return found
        if len(wide) == 1:
            return wide[0]
        raise ConfigError(
            f"It is not clear which of {', '.join(first)} is the input.\nName an array of numbers "
            "with dataset.input, and the label with dataset.label. For text, use dataset=text."
        )

    def _read_labels(self, name: str, count: int | None, known: list[Any] | None) -> Labels | None:
        arrays = self._arrays(name)
        if any(a.ndim > 2 or a[:1].reshape(-1).shape[0] > _MAX_LABEL_WIDTH for a in arrays):
            if not _holds_numbers(arrays[0]):
                raise ConfigError(f"The label {name} has many texts a row.\nSave one a row.")
            return None
        pieces = list(map(_values, arrays))
        if len({(piece.shape[1:], piece.dtype.kind == "U") for piece in pieces}) > 1:
            raise ConfigError(f"The parts differ in what the label {name} is.\nSave them alike.")
        values = np.concatenate(pieces)
        if values.dtype.kind not in "biuf" and (values.dtype.kind, values.ndim) != ("U", 1):
            raise ConfigError(
                f"The label {name} holds {values.dtype} of shape {values.shape}.\nSave it as real "
                "numbers or one text a row, or choose another dataset.label."
            )
        if count != 0 and _is_one_hot(values):
            self.notes.append(f"{name} is one-hot, and is read as class numbers.")
            values, count = values.argmax(axis=1), count or values.shape[1]
        column, has = np.zeros((self.size, *values.shape[1:]), values.dtype), self._has(name)
        column[has] = values
        absent = column == "" if column.dtype.kind == "U" else ~has
        return Labels.of(column, count, known, absent, self.parts)


def _meaning(dtype: str) -> str:
    """The width of a number changes nothing, except that uint8 is read as pixels."""
    return dtype if dtype == "uint8" else re.sub(r"^(?:u(?=int)|b(?=float))|\d.*", "", dtype)


def _holds_numbers(array: Any) -> bool:
    return isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"


def _values(array: Any) -> np.ndarray:
    values = array.float().numpy() if isinstance(array, torch.Tensor) else np.asarray(array)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "backslashreplace")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _is_one_hot(values: np.ndarray) -> bool:
    return values.ndim == 2 and bool(
        ((values == 0) | (values == 1)).all() and (values.sum(axis=1) == 1).all()
    )


def _as_column(name: str, array: Any, in_all_parts: list[Any]) -> Any:
    """In a dtype that torch knows and all parts share, converted only as rows are read."""
    if any(isinstance(each, torch.Tensor) for each in in_all_parts):
        return array
    dtype = np.result_type(*(each.dtype for each in in_all_parts)).newbyteorder("=")
    dtype = np.dtype({"g": "d", "G": "D"}.get(dtype.char, dtype))
    if dtype == np.uint64 and array.ndim == 1:  # torch cannot stack single ones
        dtype = np.dtype(np.int64)
        if (highest := array.max(initial=0)) >> np.uint64(63):
            raise ConfigError(
                f"{name} holds {highest}, which is too large for a tensor.\nSave it as text, with "
                f"array.astype(str), or set dataset.drop={name}."
            )
    return array if array.dtype == dtype else Cast(array, dtype)
