"""The timings that `num_workers="auto"` takes, and the number of workers that follows."""

import logging
import math
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from datamod.engine.autotune.worker_safety import Undeclared
from datamod.epoch.position import process_rank
from datamod.sources.wrappers import wrapped

log = logging.getLogger("datamod")

_TIMED_SECONDS = 0.25  # inline reading to time first; a shorter job never starts a worker
_TIMED_BATCHES = 4
_TRIAL_SECONDS = 1.0  # the shortest time for which workers are timed
_WARM_UP = 4  # untimed batches for each worker, while it allocates its memory
_NOTICEABLE = 0.05  # share of each step that reading must take for workers to be tried
_SLOWER = 0.9  # the least speed-up that keeps workers; they gain once copy-on-write is done
_HANDOVER_SECONDS = 100e-6  # the assumed cost of receiving one batch from a worker
_MAX_WORKERS = 32
_FIRST_WORKERS = 8  # for data that is known to be slow, until the consumer has been timed

# The objects without `worker_safe` that were logged, by name, so that each is logged only once.
_logged: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()


class Auto(int):
    """The value of `num_workers="auto"`: the upper limit, as an int that Lightning can compare."""


@dataclass
class Timings:
    """How long the consumer waited for each batch, and how long it worked between batches."""

    waits: list[float] = field(default_factory=list)
    rests: list[float] = field(default_factory=list)
    waited: float = 0
    rested: float = 0

    def add(self, wait: float, rest: float | None) -> None:
        """Record one batch. `rest` is the consumer's time before it, None at a pass's start."""
        self.waits.append(wait)
        self.waited += wait
        if rest is not None:
            self.rests.append(rest)
            self.rested += rest

    @property
    def rest(self) -> float:
        """The consumer's time between batches: a median, so a checkpoint cannot skew it."""
        return median(self.rests or [0])


@dataclass
class Choice:
    """The decision of `num_workers="auto"` and its timings, kept from pass to pass."""

    workers: int = 0
    why: str | None = None  # None until it is decided
    has_doubts: bool = False  # no workers are used because they failed
    undeclared: str | None = None  # no workers are used because this object lacks `worker_safe`
    inline: Timings = field(default_factory=Timings)
    trial: Timings = field(default_factory=Timings)
    _warmed: int = 0
    _has_logged: bool = False

    @property
    def is_inline(self) -> bool:
        """Whether it has decided on no workers."""
        return self.why is not None and not self.workers

    @property
    def patience(self) -> float:
        """Seconds after which a worker counts as stuck."""
        return 10 + 20 * max(self.inline.waits, default=30)

    @property
    def reading_share(self) -> float:
        """The share of each step that reading takes without workers."""
        read = median(self.inline.waits or [0])
        return read / (read + self.inline.rest) if read else 0

    def workers_to_try(self, most: int) -> int:
        """The number of workers to try: 0 if it is too early to say, or if they could not help."""
        timings = self.inline
        if timings.waited < _TIMED_SECONDS or len(timings.waits) < _TIMED_BATCHES:
            return 0
        if self.reading_share <= _NOTICEABLE:
            self.decide(0, f"reading takes {self.reading_share:.1%} of each step")
            return 0
        return _to_keep_up(median(timings.waits), timings.rest, most)

    def workers_to_start_with(self, dataset: Any, world_size: int, most: int) -> int:
        """The workers to start at once for a dataset that is known to be slow, or else 0.

        That saves timing four batches inline, which may be half an epoch.
        """
        is_new = self.why is None and not self.workers and not self.inline.waits
        seconds = _known_seconds(dataset) if is_new else 0
        is_slow = seconds and seconds * len(dataset) / world_size >= _TIMED_SECONDS
        return min(most, _FIRST_WORKERS) if is_slow else 0

    def judge(self, wait: float, rest: float | None, most: int) -> None:
        """Record the timing of one batch from the workers, and decide once there are enough."""
        self._warmed, trial = self._warmed + 1, self.trial
        if self._warmed <= _WARM_UP * self.workers:
            return
        trial.add(wait, rest)
        if len(trial.waits) < 4 * self.workers or trial.waited + trial.rested < _TRIAL_SECONDS:
            return
        step = fmean(trial.waits) + trial.rest
        if not self.inline.waits:  # the workers started at once, so there is no inline timing
            is_starved = fmean(trial.waits) > _NOTICEABLE * step
            needed = _to_keep_up(step * self.workers, trial.rest, most) if is_starved else 0
            self.decide(max(self.workers, needed), "this data is known to be slow to read")
        elif (gain := (fmean(sorted(self.inline.waits)[:-1]) + self.inline.rest) / step) >= _SLOWER:
            self.decide(self.workers, f"{gain:.1f} times as fast as none")
        else:
            self.decide(0, f"workers were {1 - gain:.0%} slower")

    def decide(self, workers: int, why: str) -> None:
        """Fix the number of workers, and log the reason."""
        self.workers, self.why, self.trial = workers, why, Timings()
        log.info("num_workers=auto takes %s: %s", workers or "none", why)

    def hold_back(self, undeclared: Undeclared) -> None:
        """Stay inline although workers could help, and say how to get them."""
        self.workers, self.undeclared = 0, str(undeclared)
        self.why = f"reading takes {self.reading_share:.0%} of each step, but {remedy(undeclared)}"
        if not self._has_logged and undeclared.name not in _logged and process_rank()[0] == 0:
            log.warning("num_workers=auto starts no workers: %s.", self.why)
            with suppress(TypeError):  # not everything has weak references
                _logged[undeclared.name] = undeclared.part
        self._has_logged = True

    def reopen(self) -> None:
        """Undo `hold_back`, so that workers get a trial."""
        self.why, self.undeclared, self.trial, self._warmed = None, None, Timings(), 0


def _to_keep_up(read: float, rest: float, most: int) -> int:
    return min(math.ceil(1.5 * read / (rest + _HANDOVER_SECONDS)), most, _MAX_WORKERS)


def _known_seconds(dataset: Any) -> float:
    """The minimum time to read a sample, as our own datasets state it in `least_seconds`."""
    if parts := wrapped(dataset):
        return min(map(_known_seconds, parts))
    return float(dataset.least_seconds) if hasattr(type(dataset), "least_seconds") else 0


def remedy(undeclared: Undeclared) -> str:
    """The message that says why there are no workers, and how to allow them."""
    return (
        f"{undeclared} is not declared safe for workers. If samples depend only on their index, "
        "the seeded generators and set_epoch, and each process opens its own files, give it "
        "worker_safe = True or set loader.worker_safe=true"
    )
