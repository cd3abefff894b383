"""Identical samples on both sides of a split."""

import os
from contextlib import suppress
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from datamod.datasets.fields import named_values
from datamod.datasets.images.source import ImageFolderSource
from datamod.datasets.texts.source import TextSource
from datamod.inspection.findings import CannotTell
from datamod.inspection.hashing import as_array, hash_file, hash_rows, hash_value, mix
from datamod.inspection.overlap import Overlap
from datamod.inspection.subject import SCANNED_BYTES, Subject, blocks
from datamod.layout import columns_of
from datamod.orders import Indices, permutation
from datamod.ragged import Ragged

WHAT = "identical samples"
READ_SAMPLES, _READ_SECONDS = 20_000, 3.0
_COMMON_IN_TEXT = 0.02  # short sentences recur in any corpus
_PROBED_ROWS, _PROBED_VALUES = 256, 512


class Hashes(NamedTuple):
    rows: Indices
    values: np.ndarray


def identical_samples(subject: Subject) -> list[Overlap]:
    if len(subject.splits) < 2:
        raise CannotTell("there is only one split")
    source = subject.factory.files.source if subject.factory.files else None
    if isinstance(source, ImageFolderSource):
        fields, parts = None, _by_split(subject, _of_files(subject, source._paths))
    else:
        fields = _inputs(subject)
        parts = (_of_arrays if subject.columns else _of_samples)(subject, fields)
    found = []
    by = "file contents" if fields is None else ", ".join(fields) or "the sample"
    for first, second in combinations(subject.splits, 2):
        one, other = parts[first], parts[second]
        twins = np.flatnonzero(np.isin(other.values, one.values))
        found.append({"of": "samples", "by": by, "between": [first, second], "rows": len(twins)})
        if not len(twins):
            continue
        pair = one.rows[np.argmax(one.values == other.values[twins[0]])], other.rows[twins[0]]
        names = [repr(source.readable(r)["path"]) if source and not fields else r for r in pair]
        total = len(subject.rows.get(second, other.rows))
        message = (
            f"{len(twins):,} of {second}'s {total:,} samples are identical to one in {first}, such "
            f"as rows {names[1]} and {names[0]}. Compared: {by}."
        )
        share = len(twins) / (total if fields is None else len(other.rows))
        if excuse := fields and _excuse(subject, fields, first, one, share):
            subject.log.remark("equal_samples", f"{message} {excuse}")
        else:
            way_out = "Remove the copies, or keep them on one side with split=group."
            subject.log.finding("identical_samples", message, way_out)
    return found


def _inputs(subject: Subject) -> list[str]:
    """Not the label. Beside arrays, single values other than floats are mostly ids and paths."""
    with subject.borrowed():
        sample, sequences = subject.data.fields.sample, subject.data.fields.sequences
    sequences += [name for name, value in sample.items() if hasattr(value, "getbands")]
    others = [name for name in sample if not subject.is_label(name)]
    named = getattr(subject.settings.dataset, "input", None)
    chosen = [name for name in others if named is not None and f"{name}.".startswith(f"{named}.")]
    if chosen or not (arrays := [name for name in others if name in sequences]):
        return chosen or others or list(sample)
    arrays = [name for name in arrays if not _is_id(subject, name, sample[name])] or arrays
    return [name for name in others if name in arrays or _is_float(sample[name])]


def _is_float(value: Any) -> bool:
    is_numeric = isinstance(value, float | np.generic | np.ndarray | torch.Tensor)
    return is_numeric and as_array(value).dtype.kind == "f"


def _is_id(subject: Subject, name: str, value: Any) -> bool:
    """An array of one whole number, which no other row has."""
    if _is_text(subject, name, value) or _is_float(value) or as_array(value).size != 1:
        return False
    read = subject.samples(*_source_of(subject, "train"), _PROBED_ROWS, 1.0)
    hashes = [hash_value(named_values(sample).get(name)) for _, sample in read]
    return len(set(hashes)) == len(hashes)


def _by_split(subject: Subject, hashes: Hashes) -> dict[str, Hashes]:
    inside = {split: np.isin(hashes.rows, rows) for split, rows in subject.rows.items()}
    return {split: Hashes(hashes.rows[mask], hashes.values[mask]) for split, mask in inside.items()}


def _of_arrays(subject: Subject, fields: list[str]) -> dict[str, Hashes]:
    columns: list[Any] = [subject.columns[name] for name in fields]
    if subject.factory.files and isinstance(source := subject.factory.files.source, TextSource):
        # Before the vocabulary, which makes texts equal that differ in rare words only.
        columns = [columns_of(Ragged.from_flat(source._codes, source._lengths))]
    rows = subject.scanned_rows(WHAT, sum(column.row_bytes for column in columns))
    values = np.zeros(len(rows), np.uint64)
    for column in columns:
        hashed = [hash_rows(column.take(block)) for block in blocks(rows, column.row_bytes)]
        values = mix(values) + np.concatenate(hashed)
    return _by_split(subject, Hashes(rows, values))


def _of_files(subject: Subject, paths: Any) -> Hashes:
    """Only a file that is as long as one in another split is read."""
    sizes = np.full(len(paths), -1)
    for row, path in enumerate(paths):
        with suppress(OSError):  # it is reported when it is decoded
            sizes[row] = os.stat(path).st_size
    lengths, splits = np.unique(
        np.concatenate([np.unique(sizes[rows]) for rows in subject.rows.values()]),
        return_counts=True,
    )
    alike = np.flatnonzero(np.isin(sizes, lengths[(splits > 1) & (lengths > 0)]))
    alike = alike[np.argsort(sizes[alike], kind="stable")]
    rows = alike[(sizes[alike] + 16384).cumsum() <= SCANNED_BYTES]  # opening one has its cost too
    if len(rows) < len(alike):
        subject.log.gap(
            WHAT,
            f"Partial: {len(rows):,} of the {len(alike):,} files that may be copies were read.",
        )
    return Hashes(rows, np.array([hash_file(paths[row]) for row in rows], np.uint64))


def _of_samples(subject: Subject, fields: list[str]) -> dict[str, Hashes]:
    def hashes(dataset: Any, rows: Indices | None) -> dict[int, int]:
        read = subject.samples(dataset, rows, READ_SAMPLES, _READ_SECONDS / len(subject.splits))
        return {row: hash_value([*map(named_values(each).get, fields)]) for row, each in read}

    parts = {}
    for split in subject.splits:
        dataset, rows = _source_of(subject, split)
        # Random crops hide copies, and make different images equal where they are blank.
        if rows is not None and hashes(dataset, rows[:8]) != hashes(dataset, rows[:8][::-1]):
            raise CannotTell("a row's sample differs from read to read, so copies would too")
        hashed = hashes(dataset, rows)
        parts[split] = Hashes(np.array([*hashed], int), np.array([*hashed.values()], np.uint64))
    read = sum(len(part.rows) for part in parts.values())
    if subject.data.is_stream:
        subject.log.gap(WHAT, f"Partial: the streams' first {read:,} samples were compared.")
    elif read < (total := sum(map(len, subject.rows.values()))):
        subject.log.gap(
            WHAT, f"Partial: {read:,} of {total:,} samples were compared, as each has to be read."
        )
    return parts


def _source_of(subject: Subject, split: str) -> tuple[Any, Indices | None]:
    """The split before any transform, in an order of which any start is a fair sample."""
    if subject.data.is_stream:
        return subject.data.parts[split], None
    rows = subject.rows[split]
    return subject.data.dataset, rows[permutation(len(rows), 0)[:READ_SAMPLES]]


def _excuse(subject: Subject, fields: list[str], split: str, hashes: Hashes, share: float) -> str:
    """Why `share` of the rows may have a twin among `hashes` without having been copied."""
    read = subject.samples(*_source_of(subject, split), _PROBED_ROWS, 1.0)
    samples = [[named_values(sample).get(name) for name in fields] for _, sample in read]
    distinct = list({tuple(t for value in each for t in _traits(value)) for each in samples})
    is_text = any(_is_text(subject, name, value) for name, value in zip(fields, samples[0]))
    if is_text and share < _COMMON_IN_TEXT:
        return "So few are usual in text."
    few_kinds = 5 * len(np.unique(hashes.values)) <= len(hashes.values) and len(distinct[0]) < 8
    few_kinds = few_kinds and _are_combinations(distinct)
    if few_kinds or len(hashes.values) * _chance_of_a_match(distinct) >= share / 10:
        return "The samples can take few values, so chance explains that."
    return ""


def _are_combinations(distinct: list[tuple[Any, ...]]) -> bool:
    """Of a few values at each place. Copied measurements have as many values as samples."""
    varying = [count for place in zip_longest(*distinct) if (count := len(set(place))) > 1]
    return len(varying) < 2 or 2 * max(varying) <= len(distinct)


def _is_text(subject: Subject, name: str, value: Any) -> bool:
    return isinstance(value, str | list) or name in subject.data.fields.ragged


def _traits(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "getbands"):
        flat = as_array(value).reshape(-1)
        return list(map(repr, flat[:: len(flat) // _PROBED_VALUES + 1].tolist()))
    items = value.split() if isinstance(value, str) else value
    return list(map(hash_value, items[:_PROBED_VALUES] if isinstance(items, list) else [items]))


def _chance_of_a_match(samples: list[tuple[Any, ...]]) -> float:
    """That two unrelated samples are equal, from how often they agree at each place."""
    if (count := len(samples)) < 2:
        return 0.0
    chance = 1.0
    for place in range(max(map(len, samples))):
        values = [str(each[place]) if place < len(each) else "" for each in samples]
        counts = np.unique(values, return_counts=True)[1]
        chance *= (counts * (counts - 1)).sum() / (count * (count - 1))
    return float(chance ** (2 / 3))  # allows for places that depend on each other
