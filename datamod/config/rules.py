"""The checks that need no data. All faults are reported together."""

import difflib
import inspect
import multiprocessing
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from datamod.config import schema
from datamod.config.parse import Settings, fill, read_option, read_settings, wrong_value
from datamod.config.signatures import stand_in
from datamod.config.targets import is_spec, locate, targets_in
from datamod.config.value_types import Callback, fits
from datamod.errors import Faults, conflict, show, suggest


def check_data_config(
    config: Mapping[str, Any],
    faults: Faults | None = None,
    dataset_keys: Mapping[str, Any] | None = None,
) -> Settings:
    """Root keys that are not ours are passed over."""
    faults = Faults() if faults is None else faults
    settings = read_settings(config, faults)
    if dataset_keys:
        keys = {**vars(settings.dataset), **dataset_keys}
        settings.dataset = read_option("dataset", keys, faults)
    _check(settings, faults)
    faults.raise_if_any()
    return settings


def misspelt_groups(config: Mapping[str, Any]) -> Faults:
    """Other root keys may be the user's own, so only near misses of ours are faults."""
    faults, unknown = Faults(), [key for key in config if key not in schema.GROUPS]
    near = [k for k in unknown if difflib.get_close_matches(str(k), schema.DATA_GROUPS, cutoff=0.9)]
    fill(schema.RootOptions, "", dict.fromkeys(near), faults)
    return faults


def check_run_config(config: Mapping[str, Any], faults: Faults | None = None) -> None:
    """Check a whole config of train.py, in which every key must be known."""
    faults = Faults() if faults is None else faults
    fill(
        schema.RootOptions, "", {k: v for k, v in config.items() if k not in schema.GROUPS}, faults
    )
    model = read_option("model", config.get("model"), faults)
    if model._target_ != schema.ModelOptions._target_ or model.extras:
        with faults.collect():
            target = stand_in("model._target_", model._target_)
            faults.extend(_argument_faults("model", target, model.extras))
    trainer = read_option("trainer", config.get("trainer"), faults)
    if trainer.extras:
        target = stand_in("trainer", "lightning.Trainer")
        faults.extend(_argument_faults("trainer", target, trainer.extras))
    check_data_config(config, faults)


def _check(settings: Settings, faults: Faults) -> None:
    faults.extend(_order_conflicts(settings))
    faults.extend(_missing_keys(settings))
    faults.extend(_clashing_keys(settings))
    faults.extend(_loader_faults(settings.loader))
    for key, path in _imports(settings):
        with faults.collect():
            locate(key, path)
    for key, spec in vars(settings.dataset).items():
        if is_spec(spec):
            with faults.collect():
                target = locate(f"dataset.{key}._target_", spec["_target_"])
                faults.extend(_argument_faults(f"dataset.{key}", target, spec, checks_types=False))
    with faults.collect():
        if _is_stream(settings.dataset):
            faults.extend(stream_conflicts(settings))


def samplers_of(settings: Settings) -> dict[str, Any]:
    inner = getattr(settings.batch_sampler, "sampler", None)
    return {"sampler": settings.sampler} | ({"batch_sampler.sampler": inner} if inner else {})


def _order_conflicts(settings: Settings) -> Iterator[str]:
    loader, sampler, batching = settings.loader, settings.sampler.name, settings.batch_sampler.name
    if sampler != "auto" and loader.shuffle:
        yield conflict(
            f"sampler={sampler} decides the order, but loader.shuffle=true asks for another",
            "Remove loader.shuffle" + ", or use sampler=random" * (sampler != "random"),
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
            yield conflict(
                f"batch_sampler={batching} makes the batches, so {key}={show(wish)} has no effect",
                f"Remove {key}" + f", and use batch_sampler.{inner_key}={show(value)}" * movable,
            )


def _missing_keys(settings: Settings) -> Iterator[str]:
    split = settings.split
    chosen = {group: getattr(settings, group) for group in ("dataset", "batch_sampler", "collate")}
    for key, option in (chosen | samplers_of(settings)).items():
        if option.name == "custom" and option.source is None:
            yield f"{key}=custom needs its source.\nAdd {key}.source._target_=my_module.MyClass."
        if option.name == "subset" and option.indices is None and option.share is None:
            yield f"{key}=subset needs rows.\nAdd {key}.indices=[0,1,2] or {key}.share=0.1."
    name = settings.dataset.name
    if settings.reads_files and settings.dataset.path is None and not name.endswith("mnist"):
        yield f"dataset={name} needs its files.\nSay where they are with dataset.path."
    if split.name in ("group", "time") and split.by is None:
        yield (
            f"split={split.name} needs a column.\nName the one with the {split.name}s in split.by."
        )


def _clashing_keys(settings: Settings) -> Iterator[str]:
    split = settings.split
    pairs = []
    if split.name == "time":
        pairs += [("split", split, "val", "cutoff"), ("split", split, "test", "test_cutoff")]
    if split.name == "given":
        pairs += [("split", split, a, b) for a in ("train", "val", "test") for b in ("by", "path")]
        pairs += [("split", split, "by", "path")]
    for key, option in samplers_of(settings).items():
        pairs += [(key, option, "indices", "share")] * (option.name == "subset")
    for key, option, first, second in pairs:
        if all(getattr(option, name) is not None for name in (first, second)):
            one, other = (f"{key}.{name}={show(getattr(option, name))}" for name in (first, second))
            yield conflict(f"{one} and {other} both choose the rows", "Remove one of them")
    for key, option in samplers_of(settings).items():
        if option.name == "mixture" and settings.reads_files:
            yield conflict(
                f"{key}=mixture mixes several datasets, but dataset={settings.dataset.name} is one",
                "Use dataset=custom with a ConcatDataset, or sampler=weighted with a column",
            )
    if split.name == "kfold" and split.fold >= split.folds:
        yield conflict(
            f"split.fold={split.fold} does not exist with split.folds={split.folds}",
            f"Choose a fold from 0 to {split.folds - 1}",
        )
    shares = [getattr(split, part, None) for part in ("val", "test")]
    if sum(share for share in shares if isinstance(share, float)) >= 1:
        yield conflict(
            f"split.val={shares[0]} and split.test={shares[1]} leave the training split empty",
            "Make them add up to less than 1",
        )


def _loader_faults(loader: schema.LoaderOptions) -> Iterator[str]:
    is_half_set = (loader.rank is None) != (loader.world_size is None)
    if is_half_set or (loader.rank or 0) >= (loader.world_size or 1):
        yield conflict(
            f"loader.rank={show(loader.rank)} does not fit "
            f"loader.world_size={show(loader.world_size)}",
            "Set both, with the rank below the world size, or leave both to the Trainer",
        )
    context, methods = loader.multiprocessing_context, multiprocessing.get_all_start_methods()
    if context not in (None, *methods) and not hasattr(context, "Process"):
        yield (
            f"Wrong value: loader.multiprocessing_context={show(context)}.\n"
            f"{suggest(context, methods)}"
        )


def stream_conflicts(settings: Settings) -> Iterator[str]:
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
    cuts = [f"split={split.name}"] * (split.name not in ("holdout", "given"))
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


def _is_stream(dataset: Any) -> bool:
    """As far as can be told without building it."""
    source: Any = getattr(dataset, "source", None)
    kind = (
        locate("dataset.source._target_", source["_target_"]) if is_spec(source) else type(source)
    )
    return any(base.__name__ == "IterableDataset" for base in getattr(kind, "__mro__", ()))


def _imports(settings: Settings) -> Iterator[tuple[str, Any]]:
    options = {group: getattr(settings, group) for group in schema.DATA_GROUPS}
    for group, option in (options | samplers_of(settings)).items():
        for name, value in vars(option).items():
            kind = getattr(option.__dataclass_fields__.get(name), "type", None)
            is_callback = kind is Callback or Callback in typing.get_args(kind)
            for each in value if is_callback and isinstance(value, list) else [value]:
                yield from targets_in(f"{group}.{name}", each)
                if is_callback and isinstance(each, str):
                    yield f"{group}.{name}", each


def _argument_faults(
    group: str, target: Any, arguments: Mapping[str, Any], checks_types: bool = True
) -> Iterator[str]:
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in arguments.items():
        if name not in parameters and not takes_any and not name.startswith("_"):
            yield (
                f"Unknown key: {group}.{name}={show(value)}.\n"
                f"{suggest(name, parameters, f'{group}.')}"
            )
        elif checks_types and name in parameters and isinstance(value, str | float):
            kind = parameters[name].annotation
            plain = set(typing.get_args(kind) or [kind]) <= {int, float, bool, type(None)}
            if plain and not fits(value, kind):
                yield wrong_value(f"{group}.{name}", value, kind)
