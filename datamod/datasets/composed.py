"""`ComposedReader`, the base of most built-in readers, which joins `Rows` to `Field`s."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from datamod.aliases import Cell, State
from datamod.config.fields import Declaration, as_keys, declared_fields, field_class
from datamod.config.schema.base import FieldOptions
from datamod.datasets.column_names import listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields.base import Field, FieldContext
from datamod.datasets.fields.traits import (
    HasFiles,
    HasLabels,
    HasManyClasses,
    HasRawValues,
    HasTokens,
)
from datamod.datasets.identity import checksums
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, RowPlace
from datamod.datasets.rows.base import Rows, Unusable
from datamod.datasets.samples import SampleColumn
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.sources.ragged import Ragged

Trait = TypeVar("Trait")
_EXTRAS = ("number", "raw")  # kinds that are neither input nor target, such as a weight or an id
# A field's keys that only say where something is, and so may differ from a checkpoint's.
LOCATING_KEYS = ("column", "root", "tokenizer", "processor", "template")


class ComposedReader(DatasetReader):
    """A reader whose samples are made by fields from the columns of some `Rows`.

    A subclass, called a preset, opens the rows and proposes fields in case dataset.fields declares
    none. `declared` has each field's options, and `opened` the field itself. What is fitted has the
    form `{"rows": state, "fields": {name: {"keys": options, "state": state}}}`.
    """

    size: int
    uses_cache = True
    learns_inputs = False
    _is_corrected = False

    def open_rows(self, saved: State | None) -> Rows:
        """Opens the dataset's rows. `saved` is what `Rows.fit` returned for a checkpoint."""
        raise NotImplementedError

    def propose(self) -> Declaration:
        """The fields that the dataset's other keys and the usual names of columns suggest."""
        raise NotImplementedError

    def revise(self, trained: Declaration) -> Declaration:
        """A checkpoint's fields, adjusted to the present files, such as to a renamed column."""
        return trained

    def __init__(self, option: Any, context: ReadContext) -> None:
        self.option, self.context = option, context
        self.own_notes: list[str] = []  # notes for the user on what the preset has guessed
        self.rows = self.open_rows(context.fitted and context.fitted["rows"])
        self.size, self.parts = self.rows.size, self.rows.parts
        self.column_names = self.rows.names.names
        self.declared = self._declaration()
        self.opened: dict[str, Field[Any]] = {}
        for name, options in self.declared.items():
            self._open(name, options)
        self._take_traits()
        self._refuse_labels_as_features()
        self.faulty = [each for each in self._unusable() if each.fault and not context.skips]
        if self.faulty and not (option.where or option.exclude):  # a filter may drop the rows
            raise ConfigError(self.faulty[0].fault)
        dropped = [each.rows for each in self._unusable()]
        self.dropped = np.unique(np.concatenate(dropped)) if dropped else ()

    def _declaration(self) -> Declaration:
        given = declared_fields(self.option.fields)
        if self.context.fitted is None:
            declared = given or self.propose()
            return declared | self._kept(declared)
        saved = self.context.fitted["fields"]
        trained = declared_fields({name: each["keys"] for name, each in saved.items()})
        _require_as_trained(given, trained)
        declared = trained | given if given else self.revise(trained)
        return declared | self._kept(declared)

    def _kept(self, declared: Declaration) -> Declaration:
        """The fields that dataset.keep adds: `number` for numbers, and otherwise `raw`."""
        if not (names := self.rows.names.find_all("dataset.keep", self.option.keep, self.context)):
            return {}
        from datamod.datasets.fields.kept import LONG_NUMBERS, kept_keys  # imports pyarrow

        kept: dict[str, object] = {}
        for name in names:
            field = declared.get(name)
            if field and (
                field.kind not in _EXTRAS or self.rows.names.get(field.wanted(name)[0]) != name
            ):
                raise ConfigError(
                    f"dataset.keep names {name}, which is a field of the batch already.\n"
                    "Remove it, or declare it under another name in dataset.fields."
                )
            if field is None or field.kind == "number":  # new files may need a wider dtype
                keys = kept_keys(self.rows, name)
                kept |= {name: keys} if field is None or keys == LONG_NUMBERS else {}
        return declared_fields(kept)

    def _open(self, name: str, options: FieldOptions) -> None:
        saved = (self.context.fitted or {}).get("fields", {}).get(name)
        context = FieldContext(
            name,
            self.rows,
            self.context.of_field(name),
            saved=saved and saved["state"],
            is_preset=self.option.fields is None,
            caches=self.option.cache,
            packing=self.option if getattr(self.option, "pack", None) else None,
            earlier=dict(self.opened),
        )
        kind = field_class(options)
        is_extra = options.kind in _EXTRAS and bool(self.opened)
        may_be_absent = options.is_target or is_extra  # in files to predict on
        with context.own_keys({"root": "root"}), self.rewording_errors(name, options):
            if saved is None or not may_be_absent:
                self.opened[name] = kind(options, context)
            elif all(self.rows.names.get(column) for column in options.wanted(name)):
                with self.context.reading_labels(self.own_notes):
                    self.opened[name] = kind(options, context)

    @contextmanager
    def rewording_errors(self, name: str, options: FieldOptions) -> Iterator[None]:
        """Rewrites errors to suggest the field's keys if the dataset lacks dataset=table's keys."""
        try:
            yield
        except ConfigError as error:
            if self.option.fields and not hasattr(self.option, "missing"):
                key, known = f"dataset.fields.{name}", listed(getattr(options, "categorical", None))
                own = f"'{key}.categorical=[{''.join(f'{each},' for each in known)}\\1]'"
                text = re.sub(
                    r"'dataset\.categorical=\[(.*)\]'",
                    f"{key}.as_written=true" if options.kind == "label" else own,
                    re.sub(r"\n.*add: 'dataset\.missing=.*", "", str(error)),
                )
                error.args = (text,)
            raise

    def _refuse_labels_as_features(self) -> None:
        targets = {column for field in self.opened.values() for column in field.targets}
        for field in self.opened.values():
            if field.options.kind == "features" and (both := targets & {*field.columns}):
                raise ConfigError(
                    f"The column {min(both)} is a label and a feature, so a model would be given "
                    f"its answer.\nRemove it from {field.context.key('columns')}."
                )

    def error_of(self, unusable: Unusable, row: int) -> ConfigError:
        """The error to raise for an unusable `row` that no filter has left out."""
        return ConfigError(
            unusable.fault
            if row == unusable.rows[0]
            else f"Some rows {unusable.reason}, such as {self.rows.where(row)}.\n"
            "Mend them, or drop them with loader.on_error=skip."
        )

    def _take_traits(self) -> None:
        if label := self.first(HasLabels):
            self.labels, self.guesses_classes = label.labels, label.guesses_classes
        else:
            self.guesses_classes = False
        if target := self.first(HasManyClasses):
            self.target_classes = target.target_classes
        if tokens := self.first(HasTokens):
            self.truncation = tokens.truncation
        if files := self.first(HasFiles):
            self.cuts_files = files.cuts_files
        self.files = self.rows.files

    def first(self, trait: type[Trait] | Any) -> Trait | None:
        """The first field that satisfies a protocol of `fields.traits`, or None."""
        return next((each for each in self.opened.values() if isinstance(each, trait)), None)

    def _unusable(self) -> list[Unusable]:
        found = chain(self.rows.unusable, *(field.unusable for field in self.opened.values()))
        return [each for each in found if len(each.rows)]

    @property
    def corrected(self) -> bool:
        """Whether release 0.1 misread these files. `Rows` may detect that only during the split."""
        return self._is_corrected or self.rows.corrected

    @corrected.setter
    def corrected(self, value: bool) -> None:
        self._is_corrected = value

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        dropped = [
            f"{len(each.rows):,} of {self.size:,} rows {each.reason} and are dropped, such as "
            f"{self.rows.where(int(each.rows[0]))}."
            for each in self._unusable()
        ]
        of_fields = chain(*(field.notes for field in self.opened.values()))
        return list(dict.fromkeys([*self.rows.notes, *self.own_notes, *of_fields, *dropped]))

    def fit(self, train: Indices) -> Fitted:
        return self.fit_together([(self, train)])[0]

    @staticmethod
    def fit_together(parts: Sequence[tuple["ComposedReader", Indices]]) -> list[Fitted]:
        """Fits several readers, each given with its training rows.

        Fields of the same name and kind get one state, from the training rows of all.
        """
        alike: dict[tuple[str, str], list[tuple[Field[Any], object]]] = defaultdict(list)
        for reader, train in parts:
            for name, field in reader.opened.items():
                alike[name, field.options.kind].append((field, field.observe(train)))
        states = {}
        for key, fields in alike.items():
            with parts[0][0].rewording_errors(key[0], (first := fields[0][0]).options):
                states[key] = first.fit([observed for _, observed in fields])
        return [
            {
                "rows": reader.rows.fit(),
                "fields": {
                    name: {
                        "keys": as_keys(field.options),
                        "state": states[name, field.options.kind],
                    }
                    for name, field in reader.opened.items()
                },
            }
            for reader, _ in parts
        ]

    def _states(self, fitted: Fitted) -> Iterator[tuple[Field[Any], State]]:
        """Each field with its state, which is empty for a column that only this run keeps."""
        for name, field in self.opened.items():
            yield field, fitted["fields"].get(name, {}).get("state", {})

    def dataset(self, fitted: Fitted) -> Any:
        columns: dict[str, SampleColumn] = {}
        for field, state in self._states(fitted):
            values = field.values(state)
            if twice := [name for name in values if name in columns]:
                raise ConfigError(f"Two of dataset.fields give {twice[0]}.\nRename one of them.")
            columns.update(values)
            self.learns_inputs |= field.learns_inputs
            self.corrected |= field.corrected
        self._fitted = fitted
        dataset = self.rows.dataset(columns)
        self.release()  # the split is made, and the raw cells take more memory than the arrays
        return dataset

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        specs: dict[str, FieldSpec] = {}
        for field, state in self._states(fitted):
            own = field.specs(state)
            name = next(iter(own))
            if (
                self.option.fields
                and own[name].role == "other"
                and field.options.kind not in _EXTRAS
            ):
                # Declared fields can be several inputs.
                own[name] = own[name]._replace(role="input")
            specs |= own
        first = next(name for name, spec in specs.items() if spec.role != "target")
        return specs | {first: specs[first]._replace(role="input")}

    def regrouped(self, fitted: Fitted, rows: Parts) -> DatasetReader | None:
        if not getattr(self.option, "pack", None):
            return None
        (field, state), *others = self._states(fitted)
        if others or not isinstance(field, HasTokens):
            raise ConfigError(
                "dataset.pack joins the tokens of several rows, so it needs one text or chat field "
                f"alone, but the samples have {', '.join(self.opened)}.\nRemove the other fields "
                "and dataset.keep, or dataset.pack."
            )
        spec = next(iter(self.fields(fitted).values()))
        return self.rows.packed(field, state, spec, rows, self.option)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        targets = [name for field in self.opened.values() for name in field.targets]
        kept = set(map(self.rows.names.get, listed(self.option.keep)))
        used = dict.fromkeys(
            name
            for field in self.opened.values()
            if not (field.name in kept and field.options.kind in _EXTRAS)
            for name in field.columns
            if name not in field.left_out
        )
        return ColumnUse.of(self.column_names, (n for n in used if n not in targets), targets)

    def fingerprint(self) -> Iterator[bytes]:
        yield from self.rows.fingerprint()
        for field in self.opened.values():
            if isinstance(field, HasFiles) and field.paths is not None:
                yield from checksums(field.paths)

    def column(self, key: str, name: str) -> np.ndarray:
        if name == "length" and not self.rows.names.get(name) and (tokens := self.first(HasTokens)):
            return tokens.lengths()
        return self.rows.column(key, name)

    @property
    def tokens(self) -> Indices | None:
        """The number of tokens in each row, or None if no field has tokens."""
        return field.lengths() if (field := self.first(HasTokens)) else None

    def release(self) -> None:
        self.rows.release()

    def readable(self, row: int) -> dict[str, str]:
        return self.rows.readable(row)

    def places(self) -> dict[str, Sequence[Cell]]:
        return self.rows.places()

    def places_of(self, rows: Indices) -> list[RowPlace]:
        return self.rows.places_of(rows) or super().places_of(rows)

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        return list(chain(*(field.summary(state, parts) for field, state in self._states(fitted))))

    def decode(self, ids: list[int]) -> str | None:
        for field, state in self._states(self._fitted):
            if isinstance(field, HasTokens):
                return field.decode(ids, state)
        return None

    def row_files(self) -> Sequence[str] | None:
        field = next(iter(self.opened.values()))
        return field.paths if isinstance(field, HasFiles) else None

    def raw_inputs(self) -> np.ndarray | Ragged | None:
        field = next(iter(self.opened.values()))
        return field.raw_values() if isinstance(field, HasRawValues) else None

    def require_every_row(self) -> None:
        for fault in filter(None, (each.fault for each in self._unusable())):
            raise ConfigError(f"{fault.splitlines()[0]}\nPrediction needs every row; remove it.")


def _require_as_trained(given: Declaration, trained: Declaration) -> None:
    for name, options in given.items():
        now, then = (
            {key: value for key, value in as_keys(each).items() if key not in LOCATING_KEYS}
            for each in (options, trained.get(name, options))
        )
        if now != then or (name not in trained and options.kind not in _EXTRAS):
            fitted = show(then) if name in trained else f"only {', '.join(trained)}"
            raise ConfigError(
                f"dataset.fields.{name}={show(now)}, but the checkpoint was fitted with {fitted}.\n"
                "Remove dataset.fields, or start a new run without dataset.fitted and ckpt_path."
            )
