"""The contract between a loader and the framework that trains on it."""

from typing import Any, Literal, NamedTuple, Protocol

from datamod.epoch.position import Mark


class PassStart(NamedTuple):
    """What the pass that is about to begin is for.

    Attributes:
        kind: "train" if the host trains on it, and "look" if the host reads it for another reason,
            which leaves the training's place alone. "empty" gives no batches. "plain" is a pass
            that the host has no part in: it continues the saved epoch, or starts the next.
        epoch: where a new or resumed run starts training. None goes on from the last such pass.
        replaces_last: the host threw its last training pass away unused, and begins it anew.
        repeats_batches: it wants the same batches in every epoch, to overfit them.
        accumulation: the batches in one step of its optimizer.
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

    needs_full_epoch: bool = False  # so a training batch that skipping has emptied is replaced

    def begin_pass(self, saved: Mark | None) -> PassStart:
        """Called as a pass begins. `saved` is loaded state that no pass has used yet."""
        return PassStart("plain")

    def batches_used(self) -> int | None:
        """How many batches of its training pass it is done with. None means all that it got.

        State is saved from there, so a host may read up to two batches ahead.
        """
        return None

    def batches_to_redo(self) -> int:
        """How many of those only live on in gradients, which its checkpoints do not keep."""
        return 0

    def state_loaded(self, saved: Mark, step_change: int) -> bool:
        """Whether the state is for its training, so that a look must not use it up.

        On another world size or batch size, `saved` is `step_change` steps later than it was.
        """
        return False

    def gather_states(self, own: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Every rank's state, if it will keep only one. Just `own` if the others cannot answer."""
        return None

    def epoch_announced(self) -> bool:
        """Called when the loader's sampler is told an epoch. False if the number may be off."""
        return True

    def announces_after_iter(self) -> bool:
        """Whether it has called `iter()` and has yet to tell the sampler its epoch."""
        return False
