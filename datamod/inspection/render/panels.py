"""Shows samples as cards with a panel for each field, such as two texts side by side."""

import io
import reprlib
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image

from datamod.aliases import Sample
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.traits import Panels, Piece, ShowsSamples
from datamod.datasets.ready.scan import named_values
from datamod.datasets.similar.images import as_image
from datamod.indices import Indices
from datamod.inspection.checks.tokens import shortened
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.shown import Card, Drawn
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.near_copies import compared_input

_CARDS = 8
_SIDE, _PIECES = 256, 200  # the most pixels on a picture's side, and pieces in a panel


def gather_cards(inspected: Inspected, positions: Indices | None) -> list[Card]:
    """Returns cards of training samples, or [] unless a field implements `ShowsSamples`.

    For a mixture or packed data they show the first training rows; otherwise those at `positions`.
    """
    whole, cards = inspected.data, []
    parts = whole.members or {"": whole}
    for name, part in parts.items():
        fields = part.reader.opened.values() if isinstance(part.reader, ComposedReader) else ()
        if not any(isinstance(field, ShowsSamples) for field in fields):
            continue
        count, train = max(_CARDS // len(parts), 1), part.rows["train"]
        is_drawn = part is whole.regrouped and positions is not None
        rows = np.asarray(train[positions] if is_drawn else train[:count])
        for row, sample in inspected.samples(part.dataset, rows, count, 2.0):
            if not (panels := _panels(part, row, sample)):
                break
            drawn = {title: _drawn(pieces) for title, pieces in panels.items()}
            cards.append(Card(f"Row {row:,}" + (name and f" of {name}"), drawn))
    return cards


def gather_pairs(inspected: Inspected) -> list[Card]:
    """Returns a card for each of `inspected.near_pairs`, with its two rows side by side."""
    data, cards = inspected.data, []
    first = data.members_or_self[0]
    for pair in inspected.near_pairs:
        compared, panels = compared_input(first.source), {}
        assert compared is not None
        rows = np.array(list(pair.values()))
        samples = dict(inspected.samples(data.dataset, rows, 2, 2.0))
        for (split, row), place in zip(pair.items(), data.reader.places_of(rows)):
            values = named_values(samples.get(row))
            value = values.get(compared.name, values.get(data.field_name("input") or ""))
            image = as_image(value)
            title = f"{split}, row {row:,}: " + " ".join(map(str, place.values()))
            panels[title] = _drawn([Piece(np.asarray(image) if image else _spelled(data, value))])
        cards.append(Card("", panels))
    return cards


def _spelled(data: SplitData, value: Sample) -> str:
    """Returns token ids as text where they can be decoded, and any other value in short."""
    if not (data.fields and isinstance(value, np.ndarray | torch.Tensor)):
        return in_short(value)
    if vocabulary := data.input_state.get("vocabulary"):
        return " ".join(np.array(["<pad>", "<unknown>", *vocabulary], object)[value.tolist()])
    return data.reader.decode(value.tolist()) or in_short(value)


def _panels(data: SplitData, row: int, sample: Mapping[str, Sample]) -> Panels:
    """Returns a panel for each of the sample's fields, or {} if no field draws its own panels."""
    assert isinstance(data.reader, ComposedReader)
    panels, has_own = Panels(), False
    for name, field in data.reader.opened.items():
        state = data.fitted["fields"].get(name, {}).get("state", {})
        if isinstance(field, ShowsSamples) and (own := field.show(row, sample, state)):
            panels, has_own = panels | own, True
        elif field.options.kind == "label" and state["classes"]:
            panels[name] = [Piece(str(state["classes"][int(sample[name])]))]
        elif name in sample:
            cell = data.reader.readable(row).get(field.columns[0]) if field.columns else None
            is_one_cell = cell and len(field.columns) == 1
            panels[name] = [Piece(str(cell) if is_one_cell else in_short(sample[name]))]
    data.reader.release()
    return panels if has_own else {}


def _drawn(pieces: list[Piece]) -> list[Drawn]:
    drawn = []
    for content, note, is_trained in pieces[:_PIECES]:
        if isinstance(content, str):
            drawn.append(Drawn(shortened(content), None, note, is_trained))
        else:
            picture = Image.fromarray(np.ascontiguousarray(content))
            picture.thumbnail((_SIDE, _SIDE))
            picture.save(file := io.BytesIO(), "PNG")
            drawn.append(Drawn("", file.getvalue(), note, is_trained))
    return drawn + [Drawn(" …", None, "", False)] * (len(pieces) > _PIECES)


def in_short(value: Sample) -> str:
    """Returns a value as text, with arrays and containers abbreviated."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        flat = as_array(value).reshape(-1)
        texts = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in flat[:12].tolist()]
        return ", ".join([*texts, "…"] if len(flat) > 12 else texts)
    return value if isinstance(value, str) else reprlib.repr(value)
