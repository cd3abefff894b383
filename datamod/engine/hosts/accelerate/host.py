"""The `Host` for Accelerate, which must know that a batch is the last before the batch is used."""

import logging
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from datamod.aliases import Batch, State
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.engine.hosts.base import Host, PassStart
from datamod.engine.resume import state
from datamod.engine.resume.cursor import Progress
from datamod.epoch.position import Bookmark
from datamod.errors import ConfigError, DataWarning, StateError
from datamod.indices import length_of

log = logging.getLogger("datamod")


class DealtStep(NamedTuple):
    """The size of one step over all ranks, and whether it ends the epoch."""

    draws: int = 0  # rows, or a batch sampler's batches, not counting padding
    is_last: bool = False


class AccelerateHost(Host):
    """Runs and resumes the passes of a prepared loader, and of its views that skip batches.

    Args:
        has_own_seed: False if `prepare` chose the seed, so that a checkpoint's seed may replace it.
        expects_state: whether the script has asked for `load_state` to continue an epoch.
    """

    any_has_trained = False  # an optimizer has stepped during a pass of any prepared loader
    needs_last_step = True  # where Accelerate ends an accumulation of gradients

    def __init__(
        self, parts: LoaderParts, has_own_seed: bool = True, expects_state: bool = True
    ) -> None:
        self.parts, self.expects_state, self._has_own_seed = parts, expects_state, has_own_seed
        self.step = DealtStep()
        self._used: int | None = None  # the batches of a stream that were yielded in this pass
        self._is_opening = False  # the next pass is ours, not that of a loader sharing this host
        self._is_stream = parts.routing().plan is None
        self._was_left = self._has_trained = False  # the latest pass: ended early; trained
        self._is_for_training = False  # an optimizer has stepped during one of its passes

    def take_over(self) -> None:
        """Become the loader's host."""
        spec = self.parts.routing().spec
        self.needs_full_epoch = spec.skips and spec.training
        self.parts.cursor.host = self

    def begin_pass(self, saved: Bookmark | None) -> PassStart:
        is_ours, self._is_opening = self._is_opening, False
        self._used = 0 if is_ours and self._is_stream else None
        trains = is_ours and (self._is_stream or self.needs_full_epoch)
        return PassStart("train" if trains else "plain")

    def batches_used(self) -> int | None:
        return self._used

    def plain_batches(self, skip: int) -> Iterator[Batch]:
        """One pass over a loader that was not prepared."""
        unread = self._seek(skip)
        return islice(self.parts.loader, unread, None)

    def batches(self, skip: int | None) -> Generator[Batch, None, None]:
        """One pass, without its first `skip` batches. `step` describes the latest batch."""
        if skip is None:
            self._tell_of_continuing()
        unread = 0 if skip is None else self._seek(skip)
        self.step, self._was_left, self._has_trained = DealtStep(), False, False
        with register_optimizer_step_post_hook(self._note_training):
            try:
                yield from islice(self._described(), unread, None)
            finally:
                self._was_left = not self.step.is_last

    def save(self) -> State:
        """The loader's state, made equal in all processes because they write it to one file."""
        routing, saved = self.parts.routing(), state.unpacked(self.parts.loader.state_dict())
        if routing.plan is not None and routing.plan.presharded and routing.plan.replicas > 1:
            saved["detail"] = None
        if self._has_trained or not self.any_has_trained or self.parts.cursor.loaded is not None:
            return state.packed(saved)
        if self._was_left:  # an evaluation that stopped early, or a peek at a batch
            saved |= state.dump(
                Bookmark(saved["epoch"] + 1), routing.fingerprint(), routing.layout()
            )
        return state.packed(saved | {"trains": self._is_for_training})

    def load(self, saved: State) -> None:
        """Load the result of `save`, taking over its seed if the loader has none of its own."""
        if self.parts.extras.training is False:
            return  # an evaluation loader has no position to restore
        seed = saved.get("fingerprint", {}).get("seed")
        if not self._has_own_seed and seed not in (None, self.parts.extras.seed):
            self.parts.loader.close()
            self.parts = self.parts.changed(seed=seed)
            self.take_over()
        # A mismatch is ignored for a loader that does not train, because validation data may
        # change.
        with suppress(*(() if saved.get("trains", True) else (StateError,))):
            self.parts.loader.load_state_dict(saved)

    def _note_training(self, *_: object) -> None:
        self._has_trained = self._is_for_training = AccelerateHost.any_has_trained = True

    def _described(self) -> Iterator[Batch]:
        """Yield the batches, and set `step` for each."""
        batches = self._with_progress()
        if not self._is_stream:
            for batch, progress in batches:
                drawn = progress.last.position - progress.marks[-2].position
                self.step = DealtStep(drawn, progress.last.over)
                yield batch
            return
        if (ahead := next(batches, None)) is not None:
            self._require_one_stream(ahead[1].last)
        while ahead is not None:  # read one batch ahead, to know which batch is the last
            batch, progress = ahead
            drawn, used = progress.samples, progress.last.step - progress.start.step
            ahead = next(batches, None)
            self.step, self._used = DealtStep(drawn, ahead is None), used
            yield batch

    def _with_progress(self) -> Iterator[tuple[Batch, Progress]]:
        loader, extras, cursor = self.parts.loader, self.parts.extras, self.parts.cursor
        progress = earlier = cursor.progress
        self._is_opening = True
        for count, batch in enumerate(loader, 1):
            if count == 1:
                progress = cursor.progress
            if progress is None or progress is earlier:
                raise _out_of_pace(loader)
            if extras.on_error != "skip" and progress.last.step != progress.start.step + count:
                raise _out_of_pace(loader)
            yield batch, progress

    def _require_one_stream(self, mark: Bookmark) -> None:
        from accelerate.utils import gather_object

        if (self.parts.extras.world_size or 1) == 1:
            return
        if any(detail != mark.detail for detail in gather_object([mark.detail])):
            raise ConfigError(
                f"{type(self.parts.loader.dataset).__name__} gives the processes different "
                "samples, but each takes only its share of them, so rows would be lost.\nLet it "
                "give all processes the same samples. If it shards itself, do not prepare the "
                "loader, and give it equal_steps=True."
            )

    def _seek(self, count: int) -> int:
        """Start the next pass `count` batches in. Returns how many must be read and dropped."""
        cursor, plan = self.parts.cursor, self.parts.routing().plan
        saved, epoch = cursor.loaded, cursor.upcoming()
        if saved is not None and 0 < saved.step <= count and not cursor.was_asked:
            epoch = saved.epoch  # a script may iterate the empty rest of a finished epoch
        if saved is not None and saved.step and saved.epoch == epoch:
            if count != saved.step:
                warnings.warn(
                    f"skip_first_batches was given {count}, but the loaded state is {saved.step} "
                    f"batches into epoch {epoch}.\nThe loader goes on from the state, so that no "
                    "row is repeated or lost.",
                    DataWarning,
                    stacklevel=2,
                )
        elif plan is None or not count:
            return count
        else:
            steps, position = length_of(plan), count * plan.width
            if steps is not None and count >= steps:
                cursor.load(Bookmark(epoch, steps, min(steps * plan.width, len(plan.source)), True))
            else:
                cursor.load(Bookmark(epoch, count, position))
        cursor.set_epoch(epoch)
        return 0

    def _tell_of_continuing(self) -> None:
        saved, epoch = self.parts.cursor.loaded, self.parts.cursor.upcoming()
        if saved and saved.step and saved.epoch == epoch and not self.expects_state:
            log.warning(
                "The loader goes on after batch %d of epoch %d, where its state was saved. If "
                "your loop skips those batches itself, use skip_first_batches instead.",
                saved.step,
                epoch,
            )


def _out_of_pace(loader: object) -> ConfigError:
    return ConfigError(
        f"{type(loader).__name__}.__iter__ does not pass the batches of its base class on one by "
        "one, so their place in the epoch is unknown.\nPrepare a plain DataLoader, and wrap that."
    )
