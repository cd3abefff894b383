"""What each option and key means, as `--help` and docs/keys.md show it.

An option is described by its class's docstring, and a key by the string on the line below it.
"""

import ast
import functools
import inspect
import json
import textwrap
from itertools import pairwise
from typing import NamedTuple

from datamod.config.schema.base import Options, keys_of


class Description(NamedTuple):
    """What a key means."""

    text: str
    owner: type  # the class in which it is written


def class_description(options: type[Options]) -> str:
    """The class's docstring on one line, or "" if `dataclass` generated the docstring."""
    text = " ".join((options.__doc__ or "").split())
    return "" if text.startswith(f"{options.__name__}(") else text


def key_descriptions(options: type[Options]) -> dict[str, Description]:
    """Each key's description, from the class, its bases or its `described_in`, if there is one."""
    owners: list[type] = [
        base for each in (options, *options.described_in) for base in each.__mro__
    ]
    found = {
        key: Description(text, owner)
        for owner in reversed(owners)  # so that the first one wins
        if "__dataclass_fields__" in vars(owner)
        for key, text in _attribute_docstrings(owner).items()
    }
    return {key: found[key] for key in keys_of(options) if key in found}


def as_override(key: str, value: object) -> str:
    """The key with its value, as on the command line. An unset key stands alone."""
    if value is None:
        return key
    is_bare = isinstance(value, str) and value != ""
    written = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return f"{key}={value if is_bare else written}"


@functools.cache
def _attribute_docstrings(owner: type) -> dict[str, str]:
    """The string below each attribute, parsed from the source because Python discards it."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    except (OSError, TypeError, SyntaxError):  # as for a class that was made at run time
        return {}
    found = {}
    for statement, following in pairwise(ast.iter_child_nodes(definition)):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found
