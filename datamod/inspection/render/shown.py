"""The data classes from which page.html shows samples. The other modules here fill them in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Picture(NamedTuple):
    """An image for the page, with the lines of its caption."""

    png: bytes
    caption: list[str]


class Curves(NamedTuple):
    """One sample's lines and caption."""

    lines: list[tuple[str, str]]  # each line's CSS class in page.css, and its SVG points
    caption: list[str]


class Drawn(NamedTuple):
    """A text or picture in a panel, ready for the page: shortened text, or a PNG."""

    text: str
    png: bytes | None
    note: str
    is_trained: bool


class Card(NamedTuple):
    """One sample, or a pair of near copies, as titled panels."""

    title: str
    panels: dict[str, list[Drawn]]


class Examples(NamedTuple):
    """The samples that a page shows, as pictures, table rows, curves or cards."""

    pictures: Sequence[Picture] = ()
    rows: Sequence[dict[str, str]] = ()
    note: str = ""
    legend: Mapping[str, str] = {}  # each class that is drawn, with its colour in CSS
    curves: Sequence[Curves] = ()
    cards: Sequence[Card] = ()
    card_note: str = "Training samples before any transform."
    pairs: Sequence[Card] = ()  # near copies across the splits
