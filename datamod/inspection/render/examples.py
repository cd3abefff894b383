"""Gathers a few training samples for the HTML page."""

from collections.abc import Iterable, Mapping

import numpy as np

from datamod.aliases import Sample
from datamod.datasets.ready.scan import named_values
from datamod.epoch.plan import Epoch
from datamod.indices import Indices
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.curves import gather_curves
from datamod.inspection.render.panels import gather_cards, gather_pairs, in_short
from datamod.inspection.render.pictures import PICTURES, gather_pictures
from datamod.inspection.render.shown import Examples
from datamod.pipeline.data.dataset import SplitData
from datamod.sources.ragged import spans

_ROWS, _GROUPS = 10, 4  # the most table rows, and groups of batch_sampler=grouped, to show
_CELL = 300  # the most characters in a table cell


def gather_examples(inspected: Inspected, epoch: Epoch | None) -> Examples:
    """Returns an epoch's first training samples, and the pairs of near copies that were found."""
    return _first_samples(inspected, epoch)._replace(pairs=gather_pairs(inspected))


def _first_samples(inspected: Inspected, epoch: Epoch | None) -> Examples:
    positions = None
    if not inspected.data.is_stream:
        first = epoch.rows if epoch is not None and len(epoch.rows) else np.arange(PICTURES)
        positions = first[first < len(inspected.factory.numbers("train"))][:PICTURES]
        if epoch is not None and len(epoch.rows) and inspected.batch_groups is not None:
            positions = _of_several_groups(inspected.batch_groups.codes, epoch)
    cards = gather_cards(inspected, positions)
    if cards and inspected.data.input.kind != "image":
        return Examples(cards=cards)
    if pictures := gather_pictures(inspected, positions):
        return pictures._replace(cards=cards)
    note = "The first training samples of an epoch."
    return gather_curves(inspected, positions) or Examples((), _rows(inspected, positions), note)


def _of_several_groups(codes: Indices, epoch: Epoch) -> Indices:
    """Returns the first rows of the first batch of each of the epoch's first few groups."""
    starts = epoch.starts
    steps = np.sort(np.unique(codes[epoch.rows[starts]], return_index=True)[1])[:_GROUPS]
    return epoch.rows[spans(starts[steps], np.minimum(epoch.sizes[steps], PICTURES // len(steps)))]


def _rows(inspected: Inspected, positions: Indices | None) -> list[dict[str, str]]:
    data = inspected.data.regrouped
    read = inspected.samples(inspected.factory.view("train"), positions, _ROWS, 1.0)
    numbered = (
        (at if positions is None else int(data.rows["train"][at]), named_values(sample))
        for at, sample in read
    )
    return rows_as_text(data, numbered)


def rows_as_text(
    data: SplitData, samples: Iterable[tuple[int, Mapping[str, Sample]]]
) -> list[dict[str, str]]:
    """Returns a line of table cells for each (row, fields) pair."""
    vocabulary = data.input_state.get("vocabulary") if data.declared else None
    known, lines = ["<pad>", "<unknown>", *(vocabulary or ())], []
    for row, fields in samples:
        cells = dict(data.reader.readable(row))
        if data.input.kind != "table":
            cells |= {n or "sample": in_short(v) for n, v in fields.items() if n not in cells}
        if vocabulary and (tokens := fields.get(data.field_name("input") or "")) is not None:
            ids = as_array(tokens).reshape(-1)[:_CELL].tolist()
            if all(isinstance(id, int) and 0 <= id < len(known) for id in ids):
                cells["tokens"] = " ".join(known[id] for id in ids)
        lines.append({"#": str(row)} | {name: _cut(text) for name, text in cells.items()})
    data.reader.release()  # frees any file text that `readable` loaded
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _CELL else text[:_CELL] + "…"
