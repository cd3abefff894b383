"""`inspect_data`, which runs all checks, and the `Report` that it returns."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from datamod.config import registry
from datamod.config.schema.files.tables import is_frame
from datamod.errors import DataWarning, require_count
from datamod.inspection.checks import batches, overlap
from datamod.inspection.checks.columns import describe_columns
from datamod.inspection.checks.duplicates import identical, similar
from datamod.inspection.checks.epochs import plan_epoch
from datamod.inspection.checks.fetching import describe_fetching
from datamod.inspection.checks.fields import describe_fields
from datamod.inspection.checks.mixture import describe_mixture
from datamod.inspection.checks.padding import describe_padding
from datamod.inspection.checks.ranks import describe_ranks
from datamod.inspection.checks.repeatability import check_repeatability
from datamod.inspection.checks.sampling import describe_sampling
from datamod.inspection.checks.speed import describe_engine
from datamod.inspection.checks.tokens import Excerpt, decode_a_row, describe_tokens
from datamod.inspection.findings import CannotTell, Facts, Finding
from datamod.inspection.inspected import ColumnKey, Inspected
from datamod.inspection.render import html, terminal
from datamod.inspection.render.examples import gather_examples
from datamod.inspection.render.shown import Examples
from datamod.pipeline.factory import Factory
from datamod.pipeline.transforms import given_steps
from datamod.randomness.seeding import derive, private_globals

VERSION = 1
T = TypeVar("T")


class Report:
    """The result of an inspection. It prints as tables, and shows as a page in a notebook."""

    def __init__(
        self, facts: Facts, examples: Examples | None, excerpt: Excerpt | None = None
    ) -> None:
        self._facts, self._examples, self._excerpt = facts, examples, excerpt

    @property
    def findings(self) -> list[Finding]:
        """The faults that were found, each with `code`, `message` and `way_out`."""
        return [Finding(**each) for each in self._facts["findings"]]

    @property
    def remarks(self) -> list[Finding]:
        """Observations that may be intended, in the same form as `findings`."""
        return [Finding(**each) for each in self._facts["remarks"]]

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as JSON values, without the example samples.

        Beside `version`, `findings` and `remarks`, it has these keys. A skipped part is None.

        - `incomplete`: `what` was partial or skipped, and `why`.
        - `settings`, `path`, `classes`: each group's option, `dataset.path`, and the class names
          that all class counts follow.
        - `transforms`, `fields`: the transforms' steps, and what a sample is made of.
        - `splits`: rows and class counts.
        - `overlap`: for each pair of splits, how many rows of the second share a row, group, time
          or sample with the first, or are near copies.
        - `sampling`: the draws, distinct rows, repeats and class counts of epoch 0 on all ranks,
          or on one if the sampler shards itself.
        - `batches`: the first batches' fields, dtypes, shapes, value ranges and padding.
        - `mixture`: each part's share of the epoch.
        - `tokens`: each split's real and trained tokens, with any `truncation` and `packing`.
        - `fetching`: for shards, each split's `traffic`, and the `mixing` of the classes.
        - `ranks`: each rank's steps, and the rows that are dropped or repeated.
        - `columns`: missing values, the share of unseen ones, and what was fitted.
        - `engine`: how the loader reads and why, its speed, and overrides that would raise that.
        - `checks`: `validation_repeats`, `epochs_differ` and `resume_is_exact`, each as "passed",
          "failed" or "skipped".
        """
        return copy.deepcopy(self._facts)

    def to_html(self) -> str:
        """Returns the report as one HTML page that needs no other file and runs no script."""
        return html.render(self._facts, self._examples, self._excerpt)

    def to_text(self, colour: bool = False) -> str:
        """Returns the report as tables for a terminal.

        Args:
            colour: whether to use ANSI colours.
        """
        return terminal.render(self._facts, colour, self._excerpt)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return html.framed(self.to_html())


def inspect_data(
    factory: Factory,
    world_size: int = 1,
    *,
    group: ColumnKey = None,
    time: ColumnKey = None,
    examples: bool = True,
) -> Report:
    """Runs all checks on the factory's data, and returns the report.

    Args:
        factory: the pipeline's factory.
        world_size: the number of ranks to plan for.
        group: a column whose values no two splits may share; by default a group split's `split.by`.
        time: a column by which held-out rows must follow training; by default a time split's.
        examples: whether to gather samples for the HTML page.
    """
    world_size = require_count("world_size", world_size)
    if factory.settings.loader.rank is not None:  # it overrides the Trainer's ranks
        world_size = factory.settings.loader.world_size or world_size
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        private_globals(derive(factory.seed, "inspect")),
        torch.random.fork_rng(gpus),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", DataWarning)
        inspected = Inspected(factory)
        try:
            facts, shown = _inspect(inspected, world_size, group, time, examples)
            excerpt = None
            with inspected.log.reading("samples"):
                excerpt = decode_a_row(inspected)
        finally:
            inspected.rewind()
    log = inspected.log
    for each in {(w.category, str(w.message)): w for w in caught}.values():
        if issubclass(each.category, DataWarning):
            message, _, way_out = str(each.message).partition("\n")
            log.finding("loader_warning", message, way_out or "Mend the dataset.")
        else:  # such as a warning from the user's dataset, which training would show too
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    for note in factory.data.notes:
        log.remark("files", note)
    entries = {
        "findings": [each._asdict() for each in log.findings],
        "remarks": [each._asdict() for each in log.remarks],
        "incomplete": [each._asdict() for each in log.gaps],
    }
    return Report(_as_json({"version": VERSION, **entries, **facts}), shown, excerpt)


def _inspect(
    inspected: Inspected, world_size: int, group: ColumnKey, time: ColumnKey, examples: bool
) -> tuple[Facts, Examples | None]:
    def attempt(what: str, look: Callable[..., T], *arguments: object) -> T | None:
        with inspected.log.reading(what):
            return look(inspected, *arguments)
        return None

    def by_column(what: str, look: Callable[..., list[T]], column: ColumnKey) -> list[T]:
        try:  # a wrong column name is an error in the arguments, and not a finding
            return look(inspected, column)
        except CannotTell as reason:
            inspected.log.gap(what, f"Skipped: {reason}.")
            return []

    settings, splits = inspected.settings, overlap.describe_splits(inspected)
    shared = [
        *(attempt("shared rows", overlap.shared_rows) or ()),
        *by_column("shared group", overlap.shared_groups, group),
        *by_column("shared time", overlap.shared_time, time),
        *(attempt(identical.WHAT, identical.identical_samples) or ()),
        *(attempt(similar.WHAT, similar.similar_samples, group) or ()),
    ]
    epoch = attempt("sampling", plan_epoch, world_size)
    padding = attempt("padding", describe_padding, epoch)
    largest = padding.pop("largest") if padding else None
    # Check the columns before the batches, so that NaN is reported with its row if possible.
    columns = attempt("missing values", describe_columns)
    path = getattr(settings.dataset, "path", None)
    facts = {
        "settings": {name: getattr(settings, name).name for name in registry.DATA_GROUPS},
        "transforms": given_steps(settings.transform),
        "path": None if is_frame(path) else path,
        "fields": describe_fields(inspected),
        "classes": inspected.class_names or None,
        "splits": splits,
        "overlap": shared,
        "sampling": epoch and attempt("sampling", describe_sampling, epoch),
        "mixture": epoch and attempt("the mixture", describe_mixture, epoch),
        "batches": {
            "structure": attempt("batches", batches.describe_structure),
            "padding": padding,
            "largest": attempt("the largest batch", batches.describe_largest, epoch, largest),
        },
        "tokens": attempt("tokens trained on", describe_tokens),
        "fetching": epoch and attempt("fetching", describe_fetching, epoch, world_size),
        "ranks": describe_ranks(inspected, world_size, epoch),
        "columns": columns,
        "checks": check_repeatability(inspected),
        "engine": attempt("speed", describe_engine, epoch),
    }
    return facts, attempt("samples", gather_examples, epoch) if examples else None


def _as_json(value: object) -> Any:
    """Converts to JSON values, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
