"""The loader's checks of its arguments. Every fault has the exception type that torch gives it."""

from typing import Any

import torch
from torch.utils import data

from datamod.errors import ConfigError, Faults, conflict, is_integer, show, suggest
from datamod.samplers import WeightedRandomSampler

BACKENDS = ("auto", "inline", "thread", "process")
ON_ERROR = ("raise", "skip")


class AssertedError(ConfigError, AssertionError):
    """For the faults that torch finds with an assertion."""


class WrongTypeError(ConfigError, TypeError):
    """For the faults that torch meets as a TypeError."""


def check_arguments(given: dict[str, Any]) -> None:
    if isinstance(workers := given["num_workers"], str):
        if workers != "auto":
            raise WrongTypeError(f'num_workers={workers!r} must be a number, or "auto".')
        if given["seed"] is None and given["world_size"] is None:
            clash = "without a seed, random draws would depend on what num_workers=auto chooses"
            raise ConfigError(conflict(clash, "Give a seed, or a number of workers"))
        given = given | {"num_workers": 1}
    faults = Faults([*_order_faults(given), *_worker_faults(given), *_extra_faults(given)])
    if given["prefetch_factor"] == 0 and given["num_workers"] > 0:
        faults.append("prefetch_factor=0 must be 1 or more.")
        raise AssertedError(*faults)
    faults.raise_if_any()


def _order_faults(given: dict[str, Any]) -> list[str]:
    dataset, batch_size, faults = given["dataset"], given["batch_size"], []
    wishes = [
        f"{name}={show(given[name])}"
        for name in ("shuffle", "sampler", "batch_sampler")
        if (bool(given[name]) if name == "shuffle" else given[name] is not None)
    ]
    if isinstance(dataset, data.IterableDataset):
        allowed = "shuffle=" if isinstance(dataset, data.IterDataPipe) else "\0"
        for wish in wishes:
            if not wish.startswith(allowed):
                clash = f"an IterableDataset decides its own order, but {wish} asks for another"
                faults.append(conflict(clash, f"Remove {wish.split('=')[0]}"))
    elif given["sampler"] is not None and given["shuffle"]:
        clash = f"{wishes[1]} decides the order, but {wishes[0]} asks for another"
        faults.append(conflict(clash, "They are mutually exclusive: remove one"))
    if given["batch_sampler"] is not None:
        others = wishes[:-1] + ["drop_last=true"] * bool(given["drop_last"])
        others += [f"batch_size={show(batch_size)}"] * (batch_size != 1)
        if others:
            clash = f"{wishes[-1]} makes the batches, so {', '.join(others)} would have no effect"
            faults.append(conflict(clash, "They are mutually exclusive: set them on batch_sampler"))
    elif batch_size is None:
        if given["drop_last"]:
            clash = "batch_size=None turns batching off, but drop_last=true needs batches"
            faults.append(conflict(clash, "Remove drop_last, or set a batch_size"))
    else:
        if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
            faults.append(f"batch_size={batch_size!r} must be a positive int, or None.")
        if not isinstance(given["drop_last"], bool):
            faults.append(f"drop_last={given['drop_last']!r} must be True or False.")
    return faults


def _worker_faults(given: dict[str, Any]) -> list[str]:
    faults = [
        f"{name}={given[name]} must not be negative."
        for name in ("num_workers", "timeout", "prefetch_factor")
        if (name != "prefetch_factor" or given[name] is not None) and given[name] < 0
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


def needs_workers(name: str, value: Any) -> str:
    clash = f"{name}={show(value)} is about workers, but num_workers=0 starts none"
    return conflict(clash, f"Remove {name}, or raise num_workers")


def _extra_faults(given: dict[str, Any]) -> list[str]:
    faults = [
        f"{name}={show(given[name])} is not known.\n{suggest(given[name], known)}"
        for name, known in (("backend", BACKENDS), ("on_error", ON_ERROR))
        if given[name] not in known
    ]
    if given["seed"] is not None and not is_integer(given["seed"]):
        faults.append(f"seed={given['seed']!r} must be a whole number, or None.")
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


def _device_faults(device: Any) -> list[str]:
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


def weights_fault(sampler: Any, rows: int | None) -> tuple[str, bool] | None:
    """A mismatch between a weighted sampler and the dataset, and whether the sampler is ours."""
    if type(sampler) not in (WeightedRandomSampler, data.WeightedRandomSampler):
        return None
    if rows is None or len(sampler.weights) == rows:
        return None
    message = (
        f"The sampler has {len(sampler.weights)} weights, but the dataset has {rows} rows.\n"
        "Give one weight for each row; from class weights, that is class_weights[labels]."
    )
    return message, isinstance(sampler, WeightedRandomSampler)
