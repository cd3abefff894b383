"""The table of a sweep's runs, for the terminal and for spreadsheets."""

import csv
import io

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from datamod.sweeps.records import Run
from datamod.sweeps.repeats import REPEATING_KEYS, Configuration
from datamod.system.spreadsheets import NUMBER, inert
from datamod.training.goal import Goal

_STATUSES = ("done", "unfinished", "not run", "failed")
_MAX_CAUSE = 300  # characters in the terminal


def ranked(runs: list[Run], goal: Goal) -> list[Run]:
    """Returns the runs with the best first, and failures last."""
    return sorted(
        runs, key=lambda r: (_STATUSES.index(r.status), goal.badness(r.metrics), r.number)
    )


def as_csv(runs: list[Run], goal: Goal) -> bytes:
    """Returns results.csv, with a line for each run."""
    keys, metrics = _columns(runs, goal)
    rows: list[list[object]] = [["job", "status", *keys, *metrics, "seconds", "folder", "cause"]]
    for run in runs:
        values = [*map(run.settings.get, keys), *map(run.metrics.get, metrics)]
        seconds = None if run.seconds is None else round(run.seconds, 1)
        rows.append([run.number, run.status, *values, seconds, run.folder, run.cause])
    return _written(rows)


def means_as_csv(means: list[Configuration], goal: Goal) -> bytes:
    """Returns summary.csv, with each configuration's mean and standard deviation."""
    keys, metrics = _mean_columns(means, goal)
    names = [f"{name} {what}" for name in metrics for what in ("mean", "std")]
    rows: list[list[object]] = [[*keys, *names, "done", "runs", "jobs"]]
    for each in means:
        scores = [score for name in metrics for score in (each.mean(name), each.spread(name))]
        jobs = " ".join(str(run.number) for run in each.runs)
        rows.append([*map(each.settings.get, keys), *scores, len(each.done), len(each.runs), jobs])
    return _written(rows)


def show_means(means: list[Configuration], goal: Goal, console: Console) -> None:
    """Prints a table of the configurations' mean scores."""
    keys, metrics = _mean_columns(means, goal)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in (*keys, *(f"{metric}: mean ± std" for metric in _shown(metrics)), "done"):
        table.add_column(_text(name), overflow="fold")
    for each in means:
        cells = [_short(each.settings.get(key, "")) for key in keys]
        for name in _shown(metrics):
            mean, spread = each.mean(name), each.spread(name)
            cells.append("" if mean is None else f"{mean:.5g}")
            cells[-1] += "" if spread is None else f" ± {spread:.2g}"
        table.add_row(*map(_text, [*cells, f"{len(each.done)} of {len(each.runs)}"]))
    console.print(table)


def _mean_columns(means: list[Configuration], goal: Goal) -> tuple[list[str], list[str]]:
    keys, metrics = _columns([run for each in means for run in each.runs], goal)
    return [key for key in keys if key not in REPEATING_KEYS], metrics


def _shown(metrics: list[str]) -> list[str]:
    return [metrics[0], *[name for name in metrics[1:] if name.startswith("val/")][:2]]


def _written(rows: list[list[object]]) -> bytes:
    text = io.StringIO()
    # With every text quoted, a ";" cannot start a new cell where ";" is the separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def show_table(runs: list[Run], goal: Goal, console: Console) -> None:
    """Prints a table of the runs, and why any have failed."""
    keys, metrics = _columns(runs, goal)
    metrics = _shown(metrics)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("job", *keys, *metrics, "status"):
        is_number = name == "job" or name in metrics
        table.add_column(_text(name), justify="right" if is_number else "left", overflow="fold")
    for run in runs:
        scores = ("" if s is None else f"{s:.5g}" for s in map(run.metrics.get, metrics))
        settings = (_short(run.settings.get(key, "")) for key in keys)
        cells = [str(run.number), *settings, *scores, run.status]
        table.add_row(*map(_text, cells), style="red" if run.status == "failed" else None)
    console.print(table)
    for run in runs:
        if run.status == "failed":
            cause = " ".join(run.cause.split())
            if len(cause) > _MAX_CAUSE:
                cause = f"{cause[:_MAX_CAUSE]}..."
            console.print(_text(f"job {run.number} failed: {cause}"), soft_wrap=True)


def _columns(runs: list[Run], goal: Goal) -> tuple[list[str], list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    metrics = dict.fromkeys([goal.metric, *(name for run in runs for name in run.metrics)])
    return list(keys), list(metrics)


def _short(value: str) -> str:
    """Shortens a long number, as Optuna draws them with 17 digits."""
    is_long = len(value) > 12 and "." in value and NUMBER.fullmatch(value)
    return f"{float(value):.5g}" if is_long else value


def _text(value: str) -> Text:
    """Returns text that holds neither rich's markup nor the terminal's escape codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in value))
