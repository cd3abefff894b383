"""Tracking a loader's position in its run: which epoch comes next, and from which batch.

The "host" is the training framework. A "look" is a pass that the host does not train on, as when a
callback peeks at a batch.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from datamod.aliases import State
from datamod.engine.hosts.base import Host, PassStart
from datamod.engine.resume.state import warn_of_lost_rest
from datamod.epoch.position import Bookmark, Keys, Task
from datamod.errors import StateError


class Progress:
    """The start of one pass, and the bookmarks after its latest batches.

    Several bookmarks are kept because the host may have read two batches ahead, and a checkpoint
    may go back further, to the optimizer's last step.

    Attributes:
        before: what is saved until the first batch: `start`, or the end of the previous epoch if
            that holds a stream's state.
        samples: how many samples all ranks together took from a stream for the latest batch.
        keys: the keys of each delivered batch, if `Cursor.keeps_keys` is set.
        drawn: with `keeps_keys`, the keys of the batches not yet delivered, by their step.
    """

    def __init__(
        self, start: Bookmark, previous_end: Bookmark | None = None, accumulation: int = 1
    ) -> None:
        self.start = self.before = start
        self.marks = deque([start], maxlen=2 + accumulation)
        self.samples = 0
        self.keys: deque[Keys] = deque()
        self.drawn: dict[int, Keys] | None = None
        end = previous_end
        if end and end.over and end.epoch + 1 == start.epoch and "lanes" in (end.detail or ()):
            self.before = end

    def noting_keys(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Yield the tasks, and note the keys of each in `drawn`."""
        self.drawn = drawn = {}
        for keys, mark in tasks:
            drawn[mark.step] = keys
            yield keys, mark

    def keep_keys(self, step: int, kept: Keys | None) -> None:
        """Add a delivered batch to `keys`. `kept` are its keys, if some samples were skipped."""
        assert self.drawn is not None
        drawn = self.drawn.pop(step)
        self.keys.append(drawn if kept is None else kept)

    @property
    def last(self) -> Bookmark:
        """The position after the latest batch."""
        return self.marks[-1]


class NewPass(NamedTuple):
    """How a pass starts, as decided by `Cursor.begin`."""

    progress: Progress
    previous_end: Bookmark | None = None  # where the epoch before this one stopped
    is_restored: bool = False  # `previous_end` or the start comes from saved state
    may_move_on: bool = True  # go on to the next epoch if the restored epoch has nothing left
    is_a_look: bool = False  # a callback's pass, which must not move the training position
    must_be_full: bool = False  # a fully skipped batch must be replaced
    repeats_batches: bool = False  # every epoch has the same batches, for overfitting


class Cursor:
    """Decides the epoch and position at which each pass starts, and the position to save.

    By default a pass continues the loaded epoch or starts the next one. `set_epoch` and the host
    can override that.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.loaded: Bookmark | None = None  # a loaded position that no pass has used yet
        self.resumed: Bookmark | None = (
            None  # the position loaded last, even after a pass has used it
        )
        self.unread_stream: tuple[int, list[object]] | None = (
            None  # an epoch, and the stream's states before that epoch was read
        )
        # A state saved before a fix in datamod changed the run's rows. Loading it restarts its
        # epoch.
        self.outdated: State | None = None
        self.refusal: str | None = None  # if set, starting a pass raises this message
        self.keeps_keys = False  # record keys in `progress.keys`, which the caller must drain
        self._awaits_training = False  # `loaded` is reserved for the host's training pass
        self._progress: Progress | None = None
        self._host_trains = False  # `_progress` is the host's training pass
        self._stood_at: Bookmark | None = None  # the position before `load` replaced it
        self._origin: Bookmark | None = None  # the saved state that the host's pass began from
        # The first look since the latest training batch, and that batch's position.
        self._look: tuple[Progress, Bookmark | None] | None = None
        self._asked: int | None = None  # the epoch given to the loader's set_epoch
        self._announced: int | None = None  # the epoch given to the sampler's set_epoch
        self._accumulation = 1  # batches in a step of the host's optimizer
        self._offset = 0  # our epoch minus the announced epoch

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_host_trains": False}  # no host trains on a copy

    @property
    def was_asked(self) -> bool:
        """Whether `set_epoch` has fixed the epoch of the next pass."""
        return self._asked is not None

    @property
    def progress(self) -> Progress | None:
        """The progress of the latest pass, not counting a look during training."""
        return self._progress

    def set_epoch(self, epoch: int) -> None:
        """Fix the epoch of the next pass, overriding the host and the sampler."""
        self._asked, self._offset = epoch, 0

    def announce(self, epoch: int) -> None:
        """Note the epoch given to the sampler. A framework's number may be off by a constant."""
        self._announced = epoch
        if (begun := self._progress) and begun.last is begun.start and begun.start.epoch == epoch:
            # A loader that was rebuilt around our sampler passes our own epoch back to us.
            self._offset = 0
        if self.host.epoch_announced() and self.loaded and self.loaded.epoch == epoch:
            self.set_epoch(epoch)

    def stood_at(self, mark: Bookmark) -> bool:
        """Whether the loader had read up to `mark` by itself when that state was loaded."""
        own = self._stood_at
        return own is not None and (own.epoch, own.position) == (mark.epoch, mark.position)

    def is_outdated(self, state: State) -> bool:
        """Whether `state` matches `outdated` by value, because a host may load its own copy."""
        known = self.outdated
        names = ("epoch", "position", "fingerprint")
        return known is not None and all(state.get(name) == known.get(name) for name in names)

    def load(self, mark: Bookmark, step_change: int = 0) -> None:
        """Resume from `mark`. `step_change` is how far a new batch or world size moved its step."""
        self.loaded = self.resumed = mark
        self._host_trains = False
        if self._progress is not None:
            self._stood_at = self._progress.last
        self._awaits_training = self.host.state_loaded(mark, step_change)
        self._asked = self._announced = self._progress = self._look = None

    def upcoming(self) -> int:
        """The epoch of the next pass."""
        if self._asked is not None:
            return self._asked
        if self.loaded is not None:
            return self.loaded.epoch + 1 if self.loaded.over else self.loaded.epoch
        if self._announced is not None:
            return self._announced + self._offset
        return self._progress.start.epoch + 1 if self._progress else 0

    def begin(self) -> NewPass | None:
        """Start a pass and return how it starts, or None if the host wants an empty one."""
        if self.refusal is not None:
            raise StateError(self.refusal)
        used = self._last_used()  # before the host starts to count anew
        asked, loaded = self._asked, self.loaded
        start = self.host.begin_pass(loaded)  # it may load state that its framework has withheld
        if asked not in (None, start.epoch):  # which is no start for another epoch
            self.loaded = loaded
        self._asked = asked
        # A pass that had no batches has used the loaded state, which would only repeat that.
        was_empty = (last := self._last_fetched()) is not None and last.over and not last.step
        if start.replaces_last and not was_empty:
            self.loaded = self._origin
        if start.kind == "empty":
            return None
        if start.kind == "train":
            return self._begin_training(start, used)
        if start.kind == "look" and (self._host_trains or (self.loaded and self._awaits_training)):
            new_pass = NewPass(Progress(Bookmark(self.upcoming())), is_a_look=True)
        else:
            self._host_trains = False
            new_pass = self._open(self.upcoming(), self._last_used())
        if start.kind == "look" and self._latest_look() is None:
            self._look = new_pass.progress, self._last_fetched()
        return new_pass

    def move_on(self, progress: Progress) -> Progress:
        """Go on to the next epoch, because the restored epoch had nothing left."""
        self._offset += 1
        self._progress = Progress(Bookmark(progress.start.epoch + 1), None, self._accumulation)
        return self._progress

    def batches_to_redo(self) -> int:
        """How many used batches a resume must repeat, because their gradients were not applied."""
        if self._progress is None or not self._host_trains or self._asked is not None:
            return 0
        count = min(self.host.batches_to_redo(), self.host.batches_used() or 0)
        if not count or (last := self._last_used()) is None or last.over:
            return 0
        return count if self._progress.marks[0].step <= last.step - count else 0

    def mark(self, less: int = 0) -> Bookmark:
        """The position after the last batch that was used, or `less` batches earlier."""
        last = self.loaded or self._last_used(less)
        if self._progress is not None and last is self._progress.start:
            last = self._progress.before
        if self._asked is None:
            return last or Bookmark(self.upcoming())
        if last is not None and last is self.loaded and last.epoch == self._asked:
            return last
        return (
            last if last and last.over and last.epoch + 1 == self._asked else Bookmark(self._asked)
        )

    def _last_fetched(self) -> Bookmark | None:
        return self._progress.last if self._progress and self._host_trains else None

    def _last_used(self, less: int = 0) -> Bookmark | None:
        if (progress := self._progress) is None:
            return None
        used = self.host.batches_used() if self._host_trains else None
        if used is None:
            return progress.last
        if used == less:
            return self._origin or progress.start
        step = progress.start.step + used - less
        return next((mark for mark in progress.marks if mark.step == step), progress.last)

    def _latest_look(self) -> Progress | None:
        """The first look since training last fetched a batch."""
        return self._look[0] if self._look and self._look[1] is self._last_fetched() else None

    def _open(self, epoch: int, used: Bookmark | None) -> NewPass:
        loaded, is_exact = self.loaded, self._asked is not None
        continues = loaded is not None and epoch == loaded.epoch
        if loaded is not None and is_exact and not continues:
            warn_of_lost_rest(loaded, epoch)
        if self._announced is not None:
            self._offset = epoch - self._announced
        previous_end = None if continues else loaded or used
        start = loaded if loaded and continues else Bookmark(epoch)
        self._progress = Progress(start, previous_end, self._accumulation)
        self.loaded = self._asked = self._announced = None
        return NewPass(self._progress, previous_end, loaded is not None, may_move_on=not is_exact)

    def _begin_training(self, start: PassStart, used: Bookmark | None) -> NewPass:
        look, origin = self._latest_look(), self.loaded
        self._accumulation = start.accumulation
        if origin is not None and self._asked == start.epoch == origin.epoch + 1:
            self._asked = None  # the host has ended the saved epoch, so none of it is left out
        if start.epoch is not None:
            epoch, used = start.epoch, None
        elif self._progress is not None and self._host_trains:
            epoch = self._progress.start.epoch + (0 if start.replaces_last else 1)
        else:
            epoch = self.upcoming()
        new_pass = self._open(epoch if self._asked is None else self._asked, used)
        new_pass = new_pass._replace(
            must_be_full=self.host.needs_full_epoch, repeats_batches=start.repeats_batches
        )
        self._host_trains, self._origin, self._look = True, origin, None
        # A look has advanced a stateful sampler, so rewind it for training.
        if origin is None and look and "first" in (detail := look.last.detail or {}):
            before_the_look = Bookmark(epoch, detail=detail | {"own": detail["first"]})
            return new_pass._replace(previous_end=before_the_look, is_restored=True)
        return new_pass
