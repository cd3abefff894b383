"""dataset=shards: which columns a sample has, and which of them are its input and its label."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from datamod.aliases import State
from datamod.config.fields import Declaration, declared_fields, label_columns
from datamod.config.schema.files.shards import ShardsOptions
from datamod.datasets.cache import Draft
from datamod.datasets.column_names import (
    INPUT_NAMES,
    LABEL_NAMES,
    TOKEN_NAMES,
    Names,
    choose_label,
    folded,
    listed,
)
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.base import ParsedField
from datamod.datasets.fields.tokens.ready import mark_names, role_of
from datamod.datasets.fields.traits import HasTokens
from datamod.datasets.presets.text_columns import TEXT_NAMES, refuse_text_pair
from datamod.datasets.reader import Fitted, ReadContext
from datamod.datasets.rows.base import ConvertsCells
from datamod.datasets.shards.files import SHARD
from datamod.datasets.shards.formats.base import SCALARS
from datamod.datasets.shards.formats.tar import NAMING
from datamod.datasets.shards.prepared.scanning import WantedColumns
from datamod.datasets.shards.rows import ShardRows
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.select import ID_NAME, is_id
from datamod.errors import ConfigError, show, suggest

GivenKeys = dict[str, Any]  # of one field, as a user writes them
_ARRAYS = ("floats", "integers", "array")
_DTYPES = {"float": "float32", "floats": "float32", "integers": "int64"}
_NO_CATEGORIES = ("text", "txt", "content", "sentence", "document")  # never categorical columns
_CHAT_NAMES = ("messages", "conversations", "conversation", "chosen", "prompt")
_OF_TOKENS = {"text", "chat"}  # kinds of fields
_FOR_TOKENS = ("pack", "vocab_size", "max_length", "end_token")
_FOR_IMAGES = ("size", "channels", "range")
_REVISED = {"image": _FOR_IMAGES, "text": ("tokenizer", "max_length")}  # may override a checkpoint
_LOOKED_AT = 200_000  # rows, to tell whether a column is an id


class ShardsPreset(ComposedReader):
    """Opens the shards, and finds their label. `Proposal` chooses the other fields."""

    option: ShardsOptions
    rows: ShardRows
    reads_urls = True
    settled = ("columns", "drop", "categorical", "vocab_size", "end_token")

    def __init__(self, option: ShardsOptions, context: ReadContext) -> None:
        super().__init__(option, context)
        self.guesses_classes = False
        read = [field for field in self.opened.values() if field.options.kind != "label"]
        # Mask columns are read with their token ids, but do not count toward the size of a block.
        columns = [
            name
            for field in read
            for name in field.columns
            if field.options.kind != "text" or role_of(name) in (None, "labels")
        ]
        is_parsed = [isinstance(f, ParsedField) and not isinstance(f, ConvertsCells) for f in read]
        is_table = all(field.options.kind == "features" for field in read)
        self.rows.settle(list(dict.fromkeys(columns)), any(is_parsed), is_table)
        self.rows.unused = np.union1d(self.dropped, self.labels.missing if self.labels else ())
        labels = [name for field in self.opened.values() for name in field.targets]
        self.rows.require_readable(list(map(self.rows.names.stored, labels)))
        self.corrected |= any(name in self.rows.index.meta["renumbered"] for name in labels)
        # Release 0.1 dropped a line that is not JSON only for its lack of a label.
        self.corrected |= self.labels is None and any(len(e.rows) for e in self.rows.unusable)
        if option.cache:
            self.own_notes.append("dataset.cache has no effect: see dataset.cache_limit.")

    def open_rows(self, saved: State | None) -> ShardRows:
        option, fitted = self.option, (self.context.fitted or {}).get("fields", {})
        known = declared_fields(option.fields or {n: each["keys"] for n, each in fitted.items()})
        kinds = {options.kind for options in known.values()}
        has_tokens = option.tokenizer or option.pack or option.vocab_size or kinds & _OF_TOKENS
        try_on = copy.copy(self).try_on if has_tokens else None
        return ShardRows(option, self.context, saved, self._worth_indexing(known), try_on)

    def try_on(self, rows: ShardRows) -> None:
        """Opens the token fields on these rows, so that the first scan can do their work too."""
        self.rows, self.own_notes, self.opened = rows, [], {}
        for name, options in self._declaration().items():
            if options.kind in _OF_TOKENS:
                self._open(name, options)
        if self.option.pack and (field := self.first(HasTokens)):
            field.lengths()

    def propose(self) -> Declaration:
        label = self._label()
        fields = Proposal(self.rows, self.option, self.context, label, self.own_notes).inputs()
        has_images = any(keys["kind"] == "image" for keys in fields.values())
        for key in () if has_images else _FOR_IMAGES:
            if getattr(self.option, key) is not None:
                raise ConfigError(
                    f"dataset.{key} is for images, and the samples have none.\nRemove it."
                )
        if label is not None:
            keys = {"kind": "label", "column": label, "num_classes": self.option.num_classes}
            fields["label"] = keys
        return declared_fields({name: terse(keys) for name, keys in fields.items()})

    def revise(self, trained: Declaration) -> Declaration:
        """Leaves out fields whose columns are missing, because evaluation needs only the input."""
        revised: Declaration = {}
        for name, keys in trained.items():
            if not revised or all(map(self.rows.names.get, keys.wanted(name))):
                given = {key: getattr(self.option, key) for key in _REVISED.get(keys.kind, ())}
                revised[name] = replace(keys, **{k: v for k, v in given.items() if v is not None})
        return revised

    def dataset(self, fitted: Fitted) -> Any:
        samples = super().dataset(fitted)
        if self.option.fields is None and next(iter(samples.columns)) in self.rows.names.names:
            # The input is the first field, but a sample has its columns in their own order.
            order = map(self.rows.names.get, listed(self.option.columns) or self.rows.names.names)
            own = (name for name in order if name in samples.columns and name != "label")
            samples.columns = dict.fromkeys(own) | samples.columns
        return samples

    def column_use(self, fitted: Fitted) -> ColumnUse:
        use, format = super().column_use(fitted), self.rows.index.shards.format
        unstored = (SHARD, *(NAMING if format == "tar" else ()))
        return use._replace(left_out=[name for name in use.left_out if name not in unstored])

    def _worth_indexing(self, known: Declaration) -> WantedColumns:
        """The columns that may turn out to be a label, or to decide the split."""
        option, context = self.option, self.context
        labels = label_columns(known)
        if not known:
            labels = listed(option.label) or ([] if option.pack else ["cls", *LABEL_NAMES])
        return WantedColumns(
            frozenset(map(folded, (*labels, *context.reserved, *context.consulted)))
        )

    def _label(self) -> str | None:
        option, index = self.option, self.rows.index
        if option.pack:
            if option.label not in (None, "none"):
                raise ConfigError("The label of a pack is each next token.\nRemove dataset.label.")
            return None
        if option.label is not None:
            return choose_label(self.rows.names, option.label, self.context)
        kinds = index.layout.kinds
        named = [name for name in index.meta["classes"] if kinds.get(name) in SCALARS]
        names = Names(name for name, kind in kinds.items() if kind in (*SCALARS, "mixed"))
        usual = choose_label(names, None, self.context, option.input)
        return names.first("cls", usual, "json.label", *(named if len(named) == 1 else ()))


class Proposal:
    """Chooses the fields beside the label. `kept` has the kind of each column that they may use."""

    def __init__(
        self,
        rows: ShardRows,
        option: ShardsOptions,
        context: ReadContext,
        label: str | None,
        notes: list[str],
    ) -> None:
        self.rows, self.option, self.notes = rows, option, notes
        self.kinds = kinds = rows.index.layout.kinds
        self.label = label and rows.names.stored(rows.names.find("dataset.label", label))
        self.is_tar = rows.index.shards.format == "tar"
        names = Names(kinds)
        key = "input" if option.text is None else "text"
        wish = getattr(option, key)
        self.wish = None if wish is None else names.find(f"dataset.{key}", wish)
        self.declared = names.find_all("dataset.categorical", option.categorical, context)
        dropped = names.find_all("dataset.drop", option.drop, context)
        self.left_out = {self.label, rows.part_column, *dropped}
        self.reserved: set[str | None] = set()
        if option.columns is not None:
            offered = names.find_all("dataset.columns", option.columns, context)
        else:
            self.reserved = set(map(names.get, context.reserved))
            offered = [name for name in kinds if self._is_stored(name)]
        self.offered = [name for name in offered if name not in self.left_out]
        if option.tokenizer is not None:
            self.wish = self._text_column()
        # A split may group by the text itself, to keep duplicates together, so the text stays.
        self.left_out |= self.reserved - {names.get("text"), names.get("txt")}
        takes_nested = self.is_tar or option.columns is not None
        self.kept = {
            name: kinds[name]
            for name in self.offered
            if name not in self.left_out and (takes_nested or kinds[name] != "other")
        }
        self.kept |= {self.wish: kinds[self.wish]} if self.wish else {}

    def inputs(self) -> dict[str, GivenKeys]:
        option, images, arrays = self.option, self._of("image"), self._of(*_ARRAYS)
        if column := self._token_column():
            return self._tokens(column)
        found = self.wish or Names(images or arrays).first(*INPUT_NAMES, *images, *arrays)
        if found is None and option.columns is None and option.categorical is None:
            found = Names(self._of("text")).first(*_NO_CATEGORIES)
        if found is None and option.columns is None:
            self._refuse_conversations(self.offered)
        for key in _FOR_TOKENS:
            if getattr(option, key) is not None:
                raise ConfigError(
                    f"dataset.{key} is for tokens, and the shards have no column input_ids.\nName "
                    "the column of ids with dataset.input, or give a dataset.tokenizer for texts."
                )
        if found is None and not self.is_tar and self._of(*SCALARS) == list(self.kept):
            return {"features": self._features()}
        if not self.kept:
            raise self._nothing_left()
        found = found or next(iter(self.kept))
        self._refuse_categorical(found)
        if self.kinds[found] == "bytes":
            self.notes.append(
                f"The input {found} comes as undecoded bytes. For HDF5 or NIfTI, declare a field "
                "of the kind array. For video, decode it in a transform, or use dataset=custom."
            )
        fields = {name: self._as_stored(name) for name in (found, *self.kept)}
        if self.is_tar and self.label is not None and [found] == images:
            image = fields.pop(found) | {"column": found}
            return {"image": image} | (fields if option.columns is not None else {})
        return fields

    def _of(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kept.items() if kind in kinds]

    def _is_stored(self, name: str) -> bool:
        """Whether the column is stored as such, and not derived from a path or a tar's JSON."""
        is_derived = self.is_tar and (name in NAMING or name.startswith("json."))
        return not is_derived and name not in self.rows.index.layout.partitions

    def _as_stored(self, name: str) -> GivenKeys:
        if self.kinds[name] == "mixed" and self.option.columns is None:
            raise self.rows.index.mixed_fault(name)
        return stored_keys(self.kinds[name], vars(self.option))

    def _features(self) -> GivenKeys:
        names = list(self.kept)
        if self.option.columns is None:
            folders = self.rows.index.layout.partitions
            names += [name for name in folders if name not in (*self.left_out, SHARD)]
            for name in filter(self._is_id, list(names)):
                names.remove(name)
                note = f"The column {name} is an id, and a feature only in dataset.columns."
                self.notes.append(note)
        if not names:
            raise self._nothing_left()
        categorical = [name for name in self.declared if name in names]
        return {"kind": "features", "columns": names, "categorical": categorical or None}

    def _is_id(self, name: str) -> bool:
        def look(_: Draft) -> dict[str, bool]:
            return {"is_id": is_id(name, self.rows.head(name, _LOOKED_AT))}

        if name in self.declared or not ID_NAME.search(name):
            return False
        return bool(self.rows.remember("ids", {"column": name}, look).meta["is_id"])

    def _token_column(self) -> str | None:
        """The column of texts for a tokenizer, or of ready token ids; or None."""
        option, wish, lists = self.option, self.wish, self._of("integers")
        if option.tokenizer is not None:
            return wish
        column = Names([wish] if wish else lists).first(*TOKEN_NAMES)
        if column is None and (option.pack or option.vocab_size or option.text is not None):
            column = wish
        return column if column in lists and (wish or not self._of("image")) else None

    def _tokens(self, column: str) -> dict[str, GivenKeys]:
        option = self.option
        others = [name for name in self.kept if name != column and role_of(name) is None]
        lost = others if option.columns is not None else self._of("image")
        if lost:
            raise ConfigError(
                f"A sample would have only the tokens of {column}, and lose "
                f"{', '.join(lost[:10])}.\nDeclare them all in dataset.fields; or to learn from "
                f"the tokens alone, add {self._dropping(*lost)}"
            )
        self._refuse_categorical(column)
        marks, has_loss = None, False
        if option.tokenizer is None:
            unused = self.left_out | {"labels"} - set(self._of("integers"))
            lists = [n for n, kind in self.kinds.items() if kind not in SCALARS and n not in unused]
            is_masked = self.label is None and "loss" in map(role_of, lists)
            has_loss = is_masked or "labels" in lists
            marks = mark_names(lists, with_loss=bool(option.pack or has_loss))
        keys = {key: getattr(option, key) for key in ("tokenizer", "max_length")}
        keys |= {"vocab_size": option.vocab_size, "end_token": option.end_token, "marks": marks}
        name = "input_ids" if option.pack or has_loss else "tokens"
        keys |= {"model_inputs": False} if name == "input_ids" else {}
        return {name: {"kind": "text", "column": column, **keys}}

    def _text_column(self) -> str:
        """The column to tokenise: the one that is named, has a usual name, or is the only one."""
        column = self.wish
        if column is None:
            texts = [name for name in self.offered if self.kinds[name] in ("text", "mixed")]
            column = Names(texts).first(*TEXT_NAMES, "txt")
            refuse_text_pair(texts, column)
        if column is None:
            self._refuse_conversations(self.offered)
            others = [name for name in self.offered if name not in self.reserved]
            # If the split groups by a text column, the one remaining column may not be the text.
            if len(others) != 1 or self.reserved.intersection(texts):
                raise ConfigError(
                    f"No column of {show(self.option.path)} is named like a text.\nName it with "
                    f"dataset.text. {suggest('', list(self.kinds))}"
                )
            column = others[0]
        if self.kinds[column] != "text":
            self._refuse_conversations([column])
            raise ConfigError(
                f"dataset.tokenizer needs a column of text, and {column} does not have one in each "
                "row.\nName another with dataset.text, or remove dataset.tokenizer."
            )
        return column

    def _refuse_conversations(self, columns: list[str]) -> None:
        if name := Names(n for n in columns if self.kinds[n] == "other").first(*_CHAT_NAMES):
            # A field that is named after a column reads that one alone.
            field = "chat" if name.lower() in ("chosen", "prompt") else name
            raise ConfigError(
                f"The column {name} holds conversations.\nDeclare them, as with "
                f"'dataset.fields={{{field}:{{kind:chat,tokenizer:NAME}}}}'; or to learn from the "
                f"other columns, add {self._dropping(name)}"
            )

    def _refuse_categorical(self, input: str) -> None:
        if self.option.categorical is not None:
            raise ConfigError(
                f"dataset.categorical is for a table's features, but the input is {input}.\n"
                f"Remove it, or add {self._dropping(input)}"
            )

    def _dropping(self, *names: str) -> str:
        return list_override("dataset.drop", [*listed(self.option.drop), *names])

    def _nothing_left(self) -> ConfigError:
        return ConfigError(
            f"dataset.path={show(self.option.path)} has no column left to learn from, of "
            f"{list(self.kinds)[:10]}.\nCheck dataset.columns and dataset.drop."
        )


def stored_keys(kind: str, settings: Mapping[str, object]) -> GivenKeys:
    """The field that gives a column of this kind as it is. `settings` are the dataset's keys."""
    if kind == "image":
        return {"kind": "image"} | {key: settings.get(key) for key in _FOR_IMAGES}
    if kind in (*_ARRAYS, "integer", "float", "boolean"):
        return {"kind": "array", "dtype": _DTYPES.get(kind)}
    return {"kind": "raw", "collate": True, "fill": "" if kind in ("text", "date") else None}


def terse(keys: GivenKeys) -> GivenKeys:
    """The keys without those that are None."""
    return {key: value for key, value in keys.items() if value is not None}
