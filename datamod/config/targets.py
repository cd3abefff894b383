"""Importing and building users' classes and functions, which config names by `_target_`."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

from hydra.errors import InstantiationException

from datamod.compat.hydra import import_object, instantiate_partial, picklable
from datamod.config.hints import wrong_value
from datamod.config.value_types import fits
from datamod.errors import ConfigError, show, suggest

Spec = Mapping[str, Any]  # a `_target_`, and the arguments to call it with


def locate(key: str, path: object) -> Any:
    """The object at an import path; a non-string is returned as is. `key` is for error messages."""
    if not isinstance(path, str):
        return path
    try:
        return import_object(path)
    except (ImportError, ValueError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ConfigError(
            f"Cannot import {key}={path}: {cause}\nGive the full path, as in my_module.MyClass, "
            "of something that is installed or in the current folder."
        ) from error


def targets_in(key: str, value: object) -> Iterator[tuple[str, object]]:
    """Each `_target_` in the value, nested ones too, with its key."""
    if is_spec(value):
        yield f"{key}._target_", value["_target_"]
        for name, item in value.items():
            for each in item if isinstance(item, list) else [item]:
                yield from targets_in(f"{key}.{name}", each)


def is_spec(value: object) -> TypeGuard[Spec]:
    return isinstance(value, Mapping) and "_target_" in value


def open_parameters(key: str, spec: Spec) -> dict[str, inspect.Parameter]:
    """The parameters of a spec's target that the spec does not fill."""
    target = locate(f"{key}._target_", spec["_target_"])
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {}
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {p.name: p for p in named[len(spec.get("_args_", ())) :] if p.name not in spec}


def required(key: str, spec: Spec) -> list[str]:
    """The names of the target's required parameters that the spec does not fill."""
    return [name for name, p in open_parameters(key, spec).items() if p.default is p.empty]


def build(key: str, value: object, **arguments: object) -> Any:
    """Instantiates a spec, passing `arguments` unconverted. Any other value is returned as is."""
    if not is_spec(value):
        return value
    if len(value) == 1 and callable(value["_target_"]):
        # Hydra would look a bare callable up again by its name, which a lambda does not have.
        make = value["_target_"]
    else:
        try:
            make = instantiate_partial(value)
        except InstantiationException as error:
            raise ConfigError(f"Cannot build {key}: {error}") from error
    if value.get("_partial_"):
        return picklable(make)
    try:
        inspect.signature(make).bind(**arguments)
    except (TypeError, ValueError) as error:
        if "no signature found" not in str(error):
            raise ConfigError(
                f"{key}._target_={value['_target_']} does not fit its arguments: "
                f"{error.__cause__ or error}\nGive each one as {key}.NAME=VALUE."
            ) from None
    return picklable(make(**arguments))


def build_callable(key: str, value: object) -> Any:
    """As `build`, but a function that still lacks an argument is returned as a partial."""
    if is_spec(value):
        is_class = inspect.isclass(locate(f"{key}._target_", value["_target_"]))
        if not is_class and required(key, value):
            value = {**value, "_partial_": True}
        value = build(key, value)
    value = locate(key, value)
    if value is not None and not callable(value):
        raise ConfigError(f"{key} gives a {type(value).__name__}, which cannot be called.")
    return value


def argument_faults(
    key: str,
    target: Callable[..., object],
    arguments: Mapping[str, object],
    checks_types: bool = True,
) -> Iterator[str]:
    """Error messages for arguments that the target does not take, or that have the wrong type."""
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in arguments.items():
        if name not in parameters and not takes_any and not name.startswith("_"):
            yield (
                f"Unknown key: {key}.{name}={show(value)}.\n{suggest(name, parameters, f'{key}.')}"
            )
        elif checks_types and name in parameters and isinstance(value, str | float):
            kind = parameters[name].annotation
            plain = set(typing.get_args(kind) or [kind]) <= {int, float, bool, type(None)}
            if plain and not fits(value, kind):
                yield wrong_value(f"{key}.{name}", value, kind)
