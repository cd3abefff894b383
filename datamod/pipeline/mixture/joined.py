"""The reader of a mixture, which concatenates the readers of its datasets ("parts")."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from datamod.aliases import Cell, Sample
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, RowPlace
from datamod.datasets.regrouping.groups import Groups
from datamod.epoch.splits import PARTS, Parts
from datamod.indices import Indices, end_to_end
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.mixture.fields import shared_fields
from datamod.sources.views import Transformed


class Joined(DatasetReader):
    """A reader of the rows of all `members`. `spans` maps each member to its range of rows."""

    size: int
    uses_cache = True  # each part caches its own samples

    def __init__(self, members: Mapping[str, SplitData]) -> None:
        self.members = members
        self.spans = spans = end_to_end({name: part.size for name, part in members.items()})
        self.size = sum(map(len, spans.values()))
        self.sets = {f"{split}/{name}": span for split in PARTS for name, span in spans.items()}
        self._readers = readers = [part.reader for part in members.values()]
        if all(each := [reader.labels for reader in readers]):
            labels = list(filter(None, each))
            missing = [own.missing + span.start for own, span in zip(labels, spans.values())]
            values = np.concatenate([own.values for own in labels])
            self.labels = replace(labels[0], values=values, missing=np.concatenate(missing))
        dropped = (np.asarray(r.dropped, int) + s.start for r, s in zip(readers, spans.values()))
        self.dropped = np.concatenate(list(dropped))
        self.target_classes = readers[0].target_classes
        self.cuts_files = any(reader.cuts_files for reader in readers)
        if cuts := [reader.truncation for reader in readers if reader.truncation]:
            self.truncation = _totals(cuts) | {"max_length": max(c["max_length"] for c in cuts)}

    def dataset(self, fitted: Fitted) -> Any:
        """All samples. Chats drop their labels if mixed with a corpus, which has none unpacked."""
        parts = self.members.values()
        has_corpus = any(part.fields.keys() == {"input_ids"} for part in parts)
        return ConcatDataset(
            Transformed(part.dataset, _only_ids)
            if has_corpus and "labels" in part.fields
            else part.dataset
            for part in parts
        )

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return shared_fields(self.members)

    def column(self, key: str, name: str) -> np.ndarray:
        return np.concatenate(
            [part.source.column(key, name, whole=True) for part in self.members.values()]
        )

    def release(self) -> None:
        for reader in self._readers:
            reader.release()

    def readable(self, row: int) -> dict[str, str]:
        name, span = next((name, span) for name, span in self.spans.items() if row < span.stop)
        return {"part": name, **self.members[name].reader.readable(row - span.start)}

    def places(self) -> dict[str, Sequence[Cell]]:
        own = [reader.places() for reader in self._readers]
        sizes = list(map(len, self.spans.values()))
        return {"part": np.repeat(list(self.spans), sizes).tolist()} | {
            key: [place for each, size in zip(own, sizes) for place in each.get(key, [""] * size)]
            for key in dict.fromkeys(chain(*own))
        }

    def places_of(self, rows: Indices) -> list[RowPlace]:
        found: dict[int, RowPlace] = {}
        for name, span in self.spans.items():
            if len(own := rows[(rows >= span.start) & (rows < span.stop)]):
                places = self.members[name].reader.places_of(own - span.start)
                found |= {row: {"part": name} | place for row, place in zip(own.tolist(), places)}
        return [found[row] for row in rows.tolist()]

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        return [
            line | {"name": f"{name}: {line['name']}"}
            for name, part in self.members.items()
            for line in part.reader.summary(part.fitted, {s: part.rows[s] for s in parts})
        ]

    def decode(self, ids: list[int]) -> str | None:
        return next(filter(None, (reader.decode(ids) for reader in self._readers)), None)

    def row_files(self) -> Sequence[str] | None:
        listed = [reader.row_files() for reader in self._readers]
        return None if None in listed else list(chain(*filter(None, listed)))

    def require_every_row(self) -> None:
        for reader in self._readers:
            reader.require_every_row()


class JoinedGroups(Joined, Groups):
    """The reader of parts that are all packs, or all windows."""

    def __init__(self, members: Mapping[str, SplitData], groups: Sequence[Groups]) -> None:
        Joined.__init__(self, members)
        self._groups = groups
        self.what, self.tokens = groups[0].what, np.concatenate([each.tokens for each in groups])
        by_split = {s: [each.counts[s] for each in groups if s in each.counts] for s in PARTS}
        self.counts = {split: _totals(counts) for split, counts in by_split.items() if counts}
        for total in self.counts.values():
            if "waste" in total:
                total["waste"] = total["padding"] / (total["padding"] + total["tokens"])

    def rows_in(self, row: int) -> Indices:
        first = 0  # the part's first row in the mixture, before packing
        for groups, span in zip(self._groups, self.spans.values()):
            if row in span:
                return first + groups.rows_in(row - span.start)
            first += groups.source_size
        raise IndexError(row)


def join(members: Mapping[str, SplitData]) -> Joined:
    groups = [part.groups for part in members.values() if part.groups]
    return JoinedGroups(members, groups) if len(groups) == len(members) else Joined(members)


def _only_ids(sample: Sample) -> Sample:
    return {"input_ids": sample["input_ids"]}


def _totals(counts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    for each in counts:
        totals.update(each)
    return dict(totals)
