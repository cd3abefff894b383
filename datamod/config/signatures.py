"""The arguments of the Trainer and of our models, read from their source.

Importing either takes seconds, which a misspelt key should not have to wait for.
"""

import ast
import functools
import inspect
import operator
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from datamod.config.targets import locate

_FILES = {"lightning": "pytorch/trainer/trainer.py", "datamod.models": "models.py"}
_PLAIN = {"int": int, "float": float, "bool": bool, "None": type(None), "Optional": type(None)}


def stand_in(key: str, path: Any) -> Any:
    """Something with the signature of what `path` names: itself, if its source will not do."""
    with suppress(Exception):
        signature = _signature(path)

        def target() -> None: ...

        target.__signature__ = signature  # type: ignore[attr-defined]
        return target
    return locate(key, path)


@functools.cache
def _signature(path: str) -> inspect.Signature:
    module, _, name = path.rpartition(".")
    file = _FILES[module]
    package: Any = find_spec(module.partition(".")[0])
    node = _child(ast.parse((Path(package.origin).parent / file).read_bytes()), name)
    is_class = isinstance(node, ast.ClassDef)
    arguments = (_child(node, "__init__") if is_class else node).args
    named = [*arguments.args[is_class:], *arguments.kwonlyargs]
    kind = inspect.Parameter
    parameters = [kind(a.arg, kind.KEYWORD_ONLY, annotation=_type(a.annotation)) for a in named]
    rest = [kind(arguments.kwarg.arg, kind.VAR_KEYWORD)] if arguments.kwarg else []
    return inspect.Signature([*parameters, *rest])


def _child(node: Any, name: str) -> Any:
    return next(each for each in node.body if getattr(each, "name", None) == name)


def _type(annotation: ast.expr | None) -> Any:
    """Only numbers and flags are checked, so any other type may as well be Any."""
    names = set(re.findall(r"\w+", ast.unparse(annotation) if annotation else "")) - {"Union"}
    if not names or not names <= _PLAIN.keys():
        return Any
    return functools.reduce(operator.or_, [_PLAIN[name] for name in _PLAIN if name in names])
