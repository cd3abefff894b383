"""The stored format of a loader's state, and the check that a state fits a loader."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from datamod import state_codec
from datamod.aliases import State
from datamod.engine.fetch.samples import unwrap_subsets
from datamod.engine.messages import FetchSpec
from datamod.epoch.plan import Plan
from datamod.epoch.position import Bookmark, process_rank
from datamod.errors import DataWarning, StateError
from datamod.indices import RowSet, as_indices, length_of
from datamod.sources.regrouped import regroupings

VERSION = 2
_VARYING = ("detail", "datasets")  # the entries whose keys vary during a run; see `packed`
_BATCH_SIZE = re.compile(r"^(batch_size=|bucket\(|token_budget\()\d+")
_LENGTH = re.compile(r"(?<=\()\d+(?=\)$)")  # the length in a description such as "MySampler(100)"


def fingerprint(spec: FetchSpec, plan: Plan | None) -> State:
    """The settings that must match for a saved position to mean the same rows."""
    source, subsets = unwrap_subsets(spec.dataset)
    split = [state_codec.digest(rows) for rows in map(as_indices, subsets) if rows is not None]
    split += [rows.digest for rows in subsets if isinstance(rows, RowSet)]
    split += regroupings(source)
    batching = f"batch_size={spec.batch_size}, drop_last={spec.drop_last}"
    sampler = "stream"
    if plan is not None:
        sampler = plan.ours.describe() if plan.ours is not None else _custom(plan.samplers[-1])
        batching = f"batch_size={plan.batch_size}, drop_last={plan.drop_last}"
        if plan.draws_batches:
            batching = plan.source.describe() if plan.regroups else _custom(plan.source)
    return {
        "dataset length": length_of(source),
        "split": f"{len(spec.dataset)} rows {'/'.join(split)}" if split else None,
        "sampler": sampler,
        "batching": batching,
        "seed": spec.seed,
    }


def layout(spec: FetchSpec, plan: Plan | None, workers: int) -> dict[str, int]:
    """The process counts that must also match in mid-epoch, unless the plan can seek."""
    if plan is not None and plan.seeks:
        return {}
    counts = {"world_size": max(spec.world_size, process_rank()[1])}
    return counts | {"num_workers": max(workers, 1)} if spec.stream else counts


def dump(mark: Bookmark, fingerprint: State, layout: dict[str, int]) -> State:
    """A bookmark, a fingerprint and a layout as one dict of plain data."""
    place = mark._replace(detail=_converted(mark.detail, state_codec.encode))._asdict()
    return {"version": VERSION, **place, "fingerprint": fingerprint, "layout": layout}


def packed(state: State, of_ranks: Mapping[int, State | None] | None = None) -> State:
    """`state` in the stored format, whose keys are the same throughout a run.

    torch.distributed.checkpoint flattens a state, loads only the keys that a fresh loader's state
    has, and keeps one rank's value for each key. So the parts whose keys vary become JSON text, and
    each rank's state in `of_ranks` gets a key of its own.
    """
    varying = {key: state[key] for key in _VARYING if key in state}
    fixed = {key: value for key, value in state.items() if key not in _VARYING}
    if of_ranks:
        varying["world_size"] = process_rank()[1]
        fixed |= {f"rank {rank}": own and json.dumps(own) for rank, own in of_ranks.items()}
    return fixed | {"detail": json.dumps(varying)}


def unpacked(stored: State) -> State:
    """This rank's state, from the stored form of any version."""
    state_codec.require_version(stored, VERSION, "loader")
    rank, world_size = process_rank()
    if not isinstance(stored.get("detail"), str):  # version 1
        of_all_ranks = stored.get("ranks", ())
        return dict(of_all_ranks[rank] if len(of_all_ranks) == world_size else stored)
    try:
        varying, own = json.loads(stored["detail"]), stored.get(f"rank {rank}")
        if varying.pop("world_size", None) == world_size and own:
            return dict(json.loads(own))
    except (AttributeError, TypeError, ValueError) as error:
        raise _damaged(error) from None
    return {key: stored[key] for key in stored if not key.startswith("rank ")} | dict(varying)


def parse(
    state: State, fingerprint: State, layout: dict[str, int], spec: FetchSpec, plan: Plan | None
) -> Bookmark:
    """The position in `state`. Raises StateError if it is damaged or belongs to another loader.

    `fingerprint` and `layout` are those of the loader that is to resume.
    """
    try:
        mark = Bookmark.from_state(state)
        saved, here = dict(state["fingerprint"]), dict(fingerprint)
        if not all(type(count) is int and count >= 0 for count in mark[:3]):
            raise ValueError(f"epoch, step and position are {mark[:3]}")
        is_in_mid_epoch = mark.position and not mark.over
        counts_rows = plan is not None and plan.batch_size is not None
        if (counts_rows or not is_in_mid_epoch) and _differ_in_size_only(saved, here):
            del here["batching"]
        if spec.stream and mark.is_another_ranks(spec.world_size):
            del here["dataset length"]  # the saved length is that of another rank's share
        is_share = plan is not None and plan.presharded
        if is_share and mark.is_another_ranks(1):
            for name in {"sampler", "batching"} & set(here):  # the saved lengths are another rank's
                saved[name], here[name] = (_LENGTH.sub("", each[name]) for each in (saved, here))
        if is_in_mid_epoch:
            saved, here = saved | state["layout"], here | layout
        elif state["layout"] != layout:
            mark = mark._replace(detail=None)
        mark = mark._replace(detail=_converted(mark.detail, state_codec.decode))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(error) from None
    differences = [
        f"  {name}: saved with {saved.get(name)}, but now {value}"
        for name, value in here.items()
        if saved.get(name) != value
    ]
    if differences and (mark.epoch or mark.position):  # before the first draw any loader fits
        raise StateError(
            "The saved state belongs to a different loader, so resuming would repeat or lose "
            "rows:\n" + "\n".join(differences) + "\nRestore those settings, or load only the "
            "model's weights and start a new run."
        )
    return mark


def warn_of_lost_rest(saved: Bookmark, epoch: int) -> None:
    """Warn if starting `epoch` leaves out the rest of the saved epoch."""
    if saved.position and not saved.over:
        warnings.warn(
            f"The saved state is {saved.step} batches into epoch {saved.epoch}, but "
            f"set_epoch({epoch}) asks for another epoch, so the rest of that epoch is left out.",
            DataWarning,
            stacklevel=2,
        )


def has_other_batching(*fingerprints: State) -> bool:
    """Whether the fingerprints differ in their batching, apart from a sampler's length."""
    return len({_LENGTH.sub("", str(each.get("batching"))) for each in fingerprints}) > 1


def _damaged(error: Exception) -> StateError:
    return StateError(f"This loader state is damaged ({error!r}).")


def _differ_in_size_only(*fingerprints: State) -> bool:
    return len({_BATCH_SIZE.sub(r"\1", each["batching"]) for each in fingerprints}) == 1


def _converted(detail: Any, convert: Callable[[Any], Any]) -> Any:
    """A deep copy of `detail`, with `convert` applied to the generator's state, a tensor."""
    return detail and {
        key: convert(value) if key == "generator" else copy.deepcopy(value)
        for key, value in detail.items()
        if key != "unsaved"
    }


def _custom(sampler: object) -> str:
    # A stateful sampler's length may count only what is left of its epoch.
    length = "" if state_codec.is_stateful(sampler) else length_of(sampler)
    return f"{type(sampler).__name__}({length})"
