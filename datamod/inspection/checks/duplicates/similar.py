"""Finds near copies of images or texts in different splits, which leak into evaluation."""

import os
from itertools import combinations

import numpy as np

from datamod.config.urls import is_url
from datamod.datasets.similar.images import as_image
from datamod.datasets.similar.inputs import Input, RandomSamples, find_clusters
from datamod.indices import spread
from datamod.inspection.checks.overlap import Overlap, names_near_copies
from datamod.inspection.findings import CannotTell
from datamod.inspection.inspected import ColumnKey, Inspected
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.near_copies import compared_input

WHAT = "similar samples"
_MOST_ROWS, _MOST_IMAGE_BYTES, _MOST_TEXT_BYTES = 200_000, 256 << 20, 64 << 20
_SHOWN = 8  # the example pairs kept for each pair of splits


def similar_samples(inspected: Inspected, group: ColumnKey) -> list[Overlap]:
    """Returns, for each pair of splits, how many of the second's samples have a near copy.

    Samples that `identical_samples` has found are left out. `group` is the value of --group.
    """
    data, is_asked_for = inspected.data, names_near_copies(inspected, group)
    parts = data.members_or_self
    if data.is_stream or len(inspected.splits) < 2:
        return []
    with inspected.borrowed():
        inputs = list(filter(None, (compared_input(part.source) for part in parts)))
        if len(inputs) < len(parts) or len({each.is_image for each in inputs}) > 1:
            if is_asked_for:
                raise CannotTell("the samples have no image and no text")
            return []
        if not is_asked_for:
            if inputs[0].name != next(iter(parts[0].declared), inputs[0].name):
                return []  # the image or text is not the first field, and may well repeat
            _require_small(parts, inputs)
        # Each row's cluster, the pairs found near, and False for blank images or very short texts,
        # which repeat by chance.
        try:
            codes, links, is_telling = find_clusters(inputs)
        except RandomSamples:
            raise CannotTell("a row's sample differs from read to read") from None
    by, found = inputs[0].name or "the sample", []
    for first, second in combinations(inspected.splits, 2):
        one, other = inspected.rows[first], inspected.rows[second]
        rows = other[is_telling[other] & np.isin(codes[other], codes[one])]
        rows = np.setdiff1d(rows, inspected.twins.get((first, second), []))
        found.append({"of": "near copies", "by": by, "between": [first, second], "rows": len(rows)})
        if not len(rows):
            continue
        # Show each row beside a row that it is directly near, or else any row of its cluster.
        mates = np.zeros(len(codes), np.int64)
        mates[codes[one]] = one
        mates, is_direct = mates[codes], np.zeros(len(codes), bool)
        for own, mate in (links, links[::-1]):
            crosses = np.isin(mate, one)
            mates[own[crosses]], is_direct[own[crosses]] = mate[crosses], True
        shown = rows[is_direct[rows]] if is_direct[rows].any() else rows
        shown = shown[spread(len(shown), _SHOWN)].tolist()
        inspected.near_pairs += [{second: row, first: int(mates[row])} for row in shown]
        names = [inspected.name_of(row) for row in (shown[0], int(mates[shown[0]]))]
        inspected.log.finding(
            "similar_samples",
            f"{len(rows):,} of {second}'s {len(other):,} samples are near copies of one in "
            f"{first}, such as rows {names[0]} and {names[1]}. Compared: {by}.",
            "See some pairs with --html. Keep them on one side with split=group split.by=similar.",
        )
    return found


def _require_small(parts: list[SplitData], inputs: list[Input]) -> None:
    """Skips the check on large or remote data.

    Sampling would not help: a tenth of the rows holds only a hundredth of the pairs.
    """
    most = _MOST_IMAGE_BYTES if inputs[0].is_image else _MOST_TEXT_BYTES
    if sum(part.size for part in parts) > _MOST_ROWS or sum(map(_bytes, parts, inputs)) > most:
        raise CannotTell("the data is large or far away; to read all of it, give --group similar")


def _bytes(part: SplitData, compared: Input) -> float:
    """Estimates how many bytes must be read; infinity for remote files."""
    if files := [*map(str, part.reader.files), *(part.reader.row_files() or ())]:
        if any(map(is_url, files)):
            return np.inf
        return sum(os.path.getsize(file) for file in set(files) if os.path.isfile(file))
    value = part.samples.sample.get(compared.name, "")
    image = as_image(value)
    return part.size * (len(image.tobytes()) if image else len(value))
