"""Messages that tell the user whether the labels were read as classes or regression targets."""

import numpy as np

from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.indices import Indices

_AT_ONCE = 1 << 18  # rows read at a time


def distinct_values(values: np.ndarray, rows: Indices) -> np.ndarray:
    """The values in `rows`, deduplicated chunk by chunk to save memory, so some may repeat."""
    starts = range(0, max(len(rows), 1), _AT_ONCE)
    return np.concatenate([np.unique(values[rows[at : at + _AT_ONCE]]) for at in starts])


def _several_note(several: MultiLabelInfo, values: np.ndarray) -> str:
    if not several.multilabel:
        return f"The label is {len(several.names):,} quantities, as its columns are not all 0 or 1."
    counts = values.sum(0)
    ends = (f"{several.names[at]} ({counts[at]:,.0f})" for at in (counts.argmax(), counts.argmin()))
    return (
        f"The label is multi-label, with {len(counts):,} classes; their rows range from "
        f"{' to '.join(ends)}, and {(values.sum(1) == 0).sum():,} rows have none."
    )


def notes_on_kind(labels: Labels, is_usable: np.ndarray | None) -> list[str]:
    """Messages on what the label was guessed to be: classes, a regression target or multi-label."""
    labelled = slice(None) if is_usable is None else is_usable
    if labels.several:
        return [_several_note(labels.several, labels.values[labelled])]
    start = "The label's whole numbers are taken as"
    if labels.classes:
        if type(labels.classes[0]) is not int:
            return []
        count = len(labels.classes)
        return [f"{start} {count:,} classes; dataset.num_classes=0 makes them a quantity."]
    values = labels.values[labelled]
    if values.ndim != 1 or (values != values.round()).any():
        return []
    return [f"{start} a quantity; dataset.num_classes={len(np.unique(values))} makes them classes."]
