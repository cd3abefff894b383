"""split.by=similar: keeps near-duplicate images or texts in one split, so that they do not leak."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.column_names import Names
from datamod.datasets.ready import offered
from datamod.datasets.sizes import require_memory
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.pipeline.data.source import Source

if TYPE_CHECKING:
    from datamod.datasets.similar.inputs import Input

SIMILAR = "similar"
_ROW_BYTES = 1500  # approximate memory per row during clustering


def means_near_copies(by: object, source: Source) -> bool:
    """Whether split.by is "similar", and the data has no column of that name."""
    if not isinstance(by, str) or by != SIMILAR or source.is_stream:
        return False
    reader, samples = source.reader, source.samples
    if Names([*reader.columns, *reader.column_names]).get(by):
        return False
    return not samples or (not samples.has(by) and offered.attribute(samples.dataset, by) is None)


def splits_by_near_copies(options: Any, source: Source) -> bool:
    return options.name in ("group", "kfold") and means_near_copies(options.by, source)


def compared_input(source: Source) -> "Input | None":
    """The images or texts that are compared, or None if the samples have neither."""
    from datamod.datasets.similar.inputs import input_of  # imports pyarrow and Pillow

    return input_of(source.reader, source.samples, source.scanner)


def cluster(sources: Sequence[Source]) -> None:
    """Sets each source's `clusters` of near-duplicates, which are found across all sources."""
    from datamod.datasets.similar.inputs import find_clusters

    inputs = list(filter(None, map(compared_input, sources)))
    if len(inputs) < len(sources) or len({each.is_image for each in inputs}) > 1:
        raise ConfigError(
            "split.by=similar compares images or texts, and the samples do not all have one or the "
            "other.\nDeclare such a field in dataset.fields, or name a column in split.by."
        )
    ends = np.cumsum([source.size for source in sources])
    require_memory(_ROW_BYTES * int(ends[-1]), "split.by=similar", "Use split=hash.")
    codes = find_clusters(inputs).codes
    sizes = np.bincount(codes)
    for source, compared, own in zip(sources, inputs, np.split(codes, ends[:-1])):
        source.clusters = own
        source.split_notes.append(
            f"{np.sum(sizes[own] > 1):,} of {len(own):,} rows have a near copy, and the largest "
            f"cluster has {sizes[own].max():,}. Compared: {compared.name or 'the sample'}."
        )


def on_one_side(splits: Sequence[tuple[Source, Parts]]) -> list[Parts]:
    """The splits, with each cluster kept in only one of them. Its other rows are dropped.

    A held-out part that the dataset itself provides has priority, then test, val and train.
    """
    best = np.zeros(sum(source.size for source, _ in splits), np.int8)
    for is_own in (False, True):
        for side, part in enumerate(PARTS):
            for source, rows in splits:
                if side and is_own == bool(len(source.own_rows[part])):
                    best[source.clusters[np.asarray(rows[part])]] = side
    kept: list[Parts] = []
    for source, rows in splits:
        kept.append({})
        for side, part in enumerate(PARTS):
            own = np.asarray(rows[part])
            kept[-1][part] = left = own[best[source.clusters[own]] == side]
            if len(own) and not len(left):
                raise ConfigError(
                    f"With split.by=similar, every row of {part} is a near copy of a row in "
                    "another split.\nCheck that the parts of the data are different files."
                )
            if len(left) < len(own):
                source.split_notes.append(
                    f"{len(own) - len(left):,} of {len(own):,} rows of {part} are left out, as "
                    "they are near copies of rows in another split."
                )
    return kept
