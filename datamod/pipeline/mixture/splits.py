"""Splits a mixture's datasets ("parts") so that shared groups, keys and files do not leak."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.config.schema.base import ColumnRef
from datamod.datasets.index_files import load_split
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices, end_to_end
from datamod.pipeline.data.exclusions import excluded_rows
from datamod.pipeline.data.filters import filtered, is_own_data, without
from datamod.pipeline.data.source import Source
from datamod.pipeline.data.steps import Opened
from datamod.pipeline.mixture.cutoffs import with_one_cutoff
from datamod.pipeline.mixture.shared_files import rows_of_shared_files
from datamod.pipeline.near_copies import cluster, on_one_side, splits_by_near_copies
from datamod.pipeline.split import group_name, make_split

Units = dict[str, tuple[Indices, np.ndarray]]  # by part: some rows, and the unit of each
_NOWHERE = -1  # the side of a row that is in no split


class JointSplit:
    """The splits of all parts, made to agree so that no part trains on what another holds out.

    Each part is split alone first. A row's *side* is train, val or test. A *unit* must stay on one
    side: a group, a cluster of near-duplicates, or a row of a shared file. One part decides a
    unit's side, and the other parts' rows follow. The deciding part is one whose files or settings
    declare the side, or else the first that splits by a column, or else the first.
    """

    def __init__(self, settings: Settings, opened: Mapping[str, Opened]) -> None:
        self._settings, self._opened = settings, opened
        self._parts = {name: part.source for name, part in opened.items()}
        self._options = {name: own.split for name, own in settings.parts.items()}
        self.moved: dict[str, int] = {}  # how many rows of a part have changed sides

    def of(self, name: str) -> Parts:
        """The rows of each split of one part."""
        return self._rows[name]

    @property
    def notes(self) -> list[str]:
        return [
            f"{name}: {count:,} rows are on another side of the split than they would be alone, "
            "as the parts share a file, a group or a time."
            for name, count in self.moved.items()
        ]

    @cached_property
    def _rows(self) -> dict[str, Parts]:
        similar = [n for n, p in self._parts.items() if splits_by_near_copies(self._options[n], p)]
        if similar:
            cluster(list(self._parts.values()))
        rows, first_row = {}, 0
        for name, part in self._parts.items():
            with naming_the_part(name):
                rows[name] = self._alone(name, part, first_row)
            first_row += part.size
        for name, option in with_one_cutoff(self._settings, self._parts).items():
            with naming_the_part(name):
                alone, rows[name] = rows[name], make_split(option, self._parts[name])
            size = self._parts[name].size
            if count := np.count_nonzero(_sides(alone, size) != _sides(rows[name], size)):
                self.moved[name] = int(count)
        keys = {name: _key_of(option) for name, option in self._options.items()}
        ranked = sorted(rows, key=lambda name: keys[name] is None)
        named = {name: key for name, key in keys.items() if name not in similar}
        for units in (self._clusters(similar), self._shared_files(rows), self._shared_keys(named)):
            if len(units) > 1:
                rows |= self._reconciled({n: units[n] for n in ranked if n in units}, rows)
        if similar:
            rows = dict(zip(rows, on_one_side([(self._parts[n], rows[n]) for n in rows])))
        return self._filtered(rows)

    def _clusters(self, names: list[str]) -> Units:
        """Clusters of near-duplicates as units, except clusters with a row in a held-out file."""
        parts = self._parts.values() if names else ()
        held = np.concatenate([[], *(part.clusters[_held_out_by_files(part)] for part in parts)])
        free = {n: np.flatnonzero(~np.isin(self._parts[n].clusters, held)) for n in names}
        return {name: (own, self._parts[name].clusters[own]) for name, own in free.items()}

    def _filtered(self, rows: Mapping[str, Parts]) -> dict[str, Parts]:
        """Applies each part's filters, and the mixture's dataset.exclude, which spans them all."""
        spans = end_to_end({name: part.size for name, part in self._parts.items()})
        given, kept = self._settings.dataset.exclude, {}
        excluded = None if given is None else excluded_rows(given, self._parts.values())
        for name, span in spans.items():
            source, record = self._opened[name]
            with naming_the_part(name):
                kept[name] = filtered(rows[name], source, record)
                if excluded is not None and is_own_data(record):
                    kept[name] = without(kept[name], excluded - span.start)
        return kept

    def _alone(self, name: str, part: Source, first_row: int) -> Parts:
        option = self._options[name]
        if option is not self._settings.split or option.name != "given" or option.path is None:
            return make_split(option, part)
        # A run's split.npz numbers the rows of all parts.
        total = sum(each.size for each in self._parts.values())
        own = {split: rows - first_row for split, rows in load_split(option.path, total).items()}
        return part.only_usable({s: r[(r >= 0) & (r < part.size)] for s, r in own.items()})

    def _shared_keys(self, keys: Mapping[str, ColumnRef | None]) -> Units:
        from datamod.datasets.shards.keys import as_text  # imports pyarrow

        keyed = {name: self._parts[name] for name, key in keys.items() if key is not None}
        if len(keyed) < 2 or self._hash_alike(keyed):
            return {}
        units = {}
        for name, part in keyed.items():
            with naming_the_part(name):
                column = part.column("split.by", keys[name], whole=True)
            names = [group_name(as_text(value)) for value in column.tolist()]
            units[name] = np.arange(part.size), np.array(names)
        return units

    def _hash_alike(self, parts: Mapping[str, Source]) -> bool:
        """Whether all use split=hash alike, so that equal keys already fall on one side."""
        options = [self._options[name] for name in parts]
        if any(option.name != "hash" for option in options):
            return False
        has_own = any(_held_out_by_files(part).size for part in parts.values())
        return len({(each.seed, each.val, each.test) for each in options}) == 1 and not has_own

    def _shared_files(self, rows: Mapping[str, Parts]) -> Units:
        """The rows of files that several parts read, each as a unit."""
        if not any(len(own["val"]) or len(own["test"]) for own in rows.values()):
            return {}
        numbers, units = defaultdict(list), defaultdict(list)
        readers = {name: part.reader for name, part in self._parts.items()}
        for file, holders in enumerate(rows_of_shared_files(readers)):
            for name, own in holders.items():
                numbers[name].append(own)
                # A unit's id has the file in its high bits, and the row in its low bits.
                units[name].append(np.arange(len(own)) + (file << 40))
        return {n: (np.concatenate(numbers[n]), np.concatenate(units[n])) for n in numbers}

    def _reconciled(self, units: Units, rows: Mapping[str, Parts]) -> dict[str, Parts]:
        """The new splits of the parts in which rows must follow their unit to another side."""
        sides = {name: _sides(rows[name], self._parts[name].size) for name in units}
        now = np.concatenate([sides[name][own] for name, (own, _) in units.items()])
        is_fixed = np.concatenate([self._is_declared(n, own) for n, (own, _) in units.items()])
        owners = np.repeat(np.arange(len(units)), [len(own) for own, _ in units.values()])
        codes = np.unique(np.concatenate([each for _, each in units.values()]), return_inverse=True)
        wanted = _agreed(codes[1], owners, now, is_fixed)
        changed = {}
        for owner, (name, (own, _)) in enumerate(units.items()):
            if count := int(np.count_nonzero((wanted != now)[owners == owner])):
                self._require_movable(name)
                self.moved[name] = self.moved.get(name, 0) + count
                sides[name][own] = wanted[owners == owner]
                if not (sides[name] == 0).any():
                    raise ConfigError(
                        f"Other parts hold out the files or groups of all rows of {name}, so it "
                        "has none to train on.\nRemove that part."
                    )
                changed[name] = {s: np.flatnonzero(sides[name] == n) for n, s in enumerate(PARTS)}
        return changed

    def _is_declared(self, name: str, rows: Indices) -> np.ndarray:
        is_given = self._options[name].name == "given"
        return is_given | np.isin(rows, _held_out_by_files(self._parts[name]))

    def _require_movable(self, name: str) -> None:
        option = self._options[name]
        is_in_time = option.name == "time" or self._parts[name].reader.timeline is not None
        if is_in_time and _key_of(option) is None:
            clash = (
                f"the part {name} is split in time, and shares a file with a part that holds out "
                "other rows of it"
            )
            raise ConfigError(conflict(clash, "Give the file to one part, or split both alike"))


def _agreed(units: Indices, owners: Indices, sides: np.ndarray, is_fixed: np.ndarray) -> np.ndarray:
    """Each row's new side: the side of the deciding row of its unit, unless it must stay."""
    is_held_out = is_fixed & (sides > 0)
    order = np.lexsort((~is_fixed, ~is_held_out, sides == _NOWHERE, units))
    deciding = order[np.unique(units[order], return_index=True)[1]][units]
    stays = is_fixed | (sides == _NOWHERE) | (owners == owners[deciding])
    return np.where(stays, sides, sides[deciding])


def _sides(rows: Parts, size: int) -> np.ndarray:
    """For each row, the index of its split in PARTS."""
    sides = np.full(size, _NOWHERE, np.int8)
    for side, split in enumerate(PARTS):
        sides[np.asarray(rows[split])] = side
    return sides


def _key_of(option: Any) -> ColumnRef | None:
    """The column whose values a split keeps together."""
    return option.by if option.name in ("group", "kfold", "hash") else None


def _held_out_by_files(part: Source) -> Indices:
    return np.concatenate([np.asarray(part.own_rows[split]) for split in PARTS[1:]])
