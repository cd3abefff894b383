"""Checks the splits: their sizes and classes, and the rows, groups and times that they share."""

from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils import data

from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, as_indices, length_of
from datamod.inspection.findings import CannotTell, Facts, abbreviate, override
from datamod.inspection.inspected import ColumnKey, Inspected
from datamod.pipeline.near_copies import means_near_copies
from datamod.pipeline.split import as_times
from datamod.randomness.object_walk import walk
from datamod.sources.wrappers import reads_like

Overlap = Facts  # has the keys `of`, `by`, `between`, and `rows` (a count in the later split)
Bases = dict[int, tuple[int, Any]]  # by id(): an underlying dataset's row offset, and the dataset


def describe_splits(inspected: Inspected) -> Facts:
    """Returns each split's size and class counts, and reports classes that a split lacks."""
    counts = {split: inspected.class_counts(rows) for split, rows in inspected.rows.items()}
    if (trained := counts.get("train")) is not None:
        for split in inspected.splits[1:]:
            if (held := counts[split]) is not None:
                _compare_classes(inspected, split, trained, held)
            else:
                inspected.log.gap(
                    f"classes of {split}",
                    "Skipped: its labels are not read, so a class that train lacks is not found.",
                )
    return {
        split: {"rows": length_of(inspected.factory.view(split)), "classes": counts.get(split)}
        for split in inspected.splits
    }


def _compare_classes(inspected: Inspected, split: str, trained: Indices, held: Indices) -> None:
    names = np.array(inspected.class_names, object)
    if unknown := names[(trained == 0) & (held > 0)].tolist():
        way_out = "Use split=holdout with split.stratify=true, or merge or remove those classes."
        if inspected.guesses_label:
            way_out += f" If field {inspected.label!r} is not the label, set dataset.label."
        inspected.log.finding(
            "class_not_in_train",
            f"{split} has classes that no training row has: {abbreviate(unknown)}.",
            way_out,
        )
    if untested := names[(trained > 0) & (held == 0)].tolist():
        inspected.log.remark(
            "class_not_evaluated",
            f"{split} has no rows of the classes {abbreviate(untested)}.",
            f"Raise split.{split}, or stratify the split.",
        )


def shared_rows(inspected: Inspected) -> list[Overlap]:
    """Returns how many rows each pair of splits shares, as Subsets of one dataset may."""
    if inspected.data.is_stream:
        raise CannotTell("a stream has no row numbers")
    bases: Bases = {}
    origins, found = _origins(inspected.data.dataset, bases), []
    starts = [start for start, _ in bases.values()]
    used = {
        split: set(np.unique(np.searchsorted(starts, origins[rows], "right") - 1).tolist())
        for split, rows in inspected.rows.items()
    }
    related = _related([dataset for _, dataset in bases.values()])
    for first, second in combinations(inspected.splits, 2):
        count = int(np.isin(origins[inspected.rows[second]], origins[inspected.rows[first]]).sum())
        sides = ((each & used[first], each & used[second]) for each in related)
        if is_hidden := any(one and other and len(one | other) > 1 for one, other in sides):
            inspected.log.gap(
                "shared rows",
                f"Partial: {first} and {second} read one dataset through a wrapper, which hides "
                "the rows that they take.",
            )
        known = None if is_hidden and not count else count
        found.append({"of": "rows", "by": None, "between": [first, second], "rows": known})
        if count:
            inspected.log.finding(
                "shared_rows",
                f"{count:,} rows of {second} are also rows of {first}.",
                "Give each part its own indices, or give one dataset and let split cut it.",
            )
    return found


def _origins(dataset: Any, bases: Bases) -> Indices:
    """Returns an id for each row, equal for rows that are the same row of an underlying dataset."""
    if reads_like(dataset, data.Subset) and (rows := as_indices(dataset.indices)) is not None:
        return _origins(dataset.dataset, bases)[rows]
    if reads_like(dataset, data.ConcatDataset):
        return np.concatenate([_origins(part, bases) for part in dataset.datasets])
    if id(dataset) not in bases:
        start, last = next(reversed(bases.values()), (0, ()))
        bases[id(dataset)] = start + len(last), dataset
    return bases[id(dataset)][0] + np.arange(len(dataset))


def _related(datasets: list[object]) -> list[set[int]]:
    """Returns the sets of indices into `datasets` that are, or wrap, the same dataset."""
    holders: dict[int, set[int]] = {}
    for place, dataset in enumerate(datasets):
        held = [each for _, each in walk(dataset, "") if issubclass(type(each), data.Dataset)]
        under = [each.dataset for each in held if isinstance(each, data.Subset)]
        for each in (dataset, *held, *under):
            holders.setdefault(id(each), set()).add(place)
    return [places for places in holders.values() if len(places) > 1]


def names_near_copies(inspected: Inspected, named: ColumnKey) -> bool:
    """Returns whether the group `named` stands for clusters of near copies, and not a column."""
    parts = inspected.data.members_or_self
    return any(means_near_copies(named, part.source) for part in parts)


def shared_groups(inspected: Inspected, named: ColumnKey) -> list[Overlap]:
    """Returns, for each pair of splits, how many of the second's rows have a group of the first."""
    by = getattr(inspected.settings.split, "by", None) if named is None else named
    if names_near_copies(inspected, by):  # see duplicates/similar.py
        return []
    name, values, parts = _column(inspected, "group", named, ("group", "kfold", "hash"))
    codes, found = _codes(values), []
    for first, second in combinations(parts, 2):
        shared = parts[second][np.isin(codes[parts[second]], codes[parts[first]])]
        found.append({"of": "groups", "by": name, "between": [first, second], "rows": len(shared)})
        if len(shared):
            inspected.log.finding(
                "shared_groups",
                f"{len(np.unique(codes[shared])):,} groups of {name!r}, such as "
                f"{str(values[shared[0]])!r}, are in both {first} and {second}. They hold "
                f"{len(shared):,} of {second}'s {len(parts[second]):,} rows.",
                f"Use split=group {override('split.by', name)}.",
            )
    return found


def shared_time(inspected: Inspected, named: ColumnKey) -> list[Overlap]:
    """Returns how many rows of each held-out split are earlier than the latest training row."""
    name, values, parts = _column(inspected, "time", named, ("time",))
    known = np.concatenate(list(parts.values()))
    # Rows without a time borrow one, so that the whole column can be parsed.
    filled = np.full(len(values), known[0])
    filled[known] = known
    times, found = as_times("--time", values[filled]), []
    for split in [each for each in parts if each != "train" and "train" in parts]:
        latest, held = times[parts["train"]].max(), times[parts[split]]
        count = int((held < latest).sum())
        found.append({"of": "time", "by": name, "between": ["train", split], "rows": count})
        if count:
            inspected.log.finding(
                "shared_time",
                f"{count:,} of {split}'s {len(held):,} rows are earlier than training rows: by "
                f"{name!r} it starts at {_moment(held.min())}, and train ends at "
                f"{_moment(latest)}.",
                f"Use split=time {override('split.by', name)}.",
            )
    return found


def _column(
    inspected: Inspected, kind: str, named: ColumnKey, splitters: tuple[str, ...]
) -> tuple[str, np.ndarray, Parts]:
    """Returns the column's name and values, and each split's rows that have a value."""
    split, key = inspected.settings.split, f"--{kind}"
    by = split.by if named is None and split.name in splitters else named
    if by is None:
        raise CannotTell(f"no column is named; if the data has one, give {key} COLUMN")
    if inspected.data.is_stream:
        raise ConfigError(f"{key}={by} needs rows, and the dataset is a stream.\nRemove it.")
    is_name = isinstance(by, str | int)
    with inspected.borrowed():
        values = inspected.data.source.column_with_gaps(key, by, whole=named is not None)
    if values.ndim != 1:
        raise ConfigError(
            f"{key}={by} has the shape {values.shape}.\nName a column with one value for each row."
        )
    has_value = np.zeros(len(inspected.data.dataset), bool)
    has_value[: len(values)] = (values == values) & (values != None)  # noqa: E711  (elementwise)
    parts = {split: rows[has_value[rows]] for split, rows in inspected.rows.items()}
    if lacking := sum(map(len, inspected.rows.values())) - sum(map(len, parts.values())):
        inspected.log.gap(f"shared {kind}", f"Partial: {lacking:,} rows have no value to compare.")
    if not (parts := {split: rows for split, rows in parts.items() if len(rows)}):
        raise CannotTell("no row has a value")
    return str(by) if is_name else "the given values", values, parts


def _codes(values: np.ndarray) -> Indices:
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    try:
        texts = pa.array(values, pa.large_string())
    except (pa.ArrowException, UnicodeError):
        return _codes(values.astype(str))
    return np.asarray(texts.dictionary_encode().indices.fill_null(-1))


def _moment(value: np.generic) -> str:
    return str(np.datetime_as_string(value, "auto") if isinstance(value, np.datetime64) else value)
