"""A cursor that follows what Lightning has trained on, not what has been read.

Callbacks peek at the training loader, Lightning reads ahead, rebuilds loaders, runs empty epochs
after a resume and skips epoch numbers. None of that moves its count of trained batches.
"""

from typing import Any

from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from datamod.engine.cursor import Cursor, Opening, Progress, starts_afresh
from datamod.marks import Mark


class TrainerCursor(Cursor):
    """Shared by all training loaders of a DataModule. Outside a fit it is an ordinary cursor."""

    def __init__(self) -> None:
        super().__init__()
        self._trainer: Any = None
        self._restored: Mark | None = None  # stays until a batch after it has been trained on
        self._forget()

    def _forget(self) -> None:
        self._trained: Mark | None = None  # as of the start of Lightning's current epoch
        self._total_then: int | None = None
        self._passes: list[Progress] = []

    def follow(self, trainer: Any) -> None:
        if trainer is not self._trainer:
            self._commit()
            self._forget()
            self._trainer = trainer

    def load(self, mark: Mark) -> None:
        super().load(mark)
        self._restored = mark
        self._forget()

    def announce(self, epoch: int) -> None:
        if not self._fitting:
            return super().announce(epoch)
        self._commit()
        current = self._batches.current
        if self._restored is not None and current.processed not in (0, self._restored.step):
            # On another world size the rest of the epoch is another number of steps.
            current.ready = current.started = self._restored.step
            current.processed = current.completed = self._restored.step
        return None

    def upcoming(self) -> int:
        if not self._fitting:
            return super().upcoming()
        if (last := self._latest() or self._trained) is not None:
            return last.epoch + 1
        if self._restored is not None:
            return self._restored.epoch + self._is_spent(self._restored)
        return int(self._trainer.current_epoch)

    def begin(self) -> Opening:
        if not self._fitting:
            self._restored = None
            self._forget()
            return super().begin()
        if self._total_then is None or not self._batches.current.processed:
            self._commit()
        restored, epoch = None if self._latest() else self._restored, self.upcoming()
        if restored is not None and epoch == restored.epoch:
            epoch += starts_afresh(self._trainer.fit_loop, restored)
        continues = restored is not None and epoch == restored.epoch
        self._passes.append(Progress(restored if restored and continues else Mark(epoch)))
        self.loaded = self._asked = None
        return Opening(self._passes[-1], None if continues else restored)

    def move_on(self, progress: Progress) -> Progress:
        following = super().move_on(progress)
        if self._fitting:
            self._passes.append(following)
        return following

    def mark(self, sized: bool) -> Mark:
        if self._total_then is None and not self._fitting:
            return super().mark(sized)
        known = self._latest() or self._trained or self._restored
        return known or Mark(self._trainer.current_epoch)

    @property
    def _fitting(self) -> bool:
        state = getattr(self._trainer, "state", None)
        return bool(
            state and state.fn == TrainerFn.FITTING and state.status == TrainerStatus.RUNNING
        )

    @property
    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _is_spent(self, mark: Mark) -> bool:
        limit = self._trainer.limit_train_batches
        return mark.over or (isinstance(limit, int) and 0 < limit <= mark.step)

    def _latest(self) -> Mark | None:
        """The place after the last batch that was trained on in Lightning's current epoch."""
        if self._total_then is None:
            return None
        count, step = (
            self._batches.total.processed - self._total_then,
            self._batches.current.processed,
        )
        marks = [
            mark
            for progress in self._passes
            for mark in (progress.last, progress.previous)
            if count > 0 and mark.step - progress.start.step == count
        ]
        return min(marks, key=lambda mark: (mark.step != step, mark.epoch), default=None)

    def _commit(self) -> None:
        if (latest := self._latest()) is not None:
            self._trained, self._restored = latest, None
            self._passes = [each for each in self._passes if each.start.epoch > latest.epoch]
        if self._trainer is not None:
            self._total_then = self._batches.total.processed
