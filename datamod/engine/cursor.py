"""Where a loader is in its run: which epoch comes next, and from where."""

import warnings
from typing import Any, NamedTuple

from datamod.engine.host import fit_loop
from datamod.errors import DataWarning
from datamod.marks import Mark


class Progress:
    """What one pass has delivered."""

    __slots__ = ("last", "previous", "start")

    def __init__(self, start: Mark) -> None:
        self.start = self.previous = self.last = start


class Opening(NamedTuple):
    progress: Progress
    left: Mark | None = None  # a restored epoch that is not continued
    may_move_on: bool = True  # to the next epoch, if the restored one has nothing left


class Cursor:
    def __init__(self) -> None:
        self.loaded: Mark | None = None
        self._progress: Progress | None = None
        self._asked: int | None = None
        self._exact = False
        self._offset = 0  # our epoch less the announced one

    @property
    def was_asked(self) -> bool:
        return self._asked is not None

    def set_epoch(self, epoch: int) -> None:
        self._asked, self._exact, self._offset = epoch, True, 0

    def announce(self, epoch: int) -> None:
        """A framework's epoch number, which after a resume may be off by a constant."""
        self._asked, self._exact = epoch, False

    def load(self, mark: Mark) -> None:
        self.loaded, self._asked, self._progress = mark, None, None

    def upcoming(self) -> int:
        """The epoch of the next pass."""
        if self.loaded is not None and not (self.was_asked and self._exact):
            return self.loaded.epoch + self.loaded.over
        if self._asked is not None:
            return self._asked + self._offset
        return self._progress.start.epoch + 1 if self._progress else 0

    def begin(self) -> Opening:
        loop = fit_loop() if self._progress is None else None
        if loop is not None and self._asked is None:  # it may read before it announces
            self.announce(loop.epoch_progress.current.processed)
        loaded, epoch, exact = self.loaded, self.upcoming(), self.was_asked and self._exact
        if loaded is not None and loop is not None and epoch == loaded.epoch:
            epoch += starts_afresh(loop, loaded)
        elif loaded is not None and epoch != loaded.epoch and loaded.position and not loaded.over:
            warn_of_lost_rest(loaded, f"set_epoch({epoch}) asks for another epoch", "")
        continues = loaded is not None and epoch == loaded.epoch
        if self._asked is not None:
            self._offset = epoch - self._asked
        self._progress = Progress(loaded if loaded and continues else Mark(epoch))
        self.loaded = self._asked = None
        return Opening(self._progress, None if continues else loaded, not exact)

    def move_on(self, progress: Progress) -> Progress:
        self._offset += 1
        self._progress = Progress(Mark(progress.start.epoch + 1))
        return self._progress

    def mark(self, sized: bool) -> Mark:
        """The place after the last batch that the consumer has had."""
        progress = self._progress
        if self.loaded is not None and not (self.was_asked and self._exact):
            return self.loaded
        last = self.loaded or (progress.last if progress else None)
        if last is None or (self.was_asked and self._exact):
            epoch = self.upcoming()
            same = last and (last.epoch + last.over == epoch if progress else last.epoch == epoch)
            return last if last and same and (last.over or not progress) else Mark(epoch)
        if progress and not sized and not last.over and (loop := fit_loop()) is not None:
            trained = loop.epoch_loop.batch_progress.current.processed
            return progress.previous if progress.previous.step == trained else last
        return last


def starts_afresh(loop: Any, loaded: Mark) -> bool:
    """Whether Lightning has begun a new epoch, although `loaded` lies within one."""
    if not loaded.step or loop.epoch_loop.batch_progress.current.processed:
        return False
    if loaded.step < loop.max_batches:
        warn_of_lost_rest(
            loaded,
            "Lightning counts an epoch that was stopped as finished",
            " Resume with max_steps set, or from a checkpoint written during the epoch "
            "(ModelCheckpoint's every_n_train_steps).",
        )
    return True


def warn_of_lost_rest(loaded: Mark, reason: str, way_out: str) -> None:
    warnings.warn(
        f"The saved state is {loaded.step} batches into epoch {loaded.epoch}, but {reason}, so "
        f"the rest of that epoch is left out.{way_out}",
        DataWarning,
        stacklevel=2,
    )
