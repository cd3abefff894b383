"""The reader of a request to a loaded model: the checkpoint's fields, on records in memory."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from datamod.aliases import Cell, State
from datamod.config.fields import Declaration, as_keys, declared_fields
from datamod.config.schema.base import FieldOptions, Options
from datamod.config.schema.files.arrays import ArrayKeys
from datamod.config.schema.files.chat import ChatKeys
from datamod.config.schema.files.tables import TableOptions
from datamod.datasets.composed import LOCATING_KEYS, ComposedReader
from datamod.datasets.fields.label import LabelField
from datamod.datasets.presets.arrays import require_form
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.records import RecordRows
from datamod.errors import ConfigError

# For each kind of field, the dataset's keys that overrule those of a checkpoint.
_REVISED = {
    "image": ("size", "range", "root"),
    "audio": ("max_seconds", "root"),
    "mask": ("root",),
    "text": ("tokenizer", "max_length"),
    "chat": ("tokenizer", "processor", "template"),
}
_TIMES = ("start", "end", "duration")
_ANSWERS = ("completion", "output", "response", "answer", "chosen")


class RecordsReader(ComposedReader):
    """Reads records. Each is a dict of columns, or the first input alone.

    Args:
        option: a table's keys, which say how the cells are spelt.
        preset: the keys of the run's own dataset.
        kept: what the requests to one model share.
    """

    rows: RecordRows

    def __init__(
        self,
        records: Sequence[Cell],
        option: TableOptions,
        preset: Options,
        context: ReadContext,
        kept: dict[str, Any],
    ) -> None:
        self.option, self.context, self._preset, self._kept_here = option, context, preset, kept
        if "fields" not in kept:
            kept["fields"] = self._trained()
        self._fields: Declaration = kept["fields"]
        self._input = next(name for name, keys in self._fields.items() if not keys.is_target)
        self._records = list(map(self._as_record, records))
        super().__init__(option, context)

    def open_rows(self, saved: State | None) -> RecordRows:
        has_chat = any(keys.kind == "chat" for keys in self._fields.values())
        rows = RecordRows(
            self._records, self.option, self.context, saved, self._kept_here, has_chat
        )
        if isinstance(keys := self._fields[self._input], ChatKeys):
            answers = [keys.completion] if keys.completion else _ANSWERS
            if not (keys.messages or keys.chosen or rows.names.first(*map(str, answers))):
                rows.put(str(answers[0]), [""] * rows.size)  # a prompt has no answer yet
        return rows

    def places(self) -> dict[str, Sequence[Cell]]:
        media = getattr(self.opened[self._input], "media", [None])
        is_listed = self._preset.name.endswith("_folder") or self._preset.name == "segmentation"
        return {"path": media} if is_listed and all(type(m) is str for m in media) else {}

    def _take_traits(self) -> None:
        """Takes only the labels. Nothing else is used, and checking protocols is slow."""
        self.labels = next((f.labels for f in self.opened.values() if type(f) is LabelField), None)

    def _trained(self) -> Declaration:
        saved = (self.context.fitted or {})["fields"]
        fields = {}
        for name, each in saved.items():
            keys = dict(each["keys"])
            for key in _REVISED.get(keys["kind"], ()) if self.option.fields is None else ():
                if (value := getattr(self._preset, key, None)) is not None:
                    keys[key] = value
            fields[name] = keys
        for name, options in declared_fields(self.option.fields).items():  # paths may have changed
            given = as_keys(options)
            fields.get(name, {}).update({key: given[key] for key in LOCATING_KEYS if key in given})
        return declared_fields(fields)

    def _as_record(self, given: Cell) -> Mapping[Cell, Cell]:
        if isinstance(given, Mapping):
            return given
        keys = self._fields[self._input]
        if isinstance(keys, ChatKeys):
            column = keys.column or keys.messages
            turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
            is_prompt = isinstance(given, str) and not column
            return {keys.prompt or "prompt": given} if is_prompt else {column or "messages": turns}
        if len(columns := keys.wanted(self._input)) > 1 and keys.kind != "audio":
            raise ConfigError(
                f"A record is {given!r:.60}, but the model needs several columns.\nGive a dict "
                f"of {', '.join(map(str, columns[:30]))}."
            )
        is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and keys.kind != "text")
        return {columns[0]: os.path.abspath(os.path.expanduser(given)) if is_path else given}

    def _declaration(self) -> Declaration:
        """The fields that the records have. The input may also go by its name in the batch."""
        names, is_preset, declared = self.rows.names, self.option.fields is None, {}
        for name, keys in self._fields.items():
            is_input = name == self._input
            if keys.kind != "chat" and not getattr(keys, "columns", None):
                wish = keys.wanted(name)[0]
                usual = ("path", "text") if is_preset and is_input else ()
                if column := names.first(str(wish), name, *usual):
                    keys = self._located(name, keys, column)
                elif is_preset and not is_input:
                    continue
                elif is_input:
                    raise ConfigError(f"The records lack {wish}.\nAdd it. They have {names.names}.")
            declared[name] = keys
        return declared

    def _located(self, name: str, keys: FieldOptions, column: str) -> FieldOptions:
        changes: dict[str, Any] = {"column": column}
        if keys.kind == "audio" and self.option.fields is None:  # a file is a clip of its own
            changes |= {key: None for key in _TIMES if not self.rows.names.get(getattr(keys, key))}
        if isinstance(keys, ArrayKeys) and self._store_array(name, keys, column):
            changes |= {"key": None, "root": None}
        return replace(keys, **changes)

    def _store_array(self, name: str, keys: ArrayKeys, column: str) -> bool:
        """Stores a column of equally shaped arrays as one array, and returns whether it did."""
        cells, saved = self.rows.cells(column), (self.context.fitted or {})["rows"]
        form = saved.get("forms", {}).get(keys.wanted(name)[0])
        are_arrays = cells and all(isinstance(each, np.ndarray | torch.Tensor) for each in cells)
        if not (are_arrays or (form and name == self._input)):
            return False
        try:
            arrays = list(map(np.asarray, cells))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Cannot read {column}: {error}\nGive arrays of numbers.") from None
        has_one_shape = len({each.shape for each in arrays}) == 1
        if not form and (keys.pad is not None or not has_one_shape):
            self.rows.put(column, [each.tolist() for each in arrays])
            return False
        dtype = form["dtype"].replace("bfloat16", "float32") if form else None
        for row, (cell, each) in enumerate(zip(cells, arrays)) if form else ():
            is_list = isinstance(cell, list | tuple | int) and each.dtype.kind in "iuf"
            fits = is_list and np.array_equal(each.astype(dtype), each)  # a list has no dtype
            now = {"dtype": dtype if fits else str(each.dtype), "shape": list(each.shape)}
            resizes = self.context.resizes and has_one_shape
            require_form(f"The {column} of record {row} is", now, form, resizes)
        stacked = np.stack(arrays)
        if not (dtype or keys.dtype) and stacked.dtype == np.float64:
            dtype = "float32"  # as in a table's cells
        self.rows.arrays[column] = stacked.astype(dtype or stacked.dtype, copy=False)
        return True


def with_fields(record: State) -> State:
    """A checkpoint's record, with a field for the input of a built-in reader that has none."""
    fitted, dataset = record["fitted"], record["dataset"]
    fields, rows = deepcopy(fitted.get("fields", {})), fitted.get("rows", {})
    if dataset in ("mnist", "fashion_mnist"):
        fields = {"image": {"keys": {"kind": "image"}, "state": {"size": [28, 28], "channels": 1}}}
    elif dataset == "text" and not fields:  # documents, or a file of tokens
        keys = {"column": fitted.get("text"), "tokenizer": fitted.get("tokenizer")}
        state = {"pad_id": None} | {key: each for key, each in fitted.items() if each is not None}
        name = "tokens" if fitted["window"] else "input_ids"
        fields = {name: {"keys": {"kind": "text", "model_inputs": False, **keys}, "state": state}}
    elif dataset == "huggingface" and (name := rows.get("input")) not in (None, *fields):
        fields = {name: {"keys": {"kind": "array"}, "state": {}}} | fields  # as release 0.1 left it
    for each in fields.values():  # only packed texts get an end token; a request's do not
        each["keys"].pop("end_token", None)
        each["state"].pop("end_id", None)
    return {**record, "fitted": {"rows": rows, "fields": fields} if fields else fitted}
