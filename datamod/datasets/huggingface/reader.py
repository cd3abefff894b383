"""A Hugging Face Dataset or DatasetDict, by name or from disk."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.collate.padding_values import IGNORED, TOKEN_MASKS
from datamod.datasets.column_names import (
    INPUT_NAMES,
    TOKEN_NAMES,
    Names,
    choose_label,
    is_part_column,
    listed,
    names_parts,
    only_label,
    parts_of_rows,
    rows_of_parts,
)
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.digests import spread
from datamod.datasets.fields import ids
from datamod.datasets.fields.ready import LOSS_ROLES, mark_names, role_of
from datamod.datasets.fields.text import TEXT_NAMES
from datamod.datasets.file_labels import Labels
from datamod.datasets.huggingface.loading import join_splits, load_splits, watched_shards
from datamod.datasets.huggingface.rows import GREY_MODES, ArrowRows, ImageCell, in_memory
from datamod.datasets.huggingface.tokens import LossMasks, scan_tokens
from datamod.datasets.identity import buffer_checksums
from datamod.datasets.images.decoding import BadImage, extremes
from datamod.datasets.images.depth import ValueRange, fit_range
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError, import_extra
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.ragged import Ragged

if TYPE_CHECKING:
    from datamod.config.schema.arrays import HuggingFaceOptions

MAX_HELD_TOKENS = 1 << 25
_PROBED = 64
_TEXTS = (*TEXT_NAMES, *TOKEN_NAMES, "caption", "captions", "question", "prompt", "messages")
_ID = re.compile(
    r"(?i:(.*[_ ])?(ids?|idx|index|key))|.*[a-z]I[dD]|__index_level_\d+__|Unnamed: \d+"
)
_PLAIN = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


class HuggingFaceReader(DatasetReader):
    size: int
    uses_cache = True
    learns_inputs = False
    input: str
    kind = "array"  # of the input

    def __init__(self, option: "HuggingFaceOptions", context: ReadContext) -> None:
        library = import_extra("datasets", "dataset=huggingface")
        self._option, self._context = option, context
        self.notes: list[str] = []
        self._rows, self.parts = join_splits(library, load_splits(library, option), self.notes)
        self.files = [shard["filename"] for shard in self._rows.cache_files]
        self._watched = watched_shards(self._rows)
        if context.fitted is not None and option.input is not None:
            self._rename(option.input, context.fitted["input"])
        self.size, self.column_names = len(self._rows), self._rows.column_names
        dropped = Names(self.column_names).find_all("dataset.drop", option.drop, context)
        kept = {name: kind for name, kind in self._rows.features.items() if name not in dropped}
        self.label = self._choose_label(list(kept))
        if self.label is not None and not _is_sequence(self._arrow(self.label).type):
            with context.reading_labels(self.notes):
                self.labels = self._read_labels(self.label, kept.pop(self.label))
            self.label = self.label if self.labels else None
        if not context.predicts:
            self._read_parts([name for name in kept if name != self.label])
        self._images = [name for name, kind in kept.items() if isinstance(kind, library.Image)]
        self._numbers = [name for name in kept if _holds_numbers(self._arrow(name).type)]
        self.input = self._choose_input([name for name in kept if name != self.label])
        for name in list(self._numbers):
            self._check_gaps(name)
        self._facts: dict[str, Any] = {}
        self._lengths: np.ndarray | None = None
        self._loss: LossMasks | None = None
        if self.input in self._images:
            self.kind = "image"
        elif self._is_tokens(self.input):
            self._read_tokens()
        if option.input is None and context.fitted is None:
            self._refuse_lost_content(list(kept))
        if option.cache:
            self.notes.append("dataset.cache has no effect: the rows are memory-mapped already.")

    def column(self, key: str, name: str) -> np.ndarray:
        values = self._arrow(name := Names(self.column_names).find(key, name))
        if pa.types.is_nested(values.type) or _is_sequence(values.type):
            raise ConfigError(f"{key}={name} is not one value a row.\nChoose another column.")
        if names := getattr(self._rows.features[name], "names", None):
            return np.array([*names, None], object)[_class_numbers(values)]
        return values.to_numpy()

    def fit(self, rows: Indices) -> Fitted:
        channels = {name: self._channels(name) for name in self._images}
        scale = fit_range(self._option.range, self._extremes(rows), self.notes)
        named = {"input": self.input, "label": self.label, "channels": channels}
        return named | scale | self._facts

    def dataset(self, fitted: Fitted) -> ArrowRows | ArrayDataset:
        option = self._option
        images = {n: fitted["channels"].get(n) or self._channels(n) for n in self._images}
        labels = {self.label: self.labels.values} if self.label and self.labels else {}
        if self._lengths is not None and self._lengths.sum() <= MAX_HELD_TOKENS and not images:
            columns = {name: in_memory(self._arrow(name)) for name in self._numbers}
            if all(column is not None for column in columns.values()):  # the engine gathers these
                return ArrayDataset(**self._masked(columns), **labels)
        dataset = ArrowRows(self._rows, self._numbers, images, labels, self._watched)
        dataset.lengths, dataset.may_lose_colour = self._lengths, option.channels is not None
        dataset.loss, dataset.value_range = (
            self._loss,
            ValueRange.of(option.range, fitted),
        )
        if option.size is not None:
            dataset.size = (option.size, option.size)
        elif self.kind == "image" and not self._context.resizes:
            sizes = sorted({size for _, size in self._headers(self.input)})
            if len(sizes) > 1:
                raise ConfigError(
                    f"The images in {self.input} differ in size, from {sizes[0]} to {sizes[-1]}.\n"
                    "Set dataset.size, or use a transform that resizes, such as transform=imagenet."
                )
        return dataset

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        spec = ids.token_field(fitted) if self.kind == "tokens" else FieldSpec("input", self.kind)
        fields = input_and_label(self.input, spec, self.label)
        for name in self._numbers:
            if name in TOKEN_MASKS and name not in fields:
                fields[name] = FieldSpec("other", "token_mask", pad=TOKEN_MASKS[name])
            elif name != self.input and self._is_token_labels(name):
                role: Any = "target" if name == self.label else "other"
                fields[name] = FieldSpec(role, "token_labels", pad=IGNORED)
        if self._loss is not None and "labels" not in self._numbers:
            fields["labels"] = FieldSpec("target", "token_labels", pad=IGNORED)
        return fields

    def column_use(self, fitted: Fitted) -> ColumnUse:
        masks = [n for n in self._loss.masks if role_of(n) in LOSS_ROLES] if self._loss else []
        targets = [name for name in (self.label, *masks) if name in self.column_names]
        given = dict.fromkeys([self.input, *self._images, *self._numbers])
        return ColumnUse.of(self.column_names, (n for n in given if n not in targets), targets)

    def readable(self, row: int) -> dict[str, str]:
        names = [n for n in self.column_names if not pa.types.is_nested(self._arrow(n).type)]
        return {name: str(self._arrow(name)[int(row)].as_py()) for name in names}

    def fingerprint(self) -> Iterator[bytes]:
        """Of the columns in the samples. The files also hold where and when they were made."""
        names = [name for name in self.column_names if name in (*self._images, *self._numbers)]
        chunks = (chunk for name in names for chunk in self._arrow(name).chunks)
        return buffer_checksums(each for chunk in chunks for each in filter(None, chunk.buffers()))

    def _rename(self, wish: Any, trained: str) -> None:
        """The model asks for its input by the name that it had in training."""
        if (name := Names(self._rows.column_names).find("dataset.input", wish)) != trained:
            displaced = [each for each in self._rows.column_names if each == trained]
            self._rows = self._rows.remove_columns(displaced).rename_column(name, trained)

    def _arrow(self, name: str) -> pa.ChunkedArray:
        return self._rows.data.column(name)

    def _choose_label(self, names: list[str]) -> str | None:
        option, context = self._option, self._context
        label = choose_label(Names(names), option.label, context, unless=option.input)
        if label is None and option.label is None and context.fitted is None:
            return only_label([n for n in names if hasattr(self._rows.features[n], "names")])
        return label

    def _read_labels(self, name: str, feature: Any) -> Labels:
        values, known = self._arrow(name), self._context.classes
        count = self._context.class_count(self._option.num_classes)
        if names := getattr(feature, "names", None):
            codes = _class_numbers(values)
            absent = codes < 0
            if count == 0:
                return Labels.of(codes, count, known, absent, self.parts)
            if count not in (None, len(names)):
                raise ConfigError(
                    f"dataset.num_classes={count}, but {name} has {len(names)} classes.\nRemove it."
                )
            if known in (None, names):
                return Labels(np.where(absent, 0, codes), list(names), np.flatnonzero(absent))
            return Labels.of(np.array(names)[codes], count, known, absent)
        column, absent = self.column("dataset.label", name), np.array(values.is_null())
        if column.dtype.kind in "mM":
            raise ConfigError(f"dataset.label={name} holds dates.\nChoose another column.")
        if pa.types.is_boolean(values.type):
            column = values.fill_null(False).to_numpy()
        return Labels.of(column, count, known, absent, self.parts)

    def _read_parts(self, names: list[str]) -> None:
        """From a column such as split, unless the split is made by it."""
        reserved = set(map(Names(self.column_names).get, self._context.reserved))
        for name in filter(is_part_column, names):
            if name in reserved or self._arrow(name).type not in (pa.string(), pa.large_string()):
                continue
            encoded = self._arrow(name).fill_null("").combine_chunks().dictionary_encode()
            if names_parts(words := encoded.dictionary.to_pylist()):
                places = parts_of_rows(name, words, np.asarray(encoded.indices), self.parts)
                if self.parts is None or places[self.parts["train"]].any():
                    self.parts, self.corrected = rows_of_parts(places), True
                    self.notes.append(f"The column {name} says which rows are train, val and test.")

    def _choose_input(self, names: list[str]) -> str:
        wish = (self._context.fitted or {}).get("input", self._option.input)
        reserved = set(map(Names(self.column_names).get, self._context.reserved))
        free = [name for name in names if name not in reserved]
        numbers = [name for name in free if name in self._numbers and not self._is_id(name)]
        wide = [name for name in numbers if _is_sequence(self._arrow(name).type)]
        texts = [name for name in free if "string" in str(self._arrow(name).type)]
        if wish is not None:
            name = Names(names).find("dataset.input", wish)
        elif images := [name for name in free if name in self._images]:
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
                "with dataset.input. For a table's columns, use to_parquet() and dataset=table."
            )
        if name not in (*self._images, *self._numbers):
            raise ConfigError(
                f"The input {name} holds {self._arrow(name).type}, not images, token ids or "
                "numbers.\nFor raw text, save it with to_parquet() and use dataset=text, which "
                "tokenises it. Otherwise name another column with dataset.input."
            )
        return name

    def _is_id(self, name: str) -> bool:
        return pa.types.is_integer(self._arrow(name).type) and _ID.fullmatch(name) is not None

    def _refuse_lost_content(self, names: list[str]) -> None:
        """An input that was only guessed must not hide that texts or media are in no sample."""
        used = {self.label, *self._images, *self._numbers}
        used |= set(map(Names(self.column_names).get, self._context.reserved))
        are_tokenised = Names(self._numbers).first(*TOKEN_NAMES) is not None
        for name in (name for name in names if name not in used):
            kind = str(self._arrow(name).type)
            is_text = "string" in kind and Names([name]).first(*_TEXTS) and not are_tokenised
            if is_text or "binary" in kind:
                drop = list_override("dataset.drop", [*listed(self._option.drop), name])
                raise ConfigError(
                    f"The input would be {self.input}, and the {'texts' if is_text else 'media'} "
                    f"in {name} would be in no sample.\nFor texts, use to_parquet() and "
                    f"dataset=text. To learn from {self.input} alone, add: {drop}"
                )

    def _check_gaps(self, name: str) -> None:
        if not (values := self._arrow(name)).null_count:
            return
        row = pc.index(values.is_null(), True).as_py()
        is_needed = (name == self.label or role_of(name)) and not self._context.predicts
        if name == self.input or is_needed:
            raise ConfigError(
                f"{name} has no value in row {row}.\nFill it in, or filter such rows out."
            )
        self._numbers.remove(name)
        self.label = None if name == self.label else self.label
        self.notes.append(f"{name} is not in the samples, as row {row} has no value for it.")

    def _is_tokens(self, name: str) -> bool:
        kind = (lists := self._arrow(name)).type
        if not ids.is_list(kind) or not pa.types.is_integer(kind.value_type):
            return False
        if Names([name]).first(*TOKEN_NAMES) or name.lower().endswith("ids"):
            return True
        return pc.count_distinct(pc.list_value_length(lists)).as_py() > 1

    def _is_token_labels(self, name: str) -> bool:
        """Lists of class numbers, but not a row of fixed width, such as one flag for each class."""
        kind = (lists := self._arrow(name)).type
        if not ids.is_list(kind) or not pa.types.is_integer(kind.value_type):
            return False
        feature = getattr(self._rows.features[name], "feature", None)
        if name not in (self.label, "labels") and not hasattr(feature, "names"):
            return False
        lengths = pc.list_value_length(lists).to_numpy()
        is_per_token = self._lengths is not None and np.array_equal(lengths, self._lengths)
        return is_per_token or bool(lengths.min() < lengths.max())

    def _read_tokens(self) -> None:
        fitted, marks = self._context.fitted or {}, []
        if Names([self.input]).first(*TOKEN_NAMES):  # the marks may otherwise be of other ids
            marks = [name for name in mark_names(self._numbers) if _is_flat(self._arrow(name).type)]
        wish = fitted.get("label") if fitted else self._option.label or "labels"
        table = pa.table({name: self._arrow(name) for name in (self.input, *marks)})
        scan = scan_tokens(table, self.input, makes_labels=self.label is None and wish == "labels")
        self.kind, self._lengths, self._loss = "tokens", scan.lengths, scan.loss
        if scan.loss and scan.loss.source == self.input:
            self.label = "labels"
        if self.label == "labels" and len(scan.untrained):
            self.dropped = scan.untrained
            self.notes.append(
                f"{len(self.dropped):,} of {self.size:,} rows have no token to train on and are "
                f"dropped, such as row {self.dropped[0]}."
            )
        self.corrected |= scan.loss is not None or len(self.dropped) > 0
        self._facts = ids.id_facts(scan.lowest, scan.highest, fitted.get("vocab_size"))
        ids.require_within(scan.highest, self._facts["vocab_size"], is_restored=True)
        self.notes += ids.padding_notes(fitted or self._facts)

    def _masked(self, columns: dict[str, Any]) -> dict[str, Any]:
        if self._loss is None:
            return columns
        flat = {name: columns[name].values for name in (self._loss.source, *self._loss.masks)}
        lengths = columns[self.input].lengths
        return columns | {"labels": Ragged.from_flat(self._loss.labels(flat), lengths)}

    def _extremes(self, train: Indices) -> Iterator[list[float]]:
        """Of the training images, in the columns where a sample of them has over 8 bits."""

        def of_row(name: str, row: int) -> list[float]:
            with suppress(BadImage):  # it is reported when it is read
                return extremes(ImageCell(name, row, self._arrow(name)[row].as_py()))
            return []

        for name in self._images:
            if any(of_row(name, int(train[at])) for at in spread(len(train), _PROBED)):
                yield from (of_row(name, int(row)) for row in np.asarray(train))

    def _headers(self, name: str) -> list[tuple[str, tuple[int, int]]]:
        found, cells = [], self._arrow(name)
        for row in spread(self.size, _PROBED):
            with suppress(BadImage):  # it is reported when it is read
                found.append(ImageCell(name, row, cells[row].as_py()).header())
        return found

    def _channels(self, name: str) -> int:
        modes = {mode for mode, _ in self._headers(name)}
        return self._option.channels or (1 if modes and modes <= set(GREY_MODES) else 3)


def _class_numbers(values: pa.ChunkedArray) -> np.ndarray:
    """Of a ClassLabel. -1 is for every way to hide one: null, -1, or torch's -100."""
    return np.maximum(values.fill_null(-1).to_numpy(), -1)


def _is_sequence(kind: pa.DataType) -> bool:
    return ids.is_list(getattr(kind, "storage_type", kind))


def _is_flat(kind: pa.DataType) -> bool:
    return ids.is_list(kind) and not pa.types.is_nested(kind.value_type)


def _holds_numbers(kind: pa.DataType) -> bool:
    while ids.is_list(kind := getattr(kind, "storage_type", kind)):
        kind = kind.value_type
    return any(is_kind(kind) for is_kind in _PLAIN)
