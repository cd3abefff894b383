"""One row of samples a second: choose each peer's setting, check the batches, then take turns."""

import statistics
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import Any

import torch

from suite.checks import Checker, EpochSummary, NotEquivalent, identical
from suite.contenders import basic
from suite.contenders.feed import Contender, Feed
from suite.contenders.peers import peers
from suite.figures.results import (
    AUTO,
    BARE,
    BEST_PEER,
    MODULE,
    TORCH,
    Measurement,
    Row,
    workers_label,
)
from suite.isolated import IsolatedFeed
from suite.timing import busy_cores, settle
from suite.workloads import catalog
from suite.workloads.workload import Workload

_TURN = 0.2  # seconds: shorter epochs are repeated within a turn
_PEER_TURN = 0.5  # seconds: a peer's longer epochs are cut short
_CLOSE = 0.8  # a possible reference stays in the race above this share, since a trial is noisy
_AUTO_WARMING = 2.5  # seconds


@dataclass
class _Runner:
    entry: Measurement
    process: IsolatedFeed
    dataset: Any = None
    steps: int | None = None  # in each turn, if not a whole epoch


def measure(name: str, scale: float, photos: str, rounds: int | None) -> Row:
    torch.set_num_threads(1)  # only here; the contenders have torch's default
    import_module("datamod.integrations.lightning.datamodule")  # once for all contenders
    load = catalog.make(name, scale, photos)
    if load.module:
        families = [MODULE]
    elif name == "inline":
        families = [BARE]
    else:
        families = [BARE, MODULE]
    judged = [(family, workers_label(load.workers)) for family in families]
    row = Row(name, load.title, "samples/s", load.goal, judged, load.against, notes=load.notes)
    row.seed_batch = load.batch_size if name == "inline" else None
    turn, rounds = _TURN * min(scale, 1), rounds or load.rounds
    with ExitStack() as stack:
        runners = _line_up(load, row, stack)
        row.entries = [runner.entry for runner in runners]
        _check(load, runners)
        for _ in range(rounds):
            for runner in runners:
                runner.entry.values.append(runner.process.rate(runner.steps, turn))
        _annotate(row, runners)
    row.scaling = _scaling(load, catalog.make(name, scale * 10, photos), min(rounds, 3), turn)
    return row


def _line_up(load: Workload, row: Row, stack: ExitStack) -> list[_Runner]:
    others, missing = peers(load)
    row.notes += missing
    runners = _best_settings(load, basic.torchs(load), row, stack)
    load.dataset = runners[0].dataset  # the others get the form that torch did best with
    for _, settings in groupby(others, lambda contender: contender.family):
        runners += _best_settings(load, settings, row, stack)
    return runners + [_start(c, stack) for c in [*basic.ours(load), basic.limit(load)]]


def _start(contender: Contender, stack: ExitStack) -> _Runner:
    process = stack.enter_context(closing(IsolatedFeed(contender.start)))
    return _Runner(Measurement(contender.family, contender.setting), process, contender.dataset)


def _best_settings(
    load: Workload, settings: Iterable[Contender], row: Row, stack: ExitStack
) -> list[_Runner]:
    tried: list[tuple[float, _Runner]] = []
    for contender in settings:
        try:
            runner = _start(contender, stack)
        except ImportError as error:
            row.notes.append(f"{contender.family}, {contender.setting} is missing: {error}")
            continue
        runner.process.call(Feed.rate, load.trial)
        tried.append((runner.process.rate(load.trial), runner))
    tried.sort(key=lambda pair: -pair[0])
    rate, best = tried[0]
    is_torch = best.entry.family == TORCH
    may_be_reference = is_torch or load.against == BEST_PEER
    kept = 2 if may_be_reference and len(tried) > 1 and tried[1][0] > _CLOSE * rate else 1
    if slower := [f"{runner.entry.setting} ({found:,.0f})" for found, runner in tried[kept:]]:
        row.notes.append(f"{best.entry.family} was slower in a trial with: {'; '.join(slower)}")
    for _, runner in tried[kept:]:
        runner.process.close()
    steps = max(3 * load.trial, round(rate * _PEER_TURN / load.batch_size))
    runners = [runner for _, runner in tried[:kept]]
    if not is_torch and steps < load.steps:
        for runner in runners:
            runner.steps, runner.entry.note = steps, f"timed on {steps:,} of {load.steps:,} batches"
    return runners


def _check(load: Workload, runners: list[_Runner]) -> None:
    """A whole epoch of each, which also warms it up."""
    checker = Checker(load)
    seeded: EpochSummary | None = None
    for runner in runners:
        family, process = runner.entry.family, runner.process
        if runner.entry.setting == AUTO:  # it must choose under the consumer that is timed
            process.rate()
            process.rate(seconds=_AUTO_WARMING)
            process.call(_rewind)
        order = process.call(_order) if family == MODULE and not load.is_random else None
        found = process.call(_read)
        try:
            checker.equivalent(found)
            if family == BARE:
                checker.same_as_torch(found, seed=0)
            if order:
                checker.follows(found, order)
            if family == MODULE:
                seeded = seeded or found
                identical(found, seeded, "the other worker counts")
        except NotEquivalent as error:
            raise SystemExit(f"{runner.entry.name}, on {load.title}: {error}.") from None


def _rewind(feed: Feed) -> None:
    feed.loader.set_epoch(0)


def _order(feed: Feed) -> list[int]:
    return list(feed.loader.sampler)


def _read(feed: Feed) -> EpochSummary:
    torch.manual_seed(0)
    return EpochSummary(feed.epoch(), pixels=feed.load.is_random)


def _route(feed: Feed) -> str:
    lines = feed.loader.explain().splitlines()
    return next(line for line in lines if line.startswith("backend:")).partition(":")[2].strip()


def _annotate(row: Row, runners: list[_Runner]) -> None:
    for runner in runners:
        if runner.entry.family == MODULE and runner.entry.setting != workers_label(0):
            route = runner.process.call(_route)
            if runner.entry.setting == AUTO or route.startswith("inline"):
                runner.entry.note = route
    settle()
    if (busy := busy_cores(0.5)) > 0.05:
        row.notes.append(f"The contenders used {busy:.0%} of a core even while all were idle.")


def _scaling(load: Workload, tenfold: Workload, rounds: int, turn: float) -> list[float]:
    """Microseconds a sample through the DataModule, at the row's size and at ten times the rows."""
    with ExitStack() as stack:
        short, long = (
            stack.enter_context(closing(IsolatedFeed(partial(basic.module, each, load.workers))))
            for each in (load, tenfold)
        )
        short.rate()
        # A slow loader is timed on the start of the long epoch; a fast one on all of it.
        steps = None if len(load) / short.rate() < _TURN else load.steps
        long.rate(steps)
        turns = [[short.rate(None, turn), long.rate(steps, turn)] for _ in range(rounds)]
    return [1e6 / statistics.median(rates) for rates in zip(*turns)]
