"""Checks of the loader's arguments. Each error has the exception type that torch would raise."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
from torch.utils import data

from datamod.aliases import Batch
from datamod.engine.equal_steps import StepRule
from datamod.errors import ConfigError, Faults, conflict, is_integer, show, suggest
from datamod.samplers import WeightedRandomSampler

BACKENDS = ("auto", "inline", "thread", "process")
ON_ERROR = ("raise", "skip")
Given = dict[str, Any]  # a loader's arguments by name, not yet checked
_LIMITS = {"num_workers": 4096, "world_size": 1 << 20}
# Programs match on torch's key phrases, so the messages here contain them.
_NEED_FOR_WORKERS = {
    "prefetch_factor": "the prefetch_factor option could only be specified in multiprocessing",
    "persistent_workers": "the persistent_workers option needs num_workers > 0",
    "multiprocessing_context": "it can only be used with multi-process loading",
    "timeout": "reading in one process requires timeout == 0",
}


@dataclass(frozen=True)
class ExtraArguments:
    """The arguments that torch's loader does not have. `DataLoader` documents them."""

    seed: int | None
    backend: str
    on_error: str
    rank: int | None
    world_size: int | None
    training: bool | None
    batch_transform: Callable[[Batch], Batch] | None
    device: torch.device | str | int | None
    resident: bool
    worker_safe: bool | None
    equal_steps: bool | StepRule | None
    in_blocks: bool = False  # see `Sampling`; only Accelerate's `prepare` sets it

    @classmethod
    def among(cls, given: Given) -> Self:
        """Pick the extra arguments from `given`. A `world_size` without a seed implies seed 0."""
        extras = {field.name: given[field.name] for field in fields(cls) if field.name in given}
        if given["seed"] is not None or given["world_size"] is not None:
            extras["seed"] = int(given["seed"] or 0)
        return cls(**extras)

    @property
    def step_rule(self) -> StepRule | None:
        return StepRule() if self.equal_steps is True else self.equal_steps or None


class WeightsFault(NamedTuple):
    """A mismatch between a weighted sampler and the dataset."""

    message: str
    is_our_sampler: bool


class AssertedError(ConfigError, AssertionError):
    """A bad argument for which torch raises AssertionError."""


class WrongTypeError(ConfigError, TypeError):
    """A bad argument for which torch raises TypeError."""


def check_arguments(given: Given) -> None:
    """Raise a ConfigError if the loader's arguments are invalid or contradict each other."""
    if isinstance(workers := given["num_workers"], str):
        if workers != "auto":
            raise WrongTypeError(f'num_workers={workers!r} must be a number, or "auto".')
        if given["seed"] is None and given["world_size"] is None:
            clash = "without a seed, random draws would depend on what num_workers=auto chooses"
            raise ConfigError(conflict(clash, "Give a seed, or a number of workers"))
        given = given | {"num_workers": 1}
    faults = Faults([*_order_faults(given), *_worker_faults(given), *_extra_faults(given)])
    if given["prefetch_factor"] == 0 and given["num_workers"] > 0:
        faults.append("prefetch_factor=0, but prefetch_factor must be greater than 0.")
        raise AssertedError(*faults)
    faults.raise_if_any()


def _order_faults(given: Given) -> list[str]:
    dataset, batch_size, faults = given["dataset"], given["batch_size"], []
    wishes = {
        name: f"{name}={show(given[name])}"
        for name in ("shuffle", "sampler", "batch_sampler")
        if given[name] is not None
    }
    if not given["shuffle"]:
        wishes.pop("shuffle", None)
    if isinstance(dataset, data.IterableDataset):
        for name, wish in wishes.items():
            if name != "shuffle" or not isinstance(dataset, data.IterDataPipe):
                clash = f"an IterableDataset decides its own order, but {wish} asks for another"
                rule = f"DataLoader with IterableDataset: expected unspecified {name} option"
                faults.append(conflict(clash, f"Remove {name} ({rule})"))
    elif "sampler" in wishes and "shuffle" in wishes:
        clash = f"{wishes['sampler']} decides the order, but {wishes['shuffle']} asks for another"
        faults.append(
            conflict(clash, "The sampler option is mutually exclusive with shuffle: remove one")
        )
    if batching := wishes.pop("batch_sampler", None):
        others = list(wishes.values())
        if given["drop_last"]:
            others.append("drop_last=true")
        if batch_size != 1:
            others.append(f"batch_size={show(batch_size)}")
        if others:
            clash = f"{batching} makes the batches, so {', '.join(others)} would have no effect"
            way_out = (
                "The batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, "
                "and drop_last: set them on the batch sampler"
            )
            faults.append(conflict(clash, way_out))
    elif batch_size is None:
        if given["drop_last"]:
            clash = (
                "the batch_size=None option disables auto-batching and is mutually exclusive with "
                "drop_last=true"
            )
            faults.append(conflict(clash, "Remove drop_last, or set a batch_size"))
    else:
        if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
            faults.append(
                f"batch_size should be a positive integer value, but got batch_size={batch_size!r}."
            )
        if not isinstance(given["drop_last"], bool):
            faults.append(
                f"drop_last should be a boolean value, but got drop_last={given['drop_last']!r}."
            )
    return faults


def _worker_faults(given: Given) -> list[str]:
    faults = [
        f"The {name} option should be non-negative, but got {name}={given[name]}."
        for name in ("num_workers", "timeout", "prefetch_factor")
        if (name != "prefetch_factor" or given[name] is not None) and given[name] < 0
    ]
    faults += [
        f"{name}={given[name]} is over the limit of {limit:,}."
        for name, limit in _LIMITS.items()
        if is_integer(given[name]) and given[name] > limit
    ]
    if given["num_workers"] == 0:
        wishes = {
            "prefetch_factor": given["prefetch_factor"] is not None,
            "persistent_workers": given["persistent_workers"],
            "multiprocessing_context": given["multiprocessing_context"] is not None,
            "backend": given["backend"] in ("thread", "process"),
        }
        faults += [needs_workers(name, given[name]) for name, wished in wishes.items() if wished]
    return faults


def needs_workers(name: str, value: object) -> str:
    """The error message for an argument that needs workers, given with num_workers=0."""
    clash = f"{name}={show(value)} is about workers, but num_workers=0 starts none"
    rule = _NEED_FOR_WORKERS.get(name, "it needs num_workers > 0")
    return conflict(clash, f"Remove {name}, or raise num_workers: {rule}")


def _extra_faults(given: Given) -> list[str]:
    faults = [
        f"{name}={show(given[name])} is not known.\n{suggest(given[name], known)}"
        for name, known in (("backend", BACKENDS), ("on_error", ON_ERROR))
        if given[name] not in known
    ]
    if given["seed"] is not None and not is_integer(given["seed"]):
        faults.append(f"seed={given['seed']!r} must be a whole number, or None.")
    for name, kinds in (("worker_safe", bool | None), ("equal_steps", bool | StepRule | None)):
        if not isinstance(given[name], kinds):
            faults.append(f"{name}={given[name]!r} must be True, False or None.")
    if given["backend"] == "thread" and isinstance(given["dataset"], data.IterableDataset):
        clash = "an IterableDataset needs a copy for each worker, but backend=thread shares one"
        faults.append(conflict(clash, "Use backend=process or backend=inline"))
    if given["batch_transform"] is not None and not callable(given["batch_transform"]):
        faults.append(f"batch_transform={show(given['batch_transform'])} cannot be called.")
    if given["resident"] and given["device"] is None:
        faults.append(conflict("resident=true needs a device to keep the data on", "Set device"))
    faults += _device_faults(given["device"])
    rank, world_size = given["rank"], given["world_size"]
    valid = is_integer(rank) and is_integer(world_size) and 0 <= rank < world_size
    if not valid and (rank, world_size) != (None, None):
        faults.append(
            f"rank={show(rank)} and world_size={show(world_size)} must be given together, "
            "with 0 <= rank < world_size."
        )
    return faults


def _device_faults(device: torch.device | str | int | None) -> list[str]:
    if device is None or device == "auto":
        return []
    way_out = "Use device=auto, which takes a GPU only if there is one."
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError):
        return [f"device={show(device)} is not a device, such as cuda or cuda:1.\n{way_out}"]
    if kind == "cuda" and not torch.cuda.is_available():
        return [f"device={device}, but CUDA is not available.\n{way_out}"]
    return []


def weights_fault(sampler: Any, rows: int | None) -> WeightsFault | None:
    """The fault if a weighted sampler does not have one weight for each row, or else None."""
    if type(sampler) not in (WeightedRandomSampler, data.WeightedRandomSampler):
        return None
    if rows is None or len(sampler.weights) == rows:
        return None
    message = (
        f"The sampler has {len(sampler.weights)} weights, but the dataset has {rows} rows.\n"
        "Give one weight for each row; from class weights, that is class_weights[labels]."
    )
    return WeightsFault(message, isinstance(sampler, WeightedRandomSampler))
