"""`Mixture`: several datasets ("parts"), concatenated and presented to loaders as one."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np

from datamod.aliases import Cell
from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.datasets.reader import Fitted
from datamod.datasets.ready.labels import Classes
from datamod.datasets.ready.part_classes import renumbered_classes
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.source import ReadySource, Source
from datamod.pipeline.mixture.fields import require_one_input, require_one_kind
from datamod.pipeline.mixture.joined import Joined, join
from datamod.pipeline.mixture.record import MixtureRecord
from datamod.pipeline.mixture.splits import JointSplit

Part = TypeVar("Part")
T = TypeVar("T")


class Mixture(SplitData):
    """The concatenated rows of its `members`. Sequence packing is done within each member."""

    record: MixtureRecord | None

    def __init__(
        self,
        settings: Settings,
        members: Mapping[str, SplitData],
        splits: JointSplit,
        record: MixtureRecord | None,
    ) -> None:
        reader, first = join(members), next(iter(members.values())).source
        kind = Source if record else _ReadyParts
        source = kind(reader, settings.dataset, first.context, first.scanning)
        super().__init__(source, self._joined_rows)
        self.members, self.record = members, record
        self.member_samplers = {name: own.sampler for name, own in settings.parts.items()}
        self._settings, self._splits, self._spans = settings, splits, reader.spans
        self._build()

    def assign(self, split: str, rows: Indices) -> None:
        for part, span in zip(self.members.values(), self._spans.values()):
            part.assign(split, rows[(rows >= span.start) & (rows < span.stop)] - span.start)
        super().assign(split, rows)

    @property
    def is_corrected(self) -> bool:
        return any(part.is_corrected for part in self.members.values()) or bool(self._splits.moved)

    @property
    def input_state(self) -> Fitted:
        return next(iter(self.members.values())).input_state

    @property
    def notes(self) -> list[str]:
        notes = [f"{name}: {note}" for name, part in self.members.items() for note in part.notes]
        if self.record is None and all(p.option.num_classes != 0 for p in self.members.values()):
            notes += renumbered_classes({name: part.dataset for name, part in self.members.items()})
        return notes if self.is_restored else notes + self._splits.notes

    def columns_in_words(self) -> list[str]:
        own = of_each(self.members, SplitData.columns_in_words)
        return [f"{line} (in {name})" for name, lines in own.items() for line in lines]

    def require_rows_to_train_on(self) -> None:
        of_each(self.members, SplitData.require_rows_to_train_on)

    def _joined_rows(self) -> Parts:
        starts = [span.start for span in self._spans.values()]
        own = of_each(self.members, lambda part: part.rows).values()
        return {
            split: np.concatenate([np.asarray(rows[split]) + at for rows, at in zip(own, starts)])
            for split in PARTS
        }

    def _regroup(self) -> SplitData:
        regrouped = of_each(self.members, lambda part: part.regrouped)
        require_one_input({name: part.fields for name, part in regrouped.items()})
        require_one_kind(regrouped, self.source.context.resizes)
        if regrouped == self.members:
            return self
        return Mixture(self._settings, regrouped, self._splits, self.record)


class _ReadyParts(ReadySource):
    """The source of a mixture of dataset objects that the user gave."""

    reader: Joined

    @cached_property
    def classes(self) -> Classes | None:
        """The union of the parts' classes, which each part may know without a scan."""
        found = of_each(self.reader.members, lambda part: part.source.classes).values()
        if len(own := list(filter(None, found))) < len(found):
            return None
        values = all_classes([each.values for each in own])
        places = {value: place for place, value in enumerate(values)}
        codes = np.zeros(self.size, np.int64)
        for each, span in zip(own, self.reader.spans.values()):
            renumbered = np.array([places[value] for value in each.values])[each.codes]
            codes[span.start :][: len(renumbered)] = renumbered  # test labels may be unread
        self.has_found_classes = True
        return Classes(codes, values)


def of_each(parts: Mapping[str, Part], ask: Callable[[Part], T]) -> dict[str, T]:
    """Calls `ask` on each part. An error that it raises names the part."""
    answers = {}
    for name, part in parts.items():
        with naming_the_part(name):
            answers[name] = ask(part)
    return answers


def require_comparable_classes(own: Mapping[str, list[Cell]]) -> None:
    """Raises if one part's classes are names and another part's are numbers."""
    by_kind = {isinstance(classes[0], str): name for name, classes in own.items()}
    if len(by_kind) > 1:
        named, numbered = by_kind[True], by_kind[False]
        clash = (
            f"the part {named} names its classes, such as {own[named][0]!r}, but {numbered} "
            f"numbers them, such as {own[numbered][0]!r}"
        )
        raise ConfigError(conflict(clash, "Write the labels of all parts alike"))


def all_classes(own: list[list[Cell]]) -> list[Cell]:
    """The union of the parts' classes. It is sorted, unless all parts have the same list."""
    if all(each == own[0] for each in own):
        return own[0]
    return sorted(set().union(*own), key=lambda value: (isinstance(value, str), value))
