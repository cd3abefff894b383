"""Reads batches to check that validation repeats, epochs differ and a resume is exact."""

import copy
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from datamod import state_codec
from datamod.aliases import Batch
from datamod.epoch.plan import NotRows
from datamod.errors import StateError
from datamod.inspection.checks.batches import LOOKED_AT
from datamod.inspection.checks.epochs import DRAWING_SECONDS
from datamod.inspection.findings import CannotTell, Facts
from datamod.inspection.hashing import hash_value
from datamod.inspection.inspected import Inspected
from datamod.system.logs import hiding_log_lines

_COMPARED_DRAWS = 100_000
_FEWEST_TO_SHUFFLE = 10  # fewer draws may come in the same order by chance
_UNSEEDED = (
    "Draw from the global generators or one that the dataset holds, and keep no other state "
    "between samples"
)
_BUILD_ANEW = "If the dataset changes itself as it is read, build it anew before you train."


class Outcome(NamedTuple):
    """The result of one check, and what it was tried on."""

    status: str  # "passed", "failed" or "skipped"
    detail: str


def check_repeatability(inspected: Inspected) -> Facts:
    """Returns the `status` and `detail` of each of the three checks."""
    checks: dict[str, Callable[[Inspected], Outcome]] = {
        "validation_repeats": _validation_repeats,
        "epochs_differ": _epochs_differ,
        "resume_is_exact": _resume_is_exact,
    }
    outcomes = {}
    for name, check in checks.items():
        outcome = Outcome("skipped", "reading raised an error")
        with inspected.log.reading(name.replace("_", " ")):
            try:
                outcome = check(inspected)
            except CannotTell as reason:
                outcome = Outcome("skipped", str(reason))
        outcomes[name] = outcome._asdict()
    return outcomes


def _hashes(batches: Iterable[Batch], count: int = LOOKED_AT) -> list[int]:
    return [hash_value(batch) for batch in islice(batches, count)]


def _validation_repeats(inspected: Inspected) -> Outcome:
    if len(inspected.splits) < 2:
        raise CannotTell("no rows are held out")
    split = inspected.splits[1]
    with inspected.loader(split) as loader:
        first = _hashes(loader)
        if len(first) == LOOKED_AT and state_codec.is_stateful(inspected.data.parts.get(split)):
            loader.close()
            inspected.rewind()  # a stateful stream would continue where this pass stopped
        repeats = _hashes(loader) == first
        loader.set_epoch(1)
        is_random = repeats and not inspected.data.is_stream and _hashes(loader, 1) != first[:1]
    if is_random:
        inspected.log.remark(
            "random_validation",
            f"Samples of {split} depend on random draws, though each pass makes the same ones.",
            "If that is augmentation, move it to transform.train.",
        )
    if not repeats:
        message = f"Two passes over {split} gave different batches."
        inspected.log.finding("validation_varies", message, f"{_UNSEEDED}. {_BUILD_ANEW}")
    detail = f"two passes over the first {len(first)} batches of {split}"
    return Outcome("passed" if repeats else "failed", detail)


def _epochs_differ(inspected: Inspected) -> Outcome:
    with inspected.loader("train") as loader:
        first, second = _hashes(loader), _hashes(loader)
    detail, differ = f"the first {len(first)} batches of two epochs", first != second
    if first and not second:
        inspected.log.finding(
            "one_epoch_only",
            "The second epoch has no batch.",
            "Make the dataset's or the sampler's __iter__ start anew at each call.",
        )
        return Outcome("failed", detail)
    if differ and inspected.data.is_stream and state_codec.is_stateful(inspected.data.dataset):
        raise CannotTell("the stream carries on from where a pass is left")
    if not inspected.data.is_stream:
        differ, draws = _orders_differ(inspected, differ)
        if not differ and draws < _FEWEST_TO_SHUFFLE:
            raise CannotTell("an epoch is too short to tell")
        detail += ", and their orders"
    if differ:
        return Outcome("passed", detail)
    settings, message = inspected.settings, "Every epoch has the same order."
    sampler = getattr(settings.batch_sampler, "sampler", settings.sampler).name
    if inspected.data.is_stream:
        inspected.log.remark("fixed_order", message, "Shuffle inside the stream, if it can.")
        raise CannotTell("the stream repeats its own order")
    if sampler == "sequential" or (sampler == "auto" and settings.loader.shuffle is False):
        inspected.log.remark("fixed_order", message, "sampler=random shuffles each epoch.")
        raise CannotTell("the settings ask for a fixed order")
    way_out = "Let the sampler's order follow set_epoch, or use sampler=random."
    inspected.log.finding("epochs_repeat", message, way_out)
    return Outcome("failed", detail)


def _orders_differ(inspected: Inspected, otherwise: bool) -> tuple[bool, float]:
    """Returns whether two epochs' row orders differ, and how many draws were compared.

    Comparing batches would not do, because augmentation changes them even with the same rows.
    """
    with inspected.loader("train") as loader:
        plan = loader.plan()
        assert plan is not None
        try:
            epochs = [plan.run_sampler(n, _COMPARED_DRAWS, DRAWING_SECONDS) for n in (0, 1)]
            one, two = (draws.values for draws, _ in epochs)
        except NotRows:
            return otherwise, np.inf
    count = min(len(one), len(two))
    return bool((one[:count] != two[:count]).any()), count


def _resume_is_exact(inspected: Inspected) -> Outcome:
    outcome = _stop_and_resume(inspected, epoch=0)
    if outcome.status == "passed" and inspected.data.is_stream:
        with suppress(CannotTell):  # a stream's order may depend on its earlier passes
            return _stop_and_resume(inspected, epoch=1)
    return outcome


def _stop_and_resume(inspected: Inspected, epoch: int) -> Outcome:
    with inspected.loader("train") as loader:
        deadline = time.monotonic() + DRAWING_SECONDS
        is_whole = not epoch or all(time.monotonic() < deadline for _ in loader)
        batches = iter(loader)
        if not (done := len(_hashes(batches, 2))):
            raise CannotTell("training has no batch")
        state = copy.deepcopy(loader.state_dict())
        expected = _hashes(chain(batches, loader))
    problem = "A resumed loader gave other batches than one that never stopped."
    # The loader's "Resuming" log line would suggest that a training run had begun.
    with inspected.loader("train") as loader, hiding_log_lines("datamod", "Resuming"):
        try:
            loader.load_state_dict(state)
            is_exact = _hashes(chain(loader, loader), len(expected)) == expected
        except StateError as error:
            is_exact, problem = False, f"A resume is refused: {str(error).splitlines()[0]}"
    if not is_exact:
        way_out = f"{_UNSEEDED}, or give the sampler or stream state_dict and load_state_dict."
        inspected.log.finding("resume_differs", problem, f"{way_out} {_BUILD_ANEW}")
    detail = f"{len(expected)} batches after a stop at step {done}"
    if epoch:
        detail += " of the second epoch" if is_whole else " of a second pass, after a short first"
    return Outcome("passed" if is_exact else "failed", detail)
