"""The work of a loader's `state_dict` and `load_state_dict`. `state.py` has the stored format."""

import logging
from typing import Protocol, runtime_checkable

from datamod.aliases import State
from datamod.engine.resume import dataset_state, state
from datamod.engine.resume.cursor import Cursor
from datamod.engine.resume.stream_tracker import offsets_at
from datamod.engine.routing import Routing
from datamod.epoch.plan import Plan
from datamod.epoch.position import Bookmark, detail_rank, process_rank
from datamod.indices import length_of

log = logging.getLogger("datamod")


@runtime_checkable
class HasHistory(Protocol):
    """A sampler whose order may change on resume, such as a dataset mixture with new weights."""

    def __len__(self) -> int: ...

    def history(self) -> State: ...

    def continue_from(self, history: State, draw: int) -> bool: ...


def save(routing: Routing, cursor: Cursor) -> State:
    """The loader's state: its position, and any state of its mixture, datasets and other ranks."""
    redo = cursor.batches_to_redo()
    spec, plan, mark = routing.spec, routing.plan, cursor.mark(less=redo)
    saved = state.dump(mark, routing.fingerprint(), routing.layout())
    if plan is not None and isinstance(mixing := plan.samplers[-1], HasHistory):
        saved["mixture"] = mixing.history()
    if datasets := _dataset_states(routing, cursor, mark):
        saved["datasets"] = {"rank": _dataset_rank(routing), "states": datasets}
    if redo:
        saved["redo"] = redo
    rank, world_size = process_rank()
    if world_size == 1 or not (saved["layout"] or datasets):
        return state.packed(saved)
    may_differ = spec.world_size == 1 if plan is None else plan.differs_by_rank or datasets
    if not may_differ:  # keep the ranks' keys: a pipeline that has no rank yet cannot tell
        return state.packed(saved, dict.fromkeys(range(world_size)))
    gathered = cursor.host.gather_states(saved)
    if gathered and len(gathered) == world_size:
        return state.packed(saved, dict(enumerate(gathered)))
    if gathered and saved["detail"]:
        saved["detail"]["alone"] = True  # only this rank's position can be checked at a resume
    return state.packed(saved, {rank: saved})


def load(stored: State, routing: Routing, cursor: Cursor) -> None:
    """Check that `stored` fits the loader, restore its datasets, and move the cursor there."""
    saved = state.unpacked(stored)
    if cursor.is_outdated(stored):
        _restart_epoch(Bookmark.from_state(saved), routing, cursor)
        return
    fingerprint = routing.fingerprint()
    parsed = mark = state.parse(saved, fingerprint, routing.layout(), routing.spec, routing.plan)
    if routing.plan is not None:
        _continue_mixture(saved, routing.plan, mark)
    is_recut = state.has_other_batching(saved["fingerprint"], fingerprint)
    if mark.position and (is_recut or (routing.plan is not None and routing.plan.seeks)):
        mark = _in_todays_steps(mark, routing)
    _restore_datasets(saved, routing, mark)
    cursor.unread_stream = mark.epoch, saved.get("datasets", {}).get("states", [])
    cursor.load(mark, mark.step - parsed.step)


def _restart_epoch(saved: Bookmark, routing: Routing, cursor: Cursor) -> None:
    """Move to the start of the saved epoch, unless that epoch was finished."""
    mark = Bookmark(saved.epoch)
    if saved.over:
        mark = _in_todays_steps(saved._replace(detail=None), routing)
    cursor.load(mark, mark.step - saved.step)


def _continue_mixture(saved: State, plan: Plan, mark: Bookmark) -> None:
    """Resume a mixture, whose shares may have changed, keeping the draws before `mark`."""
    if not isinstance(mixing := plan.samplers[-1], HasHistory):
        return
    # A batch sampler has made its batches from the whole of the epoch.
    waits = plan.draws_batches and mark.position > 0 and not mark.over
    behind = len(mixing) if mark.over or waits else mark.position
    if mixing.continue_from(saved.get("mixture", {}), mark.epoch * len(mixing) + behind) and waits:
        log.warning("The new shares begin with epoch %d, as this one is batched.", mark.epoch + 1)


def _in_todays_steps(mark: Bookmark, routing: Routing) -> Bookmark:
    """`mark` with its step recounted for the current batch size and world size."""
    plan = routing.plan
    if (steps := length_of(routing)) is None:
        return mark
    if mark.over or plan is None:
        return mark._replace(step=steps)
    remaining = len(plan.source) - mark.position
    is_over = plan.seeks and not plan.for_rank(0).steps_in(remaining)  # rank 0 runs out last
    return mark._replace(step=max(len(plan) - plan.steps_in(remaining), 0), over=is_over)


def _dataset_rank(routing: Routing) -> int:
    """The rank that owns the datasets' state: 0 for a stream that all ranks read alike."""
    return detail_rank(routing.spec.world_size if routing.plan is None else 1)


def _dataset_states(routing: Routing, cursor: Cursor, mark: Bookmark) -> list[object]:
    """The dataset states to save.

    A stream's state is the one from before the epoch was read. It is saved only until every worker
    has reported a later state.
    """
    if routing.plan is not None or (cursor.unread_stream is None and not mark.position):
        return dataset_state.snapshots(routing.spec.dataset)
    epoch, states = cursor.unread_stream or (None, [])
    offsets = offsets_at(mark)
    begins_at_the_top = not offsets or any(offset.own is None for offset in offsets)
    return states if mark.epoch == epoch and not mark.over and begins_at_the_top else []


def _restore_datasets(saved: State, routing: Routing, mark: Bookmark) -> None:
    spec, datasets = routing.spec, saved.get("datasets")
    if datasets is not None:
        is_this_ranks = datasets["rank"] == _dataset_rank(routing)
        dataset_state.restore(spec.dataset, datasets["states"], is_this_ranks, spec.world_size > 1)
    parts = filter(dataset_state.outlasts_a_pass, dataset_state.stateful_parts(spec.dataset))
    if (part := next(parts, None)) is None:
        return
    if spec.stream and datasets is None and mark.detail is None and (mark.epoch or mark.over):
        dataset_state.warn_of_lost_state(part, "it was saved between epochs or on other workers")
    elif not spec.stream and routing.has_worker_processes():
        dataset_state.warn_of_lost_state(part, "the copies that workers have changed are not saved")
