"""Reads the settings of each dataset ("part") of a mixture, and checks them against the sampler."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from datamod.config.parse import Settings, given_keys, read_option, with_time_column
from datamod.config.schema.base import Options, keys_of
from datamod.config.schema.samplers import MixtureOptions, Shares
from datamod.errors import ConfigError, Faults, StateError, conflict, show, suggest

_NOT_SHARED = ("name", "parts", "fitted", "exclude")  # a mixture's keys that no part inherits
_IN_PART = "In dataset.parts."


def in_part(name: str, message: str) -> str:
    """The message prefixed with the part's name, which its `dataset` and `split` keys lack."""
    return message if message.startswith(_IN_PART) else f"{_IN_PART}{name}: {message}"


@contextmanager
def naming_the_part(name: str) -> Iterator[None]:
    """Adds the part's name to the errors that are raised within it."""
    try:
        yield
    except (ConfigError, StateError) as error:
        raise type(error)(*(in_part(name, fault) for fault in error.args)) from error.__cause__


def drawing_sampler(settings: Settings) -> tuple[str, Any]:
    """The key and the option of the sampler that is in use."""
    inner = getattr(settings.batch_sampler, "sampler", None)
    return ("sampler", settings.sampler) if inner is None else ("batch_sampler.sampler", inner)


def read_parts(
    settings: Settings, faults: Faults, check: Callable[[Settings, Faults], None]
) -> dict[str, Settings]:
    """Each part's settings, as if it were a run of its own. `check` adds a part's errors."""
    option, parts = settings.dataset, {}
    taken: set[str] = set()  # the mixture's keys that some part takes
    shared = {k: v for k, v in given_keys(option).items() if k not in _NOT_SHARED and v is not None}
    for name, given in (option.parts or {}).items():
        found = Faults()
        parts[str(name)] = part = _read_part(settings, given, shared, found)
        taken |= _left_open(part.dataset, given)
        if getattr(part.dataset, "fitted", None) is not None:
            found.append("One checkpoint must be for all parts.\nGive it as dataset.fitted.")
        if part.dataset.name == "mixture":
            found.append("A part cannot be a mixture.\nList its parts among the others.")
        else:
            check(part, found)
        faults.extend([in_part(name, fault) for fault in found if fault not in faults])
    known = {key for part in parts.values() for key in keys_of(type(part.dataset))}
    for key in (key for key in shared if parts and key not in taken):
        wish, hint = f"dataset.{key}={show(shared[key])}", suggest(key, sorted(known), "dataset.")
        if key in known:
            faults.append(f"{wish} has no effect, as the parts set their own.\nRemove it.")
        else:
            faults.append(f"Unknown key: {wish}. No part has it.\n{hint}")
    faults.extend(_part_conflicts(settings, parts))
    return parts


def _read_part(
    settings: Settings, given: object, shared: dict[str, object], faults: Faults
) -> Settings:
    """One part's settings, from its own keys, the mixture's `shared` keys and the run's groups."""
    own: dict[str, Any] = {}
    if isinstance(given, Mapping) and "_target_" not in given:
        given = dict(given)
        own = {g: read_option(g, given.pop(g), faults) for g in ("split", "sampler") if g in given}
    dataset = read_option("dataset", given, faults)
    if inherited := {key: shared[key] for key in _left_open(dataset, given) if key in shared}:
        dataset = read_option("dataset", given_keys(dataset) | inherited, faults)
    sampler = drawing_sampler(settings)[1]
    if sampler.name in ("auto", "mixture"):
        sampler = read_option("sampler", None, faults)
    elif "sampler" in own:
        clash = f"sampler={sampler.name} draws from all parts at once, so this one's has no effect"
        faults.append(conflict(clash, "Remove one of them"))
    groups = {"sampler": sampler, "batch_sampler": read_option("batch_sampler", None, faults)}
    own["split"] = with_time_column(own.get("split", settings.split), dataset)
    return replace(settings, dataset=dataset, **groups | own)


def _left_open(option: Options, given: object) -> set[str]:
    """The keys that the part does not set itself, and so may inherit from the mixture."""
    typed = given if isinstance(given, Mapping) and "_target_" not in given else ()
    return set(keys_of(type(option))) - set(typed)


def _part_conflicts(settings: Settings, parts: dict[str, Settings]) -> Iterator[str]:
    kinds = {
        part.reads_files: f"{name} is dataset={part.dataset.name}" for name, part in parts.items()
    }
    if len(kinds) > 1:
        yield conflict(
            f"the parts of a mixture must be of one kind, but {kinds[True]}, which reads files, "
            f"and {kinds[False]}",
            "Read all of them from files, or give all of them ready-made",
        )
    elif settings.dataset.fitted is not None and False in kinds:
        yield "dataset.fitted has no effect, as nothing is fitted to these parts.\nRemove it."
    for part in ("train", "val", "test"):
        if settings.split.name == "given" and getattr(settings.split, part) is not None:
            yield conflict(
                f"each part of a mixture is split by itself, but split.{part} lists rows for all",
                f"List them in the part: dataset.parts.NAME.split.{part}=...",
            )


def sampler_conflicts(settings: Settings, key: str, option: MixtureOptions) -> Iterator[str]:
    """The faults of sampler=mixture at `key`, on a mixture or on a ConcatDataset."""
    if settings.dataset.name != "mixture":
        yield from _without_parts(settings, key, option)
        return
    listed = {f"{key}.shares": option.shares} | {
        f"{key}.schedule.{number}.shares": entry["shares"]
        for number, entry in enumerate(option.schedule or ())
    }
    for where, shares in listed.items():
        if shares is not None and settings.dataset.parts:
            yield from _share_faults(where, shares, list(map(str, settings.dataset.parts)))
    batching = settings.batch_sampler.name
    is_uneven = any(each is not None for each in (*listed.values(), option.num_samples))
    if is_uneven and batching in ("token_budget", "per_class"):
        yield conflict(
            f"the epochs of this mixture have different rows, and batch_sampler={batching} would "
            "drop some to keep its number of steps",
            "Use batch_sampler=bucket, or dataset.pack for tokens",
        )


def _without_parts(settings: Settings, key: str, option: MixtureOptions) -> Iterator[str]:
    """The faults of sampler=mixture where the dataset is no mixture."""
    if settings.reads_files:
        yield conflict(
            f"{key}=mixture mixes several datasets, but dataset={settings.dataset.name} is one",
            "Use dataset=mixture, dataset=custom with a ConcatDataset, or sampler=weighted with a "
            "column",
        )
    elif isinstance(option.shares, Mapping) or option.schedule or option.unit:
        yield conflict(
            f"{key}.schedule, {key}.unit and shares by name are for the parts of dataset=mixture, "
            f"but dataset={settings.dataset.name}",
            f"Give the datasets as dataset.parts, or keep to a list in {key}.shares",
        )


def _share_faults(key: str, shares: Shares, names: list[str]) -> Iterator[str]:
    if isinstance(shares, Mapping):
        given = list(map(str, shares))
        for name in (name for name in given if name not in names):
            yield f"{key} names {name!r}, which is no part.\n{suggest(name, names)}"
        if set(given) < set(names):
            lacking = ", ".join(name for name in names if name not in given)
            yield f"{key} has no share for {lacking}.\nGive each part one; 0 leaves it out."
        shares = list(shares.values())
    elif len(shares) != len(names):
        yield f"{key} has {len(shares)} shares for {len(names)} parts.\nGive one for each, by name."
    if not any(shares):
        yield f"{key} are all zero, so nothing can be drawn.\nRaise at least one."
