"""`dataset=huggingface`: an input, a label, and every other column of images or numbers."""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import State
from datamod.collate.padding_values import IGNORED, TOKEN_MASKS
from datamod.config.fields import Declaration
from datamod.config.schema.base import FieldOptions
from datamod.config.schema.files.arrays import ArrayKeys, HuggingFaceOptions
from datamod.config.schema.files.images import ImageKeys
from datamod.config.schema.files.tables import LabelKeys
from datamod.config.schema.files.texts import TextKeys
from datamod.datasets.column_names import (
    INPUT_NAMES,
    TOKEN_NAMES,
    Names,
    choose_label,
    listed,
    only_label,
)
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.tokens.ids import is_list
from datamod.datasets.fields.tokens.ready import LOSS_ROLES, mark_names, role_of
from datamod.datasets.presets.text_columns import TEXT_NAMES
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.huggingface.rows import HuggingFaceRows
from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError

_TEXTS = (*TEXT_NAMES, *TOKEN_NAMES, "caption", "captions", "question", "prompt", "messages")
_ID = re.compile(
    r"(?i:(.*[_ ])?(ids?|idx|index|key))|.*[a-z]I[dD]|__index_level_\d+__|Unnamed: \d+"
)
Dtype = Literal["int64", "float32", "bool"]
_DTYPES: dict[Callable[[pa.DataType], bool], Dtype] = {
    pa.types.is_integer: "int64",
    pa.types.is_floating: "float32",
    pa.types.is_boolean: "bool",
}


class HuggingFacePreset(ComposedReader):
    option: HuggingFaceOptions
    rows: HuggingFaceRows

    def open_rows(self, saved: State | None) -> HuggingFaceRows:
        rows = HuggingFaceRows(self.option, self.context, saved)
        rows.guessed = {key: saved[key] for key in ("input", "label") if saved and key in saved}
        dropped = rows.names.find_all("dataset.drop", self.option.drop, self.context)
        self._columns = [name for name in rows.features if name not in dropped]
        self._reserved = set(map(rows.names.get, self.context.reserved))
        return rows

    def propose(self) -> Declaration:
        option, features = self.option, self.rows.features
        label = choose_label(Names(self._columns), option.label, ReadContext(), option.input)
        if label is None and option.label is None:
            label = only_label([name for name in self._columns if hasattr(features[name], "names")])
        column = self._input([name for name in self._columns if name != label], option.input)
        if label is None and option.label is None and self._loss_masks(column):
            label = "labels"  # computed from the token ids and the loss masks
        self.rows.guessed = {"input": column, "label": label}
        declared = self._fields(column, column, label)
        if option.input is None:
            self._refuse_lost_content(column, label)
        return declared

    def revise(self, trained: Declaration) -> Declaration:
        """The input keeps the name that the model knows. Other columns are found anew."""
        if not self.rows.guessed:
            return trained
        name, label = self.rows.guessed["input"], self.rows.guessed["label"]
        column = self._input(
            self._columns, name if self.option.input is None else self.option.input
        )
        declared = self._fields(name, column, label)
        return {n: keys for n, keys in declared.items() if keys.kind != "image" or n in trained}

    def _fields(self, name: str, column: str, label: str | None) -> Declaration:
        """The input `column` under its `name`, the other images and numbers, and the label."""
        others = [each for each in self._columns if each not in (name, column)]
        taken = self._marks(column, label) if self._is_tokens(column) else None
        if self._is_image(column):
            first: FieldOptions = self._image(column, self.option.size)
        else:
            first = self._array(column, is_needed=True) or ArrayKeys()
        if taken is not None:
            first = TextKeys(column=column, marks=list(taken), keep_padding=not self.option.pack)
        declared = {name: first}
        if self.option.pack:
            return declared
        for each in filter(self._is_image, others):
            declared[each] = self._image(each, self.option.size or "own")
        has_one_label = label in others and not is_list(self.rows.arrow(label or "").type)
        for each in filter(self._dtype, others):
            is_given = (each == label and has_one_label) or (
                each == "labels" and each in (taken or ())
            )
            is_needed = (each == label or bool(role_of(each))) and not self.context.predicts
            if not is_given and (keys := self._array(each, is_needed)):
                keys.target = each == label
                is_labels = self._is_token_labels(each, label, column)
                keys.pad = TOKEN_MASKS.get(each, IGNORED if is_labels else None)
                declared[each] = keys
        if label and has_one_label:
            count = self.option.num_classes
            declared[label] = LabelKeys(column=label, num_classes=count, as_written=True)
        return {name.replace(".", "_"): keys for name, keys in declared.items()}

    def _input(self, names: list[str], wish: str | int | None) -> str:
        free = [name for name in names if name not in self._reserved]
        numbers = [name for name in free if self._dtype(name) and not self._is_id(name)]
        wide = [name for name in numbers if is_list(self.rows.arrow(name).type)]
        texts = [name for name in free if "string" in str(self.rows.arrow(name).type)]
        if wish is not None:
            name = Names(names).find("dataset.input", wish)
        elif images := list(filter(self._is_image, free)):
            name = Names(images).first(*INPUT_NAMES) or images[0]
        elif found := Names(numbers).first(*TOKEN_NAMES, *INPUT_NAMES):
            name = found
        elif len(wide) == 1 or (len(numbers) == 1 and not texts):
            name = (wide or numbers)[0]
        elif texts and not wide and len(numbers) <= 1:
            name = texts[0]
        else:
            raise ConfigError(
                f"It is not clear which of {', '.join(self.column_names)} is the input.\nName it "
                "with dataset.input, or declare the samples with dataset.fields."
            )
        if not (self._is_image(name) or self._dtype(name)):
            raise ConfigError(
                f"The input {name} holds {self.rows.arrow(name).type}, not images, token ids or "
                f"numbers.\nDeclare the samples, as in 'dataset.fields={{{name}:text}}', "
                "or name another column with dataset.input."
            )
        return name

    def _refuse_lost_content(self, column: str, label: str | None) -> None:
        """Refuses a guessed input if that would silently leave out a column of texts or media."""
        are_tokenised = Names(filter(self._dtype, self._columns)).first(*TOKEN_NAMES) is not None
        for name in self._columns:
            if name == label or name in self._reserved or self._is_image(name):
                continue
            kind = str(self.rows.arrow(name).type)
            is_text = "string" in kind and Names([name]).first(*_TEXTS) and not are_tokenised
            if (is_text or "binary" in kind) and name not in listed(self.option.keep):
                drop = list_override("dataset.drop", [*listed(self.option.drop), name])
                raise ConfigError(
                    f"The input would be {column}, and the {'texts' if is_text else 'media'} in "
                    f"{name} would be in no sample.\nDeclare both with dataset.fields. To learn "
                    f"from {column} alone, add: {drop}"
                )

    def _image(self, name: str, size: int | Literal["own"] | None) -> ImageKeys:
        option = self.option
        return ImageKeys(
            column=name, size=size, channels=option.channels or "auto", range=option.range
        )

    def _array(self, name: str, is_needed: bool) -> ArrayKeys | None:
        """The keys of an array field. None for a column with nulls, unless it `is_needed`."""
        if not (cells := self.rows.arrow(name)).null_count:
            return ArrayKeys(column=name, dtype=self._dtype(name))
        row = pc.index(cells.is_null(), True).as_py()
        if is_needed:
            raise ConfigError(
                f"{name} has no value in row {row}.\nFill it in, or filter such rows out."
            )
        self.own_notes.append(f"{name} is not in the samples, as row {row} has no value for it.")
        return None

    def _marks(self, column: str, label: str | None) -> list[str]:
        """The mask and label columns that align token by token with the ids in `column`."""
        if not Names([column]).first(*TOKEN_NAMES):  # the masks may belong to another column of ids
            return []
        lists = [name for name in mark_names(self._columns) if is_list(self.rows.arrow(name).type)]
        has_loss = label == "labels" and (
            label not in self._columns or self._is_alike(label, column)
        )
        marks = [name for name in lists if has_loss or role_of(name) not in LOSS_ROLES]
        return [name for name in marks if not self.rows.arrow(name).null_count]

    def _loss_masks(self, column: str) -> list[str]:
        marks = self._marks(column, "labels") if self._is_tokens(column) else []
        return [name for name in marks if role_of(name) in LOSS_ROLES]

    def _is_image(self, name: str) -> bool:
        return type(self.rows.features[name]).__name__ == "Image"

    def _is_id(self, name: str) -> bool:
        return pa.types.is_integer(self.rows.arrow(name).type) and _ID.fullmatch(name) is not None

    def _dtype(self, name: str) -> Dtype | None:
        """The dtype that samples give the column's numbers, or None if it holds no numbers."""
        kind = self.rows.arrow(name).type
        while is_list(kind):
            kind = kind.value_type
        return next((dtype for is_kind, dtype in _DTYPES.items() if is_kind(kind)), None)

    def _lengths(self, name: str) -> np.ndarray:
        return np.asarray(pc.list_value_length(self.rows.arrow(name)).fill_null(0))

    def _is_alike(self, name: str, column: str) -> bool:
        """Whether both columns hold lists of integers, of equal length in each row."""
        are_ids = self.rows.holds_ids(name) and self.rows.holds_ids(column)
        return are_ids and np.array_equal(self._lengths(name), self._lengths(column))

    def _is_tokens(self, name: str) -> bool:
        if not self.rows.holds_ids(name):
            return False
        is_named = Names([name]).first(*TOKEN_NAMES) or name.lower().endswith("ids")
        return bool(is_named or np.ptp(self._lengths(name)))

    def _is_token_labels(self, name: str, label: str | None, column: str) -> bool:
        """Whether the column has a class for each token, and not a fixed row of flags."""
        has_names = hasattr(getattr(self.rows.features[name], "feature", None), "names")
        if not (self.rows.holds_ids(name) and (has_names or name in (label, "labels"))):
            return False
        is_per_token = self._is_tokens(column) and self._is_alike(name, column)
        return is_per_token or bool(np.ptp(self._lengths(name)))
