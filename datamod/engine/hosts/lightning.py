"""The `Host` that keeps a loader's position in step with Lightning's Trainer, if one is running.

Lightning tells a loader almost nothing, yet it skips validation after a short epoch, reads ahead of
a loader with no length, discards iterators, and does not always continue the epoch that it
restores. The tests check this file by resuming a real Trainer from every kind of checkpoint.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datamod.aliases import State
from datamod.compat.lightning import (
    FitLoop,
    find_caller,
    find_set_up,
    is_emergency,
    trainer_is_saving,
    use_exact_means,
)
from datamod.compat.lightning_fillers import IsFiller, discount_fillers
from datamod.engine.equal_steps import from_all_ranks
from datamod.engine.hosts.base import Host, PassStart
from datamod.epoch.position import Bookmark, process_rank
from datamod.errors import StateError


@dataclass
class _Fit:
    """The pass that Lightning trains on."""

    loop: FitLoop
    origin: Bookmark | None  # the saved state that it began from
    trained_before: int  # Lightning's count of trained batches when the pass began
    is_early: bool  # begun before Lightning's counters were sure to be restored


class LightningHost(Host):
    """The default host, which finds any Trainer on the call stack.

    `expects_trainer` says that loaded state is for a Trainer, even if none is running yet.
    """

    needs_full_epoch = True

    def __init__(self, expects_trainer: bool = False) -> None:
        self._expects_trainer = expects_trainer
        self._fit: _Fit | None = None
        self._loaded: tuple[Bookmark, int] | None = (
            None  # and its `step_change`, until Lightning's counters are adjusted
        )
        self._has_read_too_early = False  # Lightning holds an iterator from before the resume

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_fit": None}

    def begin_pass(self, saved: Bookmark | None) -> PassStart:
        caller = find_caller()
        if caller.loop is not None and caller.is_fetching:
            return self._begin_training(caller.loop, caller.is_setting_up, saved)
        if caller.in_trainer:
            return PassStart("look")
        self._fit = None
        return PassStart("plain")

    def batches_used(self) -> int | None:
        if self._fit is None or not self._fit.loop.is_alive:
            return None
        steps = self._fit.loop.trained_in_all - self._fit.trained_before
        return None if steps and self._fit.loop.hands_over_iterator else steps

    def batches_to_redo(self) -> int:
        if self._fit is None or not (loop := self._fit.loop).is_alive or loop.accumulation == 1:
            return 0
        return 0 if loop.hands_over_iterator else loop.accumulated

    def state_loaded(self, saved: Bookmark, step_change: int) -> bool:
        self._has_read_too_early |= self._fit is not None
        self._fit, self._loaded = None, (saved, step_change)
        return self._expects_trainer or find_caller().loop is not None

    def gather_states(self, own: State) -> list[State] | None:
        if not trainer_is_saving():
            return None
        return [own] if is_emergency() else from_all_ranks(own)

    def epoch_announced(self) -> bool:
        """Correct Lightning's counters after a resume, and return whether to trust the epoch.

        Lightning's and Fabric's epochs are not trusted: after a resume they are off by a constant.
        """
        caller = find_caller()
        if (loop := caller.loop) is None:
            return not caller.in_fabric
        self._catch_up(loop)
        loop.mend_counters()
        if self._loaded is not None:
            (saved, change), self._loaded = self._loaded, None
            # With `dataloader_iter`, a step may take many batches, yet Lightning counts it as one.
            loop.shift_step(
                saved.step - loop.trained_in_epoch if loop.hands_over_iterator else change
            )
        if self._has_read_too_early:
            loop.fetch_anew()
        return False

    def announces_after_iter(self) -> bool:
        return find_caller().is_fetching

    def _catch_up(self, loop: FitLoop) -> None:
        """Correct for a pass that was opened before Lightning restored its counters.

        `estimated_stepping_batches` causes that.
        """
        if (fit := self._fit) is None or not fit.is_early:
            return
        if fit.origin is None and fit.trained_before != loop.trained_in_all:
            self._fit, self._has_read_too_early = None, True
        fit.trained_before, fit.is_early = loop.trained_in_all, False

    def _begin_training(self, loop: FitLoop, is_early: bool, saved: Bookmark | None) -> PassStart:
        """Start a training pass. Only the first uses Lightning's epoch, which a resume skews."""
        epoch, replaces_last, self._has_read_too_early = None, False, False
        if self._fit is None or self._fit.loop != loop:
            if saved is None:
                epoch = self._first_epoch(loop)
        elif self.batches_used() == 0:
            saved, replaces_last = self._fit.origin, True
        if saved is not None:
            moves_on = _is_spent(loop, saved) if is_early else _moves_on(loop, saved)
            if moves_on is None:
                return PassStart("empty", None, replaces_last)
            epoch = saved.epoch + 1 if moves_on else saved.epoch
        self._fit = _Fit(loop, saved, loop.trained_in_all, is_early)
        return PassStart("train", epoch, replaces_last, loop.overfits, loop.accumulation)

    def _first_epoch(self, loop: FitLoop) -> int:
        """The first epoch of a run that gave the loader no state. Withheld state is loaded."""
        if not (withheld := self._withheld_states(loop)):
            return loop.epoch
        loader, state = withheld[0]
        if not loop.reloads:  # or the next epoch may be meant to have a new sampler and dataset
            with suppress(StateError):  # between epochs, Lightning lets a run go on with other data
                loader.load_state_dict(state)
            self._loaded = None  # Lightning's counters are right
        return Bookmark.from_state(state).epoch + 1

    def _withheld_states(self, loop: FitLoop) -> list[tuple[Any, State]]:
        # Only a seeded loader has `datamod_host`, and only its order follows from the epoch.
        return [
            (loader, state)
            for loader, state in loop.withheld_states()
            if getattr(getattr(loader, "sampler", None), "datamod_host", None) is self
            and state.get("fingerprint", {}).get("seed") is not None
        ]


def _is_spent(loop: FitLoop, saved: Bookmark) -> bool:
    return saved.over or saved.step >= loop.epoch_limit


def _moves_on(loop: FitLoop, saved: Bookmark) -> bool | None:
    """Whether Lightning has begun a new epoch; None if it is in an epoch with no batches left."""
    loop.mend_counters()
    if not loop.trained_in_epoch:
        return bool(saved.step) or saved.over
    if loop.trained_in_epoch >= loop.epoch_limit or (saved.over and loop.lets_loaders_run_out):
        return None
    return saved.over


def join_set_up(is_filler: IsFiller, is_opening: bool) -> None:
    """Adjust the loop that a Trainer is setting up, if any. len() and iter() of a loader call this.

    Distributed evaluation is made to leave out fillers (batches that a rank repeats to stay in
    step), and a restored fit loop is rewound.
    """
    set_up = find_set_up()
    if set_up.evaluation is not None and process_rank()[1] > 1:
        use_exact_means(set_up.evaluation.trainer.strategy)
        discount_fillers(set_up.evaluation, is_filler)
    elif set_up.fit is not None and set_up.is_early:
        set_up.fit.set_up_again_when_restored(_rewind)
    elif set_up.fit is not None and _rewind(set_up.fit) and is_opening:
        set_up.fit.hand_over_states()  # our __len__ was overridden, so the rewind comes late


def _rewind(loop: FitLoop) -> bool:
    """Rewind a restored loop to its loaders' position. False if none stopped in mid-epoch."""
    states = [each for each in loop.saved_states if isinstance(each, dict) and "layout" in each]
    redo = max((each.pop("redo", 0) for each in states), default=0)
    if not redo and not any(each["step"] and not each["over"] for each in states):
        return False
    loop.rewind_to(redo)
    return True
