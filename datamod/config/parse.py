"""Reading what a user gave, in YAML or Python, into the schema's options."""

import copy
import dataclasses
import difflib
import json
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamod.config import registry
from datamod.config.schema.base import DatasetOptions, OpenOptions
from datamod.config.schema.loader import LoaderOptions
from datamod.config.schema.run import RootOptions, TrainerOptions
from datamod.config.schema.transform import TransformOptions
from datamod.config.urls import shown
from datamod.config.value_types import expected, fits
from datamod.errors import ConfigError, Faults, suggest

_ELSEWHERE = {
    **dict.fromkeys(("epochs", "n_epochs", "num_epochs"), "Did you mean trainer.max_epochs?"),
    **dict.fromkeys(
        ("loader.val_split", "loader.validation_split", "loader.val_size", "loader.test_size"),
        'Use the split group, as in split.val=0.1, or in Python split={"val": 0.1, "test": 0.1}.',
    ),
    **dict.fromkeys(("patience", "trainer.patience"), "Did you mean early_stopping?"),
    "weight_decay": "Did you mean optimizer.weight_decay?",
    "loader.dataset": "Use the dataset group.",
    "loader.sampler": "Use the sampler group, as in sampler=weighted.",
    "loader.batch_sampler": "Use the batch_sampler group, as in batch_sampler=fixed.",
    "loader.collate_fn": "Use the collate group, as in collate=pad.",
    "loader.generator": "The root key seed decides the order.",
    "loader.training": "Each split's loader sets it.",
    "loader._target_": "The loader is always datamod's. Give only its keys, such as batch_size.",
    "split._target_": "Give your own rows with split=given.",
    "transform._target_": "Put it under transform.train, transform.eval or both.",
}
# Keys that these share with older options mean those.
_BY_NAME = ("shards", "audio_folder", "series", "blocks", "hash")
_READERS = {
    "table": (".csv", ".tsv", ".parquet", ".arrow", ".jsonl"),
    "text": (".txt",),
    "arrays": (".npy", ".npz", ".safetensors", ".pt"),
}


@dataclass
class Settings:
    """Each group's option, as an instance of its class in the schema."""

    seed: int
    dataset: Any
    split: Any
    sampler: Any
    batch_sampler: Any
    collate: Any
    transform: TransformOptions
    loader: LoaderOptions
    parts: dict[str, "Settings"] = dataclasses.field(default_factory=dict)  # of dataset=mixture

    @property
    def reads_files(self) -> bool:
        is_own = isinstance(self.dataset, DatasetOptions)
        return is_own or any(part.reads_files for part in self.parts.values())


@contextmanager
def resolving(way_out: str = "") -> Iterator[None]:
    """For reading keys that may refer to others."""
    try:
        yield
    except OmegaConfBaseException as error:
        problem = f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}"
        raise ConfigError(f"{problem}\n{way_out}" if way_out else problem) from None


def to_plain(value: Any) -> Any:
    """`value` with no OmegaConf containers in it. Users' own objects stay the same objects."""
    if isinstance(value, DictConfig | ListConfig):
        with resolving():
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if type(value) is dict and len(value) < 1000:  # a larger one is data, and not worth a walk
        return {key: to_plain(item) for key, item in value.items()}
    return value


def data_groups(config: Mapping[str, Any]) -> dict[str, Any]:
    """The seed and our groups as plain values. Other keys are not resolved: they may be unset."""
    ours = [key for key in (*registry.DATA_GROUPS, "seed") if key in config]
    if config and not set(ours) - {"seed"}:
        raise ConfigError(
            f"The config has none of datamod's groups, only {', '.join(map(str, config))}.\n"
            "Pass the part of it that holds dataset, split, sampler and the others."
        )
    with resolving():
        return {key: to_plain(config[key]) for key in ours}


def read_settings(given: Mapping[str, Any], faults: Faults) -> Settings:
    """A faulty value is replaced by its default, so that the checks can go on."""
    root = {} if given.get("seed") is None else {"seed": given["seed"]}
    seed = fill(RootOptions, "", root, faults).seed
    given = {**given, "sampler": _implied_sampler(given.get("sampler"))}
    options = {g: read_option(g, given.get(g), faults) for g in registry.DATA_GROUPS}
    batching = options["batch_sampler"]
    if hasattr(batching, "sampler"):
        inner = _implied_sampler(batching.sampler)
        batching.sampler = read_option("sampler", inner, faults, "batch_sampler.sampler")
    options["split"] = with_time_column(options["split"], options["dataset"])
    return Settings(seed, **options)


def with_time_column(split: Any, dataset: Any) -> Any:
    """split=time needs no `by` where the dataset has a time of its own."""
    if split.name == "time" and split.by is None and isinstance(dataset, DatasetOptions):
        split = copy.copy(split)
        split.by = dataset.time_column()
    return split


def _implied_sampler(value: Any) -> Any:
    """Shares need no sampler=mixture beside them."""
    is_auto = isinstance(value, Mapping) and value.get("name") == "auto"
    return {**value, "name": "mixture"} if is_auto and {"shares", "schedule"} & {*value} else value


def given_keys(option: Any) -> dict[str, Any]:
    """What `read_option` would make this option of."""
    keys = dict(vars(option))
    return keys.pop("extras") | keys if isinstance(option, OpenOptions) else keys


def read_option(group: str, value: Any, faults: Faults, key: str | None = None) -> Any:
    """`value` is an option's name, a mapping of its keys, or an object."""
    options, key = registry.options_of(group), key or group
    keys = _as_keys(group, key, value, faults)
    name = None if group == "model" else keys.pop("name", None)  # a model may take a `name`
    name = name or infer_option(group, key, keys, faults)
    if not isinstance(name, str) or name not in options:
        faults.append(unknown_option(key, name, options))
        name, keys = next(iter(options)), {}
    option = fill(options[name], key, registry.preset_of(group, name) | keys, faults, name)
    option.name = name
    return option


def unknown_option(key: str, name: Any, options: Any) -> str:
    way_out = suggest(name, options, f"{key}=")
    for reader, suffixes in _READERS.items():
        if key == "dataset" and str(name).lower().endswith(suffixes):
            keys = json.dumps({"name": reader, "path": shown(str(name))}, ensure_ascii=False)
            way_out = f"For a file, use dataset={reader} with dataset.path, or in Python {keys}."
    return f"{key}={shown(name)} is not an option.\n{way_out}"


def _as_keys(group: str, key: str, value: Any, faults: Faults) -> dict[str, Any]:
    options = registry.options_of(group)
    if value is None or isinstance(value, str):
        return {"name": value} if group != "model" else {}
    if isinstance(value, Mapping):
        if str(value.get("name")) in options.keys() - registry.built_in_options(group).keys():
            return dict(value)  # its keys are its own, even one named train
        # A name that is no option is one of the target's arguments.
        if "_target_" in value and "custom" in options and str(value.get("name")) not in options:
            return {"name": "custom", "source": value}
        if group == "dataset" and "parts" in value:
            return {"name": "mixture", **value}
        if group == "dataset" and "train" in value:
            for part in set(value) - {"train", "val", "test"}:
                faults.append(
                    f"The dataset has a part {part!r}.\nName its parts train, val and test."
                )
            parts = {"source": value["train"], "val_source": value.get("val")}
            return {"name": "custom", **parts, "test_source": value.get("test")}
        if group == "split" and isinstance(value.get("train"), float):
            faults.append(
                f"split.train={value['train']} is a share, but training gets whatever is left.\n"
                "Remove it."
            )
            return {name: item for name, item in value.items() if name != "train"}
        return dict(value)
    if "custom" in options:
        return {"name": "custom", "source": value}
    if group == "split" and isinstance(value, int | float):
        return {"val": value}
    first_keys = ", ".join(keys_of(next(iter(options.values())))[:2])
    faults.append(
        f"{key}={shown(value)} must be an option's name, or a mapping of keys such as {first_keys}."
    )
    return {}


def infer_option(group: str, key: str, keys: Collection[str], faults: Faults) -> str:
    """The option that a mapping without a name means. Installing a package cannot change it."""
    options = registry.built_in_options(group)
    default = next(iter(options))
    fitting = [name for name, kind in options.items() if set(keys) <= set(keys_of(kind))]
    fitting = [name for name in fitting if name not in _BY_NAME] or fitting
    if default in fitting or not fitting:
        return max(options, key=lambda name: len(set(keys) & set(keys_of(options[name]))))
    if len(fitting) > 1 and not all(issubclass(options[n], options[fitting[0]]) for n in fitting):
        faults.append(
            f"{key} has the keys {', '.join(keys)}, which fit {' and '.join(fitting)}.\n"
            f"Say which with {key}.name."
        )
    return fitting[0]


def keys_of(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def types_of(kind: Any) -> dict[str, Any]:
    """Each key's type, also where a module's annotations are strings."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {key: hints[key] for key in keys_of(kind)}


def defaults_of(group: str, name: str) -> dict[str, Any]:
    """An option's config. A default that YAML cannot hold is left for its class to fill in."""
    kind: Any = registry.options_of(group)[name]
    values: dict[str, Any] = {"name": name} if group in registry.DATA_GROUPS else {}
    for field in dataclasses.fields(kind):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        with suppress(TypeError):
            values[field.name] = _as_yaml(default)
    if group == "batch_sampler" and "sampler" in keys_of(kind):
        values["sampler"] = {"name": "auto"}
    return values | registry.preset_of(group, name)


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A whole config of train.py, from one that an earlier release saved or a user copied."""
    usual = dataclasses.asdict(RootOptions()) | {
        "optimizer": defaults_of("optimizer", "adamw"),
        "scheduler": defaults_of("scheduler", "none"),
    }
    return config | {key: value for key, value in usual.items() if config.get(key) is None}


def _as_yaml(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if type(value) in (list, tuple):
        return [_as_yaml(item) for item in value]
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {key: _as_yaml(item) for key, item in value.items()}
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise TypeError(f"YAML cannot hold a {type(value).__name__}")


def _as_declared(value: Any, kind: Any) -> Any:
    """YAML has no paths or tuples, so text and lists stand for them where those are declared."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Annotated:
        return _as_declared(value, arguments[0])
    if fits(value, kind):
        return value
    if origin in (typing.Union, types.UnionType):
        readings = (_as_declared(value, each) for each in arguments)
        return next((each for each in readings if fits(each, kind)), value)
    if origin is Path and isinstance(value, str):
        return Path(value)
    if origin is dict and isinstance(value, dict):
        return {key: _as_declared(item, arguments[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_as_declared(item, arguments[0]) for item in value]
    if origin is tuple and isinstance(value, list):
        if not arguments:
            return tuple(value)
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        items = tuple(map(_as_declared, value, kinds))
        if len(kinds) == len(value) and all(map(fits, items, kinds)):
            return items
    return value


def fill(kind: Any, key: str, given: Mapping[str, Any], faults: Faults, name: str = "") -> Any:
    kinds = types_of(kind)
    prefix = f"{key}." if key else ""
    values, extras = {}, {}
    for field, value in given.items():
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if field in kinds:
            declared = _as_declared(value, kinds[field])
            if fits(declared, kinds[field]):
                values[field] = declared
            else:
                faults.append(wrong_value(f"{prefix}{field}", value, kinds[field]))
        elif issubclass(kind, OpenOptions):
            extras[field] = value
        else:
            hint = _hint(key, name, str(field), list(kinds))
            faults.append(f"Unknown key: {prefix}{field}={shown(value)}.\n{hint}")
    option = kind(**values)
    if isinstance(option, OpenOptions):
        option.extras = extras
    return option


def wrong_value(key: str, value: Any, kind: Any) -> str:
    return f"Wrong value: {key}={shown(value)}.\nSet it to {expected(kind)}."


def _hint(key: str, name: str, field: str, known: list[str]) -> str:
    group, prefix = key.rpartition(".")[2], f"{key}." if key else ""
    if prefix + field in _ELSEWHERE:
        return _ELSEWHERE[prefix + field]
    siblings = registry.options_of(group) if group in registry.GROUPS else {}
    if owners := [f"{key}={other}" for other, kind in siblings.items() if field in keys_of(kind)]:
        return f"{key}={name} does not have it. Use {' or '.join(owners)}."
    if not key:
        known = [*known, *registry.GROUPS]
    is_in_field = key.startswith("dataset.fields.")  # whose keys no other group stands in for
    if not is_in_field and not difflib.get_close_matches(field, known, cutoff=0.75):
        for other in reversed(registry.DATA_GROUPS):
            if any(field in keys_of(kind) for kind in registry.options_of(other).values()):
                return f"Did you mean {other}.{field}?"
        if field in keys_of(TrainerOptions):
            return f"Did you mean trainer.{field}?"
        if field in keys_of(RootOptions):
            return f"Did you mean {field}?"
        # DataModule takes any keyword that it does not know for one of the loader's.
        if key == "loader" and difflib.get_close_matches(field, registry.DATA_GROUPS, cutoff=0.75):
            return suggest(field, registry.DATA_GROUPS, "the group ")
    return suggest(field, known, prefix) if known else f"{key}={name} has no keys."
