"""Formats a report's figures as titled tables, which the terminal and the HTML page both show."""

import re
from collections.abc import Container, Iterator
from itertools import groupby
from typing import NamedTuple

from datamod.inspection.findings import Facts

SHOWN_CLASSES, _SHOWN_ROWS = 20, 60
# Control codes, marks that reorder text, and the surrogates that stand for undecodable bytes in a
# path.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(NamedTuple):
    """A table whose cells are formatted text."""

    head: list[str]  # empty for pairs of a name and a value
    rows: list[list[str]]
    numeric: tuple[int, ...] = ()  # the columns to right-align
    status: int | None = None  # the column that says whether a check passed


def printable(text: str) -> str:
    """Escapes control codes, marks that reorder text, and surrogates."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Escapes text as `printable` does, but keeps its line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def headline(facts: Facts) -> str:
    """Returns the inspected settings as one line of overrides."""
    chosen = [f"{group}={name}" for group, name in facts["settings"].items()]
    if facts["transforms"] and "transform=none" in chosen:
        chosen.remove("transform=none")
    chosen += [f"transform.{key}={steps}" for key, steps in facts["transforms"].items()]
    if facts["path"]:
        chosen.insert(1, f"dataset.path={facts['path']}")
    return "  ".join(chosen)


def verdict(facts: Facts) -> str:
    """Returns the number of findings in words."""
    count = len(facts["findings"])
    return {0: "No findings", 1: "1 finding"}.get(count, f"{count} findings")


def sections(facts: Facts) -> dict[str, list[Table]]:
    """Returns the report's tables by section title, without the empty ones."""
    makers = {
        "Splits": _splits,
        "Sampling": _sampling,
        "Mixture": _mixture,
        "Batches": _batches,
        "Tokens": _tokens,
        "Ranks": _ranks,
        "Shards": _fetching,
        "Columns": _columns,
        "Engine": _engine,
        "Checks": _checks,
        "Not fully checked": _gaps,
    }
    made = {title: [_cut(t) for t in make(facts) if t.rows] for title, make in makers.items()}
    return {title: tables for title, tables in made.items() if tables}


def shown_classes(facts: Facts) -> list[int]:
    """Returns the classes to show: all, or if there are many, the commonest and the rarest."""
    counts = facts["splits"]["train"]["classes"] or []
    if len(counts) <= SHOWN_CLASSES:
        return list(range(len(counts)))
    ranked = sorted(range(len(counts)), key=lambda code: -counts[code])
    return ranked[: SHOWN_CLASSES // 2] + ranked[-SHOWN_CLASSES // 2 :]


def number(value: float | None) -> str:
    """Formats a count or a measure for a cell; None is a question mark."""
    if value is None:
        return "?"
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:.3g}"


def _cut(table: Table) -> Table:
    if (rest := len(table.rows) - _SHOWN_ROWS) <= 0:
        return table
    return table._replace(rows=[*table.rows[:_SHOWN_ROWS], _more(rest, len(table.rows[0]))])


def _more(count: int, columns: int) -> list[str]:
    return [f"({count:,} more)"] + [""] * (columns - 1)


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _splits(facts: Facts) -> Iterator[Table]:
    splits = facts["splits"]
    sizes = [each["rows"] for each in splits.values()]
    total = 0 if None in sizes else sum(sizes)
    rows = [[name, number(size), _share(size, total)] for name, size in zip(splits, sizes)]
    yield Table(["split", "rows", "share"], rows, (1, 2))
    rows = [
        [each["of"], each["by"] or "", " and ".join(each["between"]), number(each["rows"])]
        for each in facts["overlap"]
    ]
    yield Table(["overlap of", "by", "between", "rows"], rows, (3,))


def _sampling(facts: Facts) -> Iterator[Table]:
    drawn = facts["sampling"] or {}
    if drawn:
        distinct = drawn["distinct_rows"]
        yield Table(
            [],
            [
                ["draws in an epoch", number(drawn["draws"])],
                ["distinct rows", f"{distinct:,} ({_share(distinct, drawn['rows'])} of train)"],
                ["most repeats of a row", number(drawn["most_repeats"])],
            ],
        )
    keys = ["rows", "draws", "batches"]
    rows = [
        [str(each["name"]), *(number(each[k]) for k in keys), _share(each["draws"], drawn["draws"])]
        for each in drawn.get("groups") or ()
    ]
    yield Table(["group", *keys, "of the draws"], rows, (1, 2, 3, 4))
    counts = {name: each["classes"] for name, each in facts["splits"].items() if each["classes"]}
    mixes = {"before": drawn.get("classes_before"), "after": drawn.get("classes_after")}
    mixes = {f"{name} sampling": mix for name, mix in mixes.items() if mix}
    totals = [sum(mix or ()) for mix in mixes.values()]
    rows = [
        [facts["classes"][code]]
        + [number(each[code]) for each in counts.values()]
        + [_share(mix[code], total) for mix, total in zip(mixes.values(), totals) if mix]
        for code in shown_classes(facts)
    ]
    head = ["class", *counts, *mixes]
    if rows and (rest := len(facts["classes"]) - len(rows)):
        rows.insert(len(rows) // 2, _more(rest, len(head)))
    yield Table(head, rows, tuple(range(1, len(head))))


def _mixture(facts: Facts) -> Iterator[Table]:
    if not (mixture := facts.get("mixture")):
        return
    has_tokens = mixture["parts"][0]["tokens"] is not None
    head = ["of the draws", *(["of the tokens"] if has_tokens else []), "times read in an epoch"]

    def cells(mix: Facts) -> list[str]:
        shares = (mix[key] for key in ("draw_share", "token_share"))
        return [*(f"{n:.1%}" for n in shares if n is not None), f"{mix['passes']:,.2f}"]

    sizes = ["rows", *(["tokens"] if has_tokens else []), "draws"]
    rows = [[p["name"], *(number(p[key]) for key in sizes), *cells(p)] for p in mixture["parts"]]
    yield Table(["part", *sizes, *head], rows, tuple(range(1, len(rows[0]))))
    rows = [
        ["" if place else number(phase["after"]), mix["name"], *cells(mix)]
        for phase in mixture["schedule"]
        for place, mix in enumerate(phase["parts"])
    ]
    yield Table(["after draws", "part", *head], rows, (0, *range(2, 2 + len(head))))


def _batches(facts: Facts) -> Iterator[Table]:
    structure, padding, largest = (facts["batches"][k] for k in ("structure", "padding", "largest"))
    rows = [
        [
            f"{split} ({each['container']})" if place == 0 else "",
            field["name"] or "(the batch)",
            field["dtype"],
            _shape(field["shape"], field["varies"]),
            " to ".join(map(number, field["range"] or ())),
        ]
        for split, each in (structure or {}).items()
        for place, field in enumerate(each["fields"])
    ]
    yield Table(["first batches", "field", "dtype", "shape (~ varies)", "values"], rows)
    pairs = []
    if padding:
        ends = (number(padding[key]) for key in ("shortest", "longest", "median"))
        pairs.append(["lengths", "{} to {}, median {}".format(*ends)])
        if padding["waste"] is not None:
            pairs.append(["padding", f"{padding['waste']:.1%} of all places"])
            pairs.append(["most places in a batch", number(padding["most_tokens"])])
    if largest:
        shapes = [f"{name} {_shape(shape)}" for name, shape in largest["shapes"].items()]
        size = f"{largest['rows']:,} rows, {_bytes(largest['bytes'])}"
        pairs.append(["largest batch", "; ".join([size, *shapes[:4]])])
    yield Table([], pairs)


def _tokens(facts: Facts) -> Iterator[Table]:
    if not (tokens := facts.get("tokens")):
        return
    packing, rows, pairs = tokens["packing"] or {}, [], []
    for split, each in tokens["splits"].items():
        rows.append([split, number(each["tokens"]), f"{each['trained']:.1%}"])
        if packs := packing.get(split):
            rows[-1] += [number(packs["samples"]), number(packs["packs"]), f"{packs['waste']:.2%}"]
    head = ["split", "tokens", "trained on", *(("samples", "packs", "padding") if packing else ())]
    yield Table(head, rows, tuple(range(1, len(head))))
    if cuts := tokens["truncation"]:
        pairs += [
            [f"rows cut to {cuts['max_length']:,} tokens", _of(cuts["cut_rows"], cuts["rows"])],
            ["tokens lost", _of(cuts["cut_tokens"], cuts["tokens"])],
            ["tokens to train on lost", _of(cuts["cut_targets"], cuts["targets"])],
            ["rows left with none", _of(cuts["cut_to_no_target"], cuts["rows"])],
        ]
    for key, name in (
        ("split", "samples split across packs"),
        ("truncated", "samples cut to a pack"),
        ("dropped_tokens", "tokens lost by that"),
        ("dropped_targets", "of which to train on"),
        ("parted_targets", "trained without their start"),
        ("pieces_without_target", "pieces with none to train on"),
    ):
        if total := sum(each[key] for each in packing.values()):
            pairs.append([name, number(total)])
    yield Table([], pairs)


def _of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({_share(part, whole)})"


def _shape(shape: list[int], varies: Container[int] = ()) -> str:
    sizes = (f"~{size}" if axis in varies else str(size) for axis, size in enumerate(shape))
    return f"[{', '.join(sizes)}]"


def _bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{number(count)} {unit}"
        count /= 1024
    return f"{number(count)} GiB"


def _ranks(facts: Facts) -> Iterator[Table]:
    rows = []
    for split, each in facts["ranks"]["splits"].items():
        steps = each["steps"] or [None] * facts["ranks"]["world_size"]
        totals = [number(each["dropped"]), number(each["repeated"])]
        for count, run in groupby(range(len(steps)), steps.__getitem__):
            first, *rest = run
            ranks = f"{first} to {rest[-1]}" if rest else str(first)
            if first == 0:
                rows.append([split, ranks, number(count), *totals])
            else:
                rows.append(["", ranks, number(count), "", ""])
    yield Table(["split", "rank", "steps", "rows dropped", "rows repeated"], rows, (2, 3, 4))


def _fetching(facts: Facts) -> Iterator[Table]:
    if not (fetching := facts.get("fetching")):
        return
    rows = [[e["span"], number(e["draws"]), f"{e['stray']:.2f}"] for e in fetching["mixing"]]
    yield Table(["classes in", "draws", "stray (a full shuffle is 1)"], rows, (1, 2))
    passes = fetching["traffic"].items()
    rows = [[name, _bytes(each["bytes"]), number(each["requests"])] for name, each in passes]
    yield Table(["an epoch from an empty cache", "fetches", "blocks"], rows, (1, 2))


def _columns(facts: Facts) -> Iterator[Table]:
    rows = [
        [
            each["name"] or "(the sample)",
            each["kind"],
            number(each["missing"]),
            ", ".join(f"{split} {share:.2%}" for split, share in each["unseen"].items()),
            each["fitted"],
        ]
        for each in facts["columns"] or ()
    ]
    width = 5 if any(row[4] for row in rows) else 3
    head = ["column", "kind", "missing", "unseen", "fitted"]
    yield Table(head[:width], [row[:width] for row in rows], (2,))


def _engine(facts: Facts) -> Iterator[Table]:
    if engine := facts["engine"]:
        speed = (
            f"{number(engine['samples_per_second'])} samples/s with no model; the first batch "
            f"took {engine['first_batch_seconds']:.2g} s"
        )
        rows = [*map(list, engine["path"].items()), ["measured", speed]]
        for place, advice in enumerate(engine["advice"]):
            rows.append(["to go faster" if place == 0 else "", advice])
        yield Table([], rows)


def _checks(facts: Facts) -> Iterator[Table]:
    rows = [
        [name.replace("_", " "), each["status"], each["detail"]]
        for name, each in facts["checks"].items()
    ]
    yield Table(["check", "result", "on"], rows, status=1)


def _gaps(facts: Facts) -> Iterator[Table]:
    yield Table([], [[each["what"], each["why"]] for each in facts["incomplete"]])
