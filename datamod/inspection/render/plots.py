"""Lays out the bars and captions of the plots, which page.html draws as SVG."""

import math
from typing import NamedTuple

from datamod.inspection.findings import Facts
from datamod.inspection.render.tables import shown_classes

_WIDTH, _NAMES, _ROW = 480, 120, 24  # the plot's width, the class names' width, a row's height
_NAME_LENGTH = 17
_MOST_TICKS = 8


class Bar(NamedTuple):
    """A rectangle of a plot."""

    kind: str  # the class in page.css that gives its colour
    x: float
    y: float
    width: float
    height: float
    tooltip: str = ""
    radius: int = 2


class Caption(NamedTuple):
    """A piece of text in a plot."""

    text: str
    x: float
    y: int
    anchor: str = "start"


class Plot(NamedTuple):
    """A bar chart, in the units of its SVG."""

    title: str
    bars: list[Bar]
    captions: list[Caption]
    height: int
    width: int = _WIDTH


def class_mix(facts: Facts) -> Plot | None:
    """Returns the plot of the classes' shares before and after sampling; None without classes."""
    before = facts["splits"]["train"]["classes"]
    if not before:
        return None
    mixes = {"before": before}
    if after := (facts["sampling"] or {}).get("classes_after"):
        mixes["after"] = after
    totals = {kind: sum(mix) or 1 for kind, mix in mixes.items()}
    top = max(max(mix) / totals[kind] for kind, mix in mixes.items()) or 1
    codes, bars, captions = shown_classes(facts), [], []
    for place, kind in enumerate(mixes):
        x = _NAMES + 130 * place
        bars.append(Bar(kind, x, 4, 10, 10))
        captions.append(Caption(f"{kind} sampling", x + 15, 13))
    for line, code in enumerate(codes, 1):
        name, y = facts["classes"][code], line * _ROW + 4
        short = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
        captions.append(Caption(short, _NAMES - 8, y + 13, "end"))
        for place, (kind, mix) in enumerate(mixes.items()):
            share = mix[code] / totals[kind]
            width = share / top * (_WIDTH - _NAMES - 4)
            tooltip = f"{name}: {share:.1%} {kind} sampling"
            bars.append(Bar(kind, _NAMES, y + 9 * place, width, 8, tooltip))
    height = (len(codes) + 1) * _ROW + 4
    return Plot("The class mix before and after sampling", bars, captions, height)


def lengths(facts: Facts) -> Plot | None:
    """Returns the histogram of the training rows' lengths; None if no field varies in length."""
    if not (padding := facts["batches"]["padding"]):
        return None
    counts, edges = padding["histogram"]["counts"], padding["histogram"]["edges"]
    left, floor, reach = 56, 150, 135  # the axes' x and y, and the tallest bar's height
    step, top = (_WIDTH - left - 16) / len(counts), max(counts)
    bars = []
    captions = [
        Caption(f"{top:,}", left - 6, floor - reach + 5, "end"),
        Caption("0", left - 6, floor, "end"),
        Caption("rows of an epoch, by length", (left + _WIDTH) // 2, floor + 34, "middle"),
    ]
    for place, count in enumerate(counts):
        x = left + place * step
        height = max(count / top * reach, 1) if count else 0  # a single row stays visible
        tooltip = f"{count:,} rows of length {edges[place]:,} to {edges[place + 1] - 1:,}"
        bars.append(Bar("after", x, floor - height, step - 1, height, tooltip, radius=0))
        if place % math.ceil(len(counts) / _MOST_TICKS) == 0:
            captions.append(Caption(f"{edges[place]:,}", x, floor + 16))
    return Plot("The lengths of the training rows", bars, captions, floor + 42)
