"""Gathers a few training samples for the HTML page."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamod.datasets.ready.scan import named_values
from datamod.epoch.plan import Epoch
from datamod.indices import Indices
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.curves import Curves, gather_curves
from datamod.inspection.render.panels import Card, gather_cards, gather_pairs, in_short
from datamod.inspection.render.pictures import PICTURES, Picture, gather_pictures
from datamod.pipeline.data.dataset import SplitData
from datamod.sources.ragged import spans

_ROWS, _GROUPS = 10, 4
_CELL = 300  # characters


class Examples(NamedTuple):
    """The samples that a page shows, as pictures, table rows, curves or cards."""

    pictures: list[Picture]
    rows: list[dict[str, str]]
    note: str
    legend: Mapping[str, str] = {}
    curves: Sequence[Curves] = ()
    cards: Sequence[Card] = ()
    card_note: str = "Training samples before any transform."
    pairs: Sequence[Card] = ()  # near copies across the splits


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
        return Examples([], [], "", cards=cards)
    if gallery := gather_pictures(inspected, positions):
        return Examples(gallery.pictures, [], gallery.note, gallery.legend, cards=cards)
    curves, note = gather_curves(inspected, positions)
    if curves:
        return Examples([], [], note, curves=curves)
    return Examples([], _rows(inspected, positions), "The first training samples of an epoch.")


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
    data: SplitData, samples: Iterable[tuple[int, Mapping[str, Any]]]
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
    data.reader.release()  # the file's text may have been read for this alone
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _CELL else text[:_CELL] + "…"
