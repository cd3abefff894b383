"""Turns what a user gave, in YAML or Python, into the schema's options, for `rules` to check."""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamod.config import registry
from datamod.config.hints import unknown_option, where_it_belongs, wrong_value
from datamod.config.schema.base import DatasetOptions, OpenOptions, Options, keys_of, types_of
from datamod.config.schema.loader import LoaderOptions
from datamod.config.schema.run import RootOptions
from datamod.config.schema.splits import TimeOptions
from datamod.config.schema.transform import TransformOptions
from datamod.config.urls import shown
from datamod.config.value_types import as_declared, as_yaml, fits
from datamod.errors import ConfigError, Faults

_Option = TypeVar("_Option", bound=Options)
# A mapping without a name means one of these only if its keys fit no other option.
_INFERRED_LAST = ("shards", "audio_folder", "series", "blocks", "hash")


@dataclass
class Settings:
    """The checked settings of the data: each group's option, as an instance of its schema class.

    The fields typed `Any` have the class of the chosen option, which a user may have registered.
    """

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
        """Whether datamod reads the data itself, and is not given a ready-made dataset."""
        is_own = isinstance(self.dataset, DatasetOptions)
        return is_own or any(part.reads_files for part in self.parts.values())


@contextmanager
def resolving(way_out: str = "") -> Iterator[None]:
    """Turns OmegaConf's error for a key that cannot be resolved into a ConfigError."""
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
    if type(value) is dict and len(value) < 1000:  # a larger dict is data, not worth traversing
        return {key: to_plain(item) for key, item in value.items()}
    return value


def data_groups(config: Mapping[str, object]) -> dict[str, Any]:
    """The seed and our groups as plain values. Other keys are not resolved: they may be unset."""
    ours = [key for key in (*registry.DATA_GROUPS, "seed") if key in config]
    if config and not set(ours) - {"seed"}:
        raise ConfigError(
            f"The config has none of datamod's groups, only {', '.join(map(str, config))}.\n"
            "Pass the part of it that holds dataset, split, sampler and the others."
        )
    with resolving():
        return {key: to_plain(config[key]) for key in ours}


def read_settings(given: Mapping[str, object], faults: Faults) -> Settings:
    """Each data group's option. A faulty value gets its default, so that the checks can go on."""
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


def with_time_column(split: Options, dataset: Options) -> Options:
    """The split's options. For split=time, an unset `by` becomes the dataset's time column."""
    if isinstance(split, TimeOptions) and split.by is None and isinstance(dataset, DatasetOptions):
        split = copy.copy(split)
        split.by = dataset.time_column()
    return split


def _implied_sampler(value: object) -> object:
    """The sampler's keys, as sampler=mixture if the default sampler was given shares."""
    if (
        isinstance(value, Mapping)
        and value.get("name") == "auto"
        and {"shares", "schedule"} & {*value}
    ):
        return {**value, "name": "mixture"}
    return value


def given_keys(option: Options) -> dict[str, Any]:
    """The option as a mapping of its name and keys, from which `read_option` makes it again."""
    keys = dict(vars(option))
    return keys.pop("extras") | keys if isinstance(option, OpenOptions) else keys


def read_option(group: str, value: object, faults: Faults, key: str | None = None) -> Any:
    """The group's option that `value` means: a name, a mapping of keys, or the user's object.

    `key` is its place in the config, for messages, if that is not the group's name.
    """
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


def _as_keys(group: str, key: str, value: object, faults: Faults) -> dict[str, object]:
    """`value` as a mapping of the option's keys, with its `name` where that is known."""
    options = registry.options_of(group)
    if value is None or isinstance(value, str):
        return {"name": value} if group != "model" else {}
    if isinstance(value, Mapping):
        if str(value.get("name")) in options.keys() - registry.built_in_options(group).keys():
            return dict(value)  # a registered option's keys are its own, even one named train
        # A `name` that is not an option's name is an argument of the `_target_`.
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
    """The option inferred from a nameless mapping's keys. Plugins' options are never inferred."""
    options = registry.built_in_options(group)
    default = next(iter(options))
    fitting = [name for name, kind in options.items() if set(keys) <= set(keys_of(kind))]
    fitting = [name for name in fitting if name not in _INFERRED_LAST] or fitting
    if default in fitting or not fitting:
        # The option that has most of the keys; the first one in a tie.
        return max(options, key=lambda name: len(set(keys) & set(keys_of(options[name]))))
    if len(fitting) > 1 and not all(issubclass(options[n], options[fitting[0]]) for n in fitting):
        faults.append(
            f"{key} has the keys {', '.join(keys)}, which fit {' and '.join(fitting)}.\n"
            f"Say which with {key}.name."
        )
    return fitting[0]


def defaults_of(group: str, name: str) -> dict[str, Any]:
    """An option's config. A default that YAML cannot hold is left for its class to fill in."""
    kind = registry.options_of(group)[name]
    values: dict[str, Any] = {"name": name} if group in registry.DATA_GROUPS else {}
    for field in dataclasses.fields(kind):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        with suppress(TypeError):
            values[field.name] = as_yaml(default)
    if group == "batch_sampler" and "sampler" in keys_of(kind):
        values["sampler"] = {"name": "auto"}
    return values | registry.preset_of(group, name)


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A whole config of train.py, with defaults for the keys that a saved or copied one lacks."""
    usual = dataclasses.asdict(RootOptions()) | {
        "optimizer": defaults_of("optimizer", "adamw"),
        "scheduler": defaults_of("scheduler", "none"),
    }
    return config | {key: value for key, value in usual.items() if config.get(key) is None}


def fill(
    kind: type[_Option], key: str, given: Mapping[str, object], faults: Faults, name: str = ""
) -> _Option:
    """An instance of `kind` with the given keys. Unknown keys and wrong values go to `faults`.

    `key` is the instance's place in the config, and `name` is the option's name, for messages.
    """
    kinds = types_of(kind)
    prefix = f"{key}." if key else ""
    values, extras = {}, {}
    for field, value in given.items():
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if field in kinds:
            declared = as_declared(value, kinds[field])
            if fits(declared, kinds[field]):
                values[field] = declared
            else:
                faults.append(wrong_value(f"{prefix}{field}", value, kinds[field]))
        elif issubclass(kind, OpenOptions):
            extras[field] = value
        else:
            hint = where_it_belongs(key, name, str(field), list(kinds))
            faults.append(f"Unknown key: {prefix}{field}={shown(value)}.\n{hint}")
    option = kind(**values)
    if isinstance(option, OpenOptions):
        option.extras = extras
    return option
