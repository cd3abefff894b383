"""The figures as one picture."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from suite.figures.report import headline
from suite.figures.results import LIMIT, TORCH, Row

_LABELS = {
    "arrays": "28×28 arrays",
    "tokens": "padded tokens",
    "small": "small samples, 2 workers",
    "inline": "small samples, no workers",
    "large": "224² samples, 2 workers",
    "jpeg": "JPEG folder",
    "cached": "JPEG folder, cached",
    "startup": "first batch",
    "fit": "Lightning fit",
}
_OURS, _PEER, _INK = "#1f6feb", "#aab2bd", "#24292f"
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 0}


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(7, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    marks = {}
    for place, row in enumerate(rows):
        base = row.best(TORCH)
        bars = [
            ("datamod", headline(row), -0.18, _OURS),
            ("best other peer", row.best_peer(TORCH), 0.18, _PEER),
        ]
        for label, entry, shift, colour in bars:
            if entry:
                ratio = row.ratio(entry, base)
                marks[label] = axes.barh(place + shift, ratio, 0.34, color=colour)
                text = f"{ratio:.1f}×" + ("" if entry.is_ours else f" {entry.family}")
                axes.bar_label(
                    marks[label], [text], padding=3, fontsize=8, color=_INK, bbox=_BACKING
                )
        if limit := row.best(LIMIT):
            share = f"{row.ratio(limit, base):.1f}×"
            where = axes.get_yaxis_transform()
            axes.text(1.1, place, share, transform=where, ha="right", va="center", fontsize=8)
    axes.text(1.1, 1, "bare loop", transform=axes.transAxes, ha="right", va="bottom", fontsize=8)
    marks[TORCH] = axes.axvline(1, color=_INK, linewidth=0.7, linestyle=":", zorder=0)
    axes.set_yticks(range(len(rows)), [_LABELS[row.name] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.3)  # room for the longest bar's label
    axes.set_xlabel("speed, as a multiple of torch's DataLoader", fontsize=9)
    axes.tick_params(labelsize=9, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=3, frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "datamod"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})
