"""The contract between a loader and its "host", the training framework that iterates it."""

from typing import Literal, NamedTuple, Protocol

from datamod.aliases import State
from datamod.epoch.position import Bookmark


class PassStart(NamedTuple):
    """The host's description of the pass (one iteration of the loader) that is about to begin.

    Attributes:
        kind: "train" if the host trains on the pass. "look" if it reads for another reason, which
            leaves the training position alone. "empty" gives no batches. "plain" is a pass that the
            host has no part in: it continues the saved epoch, or starts the next.
        epoch: the epoch at which a new or resumed run starts. None follows the last training pass.
        replaces_last: the host discarded its last training pass unused, and begins it again.
        repeats_batches: the host wants the same batches in every epoch, to overfit them.
        accumulation: the number of batches in one step of the optimizer.
    """

    kind: Literal["plain", "train", "look", "empty"]
    epoch: int | None = None
    replaces_last: bool = False
    repeats_batches: bool = False
    accumulation: int = 1


class Host(Protocol):
    """A training framework, as a loader sees it.

    Subclass it and override what differs from a plain `for` loop, which the defaults describe.
    """

    needs_full_epoch: bool = False  # if True, a fully skipped training batch is replaced
    needs_last_step: bool = False  # if True, the loader always draws a step ahead to recognise it

    def begin_pass(self, saved: Bookmark | None) -> PassStart:
        """Return what the pass that is beginning is for.

        Args:
            saved: a loaded position that no pass has used yet, with `epoch`, `step` and `over`.
        """
        return PassStart("plain")

    def batches_used(self) -> int | None:
        """How many batches of the training pass the host has finished, or None for all fetched.

        State is saved at that position, so a host may read up to two batches ahead.
        """
        return None

    def batches_to_redo(self) -> int:
        """How many used batches exist only as accumulated gradients, which checkpoints lose."""
        return 0

    def state_loaded(self, saved: Bookmark, step_change: int) -> bool:
        """Return whether loaded state is reserved for training, so a "look" pass cannot use it.

        Args:
            saved: the position that was loaded.
            step_change: how far a new world size or batch size has moved `saved.step`.
        """
        return False

    def gather_states(self, own: State) -> list[State] | None:
        """Return every rank's state if the host saves only one rank's, or else None.

        Args:
            own: this rank's state. Return just `[own]` if the other ranks cannot answer.
        """
        return None

    def epoch_announced(self) -> bool:
        """Called on the sampler's `set_epoch`. Returns whether the number can be trusted."""
        return True

    def announces_after_iter(self) -> bool:
        """Whether the host has called `iter()` and has yet to call the sampler's `set_epoch`."""
        return False
