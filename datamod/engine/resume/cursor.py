"""Where a loader is in its run: which epoch comes next, and from where."""

import warnings
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from datamod.compat import lightning
from datamod.epoch.position import Mark
from datamod.errors import DataWarning


class Progress:
    """What one pass has delivered. Lightning may be two batches behind it."""

    def __init__(self, start: Mark) -> None:
        self.start, self.marks = start, deque([start], maxlen=3)

    @property
    def last(self) -> Mark:
        return self.marks[-1]


class Opening(NamedTuple):
    progress: Progress
    left: Mark | None = None  # where the epoch before this one stopped
    restored: bool = False  # `left` or the start comes from saved state
    may_move_on: bool = True  # to the next epoch, if the restored one has nothing left
    is_a_look: bool = False  # a callback's, beside the pass that Lightning trains on


@dataclass
class TrainingPass:
    """The pass that Lightning trains on."""

    loop: weakref.ref[Any]
    progress: Progress
    origin: Mark | None  # the saved state that it began from
    trained_before: int
    is_early: bool  # begun before Lightning's counters were sure to be restored


class Cursor:
    def __init__(self) -> None:
        self.loaded: Mark | None = None
        self._shift = 0  # the loaded step on this world size, less the one that was saved
        self._awaits_fit = False  # `loaded` is for a Trainer that has yet to read
        self._progress: Progress | None = None
        self._fit: TrainingPass | None = None
        self._look: tuple[Progress, Any] | None = None  # the first since that batch of training
        self._asked: int | None = None  # by set_epoch
        self._announced: int | None = None
        self._offset = 0  # our epoch less the announced one

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fit": None}

    @property
    def was_asked(self) -> bool:
        return self._asked is not None

    def set_epoch(self, epoch: int) -> None:
        self._asked, self._offset = epoch, 0

    def announce(self, epoch: int) -> None:
        """The epoch as told to a sampler. After a resume, a framework's is off by a constant."""
        self._announced, caller = epoch, lightning.caller()
        if (loop := caller.loop) is not None:
            lightning.mend_counters(loop)
            lightning.shift_step(loop, self._shift)
            self._shift = 0
            if self._fit is not None and self._fit.is_early:
                self._fit.trained_before, self._fit.is_early = lightning.trained_in_all(loop), False
        elif self.loaded and self.loaded.epoch == epoch and not caller.in_fabric:
            self.set_epoch(epoch)

    def load(self, mark: Mark, shift: int = 0, for_fit: bool = False) -> None:
        self.loaded, self._shift = mark, shift
        self._awaits_fit = for_fit or lightning.caller().loop is not None
        self._asked = self._announced = self._progress = self._fit = self._look = None

    def upcoming(self) -> int:
        """The epoch of the next pass."""
        if self._asked is not None:
            return self._asked
        if self.loaded is not None:
            return self.loaded.epoch + self.loaded.over
        if self._announced is not None:
            return self._announced + self._offset
        return self._progress.start.epoch + 1 if self._progress else 0

    def begin(self) -> Opening | None:
        """None if the pass is to be empty."""
        caller = lightning.caller()
        if caller.fetches:
            return self._begin_training(caller)
        if caller.in_trainer and (self._fit or (self.loaded and self._awaits_fit)):
            opening = Opening(Progress(Mark(self.upcoming())), is_a_look=True)
        else:
            self._fit = None
            opening = self._open(self.upcoming())
        if caller.in_trainer and (self._look is None or self._look[1] is not self._last_fetched()):
            self._look = opening.progress, self._last_fetched()
        return opening

    def move_on(self, progress: Progress) -> Progress:
        """Go on to the next epoch, as the restored one had nothing left."""
        self._offset += 1
        self._progress = Progress(Mark(progress.start.epoch + 1))
        if self._fit is not None:
            self._fit.progress = self._progress
        return self._progress

    def mark(self) -> Mark:
        """The place after the last batch that the consumer has used."""
        last = self.loaded or self._last_used()
        if self._asked is None:
            return last or Mark(self.upcoming())
        if last is not None and last is self.loaded and last.epoch == self._asked:
            return last
        return last if last and last.over and last.epoch + 1 == self._asked else Mark(self._asked)

    def _last_fetched(self) -> Mark | None:
        return self._fit.progress.last if self._fit else None

    def _last_used(self) -> Mark | None:
        progress, fit = self._progress, self._fit
        if progress is None or fit is None or (loop := fit.loop()) is None:
            return progress.last if progress else None
        if not (trained := lightning.trained_in_all(loop) - fit.trained_before):
            return fit.origin or progress.start
        step = progress.start.step + trained
        return next((mark for mark in progress.marks if mark.step == step), progress.last)

    def _open(self, epoch: int) -> Opening:
        loaded, exact = self.loaded, self._asked is not None
        continues = loaded is not None and epoch == loaded.epoch
        if loaded is not None and exact and not continues:
            _warn_of_lost_rest(loaded, f"set_epoch({epoch}) asks for another epoch")
        left = None if continues else loaded or self._last_used()
        if self._announced is not None:
            self._offset = epoch - self._announced
        self._progress = Progress(loaded if loaded and continues else Mark(epoch))
        self.loaded = self._asked = self._announced = None
        return Opening(self._progress, left, loaded is not None, not exact)

    def _begin_training(self, caller: lightning.Caller) -> Opening | None:
        """Lightning's epoch numbers skip after a resume, so they only say where to start."""
        loop, fit = caller.loop, self._fit
        look = self._look[0] if self._look and self._look[1] is self._last_fetched() else None
        if fit is None or fit.loop() is not loop:
            self._progress = None
            epoch = lightning.epoch_number(loop) if self.loaded else self._epoch_after_restart(loop)
        elif lightning.trained_in_all(loop) == fit.trained_before:  # it threw the last pass away
            self.loaded, epoch = fit.origin, fit.progress.start.epoch
        else:
            epoch = fit.progress.start.epoch + 1
        if (loaded := self.loaded) is not None:
            moves_on = _is_spent(loop, loaded) if caller.sets_up else _moves_on(loop, loaded)
            if moves_on is None:
                return None
            epoch = loaded.epoch + moves_on
        opening = self._open(epoch if self._asked is None else self._asked)
        trained, self._look = lightning.trained_in_all(loop), None
        self._fit = TrainingPass(
            weakref.ref(loop), opening.progress, loaded, trained, caller.sets_up
        )
        if loaded is None and look and "first" in (detail := look.last.detail or {}):
            before_the_look = Mark(epoch, detail=detail | {"own": detail["first"]})
            return opening._replace(left=before_the_look, restored=True)
        return opening

    def _epoch_after_restart(self, loop: Any) -> int:
        state = lightning.withheld_state(loop, self._belongs_to)
        if state is None or state.get("fingerprint", {}).get("seed") is None:
            return lightning.epoch_number(loop)
        saved = Mark(*(state[name] for name in Mark._fields))
        _warn_if_stopped(loop, saved)
        return saved.epoch + 1

    def _belongs_to(self, loader: Any) -> bool:
        return getattr(getattr(loader, "_memory", None), "cursor", None) is self


def _is_spent(loop: Any, saved: Mark) -> bool:
    return saved.over or saved.step >= lightning.epoch_limit(loop)


def _moves_on(loop: Any, saved: Mark) -> bool | None:
    """Whether Lightning has begun a new epoch; None if it is finishing an empty one."""
    lightning.mend_counters(loop)
    if not (trained := lightning.trained_in_epoch(loop)):
        _warn_if_stopped(loop, saved)
        return bool(saved.step) or saved.over
    if trained >= lightning.epoch_limit(loop) or (
        saved.over and lightning.lets_loaders_run_out(loop)
    ):
        return None
    return saved.over


def _warn_if_stopped(loop: Any, saved: Mark) -> None:
    if saved.step and not _is_spent(loop, saved) and lightning.has_one_loader(loop):
        _warn_of_lost_rest(
            saved,
            "Lightning counts an epoch that was stopped as finished",
            "\nResume with max_steps set, or from a checkpoint that was written during the epoch.",
        )


def _warn_of_lost_rest(saved: Mark, reason: str, way_out: str = "") -> None:
    if saved.position and not saved.over:
        warnings.warn(
            f"The saved state is {saved.step} batches into epoch {saved.epoch}, but {reason}, so "
            f"the rest of that epoch is left out.{way_out}",
            DataWarning,
            stacklevel=2,
        )
