"""Finds swept keys that have no effect: before a sweep, and from its results."""

import inspect
from collections import defaultdict
from collections.abc import Iterator

from datamod.aliases import Config
from datamod.config.schema.run import OPTIMIZER_KEYS, reaches_nothing
from datamod.config.targets import locate
from datamod.sweeps import space
from datamod.sweeps.records import Run

Job = tuple[list[str], Config]  # its overrides, and its config


def optimizer_keys(keys: list[str], jobs: list[Job]) -> list[str]:
    """Returns the swept keys that change nothing but what datamod's own optimizer reads."""

    def rest(config: Config) -> Config:
        return {key: value for key, value in config.items() if key not in OPTIMIZER_KEYS}

    ours = [key for key in keys if key.partition(".")[0] in OPTIMIZER_KEYS]
    return [key for key in ours if _is_idle(key, [(lines, rest(job)) for lines, job in jobs])]


def unreached(keys: list[str], jobs: list[Job]) -> Iterator[str]:
    """Yields a fault for each of `keys` (from `optimizer_keys`) that the model surely ignores."""
    modules = [_module_of(config["model"]) for _, config in jobs] if keys else []
    if modules and all(own for own, _ in modules):
        yield from (reaches_nothing(key, str(modules[0][0])) for key in keys)
    elif "lr" in keys:
        if all(config.get("optimizer", {}).get("lr") is not None for _, config in jobs):
            yield "lr reaches nothing, as optimizer.lr replaces it.\nSweep that, or remove it."
        elif all(has_lr for _, has_lr in modules):
            yield "lr reaches nothing, as model.lr replaces it.\nSweep that, or remove it."


def keys_without_effect(runs: list[Run]) -> list[str]:
    """Returns the swept keys that changed no metric, as when a module ignores an argument."""
    scored = [run for run in runs if run.status == "done" and run.metrics]
    jobs = [([f"{k}={v}" for k, v in run.settings.items()], run.metrics) for run in scored]
    keys = dict.fromkeys(key for run in scored for key in run.settings)
    of_model = [key for key in keys if key.partition(".")[0] in (*OPTIMIZER_KEYS, "model")]
    return [key for key in of_model if _is_idle(key, jobs)]


def _module_of(model: Config) -> tuple[str | None, bool]:
    """Returns the class name if the model has its own optimizer, and whether it is a TaskModule."""
    if str(model.get("_target_", "datamod.models.")).startswith("datamod.models."):
        return None, False  # known without importing torch
    from datamod.training.tasks.base import TaskModule, has_own_optimizer

    if not inspect.isclass(kind := locate("model._target_", model["_target_"])):
        return None, False
    return kind.__name__ if has_own_optimizer(kind) else None, issubclass(kind, TaskModule)


def _is_idle(key: str, jobs: list[Job]) -> bool:
    """Returns whether some jobs differ only in `key`, and all have equal configs or metrics."""
    alike = defaultdict(list)
    for lines, config in {tuple(lines): config for lines, config in jobs}.items():
        others = tuple(line for line in lines if space.key_of(line) != key)
        alike[others].append(repr(config))
    compared = [configs for configs in alike.values() if len(configs) > 1]
    return bool(compared) and all(len(set(configs)) == 1 for configs in compared)
