"""dataset=arrays: each array of numbers is a field, and usual names tell the input and label."""

import math
import re
from dataclasses import replace
from typing import Any

from datamod.aliases import State
from datamod.config.fields import Declaration, declared_fields, label_columns
from datamod.config.schema.base import FieldOptions
from datamod.config.schema.files.arrays import ArrayKeys, ArraysOptions
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.arrays.columns import has_numbers, in_numpy
from datamod.datasets.column_names import INPUT_NAMES, Names, choose_label, listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.composed import ComposedReader
from datamod.datasets.reader import Fitted, ReadContext
from datamod.datasets.rows.arrays import StoredArrays
from datamod.errors import ConfigError

_MAX_LABEL_WIDTH = 1000  # wider labels, such as masks, stay in their files


class ArraysPreset(ComposedReader):
    option: ArraysOptions
    rows: StoredArrays

    def __init__(self, option: ArraysOptions, context: ReadContext) -> None:
        saved = context.fitted or {"rows": {}, "fields": {}}
        self._trained = declared_fields({n: each["keys"] for n, each in saved["fields"].items()})
        self._is_guessed = option.fields is None and not saved["rows"].get("declared")
        super().__init__(option, context)
        used = [column for field in self.opened.values() for column in field.columns]
        labels = [self.rows.names.get(c) for c in label_columns(self.declared)]
        for name in self.rows.all_names if self._is_guessed else used:
            if name not in labels:  # a part without labels is left out of the splits
                self.rows.require_in_all_parts(name)
        arrays = [name for name in _inputs(self._trained) if self._trained[name].kind == "array"]
        for name in arrays[:1] if self._is_guessed else arrays:
            forms = saved["rows"]["forms"]
            if column := Names(forms).get(str(self._trained[name].wanted(name)[0])):
                now = self.rows.form(own := self.opened[name].columns[0])
                require_form(f"The rows of {own} are", now, forms[column], context.resizes)

    def open_rows(self, saved: State | None) -> StoredArrays:
        known = self._trained | declared_fields(self.option.fields)
        labels = [*listed(self.option.label), *label_columns(known)]
        return StoredArrays(self.option, self.context, saved, labels)

    def propose(self) -> Declaration:
        option, names = self.option, self.rows.names
        unnamed = ("arr_1", "1") if len(names.names) == 2 else ()
        label = choose_label(names, option.label, self.context, option.input, unnamed)
        if label is None and option.label is None and len(names.names) > 1:
            self.own_notes.append("No array is named like a label; dataset.label would choose one.")
        if label is not None:
            self._require_usable_label(label)
        column = self._input(label)
        return self._fields_with(column, column, label, label)

    def revise(self, trained: Declaration) -> Declaration:
        """Keeps the checkpoint's names for the input and the label, whichever arrays they are."""
        if not self._is_guessed:
            return trained
        name = _inputs(trained)[0]
        label = next((each for each, keys in trained.items() if keys.is_target), None)
        label_column = label and self.rows.names.get(trained[label].wanted(label)[0])
        fields = self._fields_with(name, self._input(label_column, name), label, label_column)
        kept = {each: keys for each, keys in trained.items() if keys.kind in ("number", "raw")}
        return fields | kept

    def dataset(self, fitted: Fitted) -> Any:
        if self._is_guessed:  # the samples keep the order of the files
            places = {name: place for place, name in enumerate(self.rows.names.names)}
            self.rows.order = sorted(self.opened, key=lambda n: places[self.opened[n].columns[0]])
        return super().dataset(fitted)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        inputs, targets, _ = super().column_use(fitted)
        names = [*self.column_names, *self.rows.unread]
        return ColumnUse.of(names, inputs[:1] if self._is_guessed else inputs, targets)

    def _fields_with(
        self, name: str, column: str, label: str | None, label_column: str | None
    ) -> Declaration:
        """The fields: the input `name` from `column`, the label, and all other numeric arrays."""
        fields: Declaration = {}
        for each in self.rows.names.names:
            if each == column:
                fields[name] = _at(ArrayKeys(), name, column)
            elif label and each == label_column:
                is_wide = self._is_wide(each) or isinstance(self._trained.get(label), ArrayKeys)
                keys = LabelKeys(num_classes=self.option.num_classes, as_written=True)
                fields[label] = _at(ArrayKeys(target=True) if is_wide else keys, label, each)
            elif each not in (name, label) and has_numbers(self.rows.arrays(each)[0]):
                fields[each] = ArrayKeys()
        return fields if _inputs(fields)[0] == name else {name: fields[name]} | fields

    def _input(self, label: str | None, trained: str | None = None) -> str:
        names, option = self.rows.names, self.option
        first = {name: self.rows.arrays(name)[0] for name in names.names}
        numeric = [name for name in first if name != label and has_numbers(first[name])]
        if option.input is not None:
            name = names.find("dataset.input", option.input)
            if name in numeric:
                return name
            fault = "is the label" if name == label else f"holds {first[name].dtype}"
            raise ConfigError(f"dataset.input={name} {fault}.\nName another array of numbers.")
        reserved = set() if self.context.predicts else set(map(names.get, self.context.reserved))
        free = [name for name in numeric if name not in reserved]
        if found := Names(free).first(trained, *INPUT_NAMES, "arr_0", "0"):
            return found
        wide = [name for name in free if first[name].ndim > 1] or free
        if len(wide) == 1:
            return wide[0]
        raise ConfigError(
            f"It is not clear which of {', '.join(first)} is the input.\nName an array of numbers "
            "with dataset.input, and the label with dataset.label. For text, use dataset=text."
        )

    def _is_wide(self, label: str) -> bool:
        return any(
            has_numbers(each) and (each.ndim > 2 or math.prod(each.shape[1:]) > _MAX_LABEL_WIDTH)
            for each in self.rows.arrays(label)
        )

    def _require_usable_label(self, name: str) -> None:
        array = self.rows.arrays(name)[0]
        dtype = in_numpy(array[:0]).dtype
        is_one_text = dtype.kind == "U" and array.shape[1:] in ((), (1,))
        if not (dtype.kind in "biuf" or is_one_text or self._is_wide(name)):
            raise ConfigError(
                f"The label {name} holds {array.dtype} of shape {array.shape}.\nSave it as real "
                "numbers or one text a row, or choose another dataset.label."
            )


def require_form(what: str, now: State, trained: State, resizes: bool) -> None:
    """Refuses rows of another dtype or shape than a checkpoint's."""
    is_resized = resizes and len(now["shape"]) == len(trained["shape"])
    has_shape = is_resized or now["shape"] == trained["shape"]
    if not has_shape or _meaning(now["dtype"]) != _meaning(trained["dtype"]):
        found, then = (f"{f['dtype']} of shape {tuple(f['shape'])}" for f in (now, trained))
        raise ConfigError(
            f"{what} {found}, but the checkpoint was trained on {then}.\n"
            "Save them alike and on the same scale, with the rows on the first axis."
        )


def _at(keys: FieldOptions, name: str, column: str) -> FieldOptions:
    return keys if column == name else replace(keys, column=column)


def _inputs(fields: Declaration) -> list[str]:
    return [name for name, keys in fields.items() if not keys.is_target]


def _meaning(dtype: str) -> str:
    """The dtype's family, such as int or float. uint8 stays apart because it is read as pixels."""
    return dtype if dtype == "uint8" else re.sub(r"^(?:u(?=int)|b(?=float))|\d.*", "", dtype)
