"""The figures as text."""

import statistics
from typing import Any

from suite.figures.results import LIMIT, TORCH, Measurement, Row, Verdict

_WORDS = {True: "met", False: "MISSED"}
_IDLE_CORES = 0.02  # the kernel counts CPU time in ticks of 10 ms


def describe(row: Row) -> str:
    limit = row.best(LIMIT)
    table = [["", row.unit, "spread", "ratio", "of limit", ""]]
    for entry in row.entries:
        low, high = (_number(row, pick(entry.values)) for pick in (min, max))
        notes = ["the reference" if entry is row.reference else "", entry.note]
        if entry.later:
            notes.append(f"later epochs {statistics.median(entry.later):.3f} s")
        table.append(
            [
                entry.name,
                _number(row, entry.median),
                f"{low} to {high}" if len(entry.values) > 1 else "",
                f"{row.ratio(entry):.2f}×",
                f"{row.ratio(entry, limit):.0%}" if limit else "",
                "; ".join(filter(None, notes)),
            ]
        )
    lines = [*_aligned(table), *map(_verdict, row.verdicts())]
    if row.scaling:
        now, tenfold = row.scaling
        lines.append(
            f"With ten times the rows a sample costs {tenfold:,.2f} µs through the DataModule, "
            f"against {now:,.2f} µs ({tenfold / now:.2f}×)."
        )
    return _section(f"{row.name}: {row.title}", lines + row.notes)


def describe_memory(cases: list[dict[str, Any]]) -> str:
    table = [
        ["", "torch", "ours", "torch, unmapped", "ours, unmapped", "torch, idle", "ours, idle"]
    ]
    table[0].append("")
    verdicts = []
    for case in cases:
        name, sides = f"{case['name']}, {case['workers']} workers", (case["torch"], case["ours"])
        megabytes = [f"{side[key]:,.0f}" for key in ("pss", "unmapped") for side in sides]
        table.append([name, *megabytes, *(f"{side['idle']:.0%}" for side in sides), ""])
        ratio = case["ours"]["pss"] / case["torch"]["pss"]
        verdicts.append(Verdict(f"{name}: PSS no higher than torch's", f"{ratio:.2f}×", ratio <= 1))
    idle = max(case["ours"]["idle"] for case in cases)
    verdicts.append(Verdict("waiting workers use no CPU", f"{idle:.0%}", idle <= _IDLE_CORES))
    notes = [
        "Ours is the DataModule. Both sides import the same modules, in a fresh process each.",
        "Any other process that has torch loaded takes a share of the PSS, so run this alone.",
        "Unmapped is shared memory that PSS omits. Idle is the workers' share of one core.",
    ]
    title = "memory: PSS of the parent and its workers in MB, while the consumer pauses"
    return _section(title, [*_aligned(table), *map(_verdict, verdicts), *notes])


def summarise(rows: list[Row]) -> str:
    header = ["", "", TORCH, "best other peer", "limit", "ours", "ratio", "goal", "of limit", ""]
    table = [header]
    for row in rows:
        ours, limit = headline(row), row.best(LIMIT)
        entries = row.best(TORCH), row.best_peer(TORCH), limit, ours
        verdicts = [verdict.is_met for verdict in row.verdicts()]
        table.append(
            [
                row.name,
                row.unit,
                *(_number(row, entry.median) if entry else "" for entry in entries),
                f"{row.ratio(ours):.2f}×",
                f"{row.goal:g}×",
                f"{row.ratio(ours, limit):.0%}" if limit else "",
                f"{verdicts.count(True)} of {len(verdicts)} goals met",
            ]
        )
    return _section("summary: ours is the slowest of those that the goal is for", _aligned(table))


def headline(row: Row) -> Measurement:
    return min(row.contestants(), key=row.speed)


def _number(row: Row, value: float) -> str:
    return f"{value:.2f}" if row.unit == "s" else f"{value:,.0f}"


def _verdict(verdict: Verdict) -> str:
    return f"{_WORDS[verdict.is_met]:<7}{verdict.goal}; found {verdict.found}"


def _aligned(table: list[list[str]]) -> list[str]:
    """The first and the last column are text, and the others numbers."""
    first, *widths, _ = (max(map(len, column)) for column in zip(*table))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths), note]).rstrip()
        for name, *cells, note in table
    ]


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"\n{title}", *lines])
