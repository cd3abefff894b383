"""The schema's annotations: checking a value against one, and converting to and from YAML."""

import numbers
import types
import typing
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from datamod.errors import is_integer

Annotation: TypeAlias = Any  # such as `Count | None`; Python has no type for these


class Rule(NamedTuple):
    """A condition on a value, as in `Annotated[int, Rule(...)]`, and how an error words it."""

    holds: Callable[[Any], bool]
    text: str


def _is_values(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _is_target(value: object) -> bool:
    if isinstance(value, Mapping):
        return "_target_" in value
    return not isinstance(value, str | float | int)


def _is_callback(value: object) -> bool:
    is_spec = isinstance(value, Mapping) and "_target_" in value
    return value is None or callable(value) or isinstance(value, str) or is_spec


Values = Annotated[Any, Rule(_is_values, "a list")]
RowList = Annotated[
    Any,
    Rule(
        lambda v: _is_values(v) or isinstance(v, str | PathLike), "a list of rows or a file of them"
    ),
]
Target = Annotated[Any, Rule(_is_target, "an object, given in config by its _target_")]
Callback = Annotated[
    Any, Rule(_is_callback, "a callable, given in config by its import path or its _target_")
]

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
    PathLike: "a path",
    type(None): "null",
}


def fits(value: object, kind: Annotation) -> bool:
    """Whether the value has that type, and meets its rules."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return fits(value, arguments[0]) and bool(arguments[1].holds(value))
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin is list:
        return isinstance(value, list | tuple) and all(fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, Mapping) and all(fits(v, arguments[1]) for v in value.values())
    if kind is int:
        return is_integer(value)
    if kind is float:
        return isinstance(value, numbers.Real) and not isinstance(value, bool)
    return kind is Any or isinstance(value, _class_of(kind))


def expected(kind: Annotation) -> str:
    """What fits that type, in words for an error."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        text = arguments[1].text
        return text if text.startswith(("a ", "an ")) else f"{expected(arguments[0])} ({text})"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(expected, arguments)))
    if origin is Literal:
        return " or ".join(arguments)
    if origin is list:
        return f"a list with each item {expected(arguments[0])}"
    return _WORDS.get(_class_of(kind)) or f"a {getattr(kind, '__name__', 'value')}"


def _class_of(kind: Annotation) -> type:
    """The class behind an annotation, such as `tuple` for `tuple[int, int]`."""
    origin: Annotation = typing.get_origin(kind)
    return origin or kind


def as_yaml(value: object) -> object:
    """The value in YAML's own types. Raises TypeError if it has no such form."""
    if isinstance(value, PurePath):
        return str(value)
    if type(value) is list or type(value) is tuple:
        return [as_yaml(item) for item in value]
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {key: as_yaml(item) for key, item in value.items()}
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise TypeError(f"YAML cannot hold a {type(value).__name__}")


def as_declared(value: object, kind: Annotation) -> object:
    """The value with text turned into paths, and lists into tuples, where `kind` has those."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Annotated:
        return as_declared(value, arguments[0])
    if fits(value, kind):
        return value
    if origin in (typing.Union, types.UnionType):
        readings = (as_declared(value, each) for each in arguments)
        return next((each for each in readings if fits(each, kind)), value)
    if origin is Path and isinstance(value, str):
        return Path(value)
    if origin is dict and isinstance(value, dict):
        return {key: as_declared(item, arguments[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [as_declared(item, arguments[0]) for item in value]
    if origin is tuple and isinstance(value, list):
        if not arguments:
            return tuple(value)
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        items = tuple(map(as_declared, value, kinds))
        if len(kinds) == len(value) and all(map(fits, items, kinds)):
            return items
    return value
