"""Where a loader is in its run: which epoch comes next, and from where."""

import warnings
import weakref
from typing import Any, NamedTuple

from datamod.engine import host
from datamod.errors import DataWarning
from datamod.marks import Mark


class Progress:
    """What one pass has delivered."""

    __slots__ = ("last", "previous", "start")

    def __init__(self, start: Mark) -> None:
        self.start = self.previous = self.last = start


class Opening(NamedTuple):
    progress: Progress
    left: Mark | None = None  # where the epoch before this one stopped
    restored: bool = False  # `left` or the start comes from saved state
    may_move_on: bool = True  # to the next epoch, if the restored one has nothing left
    is_a_look: bool = False  # a callback's, beside the pass that Lightning trains on


class Fit(NamedTuple):
    """The pass that Lightning trains on."""

    loop: weakref.ref[Any]
    progress: Progress
    trained_before: int
    origin: Mark | None  # the saved state that it began from


class Cursor:
    def __init__(self) -> None:
        self.loaded: Mark | None = None
        self._progress: Progress | None = None
        self._fit: Fit | None = None
        self._asked: int | None = None  # by set_epoch
        self._announced: int | None = None
        self._awaits_fit = False  # `loaded` is for a Trainer that has yet to read
        self._offset = 0  # our epoch less the announced one

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fit": None}

    @property
    def was_asked(self) -> bool:
        return self._asked is not None

    def set_epoch(self, epoch: int) -> None:
        self._asked, self._offset = epoch, 0

    def announce(self, epoch: int) -> None:
        """A framework's epoch number, which after a resume may be off by a constant."""
        self._announced = epoch
        loop = host.caller().loop if self.loaded is not None else None
        if loop is not None and self.loaded and host.trained_in_epoch(loop):
            # On another world size the rest of the epoch is another number of steps.
            host.move_to_step(loop, self.loaded.step)

    def load(self, mark: Mark, for_fit: bool = False) -> None:
        self.loaded, self._awaits_fit = mark, for_fit or host.caller().loop is not None
        self._asked = self._announced = self._progress = self._fit = None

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
        caller = host.caller()
        if caller.fetches:
            return self._begin_training(caller)
        if caller.in_trainer and (self._fit or (self.loaded and self._awaits_fit)):
            return Opening(Progress(Mark(self.upcoming())), is_a_look=True)
        self._fit = None
        return self._open(self.upcoming())

    def move_on(self, progress: Progress) -> Progress:
        """Go on to the next epoch, as the restored one had nothing left."""
        self._offset += 1
        self._progress = Progress(Mark(progress.start.epoch + 1))
        if self._fit is not None:
            self._fit = self._fit._replace(progress=self._progress)
        return self._progress

    def mark(self) -> Mark:
        """The place after the last batch that the consumer has used."""
        last = self.loaded or self._last_used()
        if self._asked is None:
            return last or Mark(self.upcoming())
        if last is not None and last is self.loaded and last.epoch == self._asked:
            return last
        return last if last and last.over and last.epoch + 1 == self._asked else Mark(self._asked)

    def _last_used(self) -> Mark | None:
        progress, loop = self._progress, self._fit and self._fit.loop()
        if progress is None or self._fit is None or not loop:
            return progress.last if progress else None
        if host.trained_in_all(loop) == self._fit.trained_before:
            return self._fit.origin or progress.start
        step = host.trained_in_epoch(loop)
        return progress.previous if progress.previous.step == step else progress.last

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

    def _begin_training(self, caller: host.Caller) -> Opening | None:
        """Lightning's epoch numbers skip after a resume, so they only say where to start."""
        loop, fit = caller.loop, self._fit
        if fit is None or fit.loop() is not loop:
            self._progress = None
            epoch = host.epoch_number(loop) if self.loaded else self._epoch_after_restart(loop)
        elif host.trained_in_all(loop) == fit.trained_before:  # it threw the last pass away
            self.loaded, epoch = fit.origin, fit.progress.start.epoch
        else:
            epoch = fit.progress.start.epoch + 1
        if (loaded := self.loaded) is not None:
            trained, limit = host.trained_in_epoch(loop), host.epoch_limit(loop)
            if not caller.sets_up and trained >= limit:
                return None  # it would train on one batch more, and then end the epoch
            is_spent = loaded.over or loaded.step >= limit
            starts_afresh = bool(loaded.step and not trained and not caller.sets_up)
            if starts_afresh and not is_spent:
                _warn_of_lost_rest(loaded, _COUNTED_AS_FINISHED, _RESUME_MID_EPOCH)
            epoch = loaded.epoch + (is_spent or starts_afresh)
        opening = self._open(epoch if self._asked is None else self._asked)
        self._fit = Fit(weakref.ref(loop), opening.progress, host.trained_in_all(loop), loaded)
        return opening

    def _epoch_after_restart(self, loop: Any) -> int:
        state = host.withheld_state(loop)
        if not isinstance(state, dict) or state.get("fingerprint", {}).get("seed") is None:
            return host.epoch_number(loop)
        saved = Mark(*(state[name] for name in Mark._fields))
        if saved.step < host.epoch_limit(loop):
            _warn_of_lost_rest(saved, _COUNTED_AS_FINISHED, _RESUME_MID_EPOCH)
        return saved.epoch + 1


_COUNTED_AS_FINISHED = "Lightning counts an epoch that was stopped as finished"
_RESUME_MID_EPOCH = (
    "\nResume with max_steps set, or from a checkpoint that was written during the epoch."
)


def _warn_of_lost_rest(saved: Mark, reason: str, way_out: str = "") -> None:
    if saved.position and not saved.over:
        warnings.warn(
            f"The saved state is {saved.step} batches into epoch {saved.epoch}, but {reason}, so "
            f"the rest of that epoch is left out.{way_out}",
            DataWarning,
            stacklevel=2,
        )
