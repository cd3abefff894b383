"""Shows one training batch as the model gets it, for the pages of `trace` and `suspects`."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from datamod.aliases import Batch, Sample
from datamod.datasets.reader import Kind
from datamod.indices import Indices
from datamod.inspection.checks.batches import leaves
from datamod.inspection.checks.tokens import decoded_runs
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.curves import curves_of
from datamod.inspection.render.examples import rows_as_text
from datamod.inspection.render.pictures import pictures_in
from datamod.inspection.render.shown import Card, Drawn, Examples
from datamod.pipeline.data.dataset import SplitData

_PER_TOKEN = (Kind.TOKEN_LABELS, Kind.NEXT_TOKENS)


def batch_examples(inspected: Inspected, batch: Batch, rows: Indices) -> Examples:
    """Returns the batch as pictures, curves, decoded tokens or a table, whichever fits.

    `rows` are the indices that the loader drew for the batch. For packed data they number packs.
    """
    data, fields = inspected.data.regrouped, dict(leaves(batch))
    if pictures := pictures_in(inspected, [fields], rows, len(rows)):
        return pictures
    by_row = {name: field for name, field in fields.items() if _length(field) == len(rows)}
    if not by_row:  # samples were skipped, or the collate has joined them
        return Examples(rows=rows_as_text(data, ((row, {}) for row in rows.tolist())))
    samples = [
        (row, {name: field[at] for name, field in by_row.items()})
        for at, row in enumerate(rows.tolist())
    ]
    if curves := curves_of(inspected, samples):
        return curves
    names = data.field_name("input") or "", data.field_name("target") or ""
    is_language = names[1] in by_row and data.fields[names[1]].kind in _PER_TOKEN
    if is_language and by_row[names[0]].shape == by_row[names[1]].shape:
        cards = [_card(inspected.data, row, sample, *names) for row, sample in samples]
        return Examples(cards=cards, card_note="The batch's tokens, decoded.")
    return Examples(rows=rows_as_text(data, samples))


def _length(field: Batch) -> int | None:
    return len(field) if isinstance(field, list) or getattr(field, "ndim", None) else None


def _card(
    data: SplitData, row: int, sample: Mapping[str, Sample], tokens: str, labels: str
) -> Card:
    """Returns a row's decoded tokens. A pack has a panel for each sample, and one for padding."""
    ids, groups = as_array(sample[tokens]), data.regrouped.groups
    title, names, starts = f"Row {row:,}", [""], [0]
    if groups is not None:
        title = f"{groups.what.removesuffix('s').title()} {row:,}"
    if groups is not None and "position_ids" in sample:
        names = [f"Row {member:,}" for member in groups.rows_in(row).tolist()] + ["Padding"]
        starts = np.flatnonzero(as_array(sample["position_ids"]) == 0).tolist()[: len(names)]
    panels = {}
    for name, (start, stop) in zip(names, pairwise([*starts, len(ids)])):
        runs = decoded_runs(data, ids[start:stop], sample[labels][start:stop])
        panels[name] = [Drawn(text, None, "", is_trained) for text, is_trained in runs]
    return Card(title, panels)
