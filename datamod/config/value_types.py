"""Checking a value against an annotation of the schema, and saying what was expected."""

import numbers
import types
import typing
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple

from datamod.errors import is_integer


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    text: str


def _is_values(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _is_target(value: Any) -> bool:
    return (
        "_target_" in value
        if isinstance(value, Mapping)
        else not isinstance(value, str | float | int)
    )


Values = Annotated[Any, Rule(_is_values, "a list")]
RowList = Annotated[
    Any,
    Rule(
        lambda v: _is_values(v) or isinstance(v, str | PathLike), "a list of rows or a file of them"
    ),
]
Target = Annotated[Any, Rule(_is_target, "an object, given in config by its _target_")]
Callback = Annotated[
    Any,
    Rule(
        lambda v: (
            v is None
            or callable(v)
            or isinstance(v, str)
            or (isinstance(v, Mapping) and _is_target(v))
        ),
        "a callable, given in config by its import path or its _target_",
    ),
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


def fits(value: Any, kind: Any) -> bool:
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
    return kind is Any or isinstance(value, origin or kind)


def expected(kind: Any) -> str:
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
    return _WORDS.get(origin or kind) or f"a {getattr(kind, '__name__', 'value')}"
