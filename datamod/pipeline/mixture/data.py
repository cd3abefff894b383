"""A mixture as the rest of the pipeline sees it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.datasets.labels import Classes
from datamod.datasets.part_classes import renumbered_classes
from datamod.datasets.reader import ReadContext
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.pipeline.dataset import Data
from datamod.pipeline.mixture.fields import require_one_input, require_one_kind
from datamod.pipeline.mixture.joined import join
from datamod.pipeline.mixture.record import MixtureRecord
from datamod.pipeline.mixture.splits import JointSplit


class Mixture(Data):
    """Its rows are those of its `members`, end to end, and so are its packs."""

    def __init__(
        self,
        settings: Settings,
        members: Mapping[str, Data],
        splits: JointSplit,
        record: MixtureRecord | None,
        context: ReadContext,
        scanning: dict[str, Any],
    ) -> None:
        reader = join(members)
        super().__init__(settings, context, record, attrgetter("own_rows"), scanning, reader)
        self.members, self.spans, self.of_parts = members, reader.spans, settings.parts
        self._splits, self._record = splits, record
        self.build()

    @property
    def is_corrected(self) -> bool:
        return any(part.is_corrected for part in self.members.values()) or bool(self._splits.moved)

    @property
    def own_rows(self) -> Parts:
        return self.rows

    @cached_property
    def rows(self) -> Parts:
        starts = [span.start for span in self.spans.values()]
        own = self._of_each(attrgetter("rows")).values()
        return {
            split: np.concatenate([np.asarray(rows[split]) + at for rows, at in zip(own, starts)])
            for split in PARTS
        }

    def assign(self, split: str, rows: Indices) -> None:
        for part, span in zip(self.members.values(), self.spans.values()):
            part.assign(split, rows[(rows >= span.start) & (rows < span.stop)] - span.start)
        for name in ("rows", "drawn"):
            vars(self).pop(name, None)

    @cached_property
    def drawn(self) -> Data:
        drawn = self._of_each(attrgetter("drawn"))
        require_one_input({name: part.fields for name, part in drawn.items()})
        require_one_kind(drawn, self._context.resizes)
        if drawn == self.members:
            return self
        return Mixture(self._settings, drawn, self._splits, self._record, *self.conditions)

    @cached_property
    def classes(self) -> Classes | None:
        """Ready-made parts each know their own, perhaps without a scan."""
        own = list(filter(None, self._of_each(attrgetter("classes")).values()))
        if len(own) < len(self.members):
            return None
        values = all_classes([each.values for each in own])
        places = {value: place for place, value in enumerate(values)}
        codes = np.zeros(self.size, np.int64)
        for each, span in zip(own, self.spans.values()):  # a test part's labels may not be read
            codes[span.start :][: len(each.codes)] = np.array([places[v] for v in each.values])[
                each.codes
            ]
        return Classes(codes, values)

    @property
    def notes(self) -> list[str]:
        notes = [f"{name}: {note}" for name, part in self.members.items() for note in part.notes]
        if self.record is None and all(p.option.num_classes != 0 for p in self.members.values()):
            notes += renumbered_classes({name: part.dataset for name, part in self.members.items()})
        return notes if self.is_restored else notes + self._splits.notes

    def columns_in_words(self) -> list[str]:
        own = self._of_each(Data.columns_in_words)
        return [f"{line} (in {name})" for name, lines in own.items() for line in lines]

    def require_rows_to_train_on(self) -> None:
        self._of_each(Data.require_rows_to_train_on)

    def training_tokens(self, name: str) -> Indices | None:
        """The real tokens in each of that part's training rows; None unless it has tokens."""
        part = self.members[name]
        if part.input.kind != "tokens":
            return None
        rows, field = np.asarray(part.rows["train"]), part.field_name("input") or ""
        if (tokens := getattr(part.reader, "tokens", None)) is not None:
            return tokens[rows]  # type: ignore[no-any-return]
        if field in part.samples.ragged:
            return part.samples.longest("sampler.shares", [field])[rows]
        return np.full(len(rows), len(part.samples.sample[field]))

    def _of_each(self, ask: Callable[[Data], Any]) -> dict[str, Any]:
        answers = {}
        for name, part in self.members.items():
            with naming_the_part(name):
                answers[name] = ask(part)
        return answers


def require_comparable_classes(own: Mapping[str, list[Any]]) -> None:
    """`own` are each part's classes. Nothing says which name a number stands for."""
    by_kind = {isinstance(classes[0], str): name for name, classes in own.items()}
    if len(by_kind) > 1:
        named, numbered = by_kind[True], by_kind[False]
        clash = (
            f"the part {named} names its classes, such as {own[named][0]!r}, but {numbered} "
            f"numbers them, such as {own[numbered][0]!r}"
        )
        raise ConfigError(conflict(clash, "Write the labels of all parts alike"))


def all_classes(own: list[list[Any]]) -> list[Any]:
    if all(each == own[0] for each in own):
        return own[0]
    return sorted(set().union(*own), key=lambda value: (isinstance(value, str), value))
