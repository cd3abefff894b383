"""`Field`, the base of every kind in dataset.fields. `ComposedReader` opens and uses them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from datamod.aliases import State
from datamod.config.schema.base import FieldName, FieldOptions
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Entry
from datamod.datasets.reader import FieldSpec, ReadContext
from datamod.datasets.rows.base import Rows, Unusable
from datamod.datasets.samples import SampleColumn
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices

if TYPE_CHECKING:
    from datamod.datasets.tables.io.sheet import Sheet

Keys = TypeVar("Keys", bound=FieldOptions)


@dataclass(frozen=True)
class FieldContext:
    """What a field is opened with, beside its own keys."""

    name: str  # the field's name in the batch
    rows: Rows
    run: ReadContext
    saved: State | None = None  # what a checkpoint has fitted to this field
    is_preset: bool = False  # the field comes from keys such as dataset.size, not dataset.fields
    caches: bool = False  # dataset.cache
    packing: PackingOptions | None = None  # the dataset's keys, if dataset.pack is set
    earlier: Mapping[str, "Field[Any]"] = field(default_factory=dict)  # the fields before it

    @property
    def packs(self) -> bool:
        return self.packing is not None

    def key(self, name: str, in_preset: str | None = None) -> str:
        """One of the field's keys as the user would write it, for messages."""
        if self.is_preset:
            return f"dataset.{in_preset or name}"
        return f"dataset.fields.{self.name}.{name}"

    @contextmanager
    def own_keys(self, keys: Mapping[str, str]) -> Iterator[None]:
        """Rewords errors that name dataset.KEY to name the field's key, which `keys` maps it to."""
        try:
            yield
        except ConfigError as error:
            if not self.is_preset:
                named = rf"dataset\.({'|'.join(keys)})\b"
                error.args = (re.sub(named, lambda key: self.key(keys[key[1]]), str(error)),)
            raise


class Field(ABC, Generic[Keys]):
    """Makes one field of the samples from some columns, wherever the rows are stored.

    It works in steps, because fitting must wait for the split:

        field = ImageField(options, context)       # finds its columns, and any unusable rows
        state = field.fit([field.observe(train)])  # skipped if a checkpoint gave `context.saved`
        values = field.values(state)
    """

    columns: list[str]  # all the columns that it reads
    targets: Sequence[str] = ()  # the columns that a model learns to predict
    left_out: Sequence[str] = ()  # the columns that it only checks, and that are in no sample
    unusable: Sequence[Unusable] = ()
    corrected = False  # as `DatasetReader.corrected`
    learns_inputs = False  # `fit` decides how an input is encoded, so a model needs its own state

    def __init__(self, options: Keys, context: FieldContext) -> None:
        self.worker_safe = True  # also covers all that the field holds, such as a tokenizer
        self.options, self.context = options, context
        self.name, self.rows = context.name, context.rows
        self.notes: list[str] = []
        self.columns = [self.rows.names.find(context.key("column"), n) for n in self.wanted()]

    def wanted(self) -> Sequence[FieldName]:
        """Its columns as the user has named them."""
        return self.options.wanted(self.name)

    def observe(self, train: Indices) -> object:
        """Collects what `fit` needs to know of the training rows."""
        return None

    def fit(self, observed: Sequence[Any]) -> State:
        """The state, from what was observed in one dataset or in each part of a mixture."""
        return {}

    @abstractmethod
    def values(self, state: State) -> Mapping[str, SampleColumn]:
        """The columns that it adds to the samples. Most fields add one, under their own name."""

    @abstractmethod
    def specs(self, state: State) -> dict[str, FieldSpec]:
        """A spec for each of the `values`."""

    def summary(self, state: State, parts: Parts) -> list[dict[str, Any]]:
        """As `DatasetReader.summary`."""
        return []


class ParsedField(Field[Keys]):
    """A field whose values are computed for many rows at once, as a `rows.base.Encoder`."""

    @property
    @abstractmethod
    def identity(self) -> object: ...

    @abstractmethod
    def parse(self, cells: "Sheet") -> Entry: ...

    @abstractmethod
    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]: ...

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        return self.rows.encoded(self, state)
