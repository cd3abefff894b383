"""Inline SVG plots. Their colours come from the page's classes."""

from html import escape

from datamod.inspection.render.tables import FactList, printable, shown_classes

_WIDTH, _NAMES, _ROW = 480, 120, 24
_NAME_LENGTH = 17


def text(value: str) -> str:
    return escape(printable(value))


def class_mix(facts: FactList) -> str:
    drawn = facts["sampling"] or {}
    before = facts["splits"]["train"]["classes"]
    if not before:
        return ""
    mixes = {"before": before} | ({"after": after} if (after := drawn.get("classes_after")) else {})
    totals = {name: sum(mix) or 1 for name, mix in mixes.items()}
    top = max(max(mix) / totals[name] for name, mix in mixes.items()) or 1
    codes, marks = shown_classes(facts), []
    for place, name in enumerate(mixes):
        x = _NAMES + 130 * place
        marks.append(f'<rect class="{name}" x="{x}" y="4" width="10" height="10" rx="2"/>')
        marks.append(f'<text x="{x + 15}" y="13">{name} sampling</text>')
    for line, code in enumerate(codes, 1):
        name, y = facts["classes"][code], line * _ROW + 4
        short = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
        marks.append(f'<text x="{_NAMES - 8}" y="{y + 13}" text-anchor="end">{text(short)}</text>')
        for place, (kind, mix) in enumerate(mixes.items()):
            share = mix[code] / totals[kind]
            marks.append(
                f'<rect class="{kind}" x="{_NAMES}" y="{y + 9 * place}" height="8" rx="2" '
                f'width="{share / top * (_WIDTH - _NAMES - 4):.1f}">'
                f"<title>{text(name)}: {share:.1%} {kind} sampling</title></rect>"
            )
    return _svg("The class mix before and after sampling", (len(codes) + 1) * _ROW + 4, marks)


def lengths(facts: FactList) -> str:
    if not (padding := facts["batches"]["padding"]):
        return ""
    counts, edges = padding["histogram"]["counts"], padding["histogram"]["edges"]
    left, floor, reach = 56, 150, 135
    step, top = (_WIDTH - left - 16) / len(counts), max(counts)
    marks = [
        f'<text x="{left - 6}" y="{floor - reach + 5}" text-anchor="end">{top:,}</text>',
        f'<text x="{left - 6}" y="{floor}" text-anchor="end">0</text>',
        f'<text x="{(left + _WIDTH) // 2}" y="{floor + 34}" text-anchor="middle">'
        "rows of an epoch, by length</text>",
    ]
    for place, count in enumerate(counts):
        x, height = left + place * step, max(count / top * reach, bool(count))
        marks.append(
            f'<rect class="after" x="{x:.1f}" y="{floor - height:.1f}" width="{step - 1:.1f}" '
            f'height="{height:.1f}"><title>{count:,} rows of length {edges[place]:,} to '
            f"{edges[place + 1] - 1:,}</title></rect>"
        )
        if place % -(-len(counts) // 8) == 0:
            marks.append(f'<text x="{x:.1f}" y="{floor + 16}">{edges[place]:,}</text>')
    return _svg("The lengths of the training rows", floor + 42, marks)


def _svg(label: str, height: int, marks: list[str]) -> str:
    size = f'viewBox="0 0 {_WIDTH} {height}"'
    return f'<svg role="img" aria-label="{label}" {size}>{"".join(marks)}</svg>'
