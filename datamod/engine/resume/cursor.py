"""Where a loader is in its run: which epoch comes next, and from where."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from datamod.engine.hosts.base import Host, PassStart
from datamod.engine.resume.state import warn_of_lost_rest
from datamod.epoch.position import Mark
from datamod.errors import StateError


class Progress:
    """What one pass has delivered.

    The host may be two batches behind it, and the host's optimizer up to one of its steps more.
    """

    def __init__(self, start: Mark, left: Mark | None = None, accumulation: int = 1) -> None:
        self.start, self.marks = start, deque([start], maxlen=2 + accumulation)
        self.keys: deque[Any] = deque()  # of each batch, under `Cursor.keeps_keys`
        self.samples = 0  # that all ranks together took from a stream for the last batch
        # The end of the epoch before is the same place, and says how it has left a stream.
        follows_on = left is not None and left.over and left.epoch + 1 == start.epoch
        self.before = left if left and follows_on and "lanes" in (left.detail or ()) else start

    @property
    def last(self) -> Mark:
        return self.marks[-1]


class Opening(NamedTuple):
    progress: Progress
    left: Mark | None = None  # where the epoch before this one stopped
    is_restored: bool = False  # `left` or the start comes from saved state
    may_move_on: bool = True  # to the next epoch, if the restored one has nothing left
    is_a_look: bool = False  # a callback's, beside the pass that the host trains on
    must_be_full: bool = False
    repeats_batches: bool = False


class Cursor:
    """Its own rule is to continue the saved epoch, or start the next. The host may know better."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.loaded: Mark | None = None
        self.resumed: Mark | None = None  # what was loaded last, also once a pass has used it
        self.unread_stream: tuple[int, list[Any]] | None = None  # its first epoch, and its state
        # A saved state whose rows have been corrected since. Loading it starts its epoch anew.
        self.outdated: Mapping[str, Any] | None = None
        self.refusal: str | None = None  # why its loaders must not be read any more
        self.keeps_keys = False  # in `progress.keys`, from where whoever sets it must take them
        self._awaits_training = False  # `loaded` is for a host that has yet to read
        self._progress: Progress | None = None
        self._host_trains = False  # on `_progress`
        self._origin: Mark | None = None  # the saved state that the host's pass began from
        self._look: tuple[Progress, Mark | None] | None = None  # the first since that batch
        self._asked: int | None = None  # by set_epoch
        self._announced: int | None = None
        self._accumulation = 1  # batches in a step of the host's optimizer
        self._offset = 0  # our epoch less the announced one

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_host_trains": False}  # not on a copy

    @property
    def was_asked(self) -> bool:
        return self._asked is not None

    @property
    def progress(self) -> Progress | None:
        """Of the latest pass, other than a look."""
        return self._progress

    def set_epoch(self, epoch: int) -> None:
        self._asked, self._offset = epoch, 0

    def announce(self, epoch: int) -> None:
        """The epoch as told to a sampler."""
        self._announced = epoch
        if (begun := self._progress) and begun.last is begun.start and begun.start.epoch == epoch:
            # A loader that was rebuilt around our sampler passes on our own number.
            self._offset = 0
        if self.host.epoch_announced() and self.loaded and self.loaded.epoch == epoch:
            self.set_epoch(epoch)

    def is_outdated(self, state: Mapping[str, Any]) -> bool:
        """Whether it is `outdated`. A host may keep a copy of its own, and load that too."""
        known = self.outdated
        names = ("epoch", "position", "fingerprint")
        return known is not None and all(state.get(name) == known.get(name) for name in names)

    def load(self, mark: Mark, step_change: int = 0) -> None:
        self.loaded = self.resumed = mark
        self._host_trains = False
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

    def begin(self) -> Opening | None:
        """None if the pass is to be empty."""
        if self.refusal is not None:
            raise StateError(self.refusal)
        used = self._last_used()  # before the host starts to count anew
        start = self.host.begin_pass(self.loaded)
        if start.replaces_last:
            self.loaded = self._origin
        if start.kind == "empty":
            return None
        if start.kind == "train":
            return self._begin_training(start, used)
        if start.kind == "look" and (self._host_trains or (self.loaded and self._awaits_training)):
            opening = Opening(Progress(Mark(self.upcoming())), is_a_look=True)
        else:
            self._host_trains = False
            opening = self._open(self.upcoming(), self._last_used())
        if start.kind == "look" and self._latest_look() is None:
            self._look = opening.progress, self._last_fetched()
        return opening

    def move_on(self, progress: Progress) -> Progress:
        """Go on to the next epoch, as the restored one had nothing left."""
        self._offset += 1
        self._progress = Progress(Mark(progress.start.epoch + 1), None, self._accumulation)
        return self._progress

    def batches_to_redo(self) -> int:
        """The last used batches that a resume must deliver again, as they are not learnt yet."""
        if self._progress is None or not self._host_trains or self._asked is not None:
            return 0
        count = min(self.host.batches_to_redo(), self.host.batches_used() or 0)
        if not count or (last := self._last_used()) is None or last.over:
            return 0
        return count if self._progress.marks[0].step <= last.step - count else 0

    def mark(self, less: int = 0) -> Mark:
        """The place after the last batch that the consumer has used, or `less` batches earlier."""
        last = self.loaded or self._last_used(less)
        if self._progress is not None and last is self._progress.start:
            last = self._progress.before
        if self._asked is None:
            return last or Mark(self.upcoming())
        if last is not None and last is self.loaded and last.epoch == self._asked:
            return last
        return last if last and last.over and last.epoch + 1 == self._asked else Mark(self._asked)

    def _last_fetched(self) -> Mark | None:
        return self._progress.last if self._progress and self._host_trains else None

    def _last_used(self, less: int = 0) -> Mark | None:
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

    def _open(self, epoch: int, used: Mark | None) -> Opening:
        loaded, is_exact = self.loaded, self._asked is not None
        continues = loaded is not None and epoch == loaded.epoch
        if loaded is not None and is_exact and not continues:
            warn_of_lost_rest(loaded, epoch)
        if self._announced is not None:
            self._offset = epoch - self._announced
        left = None if continues else loaded or used
        start = loaded if loaded and continues else Mark(epoch)
        self._progress = Progress(start, left, self._accumulation)
        self.loaded = self._asked = self._announced = None
        return Opening(self._progress, left, loaded is not None, may_move_on=not is_exact)

    def _begin_training(self, start: PassStart, used: Mark | None) -> Opening:
        look, origin = self._latest_look(), self.loaded
        self._accumulation = start.accumulation
        if start.epoch is not None:
            epoch, used = start.epoch, None
        elif self._progress is not None and self._host_trains:
            epoch = self._progress.start.epoch + (0 if start.replaces_last else 1)
        else:
            epoch = self.upcoming()
        opening = self._open(epoch if self._asked is None else self._asked, used)
        opening = opening._replace(
            must_be_full=self.host.needs_full_epoch, repeats_batches=start.repeats_batches
        )
        self._host_trains, self._origin, self._look = True, origin, None
        # A look has used up draws of a stateful sampler, which training must get again.
        if origin is None and look and "first" in (detail := look.last.detail or {}):
            before_the_look = Mark(epoch, detail=detail | {"own": detail["first"]})
            return opening._replace(left=before_the_look, is_restored=True)
        return opening
