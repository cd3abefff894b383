"""The checks of a config that need no data, for the pipeline and the commands.

All error messages ("faults") are collected, and raised together in one ConfigError.
"""

import difflib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from datamod.config import mixtures, registry
from datamod.config.fields import field_faults
from datamod.config.parse import (
    Settings,
    fill,
    given_keys,
    read_option,
    read_settings,
)
from datamod.config.schema.base import Options, types_of
from datamod.config.schema.run import (
    CosineOptions,
    LossOptions,
    ModelOptions,
    OptimizerOptions,
    RootOptions,
    SchedulerOptions,
)
from datamod.config.schema.samplers import MixtureOptions
from datamod.config.targets import argument_faults, is_spec, locate, targets_in
from datamod.config.urls import require_no_secrets
from datamod.config.value_types import Callback
from datamod.errors import Faults, conflict, show

# These groups have no key `name`, so each is checked as its first option.
_TRAINING_GROUPS: dict[str, type[LossOptions | OptimizerOptions | SchedulerOptions]] = {
    "loss": LossOptions,
    "optimizer": OptimizerOptions,
    "scheduler": SchedulerOptions,
}


def check_data_config(
    config: Mapping[str, object],
    faults: Faults | None = None,
    dataset_keys: Mapping[str, object] | None = None,
) -> Settings:
    """The settings of the data groups, or else a ConfigError with all their faults.

    Root keys that are not ours are passed over. `faults` are those found so far, and
    `dataset_keys` replace keys of the dataset.
    """
    faults = Faults() if faults is None else faults
    settings = read_settings(config, faults)
    if dataset_keys:
        keys = {**given_keys(settings.dataset), **dataset_keys}
        settings.dataset = read_option("dataset", keys, faults)
    _check(settings, faults)
    if settings.dataset.name == "mixture":
        settings.parts = mixtures.read_parts(settings, faults, _check)
    faults.raise_if_any()
    return settings


def misspelt_groups(config: Mapping[str, object]) -> Faults:
    """Errors for root keys that look like misspelt groups. Other root keys may be the user's."""
    faults, unknown = Faults(), [key for key in config if key not in registry.GROUPS]
    near = [
        k for k in unknown if difflib.get_close_matches(str(k), registry.DATA_GROUPS, cutoff=0.9)
    ]
    fill(RootOptions, "", dict.fromkeys(near), faults)
    return faults


def check_run_config(
    config: Mapping[str, object], faults: Faults | None = None, imports: bool = True
) -> None:
    """Check a whole config of train.py, in which every key must be known.

    If `imports` is False, the arguments of the loss, optimizer and scheduler are not checked.
    """
    require_no_secrets(config)
    faults = Faults() if faults is None else faults
    fill(RootOptions, "", {k: v for k, v in config.items() if k not in registry.GROUPS}, faults)
    model = read_option("model", config.get("model"), faults)
    if model._target_ != ModelOptions._target_ or model.extras:
        with faults.collect():
            target = locate("model._target_", model._target_)
            faults.extend(argument_faults("model", target, model.extras))
    for group, usual in _TRAINING_GROUPS.items():
        keys = config.get(group) or {}
        if not isinstance(keys, Mapping):
            faults.append(f"{group}={show(keys)} is a value.\nChoose it in the defaults list.")
            continue
        is_cosine = keys.get("_target_") == CosineOptions._target_
        option = fill(CosineOptions if is_cosine else usual, group, keys, faults)
        faults.extend(option.faults(group))
        is_usual = option._target_ == type(option)._target_ and not option.extras
        if imports and option._target_ and not is_usual:
            with faults.collect():
                target = locate(f"{group}._target_", option._target_)
                faults.extend(argument_faults(group, target, option.extras))
    faults.extend(read_option("prepare", config.get("prepare"), faults).faults("prepare"))
    trainer = read_option("trainer", config.get("trainer"), faults)
    if trainer.extras:
        target = locate("trainer", "lightning.Trainer")
        faults.extend(argument_faults("trainer", target, trainer.extras))
    check_data_config(config, faults)


def _check(settings: Settings, faults: Faults) -> None:
    """Adds to `faults` the errors in the settings of one dataset, or of one part of a mixture."""
    if settings.reads_files and settings.dataset.name in registry.built_in_options("dataset"):
        require_no_secrets({"dataset": vars(settings.dataset)})
    require_no_secrets({"split": vars(settings.split)})
    faults.extend(_order_conflicts(settings))
    faults.extend(field_faults(settings.dataset))
    for key, option in _chosen(settings).items():
        # A mixture's split=time is checked with each part, which may have a time of its own.
        if (key, option.name, settings.dataset.name) != ("split", "time", "mixture"):
            faults.extend(option.faults(key))
        if isinstance(option, MixtureOptions) and option.name == "mixture":
            faults.extend(mixtures.sampler_conflicts(settings, key, option))
    for key, path in _imports(settings):
        with faults.collect():
            locate(key, path)
    for key, spec in vars(settings.dataset).items():
        if is_spec(spec):
            with faults.collect():
                target = locate(f"dataset.{key}._target_", spec["_target_"])
                faults.extend(argument_faults(f"dataset.{key}", target, spec, checks_types=False))
    with faults.collect():
        if _is_stream(settings.dataset):
            faults.extend(stream_conflicts(settings))


def samplers_of(settings: Settings) -> dict[str, Any]:
    """The sampler's option, and a batch sampler's inner one, by their keys."""
    inner = getattr(settings.batch_sampler, "sampler", None)
    return {"sampler": settings.sampler} | ({"batch_sampler.sampler": inner} if inner else {})


def _chosen(settings: Settings) -> dict[str, Options]:
    """Each option by its key, with a batch sampler's inner sampler."""
    groups = {group: getattr(settings, group) for group in registry.DATA_GROUPS}
    return groups | samplers_of(settings)


def _order_conflicts(settings: Settings) -> Iterator[str]:
    """The conflicts between the sampler, the batch sampler and the loader's keys."""
    loader, sampler, batching = settings.loader, settings.sampler.name, settings.batch_sampler.name
    if sampler != "auto" and loader.shuffle:
        yield conflict(
            f"sampler={sampler} decides the order, but loader.shuffle=true asks for another",
            "Remove loader.shuffle" + ("" if sampler == "random" else ", or use sampler=random"),
        )
    if batching == "none":
        if loader.batch_size == "none" and loader.drop_last:
            yield conflict(
                "loader.batch_size=none turns batching off, but loader.drop_last=true needs "
                "batches",
                "Remove loader.drop_last, or set a loader.batch_size",
            )
        if loader.batch_size == "none" and settings.collate.name in ("pad", "pack", "list"):
            yield conflict(
                f"loader.batch_size=none turns batching off, but collate={settings.collate.name} "
                "needs batches",
                "Remove collate, or set a loader.batch_size",
            )
        return
    # For each key that a batch sampler replaces: its value, and the key and value to use instead.
    moves = {
        "loader.batch_size": (loader.batch_size, "batch_size", loader.batch_size),
        "loader.shuffle": (loader.shuffle, "sampler", "random"),
        "loader.drop_last": (loader.drop_last, "drop_last", True),
        "sampler": (sampler != "auto" and sampler, "sampler", sampler),
    }
    for key, (wish, inner_key, value) in moves.items():
        if wish:
            has_own = key == "loader.shuffle" and settings.batch_sampler.sampler.name != "auto"
            movable = hasattr(settings.batch_sampler, inner_key) and value != "none" and not has_own
            instead = f", and use batch_sampler.{inner_key}={show(value)}" if movable else ""
            yield conflict(
                f"batch_sampler={batching} makes the batches, so {key}={show(wish)} has no effect",
                f"Remove {key}{instead}",
            )


def stream_conflicts(settings: Settings) -> Iterator[str]:
    """The faults of settings that an IterableDataset cannot obey."""
    loader, split = settings.loader, settings.split
    wishes = {
        "sampler": settings.sampler.name != "auto" and settings.sampler.name,
        "batch_sampler": settings.batch_sampler.name != "none" and settings.batch_sampler.name,
        "loader.shuffle": loader.shuffle,
    }
    for key, wish in wishes.items():
        if wish:
            yield conflict(
                f"an IterableDataset decides its own order, but {key}={show(wish)} asks for "
                "another",
                f"Remove {key}, or use a map-style dataset",
            )
    cuts = [] if split.name in ("holdout", "given") else [f"split={split.name}"]
    for key in ("train", "val", "test", "by", "path"):
        value = getattr(split, key, None)
        is_off = value is None or (isinstance(value, int | float) and value == 0)
        if not is_off:
            cuts.append(f"split.{key}={show(value)}")
    if cuts:
        yield conflict(
            f"an IterableDataset has no row numbers, but {', '.join(cuts)} needs them",
            "Remove it, and give held-out streams as dataset.val_source and dataset.test_source",
        )
    if loader.backend == "thread":
        yield conflict(
            "an IterableDataset needs a copy for each worker, but loader.backend=thread shares one",
            "Remove loader.backend",
        )


def _is_stream(dataset: Options) -> bool:
    """Whether the source is an IterableDataset, as far as can be told without building it."""
    source = getattr(dataset, "source", None)
    kind = (
        locate("dataset.source._target_", source["_target_"]) if is_spec(source) else type(source)
    )
    return any(base.__name__ == "IterableDataset" for base in getattr(kind, "__mro__", ()))


def _imports(settings: Settings) -> Iterator[tuple[str, object]]:
    """Each import path in the settings, with its key."""
    for group, option in _chosen(settings).items():
        types = types_of(type(option))
        for name, value in vars(option).items():
            kind = types.get(name)
            is_callback = kind is Callback or Callback in typing.get_args(kind)
            for each in value if is_callback and isinstance(value, list) else [value]:
                yield from targets_in(f"{group}.{name}", each)
                if is_callback and isinstance(each, str):
                    yield f"{group}.{name}", each
